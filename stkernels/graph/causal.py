"""Each series' parents, by optimal causation entropy (Sun, Taylor and Bollt, 2015)."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .estimators import require_estimator
from .graph import Graph, as_tensor
from .parent_tests import FEWEST_SAMPLES, Cause, Outcome, ParentTests
from .preparation import (
    as_array,
    is_varying,
    standardized,
    stuck_readings,
    without_profile,
    without_season,
    without_ties,
)
from .seasons import Seasons, find_seasons, gaps_between
from .trends import remove_trends

MAX_CANDIDATES = 20_000  # series times lags; the time is quadratic in them
POOL_SIZE = 1024  # surrogates for each number of conditions

Progress = Callable[[str, int, int], None]  # the stage, and the targets done and in all


class CausalGraph(Graph):
    """An edge weighs its causation entropy. A parent that acts at two lags has two edges."""

    def __init__(
        self, edge_index: Any, num_nodes: Any, weights: Any = None, lags: Any = None
    ) -> None:
        super().__init__(edge_index, num_nodes, weights)
        lags = torch.ones_like(self.weights) if lags is None else lags
        self.lags = as_tensor(lags).to(self.device, torch.int64)  # [E]
        self.period: int | None = None  # that was removed
        self.week: int | None = None  # likewise: seven periods
        self.notes: list[str] = []  # caps that were hit, and series that were left out

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CausalGraph":
        self.lags = self.lags.to(super()._apply(fn, recurse).device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        destination[prefix + "lags"] = self.lags

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (key := prefix + "lags") in state:
            self.lags = state[key].to(self.device, torch.int64, copy=True)
        else:
            rest[2].append(key)  # the missing keys
        super()._load_from_state_dict({k: v for k, v in state.items() if k != key}, prefix, *rest)


def causal_graph(
    series: Any,
    lags: int = 1,
    period: int | str | None = "auto",
    *,
    alpha: float = 0.01,
    estimator: str = "knn",
    k: int = 10,
    theiler: int = 10,
    max_parents: int = 5,
    max_samples: int | None = None,
    seed: int = 0,
    progress: bool | Progress = True,
    device: str | torch.device | None = None,
) -> CausalGraph:
    """series: [T, N], with NaN for a missing reading. Parents act 1 to `lags` steps earlier.

    `alpha` is the chance that a target gets a false parent. `period` is the season to remove, in
    steps: "auto" takes it from a DataFrame's times or from the autocorrelation. A test uses at most
    `max_samples` steps: by default 4,000 for up to 250 candidates, and otherwise 2,000. Each of the
    result's `notes` is also a warning. docs/causal.md has the method.
    """
    values = as_array("series", series)
    counts = {"lags": lags, "k": k, "max_parents": max_parents, "theiler": theiler, "seed": seed}
    _check(
        values,
        alpha,
        estimator,
        counts | ({} if max_samples is None else {"max_samples": max_samples}),
    )
    nodes, times = values.shape[1], getattr(series, "index", None)
    if not ((gaps := gaps_between(times)) > 0).all():
        raise ValueError("the times in series' index must increase; sort it, and drop any repeats")
    max_samples = max_samples or (4000 if nodes * lags <= 250 else 2000)
    fewest = max(FEWEST_SAMPLES, 4 * k)
    if min(max_samples, len(values) - lags) < fewest:
        raise ValueError(
            f"a test needs {fewest} steps after the first {lags}, but series has {len(values)} "
            f"and max_samples is {max_samples}"
        )
    device = torch.device(device or (series.device if isinstance(series, Tensor) else "cpu"))
    random = np.random.default_rng(seed)
    is_stuck, is_varied = stuck_readings(values), is_varying(values)
    # A steep trend would hide a season, and a polynomial of higher degree would absorb one.
    moving = standardized(np.where(is_stuck, np.nan, values))
    seasons = find_seasons(remove_trends(moving, None, max_degree=2), period, times)
    values = _prepared(values, is_stuck, seasons, random)
    used = np.flatnonzero(is_varied & ((~np.isnan(values)).sum(axis=0) > fewest))

    cycle = seasons.week or seasons.period
    tests = ParentTests(
        values[:, used],
        is_stuck[:, used],
        lags,
        cycle,
        max_samples,
        estimator,
        k,
        theiler,
        random,
        device,
    )
    with torch.autocast(device.type, enabled=False):
        search = _Search(tests, len(used), lags, alpha, _reporter(progress))
        capped = search.discover(max_parents)
        found = [(target, o) for target, own in search.remove().items() for o in own]
    edges = sorted((used[t], used[o.cause.series], o.cause.lag, o.entropy) for t, o in found)
    receivers, senders, edge_lags, weights = np.array(edges).reshape(-1, 4).T
    graph = CausalGraph(np.stack([senders, receivers]).astype(np.int64), nodes, weights, edge_lags)
    graph.period, graph.week = seasons
    if len(gaps) and gaps.max() > 1.15 * gaps.min():
        graph.notes.append("the times are not evenly spaced, and each row was taken as one step")
    if stuck := int(is_stuck[:, used].sum()):
        graph.notes.append(f"{stuck} readings are stuck, and were tested only as causes")
    if left_out := nodes - len(used) + len(search.untested):
        graph.notes.append(f"{left_out} series are constant or have too few readings to test")
    if tests.most_usable_rows > max_samples:
        graph.notes.append(f"each test used {max_samples} of the {len(values)} steps (max_samples)")
    if capped:
        graph.notes.append(
            f"{capped} series reached the cap of {max_parents} parents (max_parents)"
        )
    for note in graph.notes:
        warnings.warn(f"causal_graph: {note}", stacklevel=2)
    return graph.to(device)


def _prepared(
    values: np.ndarray, is_stuck: np.ndarray, seasons: Seasons, random: np.random.Generator
) -> np.ndarray:
    """Return `values` without ties, trends or seasons.

    Stuck values may be an outage or an idle machine, so they enter no fit and keep their level.
    """
    spread = without_ties(values, random)
    moving = remove_trends(np.where(is_stuck, np.nan, spread), seasons.week or seasons.period)
    if seasons.week:
        moving = without_profile(moving, seasons.week)
    if seasons.period:
        moving = without_season(moving, seasons.period, random)
    return np.where(is_stuck, spread, moving)


class _Search:
    """All targets take each step together, so that they share a pool of surrogates."""

    def __init__(
        self, tests: ParentTests, nodes: int, lags: int, alpha: float, report: Progress
    ) -> None:
        self.tests, self.report = tests, report
        self.causes = [Cause(node, lag) for node in range(nodes) for lag in range(1, lags + 1)]
        self.level = alpha / max(len(self.causes) - 1, 1)  # the best of so many is tested
        # A target's last step is always a condition. Its earlier ones compete like the rest.
        self.chosen = {node: [Cause(node, 1)] for node in range(nodes if nodes > 1 else 0)}
        self.untested: set[int] = set()

    def discover(self, max_parents: int) -> int:
        """Adds each target's best candidate while it is significant. Counts the capped targets."""
        active, capped, number = list(self.chosen), 0, 0
        while active:
            number += 1
            surrogates = max(8, -(-POOL_SIZE // len(active)))
            outcomes = {}
            for done, target in enumerate(active, 1):
                chosen = self.chosen[target]
                if others := [cause for cause in self.causes if cause not in chosen]:
                    outcomes[target] = self.tests.run(target, others, chosen, surrogates)
                self.report(f"Finding parent {number}", done, len(active))
            active = []
            for target, outcome in outcomes.items():
                if outcome is None and number == 1:
                    self.untested.add(target)
                elif outcome and self.tests.margin(outcome, self.level) > 0:
                    self.chosen[target].append(outcome.cause)
                    if sum(cause.series != target for cause in self.chosen[target]) < max_parents:
                        active.append(target)
                    else:
                        capped += 1
        return capped

    def remove(self) -> dict[int, list[Outcome]]:
        """Drops each target's weakest parent while it is not significant given the others."""
        kept = {}
        for done, (target, chosen) in enumerate(self.chosen.items(), 1):
            while True:
                outcomes = []
                for parent in [cause for cause in chosen if cause.series != target]:
                    others = [cause for cause in chosen if cause != parent]
                    # The surrogates fill the lanes that one candidate leaves idle.
                    if outcome := self.tests.run(target, [parent], others, surrogates=7):
                        outcomes.append(outcome)
                margins = [self.tests.margin(outcome, self.level) for outcome in outcomes]
                if min(margins, default=1) > 0:
                    break
                chosen.remove(outcomes[int(np.argmin(margins))].cause)
            kept[target] = outcomes
            self.report("Checking parents", done, len(self.chosen))
        return kept


def _check(values: np.ndarray, alpha: float, estimator: str, counts: dict[str, int]) -> None:
    require_estimator(estimator)
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"series must be [T, N], not {list(values.shape)}")
    if not 0 < alpha < 0.5:
        raise ValueError(f"alpha must be above 0 and below 0.5, not {alpha}")
    for name, count in counts.items():
        least = 0 if name in ("theiler", "seed") else 1
        if not isinstance(count, int | np.integer) or count < least:
            raise ValueError(f"{name} must be a whole number from {least}, not {count!r}")
    if values.shape[1] * counts["lags"] > MAX_CANDIDATES:
        raise ValueError(f"series times lags may be at most {MAX_CANDIDATES:,}")


def _reporter(progress: bool | Progress) -> Progress:
    """By default a line on standard error, at most every two seconds."""
    if callable(progress):
        return progress
    shown = time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal shown
        if progress and time.monotonic() > shown + 2:
            shown = time.monotonic()
            print(f"causal_graph: {stage.lower()}, {done} of {total} series", file=sys.stderr)

    return report
