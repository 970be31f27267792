"""Splits the rows in time."""

import re
from itertools import accumulate
from typing import Any

import pandas as pd

from .errors import ForecastError
from .options import Options
from .series import Series

SPANS = ("train", "validation", "test")


def split_rows(data: Series, options: Options) -> dict[str, range]:
    """No two spans share a row. A refit has only the first."""
    rows = len(data.values)
    if options.refit:
        return {"train": range(rows)}
    parts = [part.strip() for part in re.split("[,/]", options.split)]
    ends = _cuts_at_dates(parts, data) if len(parts) == 2 else _cuts_at_numbers(parts, rows)
    if not ends:
        raise ForecastError(
            "write --split as shares (0.6,0.2,0.2), row counts (8640,2880,2880), or the dates on "
            f"which validation and test begin (2024-07-01,2024-10-01); not {options.split!r}"
        )
    return dict(zip(SPANS, map(range, [0, *ends], ends), strict=False))


def get_test_start(splits: dict[str, range]) -> int:
    """Return the number of rows that choices may depend on: all of them in a refit."""
    return splits.get("validation", splits["train"]).stop


def has_shares(options: Options) -> bool:
    return re.match(r"\s*0?\.", options.split) is not None


def _cuts_at_numbers(texts: list[str], rows: int) -> list[int]:
    try:
        _, validation, test = parts = [float(text) for text in texts]
    except ValueError:
        return []
    if min(parts) > 0 and abs(sum(parts) - 1) < 1e-6:
        return [rows - int(rows * (validation + test)), rows - int(rows * test), rows]
    if sum(parts) == 100 != rows or not all(part > 0 and part.is_integer() for part in parts):
        return []
    if sum(parts) > rows:
        raise ForecastError(f"the split takes {sum(parts):.0f} rows, but the data has {rows}")
    return list(accumulate(map(int, parts)))


def _cuts_at_dates(texts: list[str], data: Series) -> list[int]:
    cuts: list[Any] = [pd.to_datetime(text, format="ISO8601", errors="coerce") for text in texts]
    if pd.isna(cuts).any() or not all("-" in text for text in texts):
        return []
    if (dates := data.dates) is None:
        raise ForecastError("a --split by dates needs times; pass --start and --freq")
    if dates.tz is None and any(cut.tz for cut in cuts):
        raise ForecastError("the data's times have no zone, so write --split without one")
    rows = [int((dates < (cut if cut.tz else cut.tz_localize(dates.tz))).sum()) for cut in cuts]
    return [*rows, len(dates)] if rows[0] <= rows[1] else []


def window_origins(span: range, options: Options) -> range:
    """The first forecast row of each window whose labels lie in the span."""
    first = max(span.start, options.history) if options.reach_back else span.start + options.history
    return range(first, span.stop - options.horizon + 1)


def require_window(name: str, span: range, options: Options, rows: int) -> None:
    if not (origins := window_origins(span, options)):
        raise ForecastError(
            f"the {name} span has {len(span)} of the {rows} rows, but a window needs "
            f"{origins.start - span.start + options.horizon}; give more rows, "
            "or lower --history or --horizon"
        )
