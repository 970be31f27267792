"""Makes series fit for a nearest-neighbour estimate. Columns are series, and NaN is missing."""

from typing import Any

import numpy as np
import torch

from .graph import as_tensor

SMALLEST_TIE_WIDTH = 1e-3  # in standard deviations; float32 tells 8,000 values apart within it
SHORTEST_STUCK_RUN = 4
OUTLIER = 20  # times the distance from the median that nine tenths of the readings stay within
PHASE_BIN_SAMPLES = 100


def as_array(name: str, data: Any) -> np.ndarray:
    """A float64 copy."""
    kinds = getattr(data, "dtypes", [])
    if data is None or any(kind.kind in "mM" for kind in np.atleast_1d(np.array(kinds, object))):
        raise TypeError(f"{name} must hold numbers; a table's times go in its index")
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(np.float64), np.nan)
    elif hasattr(data, "iloc"):  # pandas, whose own NA is no number
        data = data.to_numpy(dtype=np.float64, na_value=np.nan)
    tensor = as_tensor(data)
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, not {tensor.dtype}")
    values = tensor.to("cpu", torch.float64, copy=True).numpy()
    if np.isinf(values).any():
        raise ValueError(f"{name} holds an infinite value; use NaN for a missing reading")
    return values


def is_varying(values: np.ndarray) -> np.ndarray:
    low = np.fmin.reduce(values, axis=0, initial=np.inf)
    return low < np.fmax.reduce(values, axis=0, initial=-np.inf)


def _quantile(ordered: np.ndarray, share: float) -> np.ndarray:
    """Of sorted rows, whose NaN are last. NumPy's nanquantile takes ten times as long as a sort."""
    last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    return ordered[np.arange(len(ordered)), (share * last).round().astype(int), None]


def standardized(values: np.ndarray) -> np.ndarray:
    """A far outlier counts for neither the centre nor the scale, or it would flatten the rest."""
    if not values.size:
        return values.copy()
    rows = np.array(values.T, order="C")
    rows -= _quantile(np.sort(rows), 0.5)
    sizes = np.sort(np.abs(rows))
    usual = _quantile(sizes, 0.9)
    rows /= np.where(usual > 0, usual, np.fmax(_quantile(sizes, 1), 1e-300))
    in_bulk = np.abs(rows) <= OUTLIER
    bulk, count = np.where(in_bulk, rows, 0), np.maximum(in_bulk.sum(axis=1), 1)
    variance = np.einsum("nt,nt->n", bulk, bulk) / count - (bulk.sum(axis=1) / count) ** 2
    rows /= np.sqrt(np.maximum(variance, 1e-12))[:, None]
    return rows.clip(-1e30, 1e30, out=rows).T


def without_ties(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Standardises, and spreads each tied value evenly up to halfway to its neighbours.

    The value can still be read from the result, so no information is lost or made. Untied values
    stay where they are.
    """
    spread = standardized(values)
    for column in spread.T:
        # Values that float32 cannot tell apart are tied too, but a few pairs do no harm.
        rounded = column.astype(np.float32)
        if (np.diff(np.sort(rounded)) == 0).sum() <= len(column) // 1000:
            continue
        present = np.flatnonzero(~np.isnan(column))
        levels, which, counts = np.unique(rounded[present], return_inverse=True, return_counts=True)
        if len(levels) > 1:
            gaps = np.maximum(np.diff(levels), SMALLEST_TIE_WIDTH)
            # The nearer neighbour sets the width, so that an outlier does not smear a value.
            widths = np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]]) * (counts > 1)
            column[present] += widths[which] * random.uniform(-0.5, 0.5, len(present))
    return spread


def stuck_readings(values: np.ndarray) -> np.ndarray:
    """Those in a run of equal readings that the series' other repeats make implausible."""
    is_stuck = np.zeros(values.shape, dtype=bool)
    for column, marks in zip(values.T, is_stuck.T, strict=True):
        rows = np.flatnonzero(~np.isnan(column))
        starts = np.flatnonzero(np.r_[True, np.diff(column[rows]) != 0])
        lengths = np.diff(np.r_[starts, len(rows)])
        # The chance of a repeat outside each run.
        chance = (len(rows) - len(starts) - (lengths - 1) + 1) / (len(rows) - lengths + 2)
        is_long = (lengths >= SHORTEST_STUCK_RUN) & (len(rows) * chance ** (lengths - 1) < 1e-4)
        marks[rows] = np.repeat(is_long, lengths)
        # Among readings that seldom recur, a value that sticks means the same in its short runs.
        is_that_value = np.isin(column, column[marks])
        others = column[rows][~is_that_value[rows]]
        if len(np.unique(others)) > len(others) / 2:
            marks[:] = is_that_value
    return is_stuck


def uniform_ranks(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each reading's rank in its column, as a number from 0 to 1 that lies on no grid."""
    ranks = values.argsort(axis=0).argsort(axis=0) + random.uniform(0.001, 0.999, values.shape)
    present = ~np.isnan(values)
    return np.where(present, ranks / np.maximum(present.sum(axis=0), 1), np.nan)


def _folded(values: np.ndarray, period: int) -> np.ndarray:
    """A copy as [cycles, period, N]."""
    padded = np.pad(values, ((0, -len(values) % period), (0, 0)), constant_values=np.nan)
    return np.ascontiguousarray(padded).reshape(-1, period, values.shape[1])


def without_profile(values: np.ndarray, period: int) -> np.ndarray:
    """Removes each phase's mean."""
    folded = _folded(values, period)
    counts = (~np.isnan(folded)).sum(axis=0)
    folded -= np.nansum(folded, axis=0) / np.maximum(counts, 1)
    folded[:, counts < 2] = np.nan  # a phase's only reading is its mean
    return folded.reshape(-1, values.shape[1])[: len(values)]


def without_season(values: np.ndarray, period: int, random: np.random.Generator) -> np.ndarray:
    """Removes each phase's mean, and then its spread and shape, which series share as well."""
    folded = _folded(without_profile(values, period), period)
    bins = max(1, min(period, len(values) // PHASE_BIN_SAMPLES))
    for phases in np.array_split(folded, bins, axis=1):
        ranks = uniform_ranks(phases.reshape(-1, values.shape[1]), random)
        phases[:] = torch.special.ndtri(torch.from_numpy(ranks)).numpy().reshape(phases.shape)
    return folded.reshape(-1, values.shape[1])[: len(values)]
