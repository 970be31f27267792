"""Finds the columns that identify the series of a long table."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ForecastError
from .column_roles import has_id_name, has_time_part_name, is_integer, is_text

_MIN_LONG_RATIO = 1.2  # rows per distinct time, above which a table may be long


def count_keys(times: pd.Index, columns: pd.DataFrame) -> int:
    """Return the number of distinct combinations of a time and the cells of `columns`."""
    keys = pd.DataFrame(dict(enumerate([times, *(cells.array for _, cells in columns.items())])))
    return int((~keys.duplicated()).sum())


def is_label(column: pd.Series) -> bool:
    """Return whether `column` looks like an id by itself: by its name, or because it is text."""
    name = str(column.name)
    return not has_time_part_name(name) and (is_text(column) or has_id_name(name))


def find_id_candidates(frame: pd.DataFrame, times: pd.Index) -> list[str]:
    """Return the columns that distinguish rows with equal `times`, labels first."""
    step_count, candidates = times.nunique(), []
    if len(times) <= _MIN_LONG_RATIO * step_count:
        return []
    for name, column in frame.items():
        if column.dtype.kind == "f" and (column.dropna() % 1 != 0).any():
            continue
        key_count = count_keys(times, frame[[name]])
        is_dense = column.nunique() * step_count <= 1.25 * key_count and step_count > 2
        is_named = is_text(column) or has_id_name(str(name))
        if key_count > _MIN_LONG_RATIO * step_count and (is_named or is_dense):
            candidates.append(str(name))
    labels = {name for name in candidates if is_label(frame[name])}
    return sorted(candidates, key=lambda name: name not in labels)


def identifies_rows(times: pd.Index, frame: pd.DataFrame) -> bool:
    """Return whether `times`, with any ids in `frame`, are distinct for nearly all rows."""
    names = [n for n in find_id_candidates(frame, times) if frame[n].nunique() <= len(frame) / 2]
    return count_keys(times, frame[names]) >= 0.9 * len(times)


def find_id_columns(
    frame: pd.DataFrame, times: pd.Index | None, id_column: str | None, dropped: Collection[str]
) -> list[str]:
    """Return the columns whose cells together name a row's series; none for a wide table."""
    if id_column is not None:
        names = split_id_option(id_column, frame)
        if times is None:
            raise ForecastError("--id-column needs a column of times; name it with --time-column")
        return names
    frame = frame.loc[:, ~frame.columns.isin(dropped)]
    if frame.shape[1] < 2:
        return []
    if times is None:
        _require_no_ids(frame)
        return []
    if not (candidates := find_id_candidates(frame, times)):
        return _find_ids_without_shared_times(frame)
    labels = [name for name in candidates if is_label(frame[name])]
    labels = labels or [name for name in candidates if name.lower().endswith("id")]  # TURBID
    if len(labels) > 1:
        key_count = count_keys(times, frame[labels])
        labels = [name for name in labels if count_keys(times, frame[[name]]) == key_count]
        min_count = min((frame[name].nunique() for name in labels), default=0)
        labels = [name for name in labels if frame[name].nunique() == min_count]
    if len(labels) == 1:
        return labels
    if labels:
        raise ForecastError(
            f"each of the columns {labels} could identify the series; choose one, as in "
            f"--id-column {labels[0]} --drop {','.join(labels[1:])}"
        )
    require_complete_key(frame, times, [], dropped)
    return []


def split_id_option(id_column: str, frame: pd.DataFrame) -> list[str]:
    names = [id_column] if id_column in frame else [name.strip() for name in id_column.split(",")]
    for name in names:
        if name not in frame:
            raise ForecastError(f"there is no column {name!r} for --id-column")
    return names


