"""Self-tests of the GEMM, copy and adjacency kernels."""

import math

import torch
from torch import Tensor

from ...layout import Contraction, Layout
from ...planes import ONE_PLANE, round_up
from ..adjacency import BLOCK_M, BLOCK_N, make_adjacency_launch
from ..copy import make_tiled_copy_launch
from ..gemm_launch import Tiling, make_gemm_launches
from ..launch import Launch
from .buffers import REFERENCE, TestBuffers, choose_test_size, choose_test_strides


def _get_storage_precision(*tensors: Tensor | None) -> str:
    return "bf16" if any(t is not None and t.dtype is ONE_PLANE for t in tensors) else "bf16x2"


def get_gemm_coverage(layout: Layout) -> tuple[int, ...]:
    """Return the self-test's group count and outer sizes, on which Triton does not specialize."""
    outer_sizes = [outer for outer, _ in (layout.rows, layout.cols, *layout.depths)]
    return tuple([min(size, 2) for size in (layout.groups, *outer_sizes)])


def check_gemm(problem: Contraction, tiling: Tiling, device: torch.device) -> None:
    real = problem.layout
    layout = real._replace(
        groups=min(real.groups, 2),
        rows=(min(real.rows[0], 2), choose_test_size(real.rows[1], tiling.block_m)),
        cols=(min(real.cols[0], 2), choose_test_size(real.cols[1], tiling.block_n)),
        depths=tuple(
            (min(outer, 2), choose_test_size(inner, 3 * tiling.block_k))
            for outer, inner in real.depths
        ),
    )
    shapes = layout.shapes()
    strides = tuple(map(choose_test_strides, shapes, real.strides))
    operand_std = max(1, sum(map(math.prod, layout.depths))) ** -0.25
    # Long splits wrap around the pipeline's buffers, and with many splits some are empty.
    for split_count in (2, 20) if tiling.split_count > 1 else (1,):
        buffers = TestBuffers(device)
        for index, like in enumerate(problem.tensors):
            std = operand_std if index < 2 * len(layout.depths) else 1.0
            buffers.add_tensor(like, shapes[index], strides[index], std)
        test = problem._replace(layout=layout._replace(strides=strides), tensors=buffers.actual)
        for launch in make_gemm_launches(test, tiling._replace(split_count=split_count)):
            launch.run(device)
        REFERENCE.run(test._replace(tensors=buffers.expected))
        has_bf16 = _get_storage_precision(*problem.tensors) == "bf16"
        buffers.assert_close("bf16" if has_bf16 else tiling.precision)


def get_copy_shape(real: Launch) -> tuple[int, ...]:
    """Return the shape of the self-test's problem."""
    _, destination_strides, *_, m, n, _ = real.arguments
    return (
        *(1 + (stride > 0) for stride in destination_strides[:4]),
        choose_test_size(m, real.constants["BLOCK_M"]),
        choose_test_size(n, real.constants["BLOCK_N"]),
    )


def check_copy(real: Launch, device: torch.device) -> None:
    destination, destination_strides, source, source_strides, *_ = real.arguments
    accumulate, block_n = real.constants["ACCUMULATE"], real.constants["BLOCK_N"]
    shape = get_copy_shape(real)
    buffers = TestBuffers(device)
    for like, strides in (destination, destination_strides), (source, source_strides):
        if like is not None:
            buffers.add_tensor(like, shape, choose_test_strides(shape, strides))
    actual_source, expected_source = (
        [*views, None][1] for views in (buffers.actual, buffers.expected)
    )
    make_tiled_copy_launch(
        (buffers.actual[0], buffers.actual[0].stride()),
        (actual_source, source_strides if actual_source is None else actual_source.stride()),
        shape,
        -0.5,
        accumulate,
        block_n,
    ).run(device)
    REFERENCE.copy(buffers.expected[0], expected_source, -0.5, accumulate)
    buffers.assert_close(_get_storage_precision(destination))


def check_adjacency(
    receivers: Tensor, senders: Tensor, grad: Tensor | None, out: Tensor, device: torch.device
) -> None:
    row_count, node_count = 2 * BLOCK_M + 1, choose_test_size(senders.shape[1], BLOCK_N)
    is_planes, embed_dim = out.dtype is not torch.float32, 11
    buffers = TestBuffers(device)
    # On a grid, so that scores are exact and both precisions agree on their sign.
    buffers.add_tensor(receivers, (row_count, embed_dim), std=0.5, grid=16)
    buffers.add_tensor(senders, (embed_dim, node_count), std=0.5, grid=16)
    buffers.add_tensor(
        out, (row_count, round_up(node_count) if is_planes else node_count), std=0.01
    )
    if grad is not None:
        buffers.add_tensor(grad, (row_count, node_count))

    def order_arguments(views: list[Tensor]) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        return views[0], views[1], None if grad is None else views[3], views[2]

    make_adjacency_launch(*order_arguments(buffers.actual)).run(device)
    REFERENCE.adjacency(*order_arguments(buffers.expected))
    buffers.assert_close(_get_storage_precision(out) if is_planes else "tf32x3")
