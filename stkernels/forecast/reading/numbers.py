"""Numbers as people write them."""

import re
from collections.abc import Iterable

import pandas as pd

from ..errors import ForecastError

MISSING = (
    "",
    "NA",
    "N/A",
    "n/a",
    "na",
    "#N/A",
    "NaN",
    "nan",
    "NAN",
    "NULL",
    "null",
    "None",
    "<NA>",
)
_SPACERS = " \u00a0\u202f'’"  # that group thousands, whatever the decimal mark


def _pattern(mark: str, grouper: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouper}{_SPACERS}]\d{{3}})+)"
    return re.compile(rf"[-+−]?(?:{whole}(?:\{mark}\d*)?|\{mark}\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_number(cell: str) -> bool:
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def decimal_mark(cells: Iterable[str]) -> tuple[str | None, str | None]:
    """The mark that the first decisive cell has or, with none, a cell such as 1,234."""
    doubtful = None
    for cell in cells:
        if "," in cell or "." in cell:
            marks = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0], None
            if marks and (doubtful is None or "," in cell):
                doubtful = cell
    return None, doubtful


def find_grouped_integer(rows: Iterable[list[str]]) -> str | None:
    """Return a cell such as 1.229 whose column also has one such as 962.

    The `rows` have no cell that decides the decimal mark, so each dot precedes three digits. A
    writer of three fixed decimals would have written 962.000.
    """
    dotted_cells: dict[int, str] = {}
    integer_columns = set()
    for row in rows:
        for index, cell in enumerate(map(str.strip, row)):
            if "." in cell and index not in dotted_cells and is_number(cell):
                dotted_cells[index] = cell
            elif len(cell) == 3 and cell.isdecimal() and cell != "999":  # a common sentinel
                integer_columns.add(index)
    return next((cell for index, cell in dotted_cells.items() if index in integer_columns), None)


def as_numbers(column: pd.Series, mark: str = ".", empty: str = "a missing reading") -> pd.Series:
    if column.dtype.kind in "biuf":
        return column
    # A column that was parsed in parts mixes numbers with text.
    is_text = column.map(lambda cell: isinstance(cell, str), na_action="ignore").eq(True)
    texts = column[is_text].astype(object).str.strip()
    texts = texts.mask(texts.isin(MISSING)).replace(r"(?i)^true$", "1", regex=True)
    texts = texts.replace(r"(?i)^false$", "0", regex=True).dropna().astype(object)
    others = pd.to_numeric(column[~is_text].astype(object), errors="coerce")
    wrong = texts[~texts.str.fullmatch(_NUMBER[mark]).astype(bool)]
    for row, cell in (*wrong[:1].items(), *column[~is_text][others.isna()].dropna()[:1].items()):
        is_all_text = len(wrong) == column.count() > 1 and not is_number(str(cell))
        remedy = f"write numbers like 1234{mark}5, and leave {empty} empty"
        raise ForecastError(
            f"row {row} has {cell!r} in column {column.name!r}; "
            + ("leave that column out with --drop" if is_all_text else remedy)
        )
    plain = str.maketrans({"−": "-"} | dict.fromkeys(_SPACERS + ".,") | {mark: "."})
    numbers = pd.Series(float("nan"), column.index, name=column.name)
    numbers[texts.index], numbers[others.index] = texts.str.translate(plain).astype(float), others
    return numbers
