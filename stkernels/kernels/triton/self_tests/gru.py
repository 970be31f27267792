"""Self-tests of the sequential GRU kernels."""

import torch
from torch import Tensor

from ...planes import ONE_PLANE, decode_values
from ...pyramid import SEGMENT, Level, LevelWeights
from ...reference_pyramid import gru_step, gru_step_backward
from ..gru_launch import GruTiling, make_backward_launch, make_forward_launch
from .buffers import TestBuffers, choose_test_strides

STEP_COUNT = SEGMENT + 3


def _make_tensors(
    real: Level, gates: Tensor, states: Tensor | None, tiling: GruTiling, device: torch.device
) -> tuple[TestBuffers, dict[str, Tensor], dict[str, Tensor]]:
    """Return the buffers, and their actual and expected views by name."""
    sequence_count, hidden_size = 2 * tiling.block_s + 5, real.hidden
    tensors = {
        "gates": (gates, (STEP_COUNT, sequence_count, *gates.shape[2:])),
        "states": (states, (STEP_COUNT, sequence_count, gates.shape[3])),
        "state": (real.weights.state, (3 * hidden_size, hidden_size)),
        "input_bias": (real.weights.input_bias, (3 * hidden_size,)),
        "state_bias": (real.weights.state_bias, (3 * hidden_size,)),
        "checkpoints": (real.checkpoints, (1, sequence_count, hidden_size)),
        "last": (real.last, (sequence_count, hidden_size)),
        "grad_last": (real.grad_last, (sequence_count, hidden_size)),
    }
    buffers, names = TestBuffers(device), []
    for name, (like, shape) in tensors.items():
        if like is not None:
            strides = None
            if name in ("last", "grad_last"):
                strides = choose_test_strides(shape, like.stride())
            elif name == "checkpoints":  # there is only one, so any stride is valid
                strides = like.stride(0), hidden_size, 1
            buffers.add_tensor(like, shape, strides, hidden_size**-0.5 if name == "state" else 0.5)
            names.append(name)
    actual = dict(zip(names, buffers.actual, strict=True))
    expected = dict(zip(names, buffers.expected, strict=True))
    for views in actual, expected:
        views["gates"][..., hidden_size:] = 0
    return buffers, actual, expected


def _make_level(views: dict[str, Tensor]) -> Level:
    """Its input weight is the identity, so that its input stands for the projections."""
    state = views["state"]
    identity = torch.eye(len(state), dtype=state.dtype, device=state.device)
    weights = LevelWeights(identity, state, views["input_bias"], views["state_bias"])
    optional = {name: views.get(name) for name in ("checkpoints", "last", "grad_last")}
    return Level(views["gates"], weights, 1, None, **optional)


def _get_precision(gates: Tensor) -> str:
    return "bf16" if gates.dtype is ONE_PLANE else "bf16x2"


def check_gru_forward(
    real: Level, gates: Tensor, states: Tensor | None, tiling: GruTiling, device: torch.device
) -> None:
    buffers, actual, expected = _make_tensors(real, gates, states, tiling, device)
    tiling = tiling._replace(steps_per_program=SEGMENT)
    make_forward_launch(_make_level(actual), actual["gates"], actual.get("states"), tiling).run(
        device
    )

    level, hidden_size = _make_level(expected), real.hidden
    state = level.x.new_zeros(level.x.shape[1], hidden_size)
    if states is not None:
        expected["states"].zero_()
        expected["gates"][:, :, :2, hidden_size:] = 0.5  # sigmoid(0)
    for step, slots in enumerate(expected["gates"][..., :hidden_size]):
        if step == SEGMENT and level.checkpoints is not None:
            state = (
                level.checkpoints[0] if states is not None else level.checkpoints[0].copy_(state)
            )
        new_state, *values = gru_step(slots[:, :3].flatten(1), state, level.weights)
        if states is not None:
            expected["states"][step, :, :hidden_size] = state
            slots.copy_(torch.stack(values, dim=1))
        state = new_state
    if level.last is not None:
        level.last.copy_(state)
    buffers.assert_close(_get_precision(gates))


def check_gru_backward(
    real: Level, gates: Tensor, states: Tensor, tiling: GruTiling, device: torch.device
) -> None:
    buffers, actual, expected = _make_tensors(real, gates, states, tiling, device)
    hidden_size = real.hidden
    for views in actual, expected:
        views["gates"].abs_().clamp_(max=1)  # as gates are, or the gradient would explode
    bias_partials = torch.empty(3, 6 * hidden_size, dtype=torch.float32, device=device)
    launch = make_backward_launch(
        _make_level(actual), actual["gates"], actual["states"], bias_partials, tiling
    )
    launch.run(device)

    carry, grad_biases = expected["grad_last"], expected["state"].new_zeros(6 * hidden_size)
    for step in reversed(range(STEP_COUNT)):
        slots = expected["gates"][step, ..., :hidden_size]
        state = expected["states"][step, :, :hidden_size]
        carry, by_input, by_state = gru_step_backward(
            carry, state, slots.unbind(1), expected["state"]
        )
        grad_biases += torch.cat([by_input, by_state], dim=1).sum(0)
        slots.copy_(torch.cat([by_input, by_state[:, -hidden_size:]], dim=1).view_as(slots))
    grad_gates = decode_values(actual["gates"].view(states.dtype))
    buffers.storages[0] = grad_gates, expected["gates"]
    buffers.storages.append((bias_partials.sum(0), grad_biases))
    buffers.assert_close(_get_precision(gates))
