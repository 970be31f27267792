"""How the scan arranges its inputs, and what its forward pass leaves for the backward pass.

Activations are node-major, so A·h is one product over all B·H columns, and each node's
contraction reads adjacent rows. In equations, p counts the gates (reset, keep, candidate),
k the supports, c the input channels and f the output channels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.planes import TWO_PLANES, choose_operand_dtype
from .._fused_op import Shapes, Tensors
from ..adaptive_graph_conv.adaptive_graph import support_slots
from .reference import AGCRNLayer

RESET, KEEP, CANDIDATE = range(3)


class Problem(NamedTuple):
    x: Tensor  # [B, T, N, C]
    embeddings: Tensor
    layers: list[AGCRNLayer]
    initial_state: Tensor | None  # [L, B, N, H]

    @staticmethod
    def unpack(inputs: Tensors) -> "Problem":
        layers = [AGCRNLayer(*inputs[i : i + 4]) for i in range(2, len(inputs) - 3, 4)]
        return Problem(inputs[0], inputs[1], layers, inputs[-1] if len(inputs) % 2 else None)

    @property
    def order(self) -> int:
        return self.layers[0].gate_weight_pool.shape[1]

    @property
    def hidden(self) -> int:
        return self.layers[0].update_bias_pool.shape[1]

    @property
    def first_recurrent_step(self) -> int:
        """A zero initial state adds nothing to step 0, so its products are left out."""
        return 1 if self.initial_state is None else 0

    def samples(self, part: slice) -> "Problem":
        state = None if self.initial_state is None else self.initial_state[:, part]
        return self._replace(x=self.x[part], initial_state=state)


class LayerTape(NamedTuple):
    """`states` and `gated` begin at the first recurrent step. S is `support_slots(K)`.

    When no backward pass will come, each may hold one step, which the next step overwrites.
    """

    states: Tensor  # [steps + 1, S, N, B, H]: supports of the state before each step, and after
    gated: Tensor  # [steps, S, N, B, H]: supports of reset ⊙ state
    gates: Tensor  # [T, 3, N, B, H]


class Tape(NamedTuple):
    inputs: Tensor  # [S, N, T, B, C]: supports of x, made for all steps at once
    layers: list[LayerTape]

    def inputs_of(self, layer: int) -> Tensor:
        """The supports [T, S, N, B, C] that a layer reads: x's, or all states of the one below."""
        steps = self.inputs.shape[2]
        return self.layers[layer - 1].states[-steps:] if layer else self.inputs.movedim(2, 0)

    @staticmethod
    def shapes(problem: Problem, batch: int) -> Shapes:
        _, steps, nodes, channels = problem.x.shape
        slots, plane = support_slots(problem.order), (nodes, batch, problem.hidden)
        recurrent = steps - problem.first_recurrent_step
        layer = [(recurrent + 1, slots, *plane), (recurrent, slots, *plane), (steps, 3, *plane)]
        return [(slots, nodes, steps, batch, channels), *layer * len(problem.layers)]

    @staticmethod
    def get_dtypes(problem: Problem, plane_dtype: torch.dtype) -> list[torch.dtype]:
        state_dtype = choose_operand_dtype(plane_dtype, problem.hidden)
        # The gates are no GEMM operand, and float32 is as small as two planes.
        gate_dtype = torch.float32 if state_dtype is TWO_PLANES else state_dtype
        layer = [state_dtype, state_dtype, gate_dtype]
        return [choose_operand_dtype(plane_dtype, problem.x.shape[3]), *layer * len(problem.layers)]

    @staticmethod
    def allocate(kernels: Kernels, problem: Problem, shapes: Shapes) -> list[Tensor]:
        specs = zip(shapes, Tape.get_dtypes(problem, kernels.plane_dtype), strict=True)
        return [kernels.scratch(*shape, dtype=dtype) for shape, dtype in specs]

    @staticmethod
    def samples_within(problem: Problem, size: int) -> int:
        """How many samples' tapes fit in `size` bytes, or 1 if none does."""
        per_sample = 4 * sum(math.prod(shape) for shape in Tape.shapes(problem, 1))
        return max(1, size // max(1, per_sample))

    @staticmethod
    def unpack(saved: Tensors) -> "Tape":
        return Tape(saved[0], [LayerTape(*saved[i : i + 3]) for i in range(1, len(saved), 3)])
