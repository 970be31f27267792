"""The naive baselines, and the choice between them and the network for each variable."""

from functools import partial

import numpy as np

from . import metrics
from .options import Options
from .windows import Windows

NETWORK, LAST_VALUE, SEASONAL = "network", "last_value", "seasonal"
TITLES = {LAST_VALUE: "the last value", SEASONAL: "the seasonal baseline"}
TIE_TOLERANCE = 1e-4  # relative; the network's loss is computed in float32

# The validation loss of each variable in real units. None if the variable has no label there.
VariableLosses = list[float | None]


def get_periods(season: int | None, first_origin: int) -> dict[str, int]:
    """Return the period of each baseline that `first_origin` preceding rows are enough for."""
    return {LAST_VALUE: 1} | ({SEASONAL: season} if season and season <= first_origin else {})


def compute_losses(
    windows: Windows, origins: range, season: int | None, options: Options
) -> dict[str, VariableLosses]:
    losses = {}
    for name, period in get_periods(season, origins.start).items():
        forecast = partial(windows.repeat_period, period)
        sums = metrics.sum_errors(forecast, windows, origins, options.batch_size).sum(axis=0)
        totals = sums[:, metrics.SQUARED if options.loss == "mse" else metrics.ABSOLUTE]
        losses[name] = divide_by_counts(totals, sums[:, metrics.COUNT])
    return losses


def divide_by_counts(totals: np.ndarray, counts: np.ndarray) -> VariableLosses:
    pairs = zip(totals.tolist(), counts.tolist(), strict=True)
    return [total / count if count else None for total, count in pairs]


def select_methods(
    losses: dict[str, VariableLosses], weights: np.ndarray, is_masked: np.ndarray
) -> list[str]:
    """Return the key of `losses` with the lowest loss for each variable. The network wins ties.

    A variable without losses gets the network or, if it `is_masked`, the last value. The seasonal
    baseline is a candidate only if it beats the network overall, with the variables' `weights`:
    its wins on single variables rarely hold on later rows.
    """
    if SEASONAL in losses:
        seasonal, network = (np.array(losses[name], float) for name in (SEASONAL, NETWORK))
        if np.nansum(weights * (seasonal - network)) >= 0:
            losses = {name: row for name, row in losses.items() if name != SEASONAL}
    methods = []
    for index, method in enumerate(np.where(is_masked, LAST_VALUE, NETWORK).tolist()):
        candidates = {name: row[index] for name, row in losses.items()}
        lowest = candidates.get(method)
        for name, loss in candidates.items():
            if lowest is not None and loss is not None and loss < (1 - TIE_TOLERANCE) * lowest:
                method, lowest = name, loss
        methods.append(method)
    return methods
