"""Training and scores as a person sees them in a terminal."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from . import summaries
from .fitted import Fitted
from .forecaster import Forecaster
from .metrics import MASKING_RULE, TITLES
from .outputs import figure_text
from .processes import is_main_process
from .report import FORECASTS, Report
from .series import Series
from .training import Epoch

MOST_ROWS = 12  # of a table by step or by variable

# Markup is off, so a name or a path is printed as it is.
console = Console(
    markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=not is_main_process()
)


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def say(lines: Iterable[str]) -> None:
    for line in lines:
        console.print(_printable(line))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    with (
        Progress(*columns, console=console, refresh_per_second=2, transient=True) as progress,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", summaries.SAID)
        task = progress.add_task("Starting", total=None)

        def show(stage: str, done: int, total: int) -> None:
            progress.update(task, description=stage, completed=done, total=total)

        yield show


def fit(forecaster: Forecaster, data: Any, **how: Any) -> Series:
    """`Forecaster.fit` with a progress bar. Gives the data as it was read."""
    read: list[Series] = []

    def on_start(fitted: Fitted, series: Series) -> None:
        read.append(series)
        say([*summaries.of_run(fitted, series), f"It trains on {forecaster.device}."])

    def on_epoch(epoch: Epoch) -> None:
        line = f"epoch {epoch.number:>3}  train {figure_text(epoch.train_loss)}"
        is_judged = epoch.validation_loss is not None
        line += f"  validation {figure_text(epoch.validation_loss)}" * is_judged
        say([f"{line}  {epoch.seconds:.0f} s{'  best' * (epoch.is_best and is_judged)}"])

    with progress_bar() as show:
        forecaster.fit(
            data,
            on_graph=show,
            on_start=on_start,
            on_step=lambda done, total: show("Training", done, total),
            on_epoch=on_epoch,
            **how,
        )
    options, epochs = forecaster.options, forecaster.fitted.state.epochs
    if len(epochs) < options.epochs:
        say([f"It stopped early, after {options.patience} epochs without a better one."])
    if not any(epoch.is_best for epoch in epochs):
        say(["No epoch was better than the earlier run, whose weights are kept."])
    return read[0]


def show_scores(report: Report) -> None:
    if not report.is_scored:
        say(["It was trained on all rows, so it has no test score."])
        say(summaries.describe_methods(report.fitted))
        return
    scores, horizon = report.scores, report.fitted.options.horizon
    table = Table("", "Rows", *TITLES.values())
    for name, title in FORECASTS.items():
        if name in scores:
            origins = report.origins[name.partition("_")[0]]
            rows = f"{origins[0] + 1}-{origins[-1] + horizon}"
            table.add_row(title, rows, *map(figure_text, scores[name].values()))
    console.print(table)
    for part in ("step", "variable"):
        _show_part(report, part)
    say([MASKING_RULE, *summaries.describe_methods(report.fitted)])
    if "test_seasonal" in scores:
        say([f"The seasonal baseline repeats the last {report.fitted.clock.season} steps."])


def _show_part(report: Report, part: str) -> None:
    frame, title = report.table(part), f"Test, by {part}"
    if len(frame) > MOST_ROWS and part == "variable":
        title += f": the {MOST_ROWS} worst of {len(frame)}"
        frame = frame.nlargest(MOST_ROWS, "normalized_rmse")
    elif len(frame) > MOST_ROWS:
        frame = frame.iloc[np.linspace(0, len(frame) - 1, MOST_ROWS).round().astype(int)]
    shown = {key: TITLES[key] for key in ("mae", "rmse", "mape", "normalized_rmse")}
    shown |= {"last_value_mae": "Last value\nMAE", "seasonal_mae": "Seasonal\nMAE"}
    shown = {key: heading for key, heading in shown.items() if key in frame}
    table = Table("", *shown.values(), title=title, title_justify="left")
    for label, *cells in frame[[part, *shown]].itertuples(index=False):
        table.add_row(_printable(str(label)), *map(figure_text, cells))
    console.print(table)
