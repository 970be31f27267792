"""The scan's backward pass: one layer at a time from the top, each from its last step.

With h' = keep ⊙ h + (1 − keep) ⊙ candidate, a step's state h has gradient from four places:

    the next step's mix and its reset ⊙ h     elementwise, kept in `carry`
    the next step's two gates                  through their weights, then the supports
    the three gates of the layer above         likewise, so both share one pass through Aᵀ
    the returned sequence or last state        added to `carry`

The gates' gradients are kept for all steps, so that the weights' gradients are a few deep
products after the loop. A layer overwrites those of the layer above as it uses them up.
"""

from functools import partial

import torch
from torch import Tensor

from ...kernels.epilogues import Epilogue, ResetBackward, UpdateBackward
from ..adaptive_graph_conv.adaptive_graph import AdaptiveGraphGradient
from .reference import AGCRNLayer
from .tape import CANDIDATE, KEEP, RESET, LayerTape, Problem, Tape

_Terms = list[tuple[Tensor, Tensor]]


class _Folds:
    """Carries gradients back through the supports [steps, S, N, B, H], from the last step."""

    def __init__(self, gradient: AdaptiveGraphGradient, supports: Tensor, shared: Tensor) -> None:
        self.gradient, self.supports, kernels = gradient, supports, gradient.graph.kernels
        self.is_put_off = len(supports) > 1 and 0 < shared[0].numel() <= kernels.short_floats
        self.grads = shared.expand(len(supports), *shared.shape)
        if self.is_put_off:
            # A's gradient does not need a step's slot 0, so the step before writes over that.
            order, kept = len(shared), max(len(shared) - 1, 1)
            slot_count = (len(supports) - 1) * kept + order
            slots = kernels.scratch(slot_count, *shared.shape[1:], dtype=shared.dtype)
            self.grads = slots.unfold(0, order, kept).movedim(4, 1)

    def __call__(self, index: int, terms: _Terms, into: Tensor | Epilogue) -> None:
        """`terms` are the gradients of gates that the supports fed, each with its weights."""
        grads = self.grads[index]
        self.gradient.graph.kernels.contract("pnbf,npfkc->knbc", terms, grads)
        self.gradient.fold(None if self.is_put_off else self.supports[index], grads, into)

    def finish(self) -> None:
        if self.is_put_off:
            both = (part.flatten(3).movedim(0, 2) for part in (self.supports, self.grads))
            self.gradient.through_adjacency(*both)


