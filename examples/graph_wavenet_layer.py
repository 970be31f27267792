"""Graph WaveNet's diffusion over a learned graph, which has two embeddings and applies Aᵀ."""

import torch
from torch import nn

from stkernels import ops


class AdaptiveDiffusion(nn.Module):
    """[..., N, C] -> [..., N, C]."""

    def __init__(self, nodes: int, channels: int, hops: int = 2) -> None:
        super().__init__()
        self.sources = nn.Parameter(torch.randn(nodes, 10) / 3)
        self.targets = nn.Parameter(torch.randn(nodes, 10) / 3)
        self.hops, self.mix = hops, nn.Linear((hops + 1) * channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        terms = [x]
        for _ in range(self.hops):
            terms.append(
                ops.adaptive_propagate(terms[-1], self.sources, self.targets, transpose=True)
            )
        return self.mix(torch.cat(terms, dim=-1))


layer, x = AdaptiveDiffusion(nodes=207, channels=32, hops=1), torch.randn(4, 12, 207, 32)
adjacency = (layer.sources @ layer.targets.T).relu().softmax(dim=1)
torch.testing.assert_close(layer(x), layer.mix(torch.cat([x, adjacency.T @ x], dim=-1)))
