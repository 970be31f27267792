"""A pyramid of strided convolutions along time, with a GRU on each level."""

import operator
from collections.abc import Sequence

from torch import Tensor

from .._arguments import Arguments, merge_batch, split_batch
from .fused import PyramidGRU

_op = PyramidGRU("pyramid_gru")
_GRU_AXES = {"weight_ih": "3H C", "weight_hh": "3H H", "bias_ih": "3H", "bias_hh": "3H"}
_CONV_AXES = {"weight": "C C K", "bias": "C"}


def pyramid_gru(
    x: Tensor,
    grus: Sequence[Sequence[Tensor]],
    convs: Sequence[Sequence[Tensor]] = (),
    *,
    stride: int = 2,
) -> Tensor:
    """The last state of each level's GRU: x [..., T, C] gives [..., levels, H].

    Level 0 is x, and each further level is ReLU(Conv1d(the level below)), with windows that end on
    the newest step. `grus` has torch.nn.GRU's (weight_ih, weight_hh, bias_ih, bias_hh) for each
    level, and `convs` has torch.nn.Conv1d's (weight, bias) for each level but the first.
    """
    arguments = Arguments("pyramid_gru")
    arguments.check("x", x, "... T C")
    arguments.require(min(x.shape[-2:]) > 0, "x must have at least one step and one channel")
    arguments.require(operator.index(stride) > 0, "stride must be at least 1")
    arguments.require(len(grus) > 0, "grus must have at least one level")
    arguments.require(len(convs) == len(grus) - 1, "convs must have one entry fewer than grus")
    inputs = [merge_batch(x, 2)]
    for name, entries, axes in ("grus", grus, _GRU_AXES), ("convs", convs, _CONV_AXES):
        for index, entry in enumerate(entries):
            arguments.require(
                len(entry) == len(axes), f"{name}[{index}] must be ({', '.join(axes)})"
            )
            for (part, shape), tensor in zip(axes.items(), entry, strict=True):
                arguments.check(f"{name}[{index}].{part}", tensor, shape)
            inputs += entry
    sizes = arguments.sizes
    is_gru = sizes["3H"] == 3 * sizes["H"] > 0
    arguments.require(is_gru, "grus[0].weight_hh must have shape [3H, H], with at least one unit")
    arguments.require(sizes.get("K", 1) > 0, "convs[0].weight must have a kernel of at least 1")
    # Every stride from T up gives the same one window, and the kernels' integers have 32 bits.
    (last,) = _op(inputs, [min(operator.index(stride), 2**30)])
    return split_batch(last, x, 2)
