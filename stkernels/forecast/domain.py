"""Which values each series can take, as its training and validation rows show."""

from typing import NamedTuple

import numpy as np

from ..graph.outages import compute_min_jump


class Domain(NamedTuple):
    sign: np.ndarray  # [N, C]: 1 if never negative, -1 if never positive, else 0
    excludes_zero: np.ndarray  # [N, C]: no value is 0, and nearly all are far from it

    @staticmethod
    def fit(values: np.ndarray) -> "Domain":
        """`values` is [T, N, C]."""
        sign = np.subtract((values > 0).any(axis=0), (values < 0).any(axis=0), dtype=np.int8)
        return Domain(sign, np.apply_along_axis(_excludes_zero, 0, values))

    def merge(self, other: "Domain") -> "Domain":
        """Return the constraints that hold in both."""
        return Domain(
            self.sign * (self.sign == other.sign), self.excludes_zero & other.excludes_zero
        )


def _excludes_zero(column: np.ndarray) -> bool:
    magnitudes = np.abs(column[~np.isnan(column)])
    if not len(magnitudes) or not magnitudes.all():
        return False
    return bool(np.quantile(magnitudes, 0.05) > compute_min_jump(column) > 0)
