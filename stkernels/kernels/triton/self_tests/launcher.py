"""The self-test of csrc/launcher, which depends on how Triton passes a kernel's parameters."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..copy import make_copy_launch
from ..launch import BufferPointer
from ..native import bind_launches

ROUND_COUNT = 8


def check_launcher(device: torch.device, stream: int) -> None:
    """Each launch reads, transposed, what the previous one wrote, so their order also matters."""
    expected = torch.arange(2 * 256**2, dtype=torch.float32, device="cpu").view(2, 256, 256) % 7
    actual, launches = expected.to(device, copy=True), []
    for index in range(ROUND_COUNT):
        destination, source = index % 2, 1 - index % 2
        launches.append(make_copy_launch(actual[destination], actual[source].T, -0.5, True))
        expected[destination] -= 0.5 * expected[source].T  # exact

    def make_pointer(view: Tensor) -> BufferPointer:
        return BufferPointer(view, 0, view.data_ptr() - actual.data_ptr())

    bound = bind_launches(tree_map_only(Tensor, make_pointer, launches), device)
    bound.run([actual.data_ptr()], stream)
    if not torch.equal(actual.cpu(), expected):
        raise ArithmeticError("a native launch list gives a wrong result")
