"""Sentinel values: numbers that stand for a missing observation."""

import re
from collections.abc import Sequence

import numpy as np

from ..graph.outages import count_outages, find_zero_runs
from .domain import Domain
from .errors import ForecastError
from .scaler import Scaler

FEWEST_REPEATS = 3
MIN_OUTAGE_FRACTION = 0.01  # of a channel's values


def blank_markers(
    values: np.ndarray, markers: Sequence[float | str], names: list[str], scaler: Scaler | None
) -> None:
    """Makes the markers in [T, N, C] NaN, and refuses what looks like a marker that is not named.

    A few new rows say little of what is usual, so there the training `scaler` has a say.
    """
    for marker in markers:
        if not isinstance(marker, str):
            values[(values == marker) | (values == np.float32(marker))] = np.nan
    if "none" in markers:
        return
    for extremes in np.fmin.reduce(values), np.fmax.reduce(values):
        counts = (values == extremes).sum(axis=0)
        # `reject_outages` checks the zeros.
        suspects = (extremes != 0) & (counts >= FEWEST_REPEATS)
        suspects |= np.isin(extremes, (-999, -9999, -99999, -999.9, -9999.9, 99999, 9999))
        if scaler is not None:
            suspects &= np.abs(extremes - scaler.mean) > 4 * scaler.deviation
        for node, channel in np.argwhere(suspects):
            if _stands_apart(value := extremes[node, channel], values[:, node, channel]):
                raise ForecastError(
                    f"{value:.7g} stands {int((values == value).sum()):,} times in the data, far "
                    f"from the other readings of {names[node]!r}; pass --missing {value:.7g} if it "
                    "marks a missing one, or --missing none if it is real"
                )


def reject_outages(
    values: np.ndarray,
    markers: Sequence[float | str],
    names: list[str],
    domain: Domain | None = None,
    input_rows: slice = slice(0),
) -> None:
    """Raise if zeros in `values` [T, N, C] look like outages, unless `markers` has "none".

    A few outages among many real zeros are accepted, except in the `input_rows` of a forecast.
    There one abrupt zero is enough if the training `domain` excludes zero.
    """
    if "none" in markers:
        return
    is_zero = values == 0
    zero_counts, outage_counts = is_zero.sum(axis=0), np.apply_along_axis(count_outages, 0, values)
    has_outage = outage_counts > 0
    outage_zero_counts = (zero_counts * has_outage).sum(axis=0)
    is_widespread = outage_zero_counts >= MIN_OUTAGE_FRACTION * values[:, :, 0].size
    is_widespread |= (outage_counts.sum(axis=0) >= FEWEST_REPEATS) & (
        outage_zero_counts > zero_counts.sum(axis=0) / 2
    )
    has_input_zero = is_zero[input_rows].any(axis=0)
    is_suspect = has_outage & (is_widespread | has_input_zero)
    if domain is not None:
        for node, channel in np.argwhere(domain.excludes_zero & has_input_zero):
            runs = find_zero_runs(values[: input_rows.stop, node, channel])
            is_suspect[node, channel] |= runs.is_abrupt[-1]
    if is_suspect.any():
        node, channel = np.argwhere(is_suspect)[0]
        raise ForecastError(
            f"{names[node]!r} drops abruptly to 0, as in an outage, and is 0 in "
            f"{zero_counts[node, channel]:,} of {len(values):,} rows; pass --missing 0 if 0 marks "
            "a missing value, or --missing none if it is real"
        )


def _stands_apart(value: float, column: np.ndarray) -> bool:
    rest = column[(column != value) & ~np.isnan(column)]
    if len(np.unique(rest)) < 5:  # a switch or a setting
        return False
    gap, spread = np.abs(rest - value).min(), np.ptp(rest)
    if value < 0 <= rest.min() and value % 1 == 0:
        return bool(gap >= 10 or spread > 20)
    if re.fullmatch(r"-?999+(\.9+)?", f"{value:.7g}"):
        return bool(gap > 0.25 * spread)
    is_equal = column[~np.isnan(column)] == value
    is_initial_state = is_equal[: is_equal.sum()].all()  # idle until the series starts
    return bool(gap > 2 * spread and not is_initial_state)
