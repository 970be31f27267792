"""Elements that several parts of the page use. All of them render user data as text."""

import base64
from typing import Any

from nicegui import ui

from .. import outputs
from ..metrics import TITLES

ROWS_PER_PAGE = 12


class ErrorBanner:
    """Fixed to the top of the viewport, so that it is visible at any scroll position."""

    def __init__(self) -> None:
        position = "fixed top-2 left-1/2 -translate-x-1/2 z-[7000] w-max max-w-[90vw]"
        style = "no-wrap items-center px-4 py-2 rounded shadow-lg bg-red-700 text-white"
        with ui.row().classes(f"{position} {style}") as self._row:
            self._label = ui.label().classes("max-h-[40vh] overflow-auto").props("role=alert")
            ui.button(icon="close", on_click=self.clear).props(
                "flat round dense color=white aria-label=Dismiss"
            )
        self.clear()

    def show(self, message: str) -> None:
        self._label.text = message
        self._row.set_visibility(bool(message))

    def clear(self) -> None:
        self.show("")


def create_message_label(color_class: str) -> ui.label:
    return ui.label().classes(f"whitespace-pre-line text-sm empty:hidden {color_class}")


def encode_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def create_score_table(heading: str, scores_by_label: dict[str, Any]) -> None:
    """Cells show rounded values, and sort by the exact ones."""
    columns: list[dict[str, Any]] = [
        {"name": "label", "label": heading, "field": "label", "align": "left"}
    ]
    for key, title in TITLES.items():
        column = {"name": key, "label": title, "field": key, "sortable": True}
        columns.append(column | {":format": f"(value, row) => row.{key}_text"})
    rows = [
        {
            "label": label,
            **scores,
            **{f"{key}_text": outputs.figure_text(value) for key, value in scores.items()},
        }
        for label, scores in scores_by_label.items()
    ]
    pagination = ROWS_PER_PAGE if len(rows) > ROWS_PER_PAGE else None
    table = ui.table(columns=columns, rows=rows, row_key="label", pagination=pagination)
    table.props("flat dense").classes("w-full")
