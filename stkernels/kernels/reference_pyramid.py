"""A pyramid level's passes in plain PyTorch, with the derivation that the kernels follow."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .pyramid import SEGMENT, Level, LevelWeights


def gru_step(x: Tensor, state: Tensor, weights: LevelWeights) -> tuple[Tensor, ...]:
    """The next state, then the three gates and the state's term of the candidate."""
    by_input = linear(x, weights.input, weights.input_bias).tensor_split(3, dim=1)
    by_state = linear(state, weights.state, weights.state_bias).tensor_split(3, dim=1)
    reset, keep = (torch.sigmoid(by_input[gate] + by_state[gate]) for gate in (0, 1))
    candidate = torch.tanh(by_input[2] + reset * by_state[2])
    return candidate + keep * (state - candidate), reset, keep, candidate, by_state[2]


def gru_step_backward(
    grad: Tensor, state: Tensor, gates: Sequence[Tensor], state_weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From the new state's `grad`, return those of `state` and of both linear maps [S, 3H]."""
    reset, keep, candidate, from_state = gates
    grad_mixed = grad * (1 - keep)
    grad_candidate = grad_mixed * (1 - candidate * candidate)
    grad_reset = grad_candidate * reset * from_state * (1 - reset)
    grad_keep = grad_mixed * keep * (state - candidate)
    by_input = torch.cat([grad_reset, grad_keep, grad_candidate], dim=1)
    by_state = torch.cat([grad_reset, grad_keep, grad_candidate * reset], dim=1)
    return grad * keep + by_state @ state_weight, by_input, by_state


def _taps(x: Tensor, level: Level) -> list[Tensor]:
    """Each tap's step of every window [S, windows, C]. `x` has a kernel's worth of padding."""
    kernel, count, first = level.windows
    return [x[:, kernel + first + tap :: level.stride][:, :count] for tap in range(kernel)]


def _windows(level: Level) -> Tensor:
    return torch.cat(_taps(pad(level.x, (0, 0, level.windows[0], 0)), level), dim=2)


def forward(level: Level) -> None:
    weights, state = level.weights, level.x.new_zeros(len(level.x), level.hidden)
    for step, x in enumerate(level.x.unbind(1)):
        if step and step % SEGMENT == 0 and level.checkpoints is not None:
            level.checkpoints[step // SEGMENT - 1] = state
        state = gru_step(x, state, weights)[0]
    assert level.last is not None
    level.last.copy_(state)
    if level.next is not None and weights.conv is not None:
        level.next.copy_(linear(_windows(level), weights.conv.flatten(1), weights.conv_bias).relu())


def backward(level: Level, grads: LevelWeights) -> None:
    """Adds to `grads`."""
    x, weights, carry, kernel = level.x, level.weights, level.grad_last, level.windows[0]
    assert carry is not None and level.checkpoints is not None  # noqa: PT018
    padded_grad = x.new_zeros(len(x), kernel + x.shape[1], x.shape[2])
    for begin in reversed(range(0, x.shape[1], SEGMENT)):
        state = level.checkpoints[begin // SEGMENT - 1] if begin else torch.zeros_like(carry)
        tape = []
        for step in range(begin, min(begin + SEGMENT, x.shape[1])):
            after, *gates = gru_step(x[:, step], state, weights)
            tape.append((step, state, gates))
            state = after
        for step, state, gates in reversed(tape):
            carry, by_input, by_state = gru_step_backward(carry, state, gates, weights.state)
            grads.input.addmm_(by_input.T, x[:, step])
            grads.state.addmm_(by_state.T, state)
            grads.input_bias.add_(by_input.sum(0))
            grads.state_bias.add_(by_state.sum(0))
            padded_grad[:, kernel + step] = by_input @ weights.input

    if weights.conv is not None:
        assert level.next is not None and level.grad_next is not None  # noqa: PT018
        assert grads.conv is not None and grads.conv_bias is not None  # noqa: PT018
        passed = level.grad_next.masked_fill(level.next <= 0, 0)
        grads.conv.add_(torch.einsum("swo,swi->oi", passed, _windows(level)).view_as(grads.conv))
        grads.conv_bias.add_(passed.sum((0, 1)))
        for tap, steps in enumerate(_taps(padded_grad, level)):
            steps += passed @ weights.conv[:, tap]
    if level.grad_x is not None:
        level.grad_x.copy_(padded_grad[:, kernel:])
