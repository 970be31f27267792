"""The self-test of the CUDA mutual information kernel."""

from collections.abc import Callable

import torch

from ...information import Information
from .buffers import REFERENCE


def check_information(real: Information, run: Callable[[Information], None]) -> None:
    # Enough samples for an order to be extended more than once, and more candidates than a warp.
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(400, 37, generator=generator, dtype=torch.float32, device="cpu")
    actual, expected = (
        Information.prepare(v[:, 2:], v[:, 0], v[:, 1:2], real.k, theiler=2)
        for v in (values.to(real.x.device), values)
    )
    run(actual)
    REFERENCE.information(expected)
    # The digamma table is the device's, and may differ by one unit in the last place.
    if (actual.sums.cpu() - expected.sums).abs().max() > 3 * len(values):
        raise ArithmeticError("its neighbor counts differ from brute force")
