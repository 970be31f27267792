"""Finds the table in delimited text: what stands above and below it, its header, its numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest

import numpy as np
import pandas as pd

from ..errors import ForecastError
from ..options import Reading, ReadOptions
from ..series import Series
from . import dates, numbers
from .column_roles import TIME_LIKE_NAME, TIME_NAME, get_calendar_field
from .frames import from_frame
from .text import TOP_ROWS, Text
from .time_of_day import is_clock

_SAY_WHICH = "pass --header or --no-header"
_SUMMARY = re.compile(r"(grand )?(total|sum|average|mean|min|max|count)\w*:?", re.IGNORECASE)


def kind_of(cell: str, missing: Sequence[str] = numbers.MISSING) -> str:
    if cell in missing:
        return ""
    if numbers.is_number(cell) or cell.lower().lstrip("+-") in ("inf", "true", "false"):
        return "number"
    return "time" if dates.is_date(cell) or is_clock(cell) else "text"


def read_table(text: Text, options: Reading) -> Series:
    missing = (*numbers.MISSING, *options.missing_text)
    if not (top := text.top):
        raise ForecastError("the file is empty")
    kinds = {n: [kind_of(cell, missing) for cell in row] for n, row in top.items()}
    _require_numbers(kinds)
    columns = _column_kinds(list(kinds.values()))
    start = min(top) if options.skip_rows is not None else _first_row(top, kinds, columns)
    notes = [f"the table starts in row {start}"] * (start > min(top))
    width = max(len(row) for number, row in top.items() if number >= start)

    header = options.header
    if header is None:
        header = _has_names(top[start], kinds[start], columns)
    body = start + bool(header)
    if header and _is_units(top[start], top.get(body, []), kinds.get(body, []), columns):
        notes, body = [*notes, f"row {body} was taken for units"], body + 1
    sample = [row for number, row in top.items() if number >= body]
    # Read as text: what is not a number, and ids whose zeros matter.
    as_text = {i: object for i, kind in enumerate(columns[:width]) if kind in ("text", "time")}
    as_text |= {
        i: object for row in sample for i, cell in enumerate(row[:4]) if re.match(r"0\d", cell)
    }
    mark = options.decimal or _decimal_mark(text, sample, body - 1)
    cells = text.cells(body - 1, width, missing, decimal=mark, dtype=as_text)
    if header is None and (header := _has_ids(cells, columns, mark)):
        cells = cells.iloc[1:]
    if not header and start > min(top) and options.header is None:
        _require_title(text, top[min(top)], options)

    header = bool(header)
    names = top[start] if header else []
    last_row = cells.index[-1] if len(cells) else None
    cells = _without_footer(cells, columns)
    if len(cells) > 1 and cells.index[-1] == last_row and text.is_truncated():
        cells = cells.iloc[:-1]
        notes.append(f"the file ends in the middle of row {last_row}, which was left out")
    cells = _named(cells, names, start)
    has_content = cells.notna().any(axis=1)
    if not has_content.any():
        raise ForecastError("the file has no readings")
    series = from_frame(
        cells if has_content.all() else cells[has_content], options, mark, has_header=header
    )
    if series.times is None and options.freq != "none" and not has_content.all():
        cells = cells.loc[has_content.idxmax() : has_content[::-1].idxmax()]
        series = from_frame(_without_blank_lines(cells, text), options, mark, has_header=header)
    return replace(series, notes=(*notes, *series.notes))


def _require_numbers(kinds: dict[int, list[str]]) -> None:
    """Refuse prose, in which most rows have text and neither a number nor a time."""
    later_rows = list(kinds.values())[len(kinds) // 2 :]
    text_row_count = sum(set(row) - {""} == {"text"} for row in later_rows)
    # A long title is still above a table, whose rows are then the last ones.
    ends_in_table = len(later_rows) > 5 and all("number" in row for row in later_rows[-5:])
    if text_row_count > len(later_rows) / 2 and not ends_in_table:
        advice = "; if one starts further down, pass --skip-rows" * (len(kinds) == TOP_ROWS)
        raise ForecastError(
            f"it is not a table of numbers: up to row {max(kinds)} it has text, but no readings"
            + advice
        )


def _column_kinds(rows: list[list[str]]) -> list[str]:
    """What most cells of each column are, in the later rows."""
    later = zip_longest(*rows[len(rows) // 2 :], fillvalue="")
    counts = [Counter(filter(None, column)) for column in later]
    return [
        max(count, key=lambda kind: (count[kind], kind != "text"), default="") for count in counts
    ]


def _first_row(top: dict[int, list[str]], kinds: dict[int, list[str]], columns: list[str]) -> int:
    """The header or, without one, the first readings. A title fills fewer cells than they do."""
    used = [i for i, kind in enumerate(columns) if kind]

    def fits(number: int) -> bool:
        pairs = zip_longest(kinds[number], columns, fillvalue="")
        row = [(kind, usual) for kind, usual in pairs if kind]
        is_alone = len(row) == 1 < len(used) and row[0][0] != "number"
        return not is_alone and all(kind == (usual or "number") for kind, usual in row)

    def is_full(number: int) -> bool:
        filled = sum(i < len(top[number]) and top[number][i] != "" for i in used[1:] or used)
        is_comment = top[number][0].startswith("#") and number + 1 in top and not fits(number + 1)
        return filled >= max(1, 0.5 * len(used[1:])) and not is_comment

    first_readings = next(filter(fits, top), max(top))
    above = [number for number in top if number < first_readings and is_full(number)]
    if not above:
        return first_readings
    # Of several full rows, those that a blank line sets apart are a title, and so are sparse ones.
    block = [number for at, number in enumerate(above) if above[-1] - number < len(above) - at]

    def likeness(number: int) -> tuple[int, bool, int]:
        first, *others = top[number]
        return (
            sum(map(bool, others)),
            _is_time_header(first),
            kinds[number].count("text"),
        )

    return max(block, key=likeness)


def _is_time_header(cell: str) -> bool:
    is_index = cell.lower() in ("index", "unnamed: 0")
    return is_index or bool(TIME_NAME.fullmatch(cell) or get_calendar_field(cell))


def _require_title(text: Text, first: list[str], options: ReadOptions) -> None:
    """A single name, above rows such as 1,5."""
    if text.delimiter == "," and not options.delimiter and len(first) == 1:
        rows = [",".join(row) for row in islice(text.top.values(), 1, None)]
        if all(map(numbers.is_number, rows)):
            raise ForecastError(
                f"{rows[0]!r} could be one number or two; pass --delimiter ';' or --delimiter ','"
            )


def _is_units(names: list[str], row: list[str], kinds: list[str], columns: list[str]) -> bool:
    """A row that has no time where rows have one, or that is all in brackets."""
    if "text" not in kinds or "time" in kinds or kinds.count("number") > kinds.count("text"):
        return False
    has_times = "time" in columns or (
        "number" not in kinds and any(map(TIME_LIKE_NAME.fullmatch, names))
    )
    return has_times or all(cell[0] + cell[-1] in ("()", "[]") for cell in row if cell)


def _has_names(row: list[str], kinds: list[str], columns: list[str]) -> bool | None:
    """None for a first row of numbers, which may be ids."""
    pairs = list(zip(row, kinds, chain(columns, [""] * len(row)), strict=False))
    names = [cell for cell, kind, usual in pairs if kind == "text" and usual != "text"]
    if not names:
        return True if set(kinds) <= {"text", ""} and any(kinds) else None
    ids = [cell for cell, kind, _ in pairs if kind == "number"]
    is_labelled = kinds[0] == "text" and (columns[0] == "time" or _is_time_header(row[0]))
    could_be_ids = len(set(ids)) == len(ids) and all(cell.isdecimal() for cell in ids)
    if "time" in kinds[:1] or not (is_labelled or could_be_ids or len(names) > len(ids)):
        raise ForecastError(f"the first row has {names[0]!r} among its readings; {_SAY_WHICH}")
    return True


def _has_ids(cells: pd.DataFrame, columns: list[str], mark: str) -> bool:
    """Whether a first row of numbers holds the series' ids rather than readings."""
    first, rest = cells.iloc[0], cells.iloc[1:].dropna(how="all")
    if "time" in columns:
        return bool(pd.isna(first.iloc[columns.index("time")]))  # readings would have a time
    ids = (
        numbers.as_numbers(first.dropna(), mark).astype(float)
        if "text" not in columns
        else first[:0]
    )
    if rest.empty or ids.empty or not ids.is_unique or (ids % 1 != 0).any():
        return False
    readings = rest[ids.index].apply(pd.to_numeric, errors="coerce")
    if pd.isna(first.iloc[0]) and (pd.to_numeric(rest[0], errors="coerce").diff()[1:] == 1).all():
        return len(rest) > 1  # as pandas writes an index
    low, high = readings.min(), readings.max()
    far = (ids < low - (high - low)) | (ids > high + (high - low))
    whole = not (readings % 1 > 0).any(axis=None)
    counts_up = len(ids) > 1 and ids.iloc[0] in (0, 1) and (np.diff(ids) == 1).all()
    if len(ids) > 2 and (far.all() or (not whole and (counts_up or far.mean() > 0.5))):
        return True
    if whole and not counts_up and not far.any():
        return False
    raise ForecastError(f"the first row could be the series' ids or their readings; {_SAY_WHICH}")


