"""AGCRN's layers, with the keys and the order of call arguments of its authors' code."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ._sizes import require_positive


class AdaptiveGraphConv(nn.Module):
    """`ops.adaptive_graph_conv` with its pools: x [..., N, in] and E [N, D] give [..., N, out]."""

    def __init__(
        self, in_channels: int, out_channels: int, cheb_k: int = 2, embed_dim: int = 10
    ) -> None:
        super().__init__()
        require_positive(
            in_channels=in_channels, out_channels=out_channels, cheb_k=cheb_k, embed_dim=embed_dim
        )
        self.weights_pool = nn.Parameter(torch.empty(embed_dim, cheb_k, in_channels, out_channels))
        self.bias_pool = nn.Parameter(torch.empty(embed_dim, out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # For embeddings of squared length 2, as models.AGCRN's are, the output keeps its variance.
        _, cheb_k, in_channels, _ = self.weights_pool.shape
        nn.init.normal_(self.weights_pool, std=(2 * cheb_k * in_channels) ** -0.5)
        nn.init.zeros_(self.bias_pool)

    def forward(self, x: Tensor, embeddings: Tensor) -> Tensor:
        return ops.adaptive_graph_conv(x, embeddings, self.weights_pool, self.bias_pool)

    def extra_repr(self) -> str:
        embed_dim, cheb_k, in_channels, out_channels = self.weights_pool.shape
        return f"{in_channels}, {out_channels}, cheb_k={cheb_k}, embed_dim={embed_dim}"


class AGCRNCell(nn.Module):
    """One step of one layer. `AGCRNEncoder` is faster than a loop over this."""

    def __init__(
        self, input_dim: int, hidden_dim: int, cheb_k: int = 2, embed_dim: int = 10
    ) -> None:
        super().__init__()
        require_positive(input_dim=input_dim, hidden_dim=hidden_dim)
        self.gate = AdaptiveGraphConv(input_dim + hidden_dim, 2 * hidden_dim, cheb_k, embed_dim)
        self.update = AdaptiveGraphConv(input_dim + hidden_dim, hidden_dim, cheb_k, embed_dim)

    def pools(self) -> ops.AGCRNLayer:
        gate, update = self.gate, self.update
        return ops.AGCRNLayer(
            gate.weights_pool, gate.bias_pool, update.weights_pool, update.bias_pool
        )

    def forward(self, x: Tensor, state: Tensor | None, embeddings: Tensor) -> Tensor:
        """x: [..., N, C]; state: [..., N, H], or None for zeros. Returns the new state."""
        initial_state = None if state is None else state[None]
        _, states = ops.agcrn_scan(
            x.unsqueeze(-3), embeddings, [self.pools()], initial_state, return_sequence=False
        )
        return states.squeeze(0)


class AGCRNEncoder(nn.Module):
    """Stacked `AGCRNCell`s over all steps, as one `ops.agcrn_scan`."""

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        cheb_k: int = 2,
        embed_dim: int = 10,
        num_layers: int = 1,
    ) -> None:
        super().__init__()
        require_positive(num_layers=num_layers)
        widths = [input_dim] + [hidden_dim] * (num_layers - 1)
        self.dcrnn_cells = nn.ModuleList(
            AGCRNCell(width, hidden_dim, cheb_k, embed_dim) for width in widths
        )

    def forward(
        self,
        x: Tensor,
        state: Tensor | Sequence[Tensor] | None,
        embeddings: Tensor,
        *,
        return_sequence: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """x: [..., T, N, C]; state: [..., N, H] for each layer, or None for zeros.

        Returns the top layer's states [..., T, N, H] and the last states [L, ..., N, H].
        """
        if state is not None and not isinstance(state, Tensor):
            state = torch.stack(list(state))
        layers = [cell.pools() for cell in self.dcrnn_cells]  # type: ignore[operator]
        return ops.agcrn_scan(x, embeddings, layers, state, return_sequence=return_sequence)
