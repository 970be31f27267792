"""Speeds up a PyG model, which trains as before."""

import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GAT

import stkernels

roads = torch.randint(50, (2, 200))
batch = Batch.from_data_list([Data(x=torch.randn(50, 12), edge_index=roads) for _ in range(32)])
target = batch.x.mean(dim=1, keepdim=True)

model = GAT(12, 64, num_layers=2, out_channels=1, heads=4)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
stkernels.accelerate(model)

losses = []
for _ in range(20):
    optimizer.zero_grad()
    loss = (model(batch.x, batch.edge_index) - target).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
