"""The scan's forward pass: four kernels per layer and step."""

import torch
from torch import Tensor

from ...kernels.epilogues import Epilogue, Gates, Update, UpdateInPlace
from .._fused_op import Shapes
from ..adaptive_graph_conv.adaptive_graph import AdaptiveGraph, support_slots
from .tape import CANDIDATE, KEEP, LayerTape, Problem, Tape

# Above this many bytes in a layer's per-node weights, they no longer stay in a cache.
CACHED_WEIGHTS = 6 << 20


class _Convolution:
    """The weights of both gates, or of the candidate. They are the same at every step."""

    def __init__(
        self, graph: AdaptiveGraph, pool: Tensor, bias_pool: Tensor, gates: int, batch: int
    ) -> None:
        self.kernels, (embed, order, width, out) = graph.kernels, pool.shape
        nodes, hidden = graph.embeddings.shape[0], out // gates
        by_gate, rows = (gates, hidden), [width - hidden, hidden]
        self.bias = graph.pool(bias_pool).draw().unflatten(1, by_gate).movedim(1, 0)[:, :, None]
        self.products = None
        is_large = 12 * nodes * order * width * hidden > CACHED_WEIGHTS
        if batch == 1 and embed <= 16 and nodes > 2 * embed and is_large:
            # A single sample would only wait for each node's weights. It is quicker to multiply it
            # with the whole pool, which stays in cache, and to mix the results.
            self.products = self.kernels.scratch(nodes, 1, embed, out)
            self.mixing = graph.embeddings[:, None], self.products.view(nodes, embed, *by_gate)
            self.weights = pool.split(rows, dim=2)
        else:
            weights = graph.pool(pool).draw(operand_row_length=hidden)
            self.weights = weights.unflatten(3, by_gate).split(rows, dim=2)

    def __call__(self, supports: list[Tensor], epilogue: Epilogue) -> None:
        """`supports` are those of the input and, unless it is zero, the state."""
        terms, contract = list(zip(supports, self.weights, strict=False)), self.kernels.contract
        if self.products is None:
            contract("knbc,nkcpf->pnbf", terms, epilogue, addend=self.bias)
        else:
            contract("knbc,dkcq->nbdq", terms, self.products)
            contract("nbd,ndpf->pnbf", [self.mixing], epilogue, addend=self.bias)


class _Layer:
    def __init__(self, graph: AdaptiveGraph, problem: Problem, index: int, tape: LayerTape) -> None:
        self.graph, self.tape, self.first = graph, tape, problem.first_recurrent_step
        pools, self.float32_state = problem.layers[index], None
        if tape.states.dtype is not torch.float32:
            # The recurrence runs on a float32 copy, so that rounding to planes does not accumulate.
            self.float32_state = graph.kernels.scratch(*tape.gates.shape[2:])
            if problem.initial_state is None:
                self.float32_state.zero_()
            else:
                self.float32_state.copy_(problem.initial_state[index].transpose(0, 1))
        batch = tape.gates.shape[3]
        self.gates = _Convolution(graph, pools.gate_weight_pool, pools.gate_bias_pool, 2, batch)
        self.update = _Convolution(
            graph, pools.update_weight_pool, pools.update_bias_pool, 1, batch
        )

    def supports_before(self, t: int) -> Tensor:
        states = self.tape.states
        return states[(t - self.first) % states.shape[0]]

    def step(self, t: int, inputs: Tensor) -> Tensor:
        """From the supports of this step's input, the new state's. Only their slot 0 is filled."""
        tape, weighted = self.tape, self.graph.weighted
        gates, new_supports = tape.gates[t % tape.gates.shape[0]], self.supports_before(t + 1)
        for_gates = for_update = [weighted(inputs)]
        is_recurrent = t >= self.first
        state: Tensor | None
        epilogue: type[Update | UpdateInPlace] = Update
        if is_recurrent:
            supports = self.supports_before(t)
            gated = tape.gated[(t - self.first) % tape.gated.shape[0]]
            state = supports[0]
            for_gates, for_update = ([*for_gates, weighted(signal)] for signal in (supports, gated))
        else:
            # Nothing reads reset ⊙ 0, so it goes where the new state will overwrite it.
            state, gated = None, new_supports
        if self.float32_state is not None:
            state, epilogue = self.float32_state, UpdateInPlace
        elif state is None:
            state = gates.new_zeros(gates.shape[-1])

        self.gates(for_gates, Gates(state, gates[:CANDIDATE], gated[0]))
        if is_recurrent:
            self.graph.expand(gated)
        self.update(for_update, epilogue(state, gates[KEEP], gates[CANDIDATE], new_supports[0]))
        return new_supports

    def get_state(self, step_count: int) -> Tensor:
        """Return the current state [N, B, H], after `step_count` steps."""
        if self.float32_state is None:
            return self.supports_before(step_count)[0]
        return self.float32_state