def require_complete_key(
    frame: pd.DataFrame, times: pd.Index, id_columns: Sequence[str], dropped: Collection[str]
) -> None:
    """Raise if further columns distinguish the rows that share a time and the `id_columns`."""
    key = list(id_columns)
    for name in find_id_candidates(frame.drop(columns=key), times):
        if count_keys(times, frame[[*key, name]]) > _MIN_LONG_RATIO * count_keys(times, frame[key]):
            key.append(name)
    if not (added := key[len(id_columns) :]):
        return
    advice = f"pass --id-column {','.join(key)}"
    join_advice = "join it with the time into one column, as in 2024-01-31 13:00"
    if time_parts := [name for name in added if has_time_part_name(name)]:
        added, advice = time_parts[:1], f"it looks like a part of the time, so {join_advice}"
    elif not all(is_label(frame[name]) for name in added):
        advice = f"if that identifies series, {advice}; if it is a part of the time, {join_advice}"
    if not set(added).isdisjoint(dropped):
        advice = "remove that from --drop"
    raise ForecastError(
        f"rows with the same time differ in column {' and '.join(map(repr, added))}; {advice}"
    )


def _has_repeated_values(column: pd.Series) -> bool:
    return 1 < column.nunique() <= len(column) / 3


def _is_named_id(frame: pd.DataFrame, name: str) -> bool:
    if not has_id_name(name):
        return False
    return is_text(frame[name]) or (has_id_name(name, strict=True) and is_integer(frame[name]))


def _find_ids_without_shared_times(frame: pd.DataFrame) -> list[str]:
    names = [name for name in frame.columns if _is_named_id(frame, name)]
    for name in names:
        if _has_repeated_values(frame[name]):  # as when sensors are polled in turn
            raise ForecastError(
                f"column {name!r} looks like the ids of several series, but they share no time; "
                f"pass --id-column {name}"
            )
    is_one_series = len(names) == 1 and frame.shape[1] == 2 and frame[names[0]].nunique() == 1
    return names if is_one_series else []


def _require_no_ids(frame: pd.DataFrame) -> None:
    """Without times, a long table would be read as one series after another."""
    for name, dtype in frame.dtypes.items():
        is_id = _is_named_id(frame, str(name))
        if not is_id and dtype.kind not in "biuf" and is_text(frame[name]):
            codes = pd.factorize(frame[name].dropna())[0]
            is_id = bool(np.ptp(np.bincount(codes)) == 0 or (np.diff(codes) >= 0).all())
        if is_id and _has_repeated_values(frame[name]):
            raise ForecastError(
                f"column {name!r} looks like the ids of several series, but no column holds "
                "times; add one, or name it with --time-column"
            )


def encode_ids(columns: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """Return each row's series index, and the names in natural order, as in s2 before s10."""
    for name, column in columns.items():
        if column.hasnans:
            raise ForecastError(f"row {column.isna().idxmax()} has nothing in column {name!r}")
    codes = columns.groupby(list(columns), sort=False, observed=True).ngroup().to_numpy()
    first_rows = columns.iloc[np.unique(codes, return_index=True)[1]]
    labels = ["/".join(map(_format_id, row)) for row in first_rows.itertuples(index=False)]

    def get_natural_key(name: str) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]

    names = sorted(set(labels), key=lambda name: (get_natural_key(name), name))
    return pd.Index(names).get_indexer(pd.Index(labels))[codes], names


def _format_id(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell % 1 == 0 else cell).strip()


def require_one_spelling(names: list[str], is_present: np.ndarray) -> None:
    """Ids that look alike and never share a step are one series, which would be cut in two."""
    first: dict[str, int] = {}
    for node, name in enumerate(names):
        normalized = unicodedata.normalize("NFKC", name).casefold().strip(". ")
        key = str(int(normalized)) if normalized.isdecimal() else normalized
        other = first.setdefault(key, node)
        if other != node and not (is_present[:, node] & is_present[:, other]).any():
            raise ForecastError(
                f"the ids {names[other]!a} and {name!a} look like one series; spell them alike"
            )
