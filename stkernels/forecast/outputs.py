"""Files for people: tables that are safe in a spreadsheet, and pictures."""

import io
import math
import re
import warnings
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def as_text_cell(name: str) -> str:
    """With an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return "'" + name if re.match(r"\s*[=+@-]|[\t\r]", name) else name


def forecast_csv(forecast: pd.DataFrame) -> str:
    """Ten digits are more than a model has, and keep those of a reading with a large offset."""
    return forecast.rename(columns=as_text_cell).to_csv(lineterminator="\n", float_format="%.10g")


def csv_bytes(text: str) -> bytes:
    """With the mark, a spreadsheet reads names as UTF-8."""
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def encode_table(table: pd.DataFrame) -> bytes:
    safe = table.map(lambda cell: as_text_cell(cell) if isinstance(cell, str) else cell)
    return csv_bytes(safe.to_csv(index=False, lineterminator="\n"))


def png(figure: "Figure") -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks is drawn as a box
        figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def figure_text(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:#.4g}"
