"""Information between ordinary arrays, in nats.

The first argument is one series [T], which gives a float, or many [T, M], which give an array.
Series are standardised, and their ties are broken with seeded noise. A step that has a NaN is left
out, and a constant series gives 0.
"""

import operator
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from .estimators import estimate, require_estimator
from .preparation import as_array, is_varying, standardized, without_ties


def mutual_information(
    x: Any,
    y: Any,
    conditions: Any = None,
    *,
    k: int = 5,
    estimator: str = "knn",
    theiler: int = 0,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Any:
    """I(X; Y), or I(X; Y | conditions) for conditions [T] or [T, d]. Too few steps give NaN.

    `estimator` is "knn", with `k` neighbours that are more than `theiler` steps away, or
    "gaussian", which sees only linear dependence. It runs on `device`, or else where x is.
    """
    require_estimator(estimator)
    device = device or (x.device if isinstance(x, torch.Tensor) else "cpu")
    xs, ys, zs = _columns(x=x, y=y, conditions=conditions)
    if ys.shape[1] != 1:
        raise ValueError(f"y must be one series, not {ys.shape[1]}")
    fewest = zs.shape[1] + 3 if estimator == "gaussian" else k + 2 * theiler + 1
    if len(xs) < fewest:
        raise ValueError(f"the estimate needs at least {fewest} steps, but there are {len(xs)}")

    # Candidates that miss the same steps share a call.
    usable = ~np.isnan(xs) & ~np.isnan(np.hstack([ys, zs])).any(axis=1, keepdims=True)
    groups = defaultdict(list)
    for column, rows in enumerate(usable.T):
        groups[rows.tobytes()].append(column)
    estimates, random = np.full(xs.shape[1], np.nan), np.random.default_rng(seed)
    for columns in groups.values():
        rows = usable[:, columns[0]]
        if rows.sum() >= fewest:
            parts = xs[rows][:, columns], ys[rows], zs[rows][:, is_varying(zs[rows])]
            prepare = _linear if estimator == "gaussian" else without_ties
            own, target, given = (torch.tensor(prepare(p, random), device=device) for p in parts)
            found = estimate(own, target[:, 0], given, estimator, k, theiler).cpu().numpy()
            estimates[columns] = np.where(is_varying(parts[0]) & is_varying(parts[1]), found, 0)
    return estimates if np.ndim(x) == 2 else float(estimates[0])


def causation_entropy(
    source: Any, target: Any, conditions: Any = None, lag: int = 1, **options: Any
) -> Any:
    """I(source[t]; target[t + lag] | conditions[t]), with the options of `mutual_information`.

    The target's own past counts only if it is among the conditions.
    """
    if operator.index(lag) < 1:
        raise ValueError(f"lag must be at least 1, not {lag}")
    if isinstance(source, torch.Tensor):
        options.setdefault("device", source.device)
    xs, ys, zs = _columns(source=source, target=target, conditions=conditions)
    sources = xs if np.ndim(source) == 2 else xs[:, 0]
    return mutual_information(sources[:-lag], ys[lag:], zs[:-lag], **options)


def transfer_entropy(source: Any, target: Any, lag: int = 1, **options: Any) -> Any:
    """I(source[t]; target[t + lag] | target[t]), with the options of `mutual_information`."""
    return causation_entropy(source, target, target, lag, **options)


def _linear(values: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return standardized(values)


def _columns(**named: Any) -> list[np.ndarray]:
    """Each as [T, columns]. Conditions of None have no columns."""
    found: list[np.ndarray] = []
    for name, data in named.items():
        is_absent = data is None and name == "conditions"
        values = found[0][:, :0] if is_absent else as_array(name, data)
        if values.ndim not in (1, 2) or (found and len(values) != len(found[0])):
            steps = len(found[0]) if found else "T"
            raise ValueError(f"{name} must be [{steps}] or [{steps}, M], not {list(values.shape)}")
        found.append(values if values.ndim == 2 else values[:, None])
    return found
