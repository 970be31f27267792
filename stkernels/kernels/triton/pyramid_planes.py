"""A pass over a pyramid level as parallel GEMMs around the sequential GRU kernels.

Only the three recurrent GEMMs of a step are sequential. In equations, t counts the steps, s the
sequences, p the gates, h the hidden units, c and o the channels, w the windows and k their taps.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..epilogues import Relu, ReluBackward
from ..planes import ONE_PLANE, choose_operand_dtype, round_up
from ..pyramid import Level, LevelWeights
from .gru_launch import choose_gru_tiling, make_backward_launch, make_forward_launch
from .self_tests.gru import check_gru_backward, check_gru_forward

if TYPE_CHECKING:
    from . import TritonKernels

# Sequences are processed in chunks whose gates and states fit in this, to bound the memory.
MAX_CHUNK_BYTES = 1 << 30


class InvalidKernelError(Exception):
    """A GRU kernel failed its self-test."""


def _slice_sequences(level: Level, sequences: slice) -> Level:
    names = "x", "next", "last", "grad_last", "grad_next", "grad_x"
    parts = {n: tensor[sequences] for n in names if (tensor := getattr(level, n)) is not None}
    if level.checkpoints is not None:
        parts["checkpoints"] = level.checkpoints[:, sequences]
    return level._replace(**parts)


def _get_windows(level: Level, x: Tensor) -> tuple[Tensor, slice]:
    """Return a view [W, S, K, C] of `x`, and its taps: those in the padding are left out."""
    kernel_size, _, first_step = level.windows
    first_tap = max(-first_step, 0)
    # A single window has no stride, and the real one could overflow.
    stride = min(level.stride, x.shape[1])
    windows = x[:, first_step + first_tap :].unfold(1, kernel_size - first_tap, stride)
    return windows.permute(1, 0, 3, 2), slice(first_tap, None)


class _LevelPass:
    def __init__(self, kernels: "TritonKernels", level: Level) -> None:
        self.kernels, weights = kernels, level.weights
        hidden_size, channel_count = level.hidden, level.x.shape[2]
        self.padded_hidden_size = round_up(hidden_size)
        self.gate_dtype = ONE_PLANE if kernels.plane_dtype is ONE_PLANE else torch.float32
        self.operand_dtype = choose_operand_dtype(kernels.plane_dtype, channel_count)
        shape = 3, self.padded_hidden_size, channel_count
        self.input_weight = kernels.scratch(*shape, dtype=self.operand_dtype)
        if hidden_size < self.padded_hidden_size:
            self.input_weight.zero_()
        kernels.copy(self.input_weight[:, :hidden_size], weights.input.unflatten(0, (3, -1)), 1.0)
        if weights.conv is not None:
            self.conv_weight = kernels.scratch(*weights.conv.shape, dtype=self.operand_dtype)
            kernels.copy(self.conv_weight, weights.conv, 1.0)

    def _run_gru(self, level: Level, states: Tensor | None) -> Tensor:
        """Return the gates of gru.py."""
        kernels, x = self.kernels, level.x.transpose(0, 1)
        shape = *x.shape[:2], 3 if states is None else 4, self.padded_hidden_size
        gates = kernels.scratch(*shape, dtype=self.gate_dtype)
        kernels.contract("tsc,phc->tsph", [(x, self.input_weight)], gates[:, :, :3])
        tiling = choose_gru_tiling(level, kernels.architecture)
        self_test = partial(check_gru_forward, level, gates, states, tiling, kernels.device)
        if not kernels.launch_if_valid(
            [make_forward_launch(level, gates, states, tiling)], self_test
        ):
            raise InvalidKernelError
        return gates

    def run_forward(self, level: Level) -> None:
        self._run_gru(level, None)
        if level.next is not None:
            windows, taps = _get_windows(level, level.x)
            self.kernels.contract(
                "wskc,okc->wso",
                [(windows, self.conv_weight[:, taps])],
                Relu(level.next.transpose(0, 1)),
                addend=level.weights.conv_bias,
            )

    def run_backward(self, level: Level, flat_grads: Tensor) -> None:
        kernels, x, hidden_size = self.kernels, level.x.transpose(0, 1), level.hidden
        states = kernels.scratch(*x.shape[:2], self.padded_hidden_size, dtype=kernels.plane_dtype)
        gates, tiling = self._run_gru(level, states), choose_gru_tiling(level, kernels.architecture)
        bias_partials = kernels.scratch(-(-len(level.x) // tiling.block_s), 6 * hidden_size)
        launch = make_backward_launch(level, gates, states, bias_partials, tiling)
        self_test = partial(check_gru_backward, level, gates, states, tiling, kernels.device)
        if not kernels.launch_if_valid([launch], self_test):
            raise InvalidKernelError

        grads, grad_gates = level.split_grads(flat_grads), gates.view(kernels.plane_dtype)
        contract, states = kernels.contract, states[..., :hidden_size]
        grad_biases = flat_grads[grads.input.numel() + grads.state.numel() :][: 6 * hidden_size]
        contract("p,pw->w", [(flat_grads.new_ones(len(bias_partials)), bias_partials)], grad_biases)
        grad_state_weight = grads.state.unflatten(0, (3, hidden_size))
        for slots, source, out in (
            (slice(0, 3), x, grads.input.unflatten(0, (3, hidden_size))),
            (slice(0, 2), states, grad_state_weight[:2]),
            (slice(3, 4), states, grad_state_weight[2:]),
        ):
            terms = [(grad_gates[:, :, slots, :hidden_size], source)]
            contract("tsph,tsc->phc", terms, out, is_lhs_padded=True)
        if level.grad_x is not None:
            terms = [(grad_gates[:, :, :3], self.input_weight)]
            contract("tsph,phc->tsc", terms, level.grad_x.transpose(0, 1))
        if level.next is not None:
            self._run_conv_backward(level, grads)

    def _run_conv_backward(self, level: Level, grads: LevelWeights) -> None:
        assert level.next is not None and level.grad_next is not None  # noqa: PT018
        assert grads.conv is not None and grads.conv_bias is not None  # noqa: PT018
        contract, (windows, taps) = self.kernels.contract, _get_windows(level, level.x)
        # The gradient before the ReLU. An empty sum runs the epilogue alone.
        grad = self.kernels.scratch(*level.next.shape, dtype=self.operand_dtype)
        empty_term = level.next[..., :0], grads.conv[:0, 0]
        epilogue = ReluBackward(level.next, grad)
        contract("swc,co->swo", [empty_term], epilogue, addend=level.grad_next)
        grad = grad.transpose(0, 1)
        contract(
            "ws,wso->o", [(level.x.new_ones(()).expand(grad.shape[:2]), grad)], grads.conv_bias
        )
        grads.conv[:, : taps.start].zero_()
        contract("wso,wskc->okc", [(grad, windows)], grads.conv[:, taps])
        if level.grad_x is not None:
            # Taps that are less than a stride apart never add to the same step.
            grad_windows = _get_windows(level, level.grad_x)[0].split(level.stride, dim=2)
            weights = self.conv_weight[:, taps].split(level.stride, dim=1)
            for out, weight in zip(grad_windows, weights, strict=True):
                contract("wso,okc->wskc", [(grad, weight)], out, addend=out)


def run_level_on_planes(kernels: "TritonKernels", level: Level) -> Tensor | None:
    """As `Kernels.run_level`. It raises `InvalidKernelError` if the caller must fall back."""
    level_pass, (sequence_count, step_count, _) = _LevelPass(kernels, level), level.x.shape
    sequence_bytes = 5 * step_count * level_pass.padded_hidden_size * kernels.plane_dtype.itemsize
    chunk_size = round_up(max(MAX_CHUNK_BYTES // sequence_bytes, 1))
    starts = range(0, sequence_count, chunk_size)
    chunks = [_slice_sequences(level, slice(start, start + chunk_size)) for start in starts]
    if level.last is not None:
        for chunk in chunks:
            level_pass.run_forward(chunk)
        return None
    partials = kernels.scratch(len(chunks), round_up(level.weight_count))[:, : level.weight_count]
    for chunk, flat_grads in zip(chunks, partials, strict=True):
        level_pass.run_backward(chunk, flat_grads)
    return partials
