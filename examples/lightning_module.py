"""Trains AGCRN with Lightning. For a model of your own, call `stkernels.accelerate` on it."""

import pytorch_lightning as lightning
import torch
from torch.utils.data import DataLoader

from stkernels.models import AGCRN


class Forecast(lightning.LightningModule):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.network = AGCRN(nodes, hidden_dim=16)

    def training_step(self, windows: torch.Tensor) -> torch.Tensor:
        history, future = windows.split(12, dim=1)
        loss = (self.network(history) - future).abs().mean()
        self.log("mae", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


waves = (torch.arange(500)[:, None, None] / 8 + torch.arange(10)[:, None]).sin()  # [T, N, 1]
windows = waves.unfold(0, 24, 1).movedim(3, 1)
trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(Forecast(nodes=10), DataLoader(windows, batch_size=32, shuffle=True))
print(f"The last batch's MAE is {trainer.callback_metrics['mae']:.3f}")