class _Backward:
    def __init__(self, gradient: AdaptiveGraphGradient, problem: Problem, tape: Tape) -> None:
        self.gradient, self.graph, self.kernels = gradient, gradient.graph, gradient.graph.kernels
        self.first = problem.first_recurrent_step
        shape, dtype = tape.layers[0].gates.shape, tape.layers[0].states.dtype
        # [T, 3, N, B, H], before the activations.
        self.grad_gates = self.kernels.scratch(*shape, dtype=dtype)
        self.grad_supports = self.kernels.scratch(problem.order, *shape[2:], dtype=dtype)

    def _transposed(self, layer: AGCRNLayer, of_state: bool) -> Tensor:
        """The weights [N, 3, F, K, C] that a layer has for its state, or else for its input."""
        hidden = layer.update_bias_pool.shape[1]
        channels = layer.update_weight_pool.shape[2] - hidden
        rows = slice(channels, None) if of_state else slice(channels)
        parts = [pool[:, :, rows].movedim(3, 1) for pool in layer[::2]]
        pool = torch.cat(parts, dim=1)
        weights = self.graph.pool(pool).draw(operand_row_length=pool.shape[3])
        return weights.unflatten(1, (3, hidden))

    def recurrence(
        self,
        tape: LayerTape,
        layer: AGCRNLayer,
        above: AGCRNLayer | None,
        carry: Tensor,
        grad_sequence: Tensor | None,
    ) -> None:
        """Fills `grad_gates`, and turns `carry` from the last state's gradient into the first's."""
        contract, first, last = self.kernels.contract, self.first, len(tape.gates) - 1
        gate_weights, update_weights = self._transposed(layer, of_state=True).split(
            CANDIDATE, dim=1
        )
        weights_above = None if above is None else self._transposed(above, of_state=False)
        fed = tape.states[:-1] if above is None else tape.states
        to_state, to_gated = (
            _Folds(self.gradient, supports, self.grad_supports) for supports in (fed, tape.gated)
        )

        def through_gates(t: int) -> _Terms:
            return [(self.grad_gates[t, :CANDIDATE], gate_weights)] if t <= last else []

        def step(t: int) -> None:
            gates, grads, terms = tape.gates[t].unbind(), self.grad_gates[t], through_gates(t + 1)
            state = tape.states[t - first, 0] if t >= first else carry.new_zeros(carry.shape[-1])
            if grad_sequence is not None:
                self.kernels.add(carry, grad_sequence[:, t].transpose(0, 1))
            if weights_above is not None:
                terms.append((grads, weights_above))
            update = UpdateBackward(
                state, gates[KEEP], gates[CANDIDATE], carry, grads[KEEP], grads[CANDIDATE]
            )
            if terms:
                to_state(t + 1 - first, terms, update)
            else:
                # The top layer's last state fed no product: an empty sum runs the epilogue alone.
                contract("nm,mbc->nbc", [(self.graph.embeddings[:, :0], carry[:0])], update)
            if t < first:
                grads[RESET].zero_()
                return
            reset = ResetBackward(state, gates[RESET], carry, grads[RESET])
            to_gated(t - first, [(grads[CANDIDATE:], update_weights)], reset)

        if last:
            step(last)
        self.graph.repeat(step, range(last - 1, 0, -1))
        step(0)
        if not first:
            to_first_state = self.kernels.scratch(*carry.shape)
            to_state(0, through_gates(0), to_first_state)
            self.kernels.add(carry, to_first_state)
        to_state.finish()
        to_gated.finish()

    def pools(self, tape: LayerTape, inputs: Tensor, layer: AGCRNLayer) -> list[Tensor]:
        """The gradients of a layer's pools. inputs: [T, S, N, B, C]."""
        weighted, total = slice(-self.graph.order, None), self.gradient.through_weights
        channels, hidden = inputs.shape[4], self.grad_gates.shape[4]

        def fill(states: Tensor, grads: Tensor, nodes: slice, out: Tensor) -> None:
            rows = out.unflatten(3, (grads.shape[1], hidden)).split([channels, hidden], dim=2)
            for signal, first, part in zip((inputs, states), (0, self.first), rows, strict=True):
                terms = [(signal[:, weighted, nodes], grads[first:, :, nodes])]
                self.kernels.contract("tknbc,tpnbf->nkcpf", terms, part)

        computed = []
        for pools, states, grads in zip(
            (layer[:2], layer[2:]),
            (tape.states[:-1], tape.gated),
            self.grad_gates.split(CANDIDATE, dim=1),
            strict=True,
        ):
            weights, bias = map(self.graph.pool, pools)
            computed += [
                weights.gradient_in_chunks(partial(fill, states, grads), total),
                bias.gradient(self.kernels.sum("tpnbf->npf", grads), total),
            ]
        return computed

    def input(self, supports: Tensor, layer: AGCRNLayer) -> Tensor:
        """The gradient of x [B, T, N, C], from the first layer's. supports: [S, N, T, B, C]."""
        # C is often 1, so supports and channels share one axis of columns here.
        order, channels = self.graph.order, supports.shape[4]
        side_by_side = self.kernels.scratch(*supports.shape[1:4], order * channels)
        weights = self._transposed(layer, of_state=False).flatten(3)
        self.kernels.contract("tpnbf,npfq->ntbq", [(self.grad_gates, weights)], side_by_side)
        grads = side_by_side.unflatten(3, (order, channels)).movedim(3, 0).contiguous()
        grad_x = self.kernels.scratch(*supports.shape[1:])
        self.gradient.fold(supports.flatten(2, 3), grads.flatten(2, 3), grad_x.flatten(1, 2))
        return grad_x.permute(2, 1, 0, 3)


def scan_backward(
    gradient: AdaptiveGraphGradient,
    problem: Problem,
    tape: Tape,
    grad_sequence: Tensor | None,
    grad_last_states: Tensor,
) -> tuple[Tensor, list[Tensor], Tensor]:
    """The gradients of x, of every pool in order, and of the initial state if there is one."""
    backward = _Backward(gradient, problem, tape)
    carries = grad_last_states.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    grad_pools: list[Tensor] = []
    above = None
    for index in reversed(range(len(problem.layers))):
        layer, layer_tape = problem.layers[index], tape.layers[index]
        backward.recurrence(layer_tape, layer, above, carries[index], grad_sequence)
        grad_pools[:0] = backward.pools(layer_tape, tape.inputs_of(index), layer)
        above, grad_sequence = layer, None
    return backward.input(tape.inputs, layer), grad_pools, carries.transpose(1, 2)
