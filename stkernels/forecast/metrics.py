"""Scores. They are sums over labels, so the batch size cannot change them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .windows import Windows

MASKING_RULE = (
    "Missing labels are left out of every score. Zeros count, unless --missing names them, but "
    "MAPE leaves out zeros and series that change sign. "
    "nRMSE and sMSE are in each series' training deviation and variance, and leave out "
    "series that are constant or empty in training."
)
TITLES = {
    "mae": "MAE",
    "rmse": "RMSE",
    "mape": "MAPE %",
    "normalized_rmse": "nRMSE",
    "standardized_mse": "sMSE",
}

Scores = dict[str, float | None]  # a score without any label to cover is None
COUNT, ABSOLUTE, SQUARED = range(3)  # indices on the last axis of `sum_errors`


@torch.no_grad()
def sum_errors(
    forecast: Callable[[Tensor], Tensor],
    windows: Windows,
    origins: range,
    batch_size: int,
    std: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Return [horizon, variables, 7], in the order in which `compute_scores` unpacks them.

    `forecast` maps origins to real units. `std` is [targets, outputs], and NaN where undefined.
    """
    sums = windows.mean.new_zeros(8, windows.horizon, *windows.mean.shape)
    unit = sums.new_tensor(std).expand_as(windows.mean)
    for batch in windows.batches(origins, batch_size):
        labels = windows.ahead(windows.raw, batch)
        is_present = ~labels.isnan()
        error = (forecast(batch) - labels).abs().where(is_present, 0)
        has_unit = is_present & ~unit.isnan()
        standardized = (error / unit).square().where(has_unit, 0)
        relative = (error / labels.abs()).where(is_present & (labels != 0), 0)
        terms = is_present, error, error.square(), has_unit, standardized, relative
        terms_and_signs = *terms, labels > 0, labels < 0
        sums += torch.stack([term.sum(dim=0, dtype=sums.dtype) for term in terms_and_signs])
    *totals, relative_sum, positive_count, negative_count = sums.flatten(2).cpu().numpy()
    has_one_sign = ~(positive_count.any(axis=0) & negative_count.any(axis=0))
    mape_sums = (positive_count + negative_count) * has_one_sign, relative_sum * has_one_sign
    return np.stack([*totals, *mape_sums], axis=2)


def compute_scores(sums: np.ndarray) -> Scores:
    count, absolute, squared, standardized_count, standardized, mape_count, relative = sums.tolist()
    if not count:
        return dict.fromkeys(TITLES)
    standardized_mse = standardized / standardized_count if standardized_count else None
    return {
        "mae": absolute / count,
        "rmse": (squared / count) ** 0.5,
        "mape": 100 * relative / mape_count if mape_count else None,
        "normalized_rmse": standardized_mse and standardized_mse**0.5,
        "standardized_mse": standardized_mse,
    }


def summarize(sums: dict[str, np.ndarray], variables: list[str]) -> dict[str, Any]:
    """What metrics.json holds, from the sums of each forecast."""
    tests = {name: part for name, part in sums.items() if name.startswith("test")}
    return {name: compute_scores(part.sum(axis=(0, 1))) for name, part in sums.items()} | {
        "by_step": {
            name: list(map(compute_scores, part.sum(axis=1))) for name, part in tests.items()
        },
        "by_horizon": {
            name: list(map(compute_scores, part.sum(axis=1).cumsum(axis=0)))
            for name, part in tests.items()
        },
        "by_variable": {
            name: dict(zip(variables, map(compute_scores, part.sum(axis=0)), strict=True))
            for name, part in tests.items()
        },
        "masking": MASKING_RULE,
    }
