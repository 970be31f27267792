"""Speeds up an AGCRN that is written as its authors wrote theirs, and keeps its checkpoint."""

import io

import torch
from torch import nn

import stkernels


class Convolution(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.weights_pool = nn.Parameter(0.05 * torch.randn(10, 2, width, out))
        self.bias_pool = nn.Parameter(torch.zeros(10, out))

    def forward(self, x: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        near = (embeddings @ embeddings.T).relu().softmax(dim=1) @ x
        weights = torch.einsum("nd,dkcf->nkcf", embeddings, self.weights_pool)
        mixed = torch.einsum("kbnc,nkcf->bnf", torch.stack([x, near]), weights)
        return mixed + embeddings @ self.bias_pool


class Cell(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = Convolution(width + hidden, 2 * hidden)
        self.update = Convolution(width + hidden, hidden)

    def forward(self, x: torch.Tensor, state: torch.Tensor, e: torch.Tensor) -> torch.Tensor:
        reset, keep = self.gate(torch.cat([x, state], 2), e).sigmoid().chunk(2, dim=2)
        return keep * state + (1 - keep) * self.update(torch.cat([x, reset * state], 2), e).tanh()


class Network(nn.Module):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.node_embeddings = nn.Parameter(torch.randn(nodes, 10) / 3)
        self.cell, self.head = Cell(1, 32), nn.Linear(32, 12)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = x.new_zeros(len(x), x.shape[2], 32)
        for step in x.unbind(1):
            state = self.cell(step, state, self.node_embeddings)
        return self.head(state)


trained, x = Network(nodes=50), torch.randn(8, 12, 50, 1)
torch.save(trained.state_dict(), checkpoint := io.BytesIO())

model = stkernels.accelerate(Network(nodes=50))  # the one line
model.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
torch.testing.assert_close(model(x), trained(x))
trained.load_state_dict(model.state_dict())  # and back again
