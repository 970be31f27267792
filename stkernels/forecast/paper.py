"""`stkernels reproduce`: the AGCRN authors' recipe, beside a published reproduction on an A100."""

import re
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from . import terminal
from .errors import ForecastError
from .forecaster import Forecaster
from .options import read_config
from .outputs import figure_text
from .processes import is_main_process
from .report import Report

RECIPE = Path(__file__).parent / "recipes" / "agcrn-paper.toml"


class Published(NamedTuple):
    mae: float
    mape: float
    rmse: float
    minutes: int  # for 100 epochs
    embed_dim: int = 10


PUBLISHED = {
    "PEMS03": Published(15.89, 14.89, 27.98, 50),
    "PEMS04": Published(19.54, 12.93, 31.87, 40),
    "PEMS07": Published(21.09, 8.97, 34.92, 105),
    "PEMS08": Published(16.50, 10.64, 26.52, 25, embed_dim=2),
}


def reproduce(folder: Path, out: Path, epochs: int | None, device: str | None) -> None:
    files: dict[str, Path] = {}
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if found := re.fullmatch(r"pems[0d]([3478])\.npz", path.name.lower()):
            files.setdefault(f"PEMS0{found[1]}", path)
    if not files:
        raise ForecastError(f"{folder} has none of {', '.join(f'{n}.npz' for n in PUBLISHED)}")

    table = Table("Data", "", "MAE", "MAPE %", "RMSE", "Epochs", "Minutes")
    for name, published in PUBLISHED.items():
        cells = [f"{value:.2f}" for value in published[:3]]
        table.add_row(name, "published, A100", *cells, "100", str(published.minutes))
        if name not in files:
            table.add_row("", "not run: no file", end_section=True)
            continue
        recipe = read_config(RECIPE)
        recipe["epochs"] = recipe["epochs"] if epochs is None else epochs
        recipe["model_options"]["embed_dim"] = published.embed_dim
        forecaster = Forecaster(**recipe, device=device)
        series = terminal.fit(forecaster, files[name], out=out / name, resume=True)
        if is_main_process():
            report, done = Report(forecaster, series), forecaster.fitted.state.epochs
            report.write(out / name)
            cells = [figure_text(report.scores["test"][key]) for key in ("mae", "mape", "rmse")]
            cells += [str(len(done)), f"{sum(epoch.seconds for epoch in done) / 60:.1f}"]
            table.add_row("", f"stkernels, {forecaster.device}", *cells, end_section=True)
    terminal.console.print(table)
