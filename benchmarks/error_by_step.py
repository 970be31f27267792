"""`python -m benchmarks.error_by_step PERIOD RUN...` prints each run's test MAE by horizon step.

The runs must share their data, split and horizon. Every row covers the same labels: those of the
windows that the run with the longest history has. PERIOD is the number of steps in a day.
"""

import sys

import torch
from torch import Tensor

from stkernels.forecast import Forecaster


@torch.no_grad()
def forecasts(period: int, runs: list[str]) -> tuple[dict[str, Tensor], Tensor]:
    """By name [windows, horizon, N, 1], and the labels."""
    forecasters = {run: Forecaster.load(run, device="cpu") for run in runs}
    longest = max(forecasters.values(), key=lambda forecaster: forecaster.options.history)
    series = longest.fitted.read_own_data({})
    origins, found = torch.tensor(longest.scored_origins(series)["test"]), {}
    for run, forecaster in forecasters.items():
        windows, network = (
            forecaster.fitted.windows(series, origins.device),
            forecaster.fitted.network,
        )
        found[run] = windows.in_real_units(
            torch.cat([windows.run(network, b) for b in origins.split(64)])
        )
    found["last value"] = windows.repeat_period(1, origins)
    training = windows.raw[: len(longest.spans(series)["train"])]
    profile = torch.stack([training[phase::period].nanmean(dim=0) for phase in range(period)])
    found["time-of-day average"] = profile[(origins[:, None] + windows.future) % period]
    return found, windows.ahead(windows.raw, origins)


if __name__ == "__main__":
    found, labels = forecasts(int(sys.argv[1]), sys.argv[2:])
    horizon = labels.shape[1]
    steps = [step for step in (1, 3, 6, *range(12, horizon, 12)) if step < horizon] + [horizon]
    print("| MAE at step", *steps, "Mean |", sep=" | ")
    print("|---" * (len(steps) + 2) + "|")
    for name, forecast in found.items():
        errors = (forecast - labels).abs()
        cells = [errors[:, step - 1].nanmean() for step in steps] + [errors.nanmean()]
        print(f"| {name} |", " | ".join(f"{cell:.2f}" for cell in cells), "|")
