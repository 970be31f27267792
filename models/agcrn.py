"""The adaptive graph convolutional recurrent network (Bai et al., NeurIPS 2020)."""

import torch
from torch import Tensor, nn

from stkernels.nn import AGCRNEncoder
from stkernels.nn._sizes import require_positive


class AGCRN(nn.Module):
    """[..., T, N, input_dim] -> [..., horizon, N, output_dim], with the authors' `state_dict`.

    `xavier` gives the authors' initial values.
    """

    def __init__(
        self,
        num_nodes: int,
        input_dim: int = 1,
        output_dim: int = 1,
        horizon: int = 12,
        hidden_dim: int = 64,
        num_layers: int = 2,
        embed_dim: int = 10,
        cheb_k: int = 2,
        xavier: bool = False,
    ) -> None:
        super().__init__()
        require_positive(num_nodes=num_nodes, output_dim=output_dim, horizon=horizon)
        self.horizon, self.output_dim, self.xavier = horizon, output_dim, xavier
        self.encoder = AGCRNEncoder(input_dim, hidden_dim, cheb_k, embed_dim, num_layers)
        self.node_embeddings = nn.Parameter(torch.empty(num_nodes, embed_dim))
        self.end_conv = nn.Conv2d(1, horizon * output_dim, kernel_size=(1, hidden_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.xavier:
            for weight in self.parameters():
                (nn.init.xavier_uniform_ if weight.dim() > 1 else nn.init.uniform_)(weight)
            return
        # With a first coordinate of 1, all nodes start from shared weights and learn them together.
        # Xavier's rule, which the authors use, starts the weights near 0, and trains more slowly.
        nn.init.normal_(self.node_embeddings, std=self.node_embeddings.shape[1] ** -0.5)
        nn.init.ones_(self.node_embeddings[:, 0])

    @torch.no_grad()
    def learned_graph(self) -> Tensor:
        """A = softmax(ReLU(E Eᵀ)), as [N, N]. The row receives."""
        return (self.node_embeddings @ self.node_embeddings.T).relu_().softmax(dim=1)

    def muon_parameters(self) -> list[Tensor]:
        return [pool for name, pool in self.named_parameters() if name.endswith("weights_pool")]

    def forward(self, x: Tensor) -> Tensor:
        _, states = self.encoder(x, None, self.node_embeddings, return_sequence=False)
        # The convolution spans the whole state, so it is a linear map.
        out = nn.functional.linear(states[-1], self.end_conv.weight.flatten(1), self.end_conv.bias)
        return out.unflatten(-1, (self.horizon, self.output_dim)).transpose(-3, -2).contiguous()
