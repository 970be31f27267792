"""`python -m benchmarks.scale [CASE...]`: time and peak memory at the largest sizes."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import stkernels
from stkernels import ops
from stkernels.models import AGCRN

from . import machine, stand_ins
from .machine import DEVICE

Work = Callable[[], object]


class Foreign(nn.Module):
    """A network around the authors' kind of encoder, which returns all steps."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(torch.randn(nodes, 10) / 10**0.5)
        self.encoder, self.head = stand_ins.Encoder(1, 64, 2, 2, 10), nn.Linear(64, 12)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        states = torch.zeros(2, len(x), x.shape[2], 64)
        return self.head(self.encoder(x, states, self.embeddings)[0][:, -1])


def training_step(make: Callable[[int], nn.Module], nodes: int = 8600, batch: int = 64) -> Work:
    model, x = make(nodes).to(DEVICE), torch.randn(batch, 12, nodes, 1, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        model(x).abs().mean().backward()
        optimizer.step()

    return step


def propagation(nodes: int) -> Work:
    x, embeddings = (
        torch.randn(nodes, size, device=DEVICE, requires_grad=True) for size in (32, 10)
    )
    return lambda: ops.adaptive_propagate(x, embeddings).square().sum().backward()


def reading(folder: Path, rows: int) -> Work:
    """A CSV file as wide as PEMS08, up to the windows that a model takes."""
    import pandas as pd

    from stkernels.forecast import Forecaster

    times = pd.date_range("2016-07-01", periods=rows, freq="5min")
    values = np.random.default_rng(0).poisson(200, (rows, 170))
    pd.DataFrame(values, times).add_prefix("s").to_csv(path := folder / "data.csv")
    forecaster = Forecaster(epochs=1, model_options={"hidden_dim": 1})
    fitted = forecaster.fit(pd.read_csv(path, index_col=0, nrows=200)).fitted
    return lambda: fitted.windows(fitted.read_data(path, {}), DEVICE)


def epoch(folder: Path) -> Work:
    """Of PEMS08's size, saved to a run. It prints the share that is outside the model."""
    from stkernels.forecast import Forecaster

    marks, inside = [], [0.0]

    def start(*_: object) -> None:
        marks.append(time.perf_counter())

    def stop(*_: object) -> None:
        inside[0] += time.perf_counter() - marks.pop()

    def watch(fitted: Any, series: object) -> None:
        fitted.network.register_forward_pre_hook(start)
        fitted.network.register_forward_hook(stop)
        start()

    def timed_backward(
        *arguments: Any, backward: Any = torch.autograd.backward, **options: Any
    ) -> None:
        start()
        backward(*arguments, **options)
        stop()

    def finish(_: object) -> None:
        print(f"outside the model: {1 - inside[0] / (time.perf_counter() - marks.pop()):.1%}")

    def run() -> None:
        values = np.random.default_rng(0).poisson(200, (17_856, 170))
        with patch("torch.autograd.backward", timed_backward):
            how = {"start": "2016-07-01", "freq": "5min", "on_start": watch, "on_epoch": finish}
            Forecaster(epochs=1, device="cpu").fit(values, folder / "run", **how)

    return run


def main(folder: Path) -> None:
    cases: dict[str, Callable[[], Work]] = {
        "agcrn-8600": partial(training_step, AGCRN),
        "accelerated-8600": partial(training_step, lambda n: stkernels.accelerate(Foreign(n))),
        **{f"propagate-{n}": partial(propagation, n) for n in (25_000, 50_000, 100_000)},
        **{f"reading-{rows}": partial(reading, folder, rows) for rows in (17_856, 178_560)},
        "epoch": partial(epoch, folder),
    }
    for name, prepare in cases.items():
        if name.startswith(tuple(sys.argv[1:] or [""])):
            work, peak = prepare(), machine.watch_memory()
            print(
                f"{name}: {machine.seconds(work):.2f} s, {(peak() or 0) / 2**20:,.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
