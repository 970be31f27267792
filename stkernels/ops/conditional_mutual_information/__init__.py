"""Nearest-neighbour estimates of I(X; Y | Z), for many candidates X at once."""

import operator

import torch
from torch import Tensor

from ...kernels.information import MAX_NEIGHBOURS, MAX_SAMPLES
from .._arguments import Arguments, merge_batch
from .fused import ConditionalMutualInformation

_op = ConditionalMutualInformation("conditional_mutual_information")


def conditional_mutual_information(
    x: Tensor, y: Tensor, z: Tensor | None = None, *, k: int = 5, theiler: int = 0
) -> Tensor:
    """x [..., n, M], y [..., n] and z [..., n, d] give [..., M], in nats. It has no gradient.

    It is the estimate of Frenzel and Pompe or, without z, of Kraskov et al., on the data as given:
    standardise them and break their ties first, as `stkernels.graph` does. Rows at most `theiler`
    apart are not each other's neighbours. A value that is not finite makes its estimates NaN.
    Float64 runs by brute force, which is a hundred times slower.
    """
    arguments = Arguments("conditional_mutual_information")
    arguments.check("x", x, "... n M")
    arguments.check("y", y, "... n")
    (z,) = arguments.optional("z", z, "... n d") or [x[..., :0]]
    for name, leading in ("y", y.shape[:-1]), ("z", z.shape[:-2]):
        message = f"{name} must have the leading axes of x, {list(x.shape[:-2])}"
        arguments.require(leading == x.shape[:-2], message)
    k, theiler, samples = operator.index(k), operator.index(theiler), x.shape[-2]
    arguments.require(1 <= k <= MAX_NEIGHBOURS, f"k must be from 1 to {MAX_NEIGHBOURS}")
    arguments.require(theiler >= 0, "theiler must be 0 or more")
    arguments.require(samples > k + 2 * theiler, "x must have more than k + 2 · theiler samples")
    arguments.require(samples <= MAX_SAMPLES, f"x may have at most {MAX_SAMPLES:,} samples")

    inputs = [merge_batch(t.detach(), kept) for t, kept in ((x, 2), (y, 1), (z, 2))]
    # Half precision would make ties, and would round the estimate.
    inputs = [tensor.to(torch.promote_types(x.dtype, torch.float32)) for tensor in inputs]
    # Times 0, a finite value is 0 and any other is NaN.
    spoiled = (inputs[0] * 0).sum(1) + ((inputs[1] * 0).sum(1) + (inputs[2] * 0).sum((1, 2)))[
        :, None
    ]
    with torch.autocast(x.device.type, enabled=False):
        (estimates,) = _op([tensor.nan_to_num(0, 0, 0) for tensor in inputs], [k, theiler])
    return (estimates + spoiled).reshape(*x.shape[:-2], x.shape[-1])
