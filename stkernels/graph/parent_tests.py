"""The causation entropy of candidate parents, and of surrogates that show what chance gives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .estimators import estimate, residuals
from .preparation import standardized, uniform_ranks

FEWEST_SAMPLES = 50
FEWEST_DISTINCT_SURROGATES = 200
MOST_FILLED = 0.3  # a candidate that misses a larger share of the steps is tested on its own
MOST_SLOW_WAVES, STEPS_PER_WAVE = 40, 40


class Cause(NamedTuple):
    series: int
    lag: int


class Outcome(NamedTuple):
    """Of testing one candidate."""

    cause: Cause
    entropy: float
    samples: int
    conditions: int


class ParentTests:
    """Keeps one pool of surrogates' estimates for each number of conditions, across all targets."""

    def __init__(
        self,
        values: np.ndarray,  # [T, N], without ties; NaN is missing
        is_stuck: np.ndarray,  # such a reading can be a cause, but not an effect
        lags: int,
        period: int | None,
        max_samples: int,
        estimator: str,
        k: int,
        theiler: int,
        random: np.random.Generator,
        device: torch.device,
    ) -> None:
        self.lags, self.period, self.max_samples = lags, period or 1, max_samples
        self.estimator, self.k, self.theiler, self.random = estimator, k, theiler, random
        self.present, self.is_stuck = ~np.isnan(values.T), is_stuck.T
        self.has_many_gaps = 1 - self.present.mean(axis=1) > MOST_FILLED
        # Series by series, so that reading a few of them touches little memory.
        self.values, self.ranks = (
            torch.tensor(table.T.copy(), dtype=torch.float32, device=device)
            for table in (self._filled(_tamed(values)), 2 * uniform_ranks(values, random) - 1)
        )
        self.preferred_rows = random.permutation(np.arange(lags, len(values)))
        self.pools: dict[int, list[np.ndarray]] = defaultdict(list)
        self.most_usable_rows = 0

    def run(
        self, target: int, candidates: Sequence[Cause], conditions: Sequence[Cause], surrogates: int
    ) -> Outcome | None:
        """The best candidate, or None if too few steps have the target and all conditions."""
        together = [cause for cause in candidates if not self.has_many_gaps[cause.series]]
        groups = [[cause] for cause in candidates if self.has_many_gaps[cause.series]]
        groups += [together] if together else []
        share = -(-surrogates // len(groups))
        outcomes = [self._run_group(target, group, conditions, share) for group in groups]
        return max(
            filter(None, outcomes),
            key=lambda outcome: float(self._pivot(np.array(outcome.entropy), outcome.samples)),
            default=None,
        )

    def _run_group(
        self, target: int, candidates: Sequence[Cause], conditions: Sequence[Cause], surrogates: int
    ) -> Outcome | None:
        # A lone candidate needs no filling, so its estimate is not diluted.
        rows = self._rows(target, [*conditions, *candidates[: len(candidates) == 1]])
        if len(rows) < max(FEWEST_SAMPLES, 4 * self.k):
            return None
        chosen = self.random.integers(len(candidates), size=surrogates)
        shifted = [
            Cause(candidates[index].series, candidates[index].lag + shift)
            for index, shift in zip(chosen, self._shifts(surrogates, len(candidates)), strict=True)
        ]
        # The target is the last column.
        tested = self._read(self.values, [*candidates, *shifted, Cause(target, 0)], rows)
        given = self._read(self.values, conditions, rows)
        given = torch.cat([given, self._slow_waves(rows, residuals(tested[:, -1:], given))], dim=1)
        if self.estimator == "knn":
            ranks = self._read(self.ranks, conditions, rows)
            tested, given = _unexplained(tested, given, ranks), ranks
        theiler = min(self.theiler, len(rows) // 10)
        entropies = estimate(tested[:, :-1], tested[:, -1], given, self.estimator, self.k, theiler)
        found, by_chance = np.split(entropies.cpu().numpy(), [len(candidates)])
        self.pools[len(conditions)].append(self._pivot(by_chance, len(rows)))
        best = int(found.argmax())
        return Outcome(candidates[best], float(found[best]), len(rows), len(conditions))

    def margin(self, outcome: Outcome, level: float) -> float:
        """Above 0 if chance gives this much less often than `level`.

        The pool is far too small to show so rare a value, so a tail is fitted to its moments.
        """
        pool = np.concatenate(self.pools[outcome.conditions])
        if self.estimator == "gaussian":  # a multiple of χ² with one degree of freedom
            threshold = max(pool.mean(), 0.5) * NormalDist().inv_cdf(level / 2) ** 2
        else:  # nearly normal, with Cornish and Fisher's term for the skew
            normal, spread = -NormalDist().inv_cdf(level), max(pool.std(), 1e-3)
            skew = max(np.mean((pool - pool.mean()) ** 3) / spread**3, 0)
            threshold = max(pool.mean(), 0) + spread * (normal + skew * (normal**2 - 1) / 6)
        return float(self._pivot(np.array(outcome.entropy), outcome.samples) - threshold)

    def _pivot(self, entropies: np.ndarray, samples: int) -> np.ndarray:
        """On a scale where chance does not depend on the number of samples."""
        return entropies * (samples if self.estimator == "gaussian" else math.sqrt(samples))

    def _filled(self, values: np.ndarray) -> np.ndarray:
        """A candidate's gap gets a random one of its readings, which says nothing of any target."""
        for column, present in zip(values.T, self.present, strict=True):
            column[~present] = self.random.choice(column[present], size=(~present).sum())
        return values

    def _slow_waves(self, rows: np.ndarray, unexplained: Tensor) -> Tensor:
        """A line and cosines in time, which take up shared trends and long seasons.

        There are none unless the target's `unexplained` part [rows, 1] drifts, because taking
        them from series with long memories makes a child seem to predict its parent.
        """
        steps, device = self.values.shape[1], self.values.device
        times = torch.tensor((rows + 0.5) / steps, dtype=torch.float32, device=device)[:, None]
        count = min(MOST_SLOW_WAVES, len(rows) // STEPS_PER_WAVE)
        numbers = torch.arange(1, count + 1, device=device)
        waves = (math.pi * times * numbers).cos()
        # For white noise, each is χ² with one degree of freedom.
        powers = 2 * (waves.T @ unexplained)[:, 0].square() / unexplained.square().sum()
        drifts = (powers > 14) | (powers.cumsum(0) > numbers + 3 + 4 * (2 * numbers).sqrt())
        return torch.cat([times, waves], dim=1) if drifts.any() else times[:, :0]

    def _rows(self, target: int, needed: Sequence[Cause]) -> np.ndarray:
        rows = self.preferred_rows
        rows = rows[~(self.is_stuck[target, rows] | self.is_stuck[target, rows - 1])]
        for series, lag in (Cause(target, 0), *needed):
            rows = rows[self.present[series, rows - lag]]
        self.most_usable_rows = max(self.most_usable_rows, len(rows))
        return np.sort(rows[: self.max_samples])

    def _shifts(self, count: int, candidates: int) -> np.ndarray:
        """A shift in time keeps a series' own structure. Whole periods keep what is left of the
        season too, and are used if there are enough of them."""
        steps = self.values.shape[1]
        is_enough = candidates * (steps // self.period) >= FEWEST_DISTINCT_SURROGATES
        unit = self.period if is_enough and steps >= 3 * self.period else 1
        nearest = -(-(steps // 10) // unit)
        return unit * self.random.integers(nearest, steps // unit - nearest + 1, size=count)

    @staticmethod
    def _read(table: Tensor, causes: Sequence[Cause], rows: np.ndarray) -> Tensor:
        """[rows, causes]. A lag wraps round the start."""
        series, lags = torch.tensor(causes, device=table.device).T
        steps = torch.tensor(rows, device=table.device) - lags[:, None]
        return table[series[:, None], steps % table.shape[1]].T


def _tamed(values: np.ndarray) -> np.ndarray:
    """Shrinks outliers, which would decide a regression, and leaves the bulk nearly linear."""
    centred = standardized(values)
    return np.arcsinh(centred / (4 * np.nanquantile(np.abs(centred), 0.9, axis=0))) * 6


def _unexplained(tested: Tensor, given: Tensor, ranks: Tensor) -> Tensor:
    """Takes a smooth function of the conditions from each series, and maps it to about (−1, 1).

    Neither step changes the information, but both help its estimate. Series that follow their
    conditions closely would otherwise vary together within every neighbourhood, and seem linked.
    """
    left = residuals(tested, torch.cat([given, *(ranks**power for power in range(1, 5))], dim=1))
    return (left / (1.7 * left.abs().mean(dim=0).clamp(min=1e-3))).erf()