def _decimal_mark(text: Text, sample: list[list[str]], skipped: int) -> str:
    mark, doubtful = numbers.decimal_mark(chain.from_iterable(sample))
    could_be_comma = text.delimiter != "," or b'"' in text.content
    if mark is None and (could_be_comma or numbers.find_grouped_integer(sample)):
        cells = chain.from_iterable(islice(text.rows(), skipped, None))
        mark, doubtful = numbers.decimal_mark(map(str.strip, cells))
        # 1.234 is a decimal, unless semicolons separate the cells or its column has integers.
        if doubtful and "," not in doubtful and text.delimiter != ";":
            doubtful = numbers.find_grouped_integer(islice(text.rows(), skipped, None))
    elif doubtful and "," not in doubtful:
        doubtful = None
    if doubtful:
        raise ForecastError(
            f"{doubtful!r} could have a decimal mark or a thousands separator; "
            "pass --decimal ',' or --decimal '.'"
        )
    return mark or "."


def _without_footer(cells: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Totals and notes below the table start with text that no row of the table starts with."""
    first = next((i for i, kind in enumerate(columns) if kind), None)
    if first is None:
        return cells
    end = len(cells)
    for at in range(len(cells) - 1, max(len(cells) - 20, 0), -1):
        label, filled = cells.iloc[at, first], cells.iloc[at].count()
        if filled and not (isinstance(label, str) and kind_of(label.strip()) == "text"):
            break
        if filled and columns[first] == "text" and (cells.iloc[:at, first] == label).any():
            break  # the id of a series
        is_note = filled == 1 < sum(map(bool, columns))
        if filled and not (is_note or _SUMMARY.fullmatch(str(label).strip())):
            break
        end = at if filled else end
    return cells.iloc[:end]


def _named(cells: pd.DataFrame, names: list[str], row: int) -> pd.DataFrame:
    """An empty column is a dead sensor if it has a name, and a spreadsheet's margin if not."""
    filled = cells.notna().any().to_numpy()
    if not names:
        inner = np.flatnonzero(filled)
        cells = cells.iloc[:, inner[0] : inner[-1] + 1] if len(inner) else cells
        return cells.set_axis([str(int(column) + 1) for column in cells.columns], axis=1)
    labels = np.array(names + [""] * (cells.shape[1] - len(names)), dtype=object)
    cells = cells.set_axis(labels, axis=1).loc[:, filled | (labels != "")]
    if (cells.columns[1:] == "").any():
        raise ForecastError(
            f"row {row} leaves a column without a name; name it, or if that row is a title, "
            "pass --skip-rows"
        )
    return cells


def _without_blank_lines(cells: pd.DataFrame, text: Text) -> pd.DataFrame:
    """With no times to tell, a row of empty cells could be a gap in the layout or in the data."""
    empty = set(cells.index[cells.isna().all(axis=1)])
    blank = []
    for number, row in enumerate(islice(text.rows(), max(empty, default=0)), 1):
        if number in empty and not "".join(row).strip():
            if len(row) > 1 or cells.shape[1] == 1:
                raise ForecastError(
                    f"row {number} is empty and has no time; delete it, "
                    "or write NaN in it if that step's readings are missing"
                )
            blank.append(number)
    return cells.drop(index=blank)
