"""What a contraction does with its result before that leaves the chip.

Each epilogue is a tuple of the tensors that it reads and writes, and `apply` is its definition.
csrc/cpu/epilogues.h and kernels/triton/epilogues.py follow the same names and order.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Store(NamedTuple):
    out: Tensor

    def apply(self, value: Tensor) -> None:
        self.out.copy_(value)


class Gates(NamedTuple):
    """Both gates of a GRU. The result's outer column axis holds reset, then keep."""

    state: Tensor
    gates: Tensor
    gated_state: Tensor

    def apply(self, value: Tensor) -> None:
        self.gates.copy_(torch.sigmoid(value))
        self.gated_state[..., 0, :] = (self.gates * self.state)[..., 0, :]


class Update(NamedTuple):
    state: Tensor
    keep: Tensor
    candidate: Tensor
    new_state: Tensor

    def apply(self, value: Tensor) -> None:
        self.candidate.copy_(torch.tanh(value))
        self.new_state.copy_(self.keep * self.state + (1 - self.keep) * self.candidate)


class UpdateInPlace(NamedTuple):
    """As `Update`, and `state` also gets the new state."""

    state: Tensor
    keep: Tensor
    candidate: Tensor
    new_state: Tensor

    def apply(self, value: Tensor) -> None:
        Update(self.state, self.keep, self.candidate, self.state).apply(value)
        self.new_state.copy_(self.state)


class UpdateBackward(NamedTuple):
    """The new state's gradient is `value + carry`, and the old state's begins in `carry`.

    The gradients of the keep gate and the candidate are taken before their activations.
    """

    state: Tensor
    keep: Tensor
    candidate: Tensor
    carry: Tensor
    grad_keep: Tensor
    grad_candidate: Tensor

    def apply(self, value: Tensor) -> None:
        grad = value + self.carry
        replaced = grad * (1 - self.keep)
        self.carry.copy_(grad * self.keep)
        self.grad_keep.copy_(replaced * self.keep * (self.state - self.candidate))
        self.grad_candidate.copy_(replaced * (1 - self.candidate**2))


class ResetBackward(NamedTuple):
    """Splits the gradient of `reset ⊙ state`. The gate's is taken before its activation."""

    state: Tensor
    reset: Tensor
    carry: Tensor
    grad_reset: Tensor

    def apply(self, value: Tensor) -> None:
        passed = value * self.reset
        self.carry.add_(passed)
        self.grad_reset.copy_(passed * self.state * (1 - self.reset))


class Relu(NamedTuple):
    out: Tensor

    def apply(self, value: Tensor) -> None:
        self.out.copy_(value.relu())


class ReluBackward(NamedTuple):
    activation: Tensor
    out: Tensor

    def apply(self, value: Tensor) -> None:
        self.out.copy_(value.masked_fill(self.activation <= 0, 0))


Epilogue = (
    Store | Gates | Update | UpdateInPlace | UpdateBackward | ResetBackward | Relu | ReluBackward
)

NAMES: dict[type[Epilogue], str] = {
    Store: "store",
    Gates: "gates",
    Update: "update",
    UpdateBackward: "update_backward",
    ResetBackward: "reset_backward",
}
# Only a backend with planes has these.
GPU_NAMES = NAMES | {UpdateInPlace: "update_in_place", Relu: "relu", ReluBackward: "relu_backward"}
