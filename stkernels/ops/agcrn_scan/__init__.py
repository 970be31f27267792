"""All steps and layers of AGCRN's recurrence, as one op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import Arguments, merge_batch, split_batch
from .fused import AGCRNScan
from .reference import AGCRNLayer

__all__ = ["AGCRNLayer", "agcrn_scan"]

_op = AGCRNScan("agcrn_scan")


def agcrn_scan(
    x: Tensor,
    embeddings: Tensor,
    layers: Sequence[Sequence[Tensor]],
    initial_state: Tensor | None = None,
    *,
    return_sequence: bool = True,
    max_saved_bytes: int = 4 << 30,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs stacked GRU layers whose products are adaptive graph convolutions.

    x: [..., T, N, C]; embeddings: [N, D]; layers: L of `AGCRNLayer`, with one H and one K;
    initial_state: [L, ..., N, H], zeros by default.

    Returns the top layer's states [..., T, N, H] and every layer's last state [L, ..., N, H].
    Without `return_sequence` the former has no steps, which saves its memory and its gradient.
    When the backward pass would need more than `max_saved_bytes`, nothing is saved, and it
    recomputes the states for as many samples at a time as fit. `dtype` is that of the results,
    which under autocast are otherwise rounded to its type.
    """
    arguments = Arguments("agcrn_scan")
    arguments.check("x", x, "... T N C")
    arguments.check("embeddings", embeddings, "N D")
    arguments.require(x.shape[-3] > 0, "x must have at least one step")
    arguments.require(len(layers) > 0, "layers must not be empty")
    sizes = arguments.sizes
    for index, layer in enumerate(layers):
        name, width = f"layers[{index}]", "2H" if index else "C+H"
        arguments.require(len(layer) == 4, f"{name} must be the four pools of an AGCRNLayer")
        arguments.check(f"{name}.update_bias_pool", layer[3], "D H")
        sizes["2H"], sizes["C+H"] = 2 * sizes["H"], sizes["C"] + sizes["H"]
        arguments.check(f"{name}.update_weight_pool", layer[2], f"D K {width} H")
        arguments.check(f"{name}.gate_weight_pool", layer[0], f"D K {width} 2H")
        arguments.check(f"{name}.gate_bias_pool", layer[1], "D 2H")
    arguments.require(sizes["K"] > 0, "the weight pools in layers must have K ≥ 1")

    inputs = [merge_batch(x, 3), embeddings, *(pool for layer in layers for pool in layer)]
    state_shape = (len(layers), *x.shape[:-3], sizes["N"], sizes["H"])
    if initial_state is not None:
        arguments.check("initial_state", initial_state, "... N H")
        if initial_state.shape != state_shape:
            raise ValueError(
                f"agcrn_scan: initial_state must have shape {list(state_shape)}, "
                f"not {list(initial_state.shape)}"
            )
        inputs.append(initial_state.reshape(len(layers), inputs[0].shape[0], *state_shape[-2:]))
    sequence, last_states = _op(inputs, [int(return_sequence), max_saved_bytes], dtype)
    return split_batch(sequence, x, 3), split_batch(last_states, x, 3, axis=1)
