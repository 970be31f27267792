"""The layers of tsl (torch-spatiotemporal). Its supports are ordered [A x, x]."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ..errors import VerificationError
from . import agcrn, pyg
from .base import Example, ExampleSizes, Randn, has_weight

_GATES = ("forget_gate", "update_gate", "candidate_gate")  # reset gate, update gate and candidate


def _is_convolution(layer: Any) -> bool:
    has_bias = has_weight(layer, "b") or getattr(layer, "b", False) is None
    return has_weight(layer, "weight") and has_bias and hasattr(layer, "num_nodes")


def _convert_pools(cell: Any) -> ops.AGCRNLayer:
    gates = [getattr(cell, name) for name in _GATES]
    weights = [gate.weight.flip(1) for gate in gates]
    biases = [torch.zeros_like(g.weight[:, 0, 0]) if g.b is None else g.b for g in gates]
    return ops.AGCRNLayer(
        torch.cat(weights[:2], 3), torch.cat(biases[:2], 1), weights[2], biases[2]
    )


class ConvolutionAdapter(agcrn.AdaptiveGraphAdapter):
    name = "tsl's adaptive convolution"

    def matches(self, layer: Any) -> bool:
        return _is_convolution(layer)

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        return [Example(*agcrn.create_convolution_inputs(layer.weight, sizes, randn))]

    def run(self, layer: Any, x: Tensor, e: Tensor, adj: None = None) -> Tensor:
        return ops.adaptive_graph_conv(x, e, layer.weight.flip(1), layer.b)


class CellAdapter(agcrn.RecurrentAdapter):
    name = "tsl's AGCRN cell"

    def matches(self, layer: Any) -> bool:
        return all(_is_convolution(getattr(layer, name, None)) for name in _GATES)

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        x, state, embeddings = agcrn.create_cell_inputs(layer.candidate_gate.weight, sizes, randn)
        return [Example(x, state, embeddings), Example(x, state, e=embeddings)]

    def run(self, layer: Any, x: Tensor, h: Tensor, e: Tensor, adj: None = None) -> Tensor:
        return agcrn.run_step(x, e, _convert_pools(layer), h)


class EncoderAdapter(agcrn.RecurrentAdapter):
    name = "tsl's AGCRN encoder"
    per_node_weights = ("emb",)

    def matches(self, layer: Any) -> bool:
        cells = getattr(layer, "cells", None)
        has_cells = isinstance(cells, nn.ModuleList) and all(map(CellAdapter().matches, cells))
        return has_cells and has_weight(getattr(layer, "node_emb", None), "emb")

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        pool, layer_count = layer.cells[0].candidate_gate.weight, len(layer.cells)
        x, states, _ = agcrn.create_encoder_inputs(pool, layer_count, sizes, randn)
        examples = [Example(x), Example(x, list(states))]
        return [*examples, Example(x, states[0])] if layer_count == 1 else examples

    def run(self, layer: Any, x: Tensor, h: Any = None) -> Any:
        embeddings, pools = layer.node_emb(), [_convert_pools(cell) for cell in layer.cells]
        dtype = x.dtype if h is None else None  # of the zeros that the layer starts from
        h, only_last = h if h is None or isinstance(h, list) else [h], layer.return_only_last_state
        if layer.cat_states_layers and not only_last:
            sequences = [x]
            states: list[Tensor] = []
            for index, layer_pools in enumerate(pools):
                initial = h and h[index : index + 1]
                sequence, last = agcrn.run_scan(sequences[-1], embeddings, [layer_pools], initial)
                sequences, states = [*sequences, sequence], states + last
            out = torch.cat(sequences[1:], dim=-1)
        else:
            out, states = agcrn.run_scan(x, embeddings, pools, h, return_sequence=not only_last)
        if only_last:
            return (torch.cat(states, dim=-1) if layer.cat_states_layers else states[-1]).to(dtype)
        return out.to(dtype), [state.to(dtype) for state in states]


class GATConvAdapter(pyg.EdgeListAdapter):
    name = "tsl's GATConv"

    def matches(self, layer: Any) -> bool:
        return pyg.has_shared_projection(layer) and hasattr(layer, "head_channels")

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        if layer.node_dim != -2:
            raise VerificationError(f"its node axis is {layer.node_dim}, not -2")
        return super().create_examples(layer, sizes, randn)

    def get_batch_shapes(self, sizes: ExampleSizes) -> list[tuple[int, ...]]:
        return [(sizes.batch_size,), (sizes.batch_size, sizes.step_count), ()]

    def run(
        self,
        layer: Any,
        x: Tensor,
        edge_index: Tensor,
        edge_attr: None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, None]:
        return pyg.run_on_edges(layer, x, edge_index), None
