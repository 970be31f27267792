"""One pass over one level of the pyramid, as a backend gets it."""

from typing import NamedTuple

from torch import Tensor

# The forward pass keeps every eighth state, and the backward pass makes the gates again from those.
SEGMENT = 8


def next_steps(steps: int, kernel: int, stride: int) -> int:
    """The length of the next level. A level shorter than the kernel is padded to one window."""
    return max(steps - kernel, 0) // stride + 1


def checkpoint_count(steps: int) -> int:
    return (steps - 1) // SEGMENT


class LevelWeights(NamedTuple):
    """Contiguous. The first four are torch.nn.GRU's, and the top level has no convolution."""

    input: Tensor  # [3H, C]
    state: Tensor  # [3H, H]
    input_bias: Tensor
    state_bias: Tensor
    conv: Tensor | None = None  # [C, kernel, C]: out, tap, in
    conv_bias: Tensor | None = None


class Level(NamedTuple):
    """A forward pass fills `last`, `next` and, if there are any, the `checkpoints`.

    A backward pass has no `last`. It reads the other two and the gradients, and fills `grad_x`.
    """

    x: Tensor  # [S, T, C], with adjacent channels
    weights: LevelWeights
    stride: int
    next: Tensor | None  # [S, next steps, C]
    checkpoints: Tensor | None  # [checkpoint_count, S, H]
    last: Tensor | None = None  # [S, H], with any row stride
    grad_last: Tensor | None = None  # likewise
    grad_next: Tensor | None = None
    grad_x: Tensor | None = None  # None if it is not needed

    @property
    def hidden(self) -> int:
        return self.weights.state.shape[1]

    @property
    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self.weights if weight is not None)

    @property
    def last_stride(self) -> int:
        return next(last for last in (self.last, self.grad_last) if last is not None).stride(0)

    @property
    def windows(self) -> tuple[int, int, int]:
        """The kernel size, the number of windows, and the step at which the first begins.

        The last window ends on the newest step, so the first may begin in the padding, below 0.
        """
        if self.weights.conv is None:
            return 0, 0, 0
        steps, kernel = self.x.shape[1], self.weights.conv.shape[1]
        count = next_steps(steps, kernel, self.stride)
        return kernel, count, steps - kernel - (count - 1) * self.stride

    def split_grads(self, flat: Tensor) -> LevelWeights:
        """Views [..., a weight's shape] of the gradients [..., all weights' elements]."""
        present = [weight for weight in self.weights if weight is not None]
        parts = flat.split([weight.numel() for weight in present], dim=-1)
        return LevelWeights(
            *(p.unflatten(-1, w.shape) for p, w in zip(parts, present, strict=True))
        )