def _runs_by_layer(problem: Problem) -> bool:
    """Whether the weights outweigh a layer's states, so that only one layer's should be live."""
    batch, steps, nodes, _ = problem.x.shape
    weights = 6 * problem.order * problem.hidden  # for each value of a node's state
    is_large = 4 * nodes * problem.hidden * weights > CACHED_WEIGHTS
    return is_large and steps * batch * support_slots(problem.order) <= weights // 4


def shapes_without_backward(problem: Problem) -> Shapes:
    """Of a tape that holds a single step, apart from the states that a layer above waits for."""
    supports_of_x, *whole = Tape.shapes(problem, len(problem.x))
    shapes = [(1, *shape[1:]) for shape in whole]
    if _runs_by_layer(problem):
        shapes[:-3:3] = whole[:-3:3]
    return [supports_of_x, *shapes]


def scan_forward(
    graph: AdaptiveGraph, problem: Problem, tape: Tape, sequence: Tensor | None = None
) -> list[Tensor]:
    """Fills the tape and `sequence` [B, T, N, H], and returns each layer's last state [N, B, H]."""
    steps, top = problem.x.shape[1], len(problem.layers) - 1
    graph.kernels.add(tape.inputs[0], problem.x.permute(2, 1, 0, 3), to_zero=True)
    graph.expand(tape.inputs.flatten(2, 3))
    if problem.initial_state is not None:
        for layer_tape, state in zip(tape.layers, problem.initial_state, strict=True):
            graph.kernels.add(layer_tape.states[0, 0], state.transpose(0, 1), to_zero=True)
            graph.expand(layer_tape.states[0])
    by_step = None if sequence is None else sequence.permute(1, 2, 0, 3)

    def run(indices: range) -> list[Tensor]:
        layers = [_Layer(graph, problem, i, tape.layers[i]) for i in indices]
        below = tape.inputs_of(indices[0])

        def step(t: int) -> None:
            supports = below[t]
            for index, layer in zip(indices, layers, strict=True):
                # A state's supports serve both its own next step and the layer above.
                supports = layer.step(t, supports)
                if t < steps - 1 or index < top:
                    graph.expand(supports)
            if by_step is not None and top in indices:
                graph.kernels.add(by_step[t], layer.get_state(t + 1), to_zero=True)

        if steps > 1:
            step(0)
        graph.repeat(step, range(1, steps - 1))
        step(steps - 1)
        if top in indices:
            # Nothing reads these, but an op's outputs hold no stale memory.
            layers[-1].supports_before(steps)[1:].zero_()
        return [layer.get_state(steps) for layer in layers]

    # With a whole tape, a GPU runs one layer at a time, so that its weights stay in L2.
    is_whole_tape = len(tape.layers[0].gates) == steps
    size = (
        1 if _runs_by_layer(problem) or (graph.adjacency.is_planes and is_whole_tape) else top + 1
    )
    return [state for i in range(0, top + 1, size) for state in run(range(i, i + size))]
