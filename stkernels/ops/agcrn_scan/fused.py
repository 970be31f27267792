from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels import Kernels
from .._fused_op import FusedOp, Options, Shapes, Tensors
from ..adaptive_graph_conv.adaptive_graph import AdaptiveGraph, AdaptiveGraphGradient
from . import reference
from .backward import scan_backward
from .forward import scan_forward, shapes_without_backward
from .tape import Problem, Tape


class AGCRNScan(FusedOp):
    """Inputs: x [B, T, N, C], embeddings, four pools per layer, perhaps a state [L, B, N, H].

    Options: return_sequence and max_saved_bytes.
    """

    result_count = 2

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        sequence, last_states = reference.agcrn_scan(*Problem.unpack(inputs))
        return [sequence if options[0] else sequence[:, :0], last_states]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        problem = Problem.unpack(inputs)
        batch, steps, nodes, _ = problem.x.shape
        return [
            (batch, steps if options[0] else 0, nodes, problem.hidden),
            (len(problem.layers), batch, nodes, problem.hidden),
        ]

    def saved_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        problem, batch = Problem.unpack(inputs), inputs[0].shape[0]
        fits = batch <= Tape.samples_within(problem, options[1])
        return Tape.shapes(problem, batch) if fits else []

    def get_saved_dtypes(
        self, inputs: Tensors, options: Options, plane_dtype: torch.dtype
    ) -> list[torch.dtype]:
        return Tape.get_dtypes(Problem.unpack(inputs), plane_dtype)

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        problem, (sequence, last_states) = Problem.unpack(inputs), results
        saved = saved or Tape.allocate(kernels, problem, shapes_without_backward(problem))
        graph = AdaptiveGraph(kernels, problem.embeddings, problem.order)
        states = scan_forward(graph, problem, Tape.unpack(saved), sequence if options[0] else None)
        for out, state in zip(last_states, states, strict=True):
            kernels.add(out, state.transpose(0, 1), to_zero=True)

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        problem, (grad_sequence, grad_last_states) = Problem.unpack(inputs), grads
        graph = AdaptiveGraph(kernels, problem.embeddings, problem.order)
        gradient = AdaptiveGraphGradient(graph)
        grad_x = kernels.empty(*problem.x.shape)
        grad_state = None if problem.initial_state is None else torch.empty_like(grad_last_states)

        def differentiate(part: slice) -> list[Tensor]:
            samples = problem.samples(part)
            shapes = Tape.shapes(samples, len(samples.x))
            tape = Tape.unpack(saved or Tape.allocate(kernels, samples, shapes))
            if not saved:
                scan_forward(graph, samples, tape)
            from_sequence = grad_sequence[part] if options[0] else None
            grad_x[part], grad_pools, grad_first_state = scan_backward(
                gradient, samples, tape, from_sequence, grad_last_states[:, part]
            )
            if grad_state is not None:
                grad_state[:, part] = grad_first_state
            return grad_pools

        # Samples are independent, so equal shares of them bound the memory.
        batch = len(problem.x)
        shares = max(1, -(-batch // Tape.samples_within(problem, options[1])))
        parts = [slice(batch * i // shares, batch * (i + 1) // shares) for i in range(shares)]
        grad_pools = differentiate(parts[0])
        for part in parts[1:]:
            for total, grad in zip(grad_pools, differentiate(part), strict=True):
                kernels.add(total, grad)
        optional = [] if grad_state is None else [grad_state]
        return [grad_x, gradient.embeddings(), *grad_pools, *optional]
