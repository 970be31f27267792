"""Delimited text: its delimiter, its rows and its cells."""

import bz2
import csv
import gzip
import io
import lzma
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd

from ..errors import ForecastError
from ..options import ReadOptions
from . import dates, numbers
from .time_of_day import is_clock

MAX_BYTES = 4 << 30
MAX_COLUMNS = 200_000
SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
ENCODING = "utf-8-sig"
TOP_ROWS = 100  # that decide the layout
_CHUNK_BYTES = 1 << 22
_BINARY_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|%PDF-|PK\x03\x04|\xd0\xcf\x11\xe0")
_MARKUP_START = re.compile(rb"\s*(?:[\[{]|<[!?]|<(?:html|table|svg)\b)", re.IGNORECASE)
_QUOTED_CELL = re.compile(r'(?<![^\t;|, \n])"[^"]*(?:""[^"]*)*"')


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX", name)]
        if len(names) != 1:
            raise ForecastError(f"it holds {len(names)} files; unpack the one to read")
        require_small_enough(archive.getinfo(names[0]).file_size)
        return archive.open(names[0])


COMPRESSIONS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def require_small_enough(size: int) -> None:
    if size > MAX_BYTES:
        raise ForecastError(f"the file is above the limit of {MAX_BYTES >> 30} GiB, unpacked")


def _read_bytes(path: Path) -> bytes:
    require_small_enough(path.stat().st_size)
    open_archive = COMPRESSIONS.get(path.suffix.lower())
    with open_archive(path) if open_archive else path.open("rb") as file:
        if _BINARY_SIGNATURE.match(file.read(8)):
            raise ForecastError("it is not a table in text, but an image, a document or an archive")
        # bzip2 stores no unpacked size, and gzip only modulo 4 GiB, so the bytes are counted.
        while open_archive and file.read(_CHUNK_BYTES):
            require_small_enough(file.tell())
        file.seek(0)
        return file.read()


def _open_lines(content: bytes, newline: str | None) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=newline)


def _find_delimiter(content: bytes, skipped_row_count: int) -> str:
    """Count delimiters outside quotes. A CSV parser with the wrong one would misplace those."""
    lines = filter(str.strip, islice(_open_lines(content, None), skipped_row_count, None))
    sample = _QUOTED_CELL.sub("0", "".join(islice(lines, TOP_ROWS))).rstrip("\n").split("\n")
    sample = sample[min(len(sample) // 2, 30) :]  # below any title
    # A comma can stand inside a number or a name, so it comes after the others.
    for delimiter in "\t;|,":
        rows = [line for line in sample if line.strip(delimiter + " ")]
        if sum(delimiter in line for line in rows) > len(rows) / 2:
            return delimiter
    # numpy.savetxt separates by spaces; but 1 234 may be one number.
    is_spaced = sum(_is_several_numbers(line.split()) for line in sample) > len(sample) / 2
    return " " if is_spaced else ","


@dataclass
class Text:
    content: bytes  # UTF-8
    delimiter: str
    skipped_row_count: int = 0  # above the table

    @staticmethod
    def read(path: Path, options: ReadOptions) -> "Text":
        content = _read_bytes(path).decode(options.encoding or ENCODING).lstrip("\ufeff").encode()
        if b"\0" in content:
            raise UnicodeError
        if _MARKUP_START.match(content) and content[-100:].rstrip().endswith((b"]", b"}", b">")):
            raise ForecastError("it is not a table, but JSON, HTML or XML; export the data as CSV")
        skipped_row_count = options.skip_rows or 0
        delimiter = options.delimiter or _find_delimiter(content, skipped_row_count)
        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter, delimiter)
        return Text(content, delimiter, skipped_row_count)

    def rows(self) -> Iterator[list[str]]:
        return self._split_lines(_open_lines(self.content, ""))

    def _split_lines(self, lines: Iterable[str]) -> Iterator[list[str]]:
        stripped = map(str.strip, lines) if self.delimiter == " " else lines
        try:
            yield from csv.reader(stripped, delimiter=self.delimiter, skipinitialspace=True)
        except csv.Error as error:
            raise ForecastError(
                f"it is not a table, or a quote is not closed: a cell is above the limit of "
                f"{csv.field_size_limit():,} characters"
            ) from error

    @cached_property
    def top(self) -> dict[int, list[str]]:
        """The first rows that have content, by their number from 1."""
        rows = islice(enumerate(self.rows(), 1), self.skipped_row_count, None)
        filled = ((number, row) for number, row in rows if "".join(row).strip())
        top = {}
        for number, row in islice(filled, TOP_ROWS):
            if len(row) > MAX_COLUMNS:
                raise ForecastError(f"row {number} is above the limit of {MAX_COLUMNS:,} columns")
            top[number] = [cell.strip() for cell in row]
        return top

    def is_truncated(self) -> bool:
        """Return whether the last line has no line end, and is shorter than those before it.

        It then lacks a cell, or decimals that each of the previous 40 rows has in its last cell.
        """
        if self.content.endswith((b"\n", b"\r")):
            return False
        tail = self.content[-_CHUNK_BYTES:].splitlines()[1:][-41:]
        lines = [line.decode() for line in tail if line.strip()]
        if len(lines) < 2 or any(line.count('"') % 2 for line in lines):  # a multi-line cell
            return False
        *previous, last = self._split_lines(lines)
        if any(previous[-1][len(last) :]):
            return True
        *decimal_counts, last_count = (_count_decimals(row[-1]) for row in (*previous, last))
        is_fixed_point = len(previous) == 40 and len(set(decimal_counts)) == 1
        is_sentinel = not re.fullmatch(r"-?\d+[.,]?\d*", last[-1].strip())
        return is_fixed_point and not is_sentinel and last_count < decimal_counts[0]

    def cells(self, skipped: int, width: int, missing: Sequence[str], **how: Any) -> pd.DataFrame:
        """The rows after the first `skipped`. Rows are numbered from 1, and columns from 0."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # as_numbers names the cell
            warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop cells
            try:
                cells = pd.read_csv(
                    io.BytesIO(self.content),
                    sep=r"\s+" if self.delimiter == " " else self.delimiter,
                    skiprows=skipped,
                    names=range(width),
                    index_col=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    na_values=missing,
                    keep_default_na=False,
                    **how,
                )
            except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
                detail = str(error).partition("C error: ")[2].strip() or "a row is too long"
                raise ForecastError(f"the rows do not line up ({detail})") from error
        return cells.set_axis(cells.index + skipped + 1)


def _count_decimals(cell: str) -> int:
    return len(match[1]) if (match := re.search(r"[.,](\d+)\s*$", cell)) else 0


def _is_several_numbers(row: list[str]) -> bool:
    values = row[2:] if len(row) > 2 and is_clock(row[1]) else row[1:]
    if not values or not all(map(numbers.is_number, values)):
        return False
    return not numbers.is_number(" ".join(row)) and not dates.is_date(" ".join(row))
