"""Plain PyTorch layers with the structure and arithmetic of each family that `accelerate` knows.

They are for where the real packages are absent, or are not on PyPI.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, elu, leaky_relu


def _random(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / fan_in**0.5)


def _adjacency(embeddings: Tensor) -> Tensor:
    return (embeddings @ embeddings.T).relu().softmax(dim=1)


def _per_node(features: Tensor, embeddings: Tensor, pool: Tensor) -> Tensor:
    weights = torch.einsum("nd,dkcf->nkcf", embeddings, pool)
    return torch.einsum("bnkc,nkcf->bnf", features, weights)


class Convolution(nn.Module):
    def __init__(self, width: int, out: int, order: int = 2, embed: int = 10) -> None:
        super().__init__()
        self.weights_pool = _random(embed, order, width, out, fan_in=embed * order * width)
        self.bias_pool = _random(embed, out, fan_in=embed)

    def adjacency(self, embeddings: Tensor) -> Tensor:
        return _adjacency(embeddings)

    def forward(self, x: Tensor, node_embeddings: Tensor) -> Tensor:
        pool, a = self.weights_pool, self.adjacency(node_embeddings)
        supports = [torch.eye(len(a), device=a.device, dtype=a.dtype), a]
        while len(supports) < pool.shape[1]:
            supports.append(2 * a @ supports[-1] - supports[-2])
        features = torch.einsum("knm,bmc->bnkc", torch.stack(supports), x)
        return _per_node(features, node_embeddings, pool) + node_embeddings @ self.bias_pool


def _gru_step(gate: nn.Module, update: nn.Module, x: Tensor, state: Tensor, e: Tensor) -> Tensor:
    reset, keep = gate(torch.cat([x, state], 2), e).sigmoid().chunk(2, dim=2)
    return keep * state + (1 - keep) * update(torch.cat([x, reset * state], 2), e).tanh()


class Cell(nn.Module):
    def __init__(self, width: int, hidden: int, *sizes: int) -> None:
        super().__init__()
        self.gate, self.update = (Convolution(width + hidden, n * hidden, *sizes) for n in (2, 1))

    def forward(self, x: Tensor, state: Tensor, node_embeddings: Tensor) -> Tensor:
        return _gru_step(self.gate, self.update, x, state.to(x.device), node_embeddings)


class Encoder(nn.Module):
    def __init__(self, width: int, hidden: int, layers: int, *sizes: int) -> None:
        super().__init__()
        widths = [width] + [hidden] * (layers - 1)
        self.dcrnn_cells = nn.ModuleList(Cell(own, hidden, *sizes) for own in widths)

    def forward(
        self, x: Tensor, init_state: Tensor, node_embeddings: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        steps, last = list(x.unbind(1)), []
        for cell, state in zip(self.dcrnn_cells, init_state, strict=True):
            for t, step in enumerate(steps):
                steps[t] = state = cell(step, state, node_embeddings)
            last.append(state)
        return torch.stack(steps, dim=1), last


class TemporalCell(nn.Module):
    def __init__(self, width: int, hidden: int, *sizes: int) -> None:
        super().__init__()
        self._gate, self._update = (Convolution(width + hidden, n * hidden, *sizes) for n in (2, 1))
        self.hidden = hidden

    def forward(self, X: Tensor, E: Tensor, H: Tensor | None = None) -> Tensor:
        state = X.new_zeros(*X.shape[:2], self.hidden) if H is None else H
        return _gru_step(self._gate, self._update, X, state, E)


class TslConvolution(nn.Module):
    def __init__(self, width: int, out: int, embed: int, nodes: int) -> None:
        super().__init__()
        self.weight = _random(embed, 2, width, out, fan_in=2 * embed * width)
        self.b, self.num_nodes = _random(embed, out, fan_in=embed), nodes

    def forward(self, x: Tensor, e: Tensor, adj: Tensor | None = None) -> Tensor:
        near = (_adjacency(e) if adj is None else adj) @ x
        return _per_node(torch.stack([near, x], dim=2), e, self.weight) + e @ self.b


class TslCell(nn.Module):
    def __init__(self, width: int, hidden: int, embed: int, nodes: int) -> None:
        super().__init__()
        self.forget_gate, self.update_gate, self.candidate_gate = (
            TslConvolution(width + hidden, hidden, embed, nodes) for _ in range(3)
        )

    def forward(self, x: Tensor, h: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        both = torch.cat([x, h], 2)
        reset, keep = (
            g(both, *args, **kwargs).sigmoid() for g in (self.forget_gate, self.update_gate)
        )
        candidate = self.candidate_gate(torch.cat([x, reset * h], 2), *args, **kwargs).tanh()
        return keep * h + (1 - keep) * candidate


class _Embedding(nn.Module):
    def __init__(self, nodes: int, embed: int) -> None:
        super().__init__()
        self.emb = _random(nodes, embed, fan_in=embed)

    def forward(self) -> Tensor:
        return self.emb


class TslEncoder(nn.Module):
    cat_states_layers = return_only_last_state = False

    def __init__(self, width: int, hidden: int, layers: int, embed: int, nodes: int) -> None:
        super().__init__()
        widths, self.hidden = [width] + [hidden] * (layers - 1), hidden
        self.cells = nn.ModuleList(TslCell(own, hidden, embed, nodes) for own in widths)
        self.node_emb = _Embedding(nodes, embed)

    def forward(self, x: Tensor, h: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        e, outputs = self.node_emb(), []
        adjacency, zeros = _adjacency(e), x.new_zeros(len(x), len(e), self.hidden)
        states = list(h or [zeros] * len(self.cells))
        for signal in x.unbind(1):
            for index, cell in enumerate(self.cells):
                signal = states[index] = cell(signal, states[index], e=e, adj=adjacency)
            outputs.append(signal)
        return torch.stack(outputs, dim=1), states


class TslAttention(nn.Module):
    concat, add_self_loops, node_dim, negative_slope = True, True, -2, 0.2

    def __init__(self, width: int, channels: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.head_channels, self.dropout = heads, channels, dropout
        self.lin_src = self.lin_dst = nn.Linear(width, heads * channels, bias=False)
        self.att_src, self.att_dst = (_random(1, heads, channels, fan_in=channels) for _ in "sd")
        self.bias = _random(heads * channels, fan_in=1)

    def forward(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, None]:
        loops = torch.arange(x.shape[-2], device=x.device).expand(2, -1)
        senders, receivers = torch.cat([edge_index[:, edge_index[0] != edge_index[1]], loops], 1)
        values = self.lin_src(x).unflatten(-1, (self.heads, -1)).movedim(-3, 0)  # nodes first
        own, other = ((values * vector).sum(-1) for vector in (self.att_dst, self.att_src))
        scores = leaky_relu(own[receivers] + other[senders], self.negative_slope)

        def into_receivers(terms: Tensor, how: str) -> Tensor:
            index = receivers.view(-1, *[1] * (terms.dim() - 1)).expand_as(terms)
            zeros = terms.new_zeros(len(values), *terms.shape[1:])
            if how == "sum":
                return zeros.scatter_add(0, index, terms)
            return zeros.scatter_reduce(0, index, terms, how, include_self=False)

        weights = (scores - into_receivers(scores.detach(), "amax")[receivers]).exp()
        weights = weights / into_receivers(weights, "sum")[receivers]
        messages = dropout(weights, self.dropout, self.training)[..., None] * values[senders]
        return into_receivers(messages, "sum").movedim(0, -3).flatten(-2) + self.bias, None


class DenseAttention(nn.Module):
    """As in pyGAT."""

    def __init__(self, width: int, out: int, dropout: float = 0.0, concat: bool = True) -> None:
        super().__init__()
        self.W, self.a = _random(width, out, fan_in=width), _random(2 * out, 1, fan_in=out)
        self.leakyrelu, self.dropout, self.concat = nn.LeakyReLU(0.2), dropout, concat

    def weights(self, scores: Tensor) -> Tensor:
        return dropout(scores.softmax(dim=1), self.dropout, self.training)

    def forward(self, h: Tensor, adj: Tensor) -> Tensor:
        values = h @ self.W
        own, other = (values @ half for half in self.a.chunk(2))
        out = self.weights(torch.where(adj > 0, self.leakyrelu(own + other.T), -9e15)) @ values
        return elu(out) if self.concat else out
