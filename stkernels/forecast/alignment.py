"""Finds a run's training rows in other data, by their values.

A signature holds the sign of each first difference, which rounding can turn into a tie but never
reverse, and which an edited cell changes twice at most. It also holds the median of each block of
rows, because the signs of a monotonic series agree at every offset.
"""

import base64
import io
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from .scaler import compute_moments

MAX_ROWS = 10**6
MAX_COLUMNS = 16
SIGN_BUDGET = 2**17  # long data gets fewer columns, down to one
BLOCK_LENGTH = 15
MIN_COMPARISONS = 64  # of signs, unless the shorter data lies wholly within the longer
MIN_COMPARISONS_IF_CONTAINED = 24
MAX_MISMATCH_FRACTION = 0.02
MAX_MEDIAN_ERROR = 0.25  # mean square, in training variances
OVERLAP_PRIOR = 0.01  # added to the squared error, so that the longer of two exact overlaps wins
MIN_MATCHING_HASHES = 8


class Signature(NamedTuple):
    columns: np.ndarray  # [K], indices into the data's columns
    signs: np.ndarray  # [rows - 1, K], int8
    medians: np.ndarray  # [blocks, K], standardized
    mean: np.ndarray  # [K]
    std: np.ndarray  # [K]

    @staticmethod
    def compute(values: np.ndarray) -> "Signature":
        """`values` is [rows, columns]. The columns that change most often are kept."""
        values = values[-MAX_ROWS:]
        signs = _compute_signs(values)
        column_count = np.clip(SIGN_BUDGET // len(values), 1, MAX_COLUMNS)
        columns = np.argsort(-np.count_nonzero(signs, axis=0), kind="stable")[:column_count]
        mean, std = compute_moments(values[:, columns])
        medians = _compute_medians((values[:, columns] - mean) / std)[::BLOCK_LENGTH]
        return Signature(columns, signs[:, columns], medians.astype(np.float32), mean, std)

    def encode(self) -> str:
        np.savez_compressed(buffer := io.BytesIO(), **self._asdict())
        return base64.b64encode(buffer.getvalue()).decode()

    @staticmethod
    def decode(text: str) -> "Signature":
        with np.load(io.BytesIO(base64.b64decode(text))) as arrays:
            return Signature(*(arrays[name] for name in Signature._fields))

    def find_stop(self, values: np.ndarray, stop_range: range | None = None) -> int:
        """Return the index in `values` that follows the last signed row, or 0 without an overlap.

        The index can exceed `len(values)`. Only those in `stop_range` are considered.
        """
        values = values[:, self.columns]
        row_count = len(self.signs) + 1
        if min(len(values), row_count) < BLOCK_LENGTH:
            return 0
        signs = _compute_signs(values)
        stops = np.arange(len(signs) + len(self.signs) - 1) + 2
        comparisons = _correlate(np.abs(signs), np.abs(self.signs)).round()
        mismatches = (comparisons - _correlate(signs, self.signs).round()) / 2
        is_contained = (stops - row_count) * (stops - len(values)) <= 0
        is_match = comparisons >= np.where(
            is_contained, MIN_COMPARISONS_IF_CONTAINED, MIN_COMPARISONS
        )
        is_match &= mismatches <= MAX_MISMATCH_FRACTION * comparisons + 2 * is_contained
        if stop_range is not None:
            is_match &= (stops >= stop_range.start) & (stops < stop_range.stop)
        errors = np.where(is_match, self._compute_median_errors(values), np.inf)
        return int(stops[errors.argmin()]) if errors.min() <= MAX_MEDIAN_ERROR else 0

    def _compute_median_errors(self, values: np.ndarray) -> np.ndarray:
        """Return the mean squared difference of the block medians, for each offset of the signs."""
        actual = _compute_medians((values - self.mean) / self.std)[:-1].clip(-1e3, 1e3)
        expected = np.full(self.signs.shape, np.nan)
        expected[::BLOCK_LENGTH] = self.medians[: len(expected[::BLOCK_LENGTH])]
        has_actual, has_expected = ~np.isnan(actual), ~np.isnan(expected)
        actual, expected = np.nan_to_num(actual), np.nan_to_num(expected)
        total = _correlate(actual**2, has_expected) + _correlate(has_actual, expected**2)
        total += OVERLAP_PRIOR - 2 * _correlate(actual, expected)
        counts = _correlate(has_actual, has_expected).round()
        return np.where(counts > 0, total / counts.clip(min=1), MAX_MEDIAN_ERROR)


def _compute_signs(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.sign(np.diff(values, axis=0))).astype(np.int8)


def _compute_medians(values: np.ndarray) -> np.ndarray:
    """Return the median of the block that starts at each row; NaN if the block is incomplete."""
    return pd.DataFrame(values).rolling(BLOCK_LENGTH).median().shift(1 - BLOCK_LENGTH).to_numpy()


def _correlate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `np.correlate(first, second, "full")` summed over the columns, computed by FFT."""
    length = len(first) + len(second) - 1
    size = 1 << length.bit_length()
    spectra = [np.fft.rfft(array.astype(float), size, axis=0) for array in (first, second[::-1])]
    return np.fft.irfft((spectra[0] * spectra[1]).sum(axis=1), size)[:length]


def find_stop_by_hashes(hashes: np.ndarray, trained_hashes: np.ndarray) -> int:
    """`Signature.find_stop` for a format 1 run, which has only a hash of each training row."""

    # Runs of rows vote for an offset, since single rows repeat in data with few distinct values.
    def hash_runs(row_hashes: np.ndarray) -> list[bytes]:
        starts = range(len(row_hashes) - MIN_MATCHING_HASHES + 1)
        return [row_hashes[start : start + MIN_MATCHING_HASHES].tobytes() for start in starts]

    indices = {key: index for index, key in reversed(list(enumerate(hash_runs(trained_hashes))))}
    votes = Counter(
        row - indices[key] for row, key in enumerate(hash_runs(hashes)) if key in indices
    )
    for offset, _ in votes.most_common(1):
        overlap = hashes[max(offset, 0) : offset + len(trained_hashes)]
        if (overlap == trained_hashes[max(-offset, 0) :][: len(overlap)]).mean() > 0.5:
            return offset + len(trained_hashes)
    return 0
