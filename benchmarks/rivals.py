"""AGCRN in plain PyTorch, two ways. Both read the parameters of a stkernels model with K = 2."""

import torch
from torch import Tensor

from stkernels.models import AGCRN


def _head(model: AGCRN, state: Tensor) -> Tensor:
    """[B, N, H] -> [B, horizon, N, out]."""
    out = torch.nn.functional.linear(state, model.end_conv.weight.flatten(1), model.end_conv.bias)
    return out.unflatten(2, (model.horizon, model.output_dim)).transpose(1, 2)


def per_step(model: AGCRN, x: Tensor) -> Tensor:
    """The form that was published: every convolution rebuilds A and the per-node weights."""
    embeddings = model.node_embeddings

    def convolve(signal: Tensor, weight_pool: Tensor, bias_pool: Tensor) -> Tensor:
        adjacency = torch.softmax(torch.relu(embeddings @ embeddings.T), dim=1)
        supports = torch.stack([torch.eye(len(adjacency), device=x.device), adjacency])
        weights = torch.einsum("nd,dkcf->nkcf", embeddings, weight_pool)
        propagated = torch.einsum("knm,bmc->bnkc", supports, signal)
        return torch.einsum("bnkc,nkcf->bnf", propagated, weights) + embeddings @ bias_pool

    steps = list(x.unbind(1))
    for cell in model.encoder.dcrnn_cells:
        pools = cell.pools()
        state = x.new_zeros(len(x), len(embeddings), pools.update_bias_pool.shape[1])
        for t, step in enumerate(steps):
            gates = convolve(torch.cat([step, state], dim=2), *pools[:2])
            reset, keep = torch.sigmoid(gates).chunk(2, dim=2)
            candidate = torch.tanh(convolve(torch.cat([step, reset * state], dim=2), *pools[2:]))
            steps[t] = state = keep * state + (1 - keep) * candidate
    return _head(model, state)


def hoisted(model: AGCRN, x: Tensor) -> Tensor:
    """A and the weights are made once, and activations are node-major so that none is permuted.

    Each A·h is computed once, for the next step and for the layer above.
    """
    embeddings = model.node_embeddings
    adjacency = torch.softmax(torch.relu(embeddings @ embeddings.T), dim=1)

    def propagate(signal: Tensor) -> Tensor:
        return (adjacency @ signal.flatten(1)).view_as(signal)

    if torch.is_autocast_enabled(x.device.type):  # so that the states are rounded only once
        x = x.to(torch.get_autocast_dtype(x.device.type))
    steps = [(step, propagate(step)) for step in x.permute(1, 2, 0, 3).contiguous()]
    for cell in model.encoder.dcrnn_cells:
        gate_weights, gate_bias, update_weights, update_bias = (
            (embeddings @ pool.flatten(1)).view(len(embeddings), -1, pool.shape[-1])
            for pool in cell.pools()
        )
        state = near_state = x.new_zeros(len(embeddings), len(x), update_bias.shape[2])
        for t, (step, near_step) in enumerate(steps):
            features = torch.cat([step, state, near_step, near_state], dim=2)
            reset, keep = (
                torch.baddbmm(gate_bias, features, gate_weights).sigmoid_().chunk(2, dim=2)
            )
            gated = reset * state
            features = torch.cat([step, gated, near_step, propagate(gated) if t else gated], dim=2)
            candidate = torch.baddbmm(update_bias, features, update_weights).tanh_()
            state = torch.lerp(candidate, state, keep)
            if t < len(steps) - 1 or cell is not model.encoder.dcrnn_cells[-1]:
                near_state = propagate(state)
            steps[t] = state, near_state
    return _head(model, state.transpose(0, 1))
