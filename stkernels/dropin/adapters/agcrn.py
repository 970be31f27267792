"""The AGCRN authors' layers, their copies in BasicTS, LibCity and LargeST, and the cell of
torch-geometric-temporal."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import backends, ops
from .base import Adapter, Example, ExampleSizes, Randn, has_weight


def run_scan(
    x: Tensor,
    embeddings: Tensor,
    layers: list[ops.AGCRNLayer],
    states: Tensor | Sequence[Tensor] | None,
    *,
    return_sequence: bool = True,
) -> tuple[Tensor, list[Tensor]]:
    """Return the sequence and each layer's last state, in the dtype that a loop of cells gives."""
    dtype, initial = layers[0].gate_weight_pool.dtype, None
    if states is not None:
        initial = states if isinstance(states, Tensor) else torch.stack(list(states))
        dtype = initial.dtype
        # The authors' code creates zeros on the CPU, which need be neither moved nor multiplied.
        is_readable = initial.is_cpu and not initial.requires_grad and not backends.is_observed()
        initial = None if is_readable and not initial.any() else initial
    sequence, last_states = ops.agcrn_scan(
        x.to(dtype),
        embeddings.to(dtype),
        layers,
        None if initial is None else initial.to(x.device),
        return_sequence=return_sequence,
        dtype=dtype,  # under autocast the loop's state keeps its own dtype
    )
    return sequence, [last_states[index] for index in range(len(layers))]


def run_step(x: Tensor, embeddings: Tensor, layer: ops.AGCRNLayer, state: Tensor | None) -> Tensor:
    states = None if state is None else state[None]
    return run_scan(x[:, None], embeddings, [layer], states, return_sequence=False)[1][0]


def _is_convolution(layer: Any) -> bool:
    return has_weight(layer, "weights_pool") and has_weight(layer, "bias_pool")


def _get_pools(gate: Any, update: Any) -> ops.AGCRNLayer:
    return ops.AGCRNLayer(gate.weights_pool, gate.bias_pool, update.weights_pool, update.bias_pool)


def create_convolution_inputs(
    pool: Tensor, sizes: ExampleSizes, randn: Randn
) -> tuple[Tensor, Tensor]:
    """Return x and the embeddings for a weight pool [D, K, C, F]."""
    embed_dim, _, width, _ = pool.shape
    embeddings = randn(sizes.node_count, embed_dim) / embed_dim**0.25
    return randn(sizes.batch_size, sizes.node_count, width), embeddings


def create_cell_inputs(
    update_pool: Tensor, sizes: ExampleSizes, randn: Randn
) -> tuple[Tensor, Tensor, Tensor]:
    """Return x, a state and the embeddings for a weight pool [D, K, C + H, H]."""
    features, embeddings = create_convolution_inputs(update_pool, sizes, randn)
    hidden_size = update_pool.shape[3]
    return features[..., :-hidden_size], features[..., -hidden_size:].tanh(), embeddings


def create_encoder_inputs(
    update_pool: Tensor, layer_count: int, sizes: ExampleSizes, randn: Randn
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a sequence, the states of all layers and the embeddings."""
    x, state, embeddings = create_cell_inputs(update_pool, sizes, randn)
    sequence = randn(sizes.batch_size, sizes.step_count, *x.shape[1:])
    return sequence, randn(layer_count, *state.shape).tanh(), embeddings


class AdaptiveGraphAdapter(Adapter):
    nonlinear_operations = frozenset({"relu", "softmax"})

    def find_excess_operation(
        self, call_counts: Counter[str], element_counts: Counter[str]
    ) -> str | None:
        # Each adjacency has one ReLU and one softmax. Each state element has two gates and a tanh.
        if element_counts["relu"] != element_counts["softmax"]:
            return "relu or softmax"
        return (
            "sigmoid or tanh" if element_counts["sigmoid"] != 2 * element_counts["tanh"] else None
        )


class RecurrentAdapter(AdaptiveGraphAdapter):
    nonlinear_operations = AdaptiveGraphAdapter.nonlinear_operations | {"sigmoid", "tanh"}
    is_recurrent = True


class ConvolutionAdapter(AdaptiveGraphAdapter):
    name = "AGCRN convolution"

    def matches(self, layer: Any) -> bool:
        return _is_convolution(layer)

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        return [Example(*create_convolution_inputs(layer.weights_pool, sizes, randn))]

    def run(self, layer: Any, x: Tensor, embeddings: Tensor) -> Tensor:
        return ops.adaptive_graph_conv(x, embeddings, layer.weights_pool, layer.bias_pool)


class CellAdapter(RecurrentAdapter):
    name = "AGCRN cell"

    def matches(self, layer: Any) -> bool:
        return all(_is_convolution(getattr(layer, name, None)) for name in ("gate", "update"))

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        return [Example(*create_cell_inputs(layer.update.weights_pool, sizes, randn))]

    def run(self, layer: Any, x: Tensor, state: Tensor, embeddings: Tensor) -> Tensor:
        return run_step(x, embeddings, _get_pools(layer.gate, layer.update), state)


class TemporalCellAdapter(RecurrentAdapter):
    name = "torch-geometric-temporal's AGCRN cell"

    def matches(self, layer: Any) -> bool:
        return all(_is_convolution(getattr(layer, name, None)) for name in ("_gate", "_update"))

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        x, state, embeddings = create_cell_inputs(layer._update.weights_pool, sizes, randn)
        return [Example(x, embeddings, state), Example(x, embeddings)]

    def run(self, layer: Any, x: Tensor, embeddings: Tensor, state: Tensor | None = None) -> Tensor:
        return run_step(x, embeddings, _get_pools(layer._gate, layer._update), state)


class EncoderAdapter(RecurrentAdapter):
    name = "AGCRN encoder"

    def matches(self, layer: Any) -> bool:
        cells = getattr(layer, "dcrnn_cells", None)
        has_cells = isinstance(cells, nn.ModuleList) and len(cells) > 0
        return has_cells and all(map(CellAdapter().matches, layer.dcrnn_cells))

    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        cells = layer.dcrnn_cells
        pool = cells[0].update.weights_pool
        x, states, embeddings = create_encoder_inputs(pool, len(cells), sizes, randn)
        return [Example(x, form, embeddings) for form in (states, list(states), tuple(states))]

    def run(self, layer: Any, x: Tensor, states: Any, embeddings: Tensor) -> Any:
        pools = [_get_pools(cell.gate, cell.update) for cell in layer.dcrnn_cells]
        return run_scan(x, embeddings, pools, states)
