"""The self-test of the attention kernels."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ...attention import Attention, Fields
from ...attention_dropout import Dropout
from ...topology import Topology
from ..attention_mask_launch import BLOCK_N
from .buffers import REFERENCE, TestBuffers, choose_test_size, choose_test_strides


def get_attention_shape(problem: Attention) -> tuple[int, ...]:
    """Return the shape of the self-test's values."""
    _, node_count, head_count, channel_count = problem.fields.values.shape
    return 2, choose_test_size(node_count, BLOCK_N), min(head_count, 2), channel_count


def get_cuda_specialization(problem: Attention) -> Hashable:
    """The CUDA kernel has one build for strides that are multiples of 4, and one for the rest."""
    fields = [field for field in problem.fields if field is not None]
    return (
        get_attention_shape(problem),
        problem.fields.out is None,
        problem.dropout.drop_below > 0,
        tuple([(f.data_ptr() % 16, *[stride % 4 for stride in f.stride()]) for f in fields]),
    )


def check_attention(
    problem: Attention,
    run: Callable[[Attention], None],
    uses_mask: bool,
    precision: str,
    device: torch.device,
) -> None:
    real, real_mask, buffers = problem.fields, problem.topology.mask, TestBuffers(device)
    shape = get_attention_shape(problem)
    node_count = shape[1]
    names = [name for name, field in real._asdict().items() if field is not None]
    for name in names:
        like = getattr(real, name)
        own_shape = shape[: like.dim()]
        buffers.add_tensor(like, own_shape, choose_test_strides(own_shape, like.stride()))

    # Degrees range from 0 to a quarter of the nodes.
    mask_count = 2 if real_mask is not None and len(real_mask) > 1 else 1
    draws = torch.rand(
        mask_count, node_count, node_count, generator=buffers.generator, device="cpu"
    )
    mask = draws < torch.linspace(0.25, 0, node_count, device="cpu")[:, None]
    mask[:, 0, 0] = True
    offset = 0 if real_mask is None else real_mask.data_ptr() % 16
    device_mask = mask.new_empty(offset + mask.numel(), device=device)[offset:].view(mask.shape)

    def make_problem(views: list[Tensor], mask: Tensor) -> Attention:
        seed = torch.full((1,), 12345, device=mask.device)
        dropout = Dropout(0.25 if problem.dropout.drop_below else 0.0, seed)
        topology = Topology.from_mask(mask)
        if not uses_mask and mask_count == 1:
            edge_index = mask[0].nonzero().T.flip(0)
            with_duplicates = torch.cat([edge_index, edge_index[:, :5]], dim=1)
            topology = Topology.from_edges(with_duplicates, node_count)
        return Attention(
            topology,
            -0.5 if problem.slope < 0 else 0.2,
            dropout,
            Fields(**dict(zip(names, views, strict=True))),
        )

    actual = make_problem(buffers.actual, device_mask.copy_(mask))
    run(actual if uses_mask else actual.as_lists())
    REFERENCE.run_attention(make_problem(buffers.expected, mask))
    buffers.assert_close(precision)
