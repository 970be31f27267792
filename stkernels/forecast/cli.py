"""The command line. Commands import what they need, so that --help does not wait for torch."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .errors import DirectoryUnavailableError, ForecastError, require_extra
from .flags import flags_from
from .options import Options, ReadOptions, read_config, sort_out, validated

app = typer.Typer(
    help="Spatio-temporal forecasting on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")
]
Data = Annotated[Path, Argument(help="CSV, xlsx, Parquet, .npz, .npy, .mat or .h5.")]
Run = Annotated[Path, Argument(help="A folder that `train` made.")]


def _model_option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip().replace("-", "_"), json.loads(value.lower())
    except ValueError as error:
        raise ForecastError(
            f"write --model-option as in width=64 or per_node=true, not {text!r}"
        ) from error


@app.command()
def demo(epochs: int = 8, device: Device = None) -> None:
    """Train and score AGCRN on generated traffic, in about a minute."""
    from . import terminal
    from .forecaster import Forecaster
    from .report import Report
    from .synthetic import synthetic_traffic

    forecaster = Forecaster(model_options={"hidden_dim": 32}, epochs=epochs, device=device)
    terminal.show_scores(Report(forecaster, terminal.fit(forecaster, synthetic_traffic())))


@app.command()
@flags_from(ReadOptions)
@flags_from(Options)
def train(
    file: Data,
    out: Annotated[Path, Option(help="The folder for the run.")],
    model: Annotated[str | None, Option(help="agcrn, gat-transformer or pyramid. [agcrn]")] = None,
    config: Annotated[
        Path | None, Option(help="A TOML file of these options. Flags take precedence.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    start_from: Annotated[
        Path | None, Option("--from", help="An earlier run, to continue on this file.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
    graph: Annotated[
        list[str] | None,
        Option(
            help="causal, correlation, identity, or a file with a matrix or an edge list. "
            "The pyramid network takes this option twice for two graphs."
        ),
    ] = None,
    model_option: Annotated[
        list[str] | None, Option(help="An argument of the model, as in width=64. May be repeated.")
    ] = None,
    device: Device = None,
    **given: Any,
) -> None:
    """Train on the first 60% of a file, choose on the next 20%, and score on the rest.

    The defaults in brackets are AGCRN's. With --resume or --from they are that run's.
    """
    reading, settings = sort_out(read_config(config) if config else {})
    flags = sort_out(given | {"model": model, "graph": graph, "device": device})
    reading, settings = reading | flags[0], settings | flags[1]
    if model_option:
        chosen = settings.get("model_options", {})
        settings["model_options"] = {**chosen, **dict(map(_model_option, model_option))}

    from . import terminal
    from .forecaster import Forecaster
    from .processes import is_main_process
    from .report import Report

    forecaster, out = Forecaster(**settings), out.expanduser()
    how = {"out": out, "overwrite": overwrite, "resume": resume, "start_from": start_from}
    try:
        series = terminal.fit(forecaster, file, **how, **reading)
    except KeyboardInterrupt:
        terminal.say([f"Stopped. Each finished epoch is in {out}; --resume goes on from there."])
        raise typer.Exit(130) from None
    if is_main_process():
        report = Report(forecaster, series)
        terminal.show_scores(report)
        report.write(out)
        terminal.say([f"The run is in {out}, and its tables and pictures in {out / 'report'}"])


@app.command()
@flags_from(ReadOptions)
@flags_from(Options, ["missing"])
def evaluate(
    run: Run,
    file: Annotated[
        Path | None, Argument(help="The default is the file it was trained on.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="A new folder for the report. Without a FILE it goes in the run.")
    ] = None,
    plot: Annotated[
        list[str] | None, Option(help="A variable to draw. May be repeated. [the first 48]")
    ] = None,
    device: Device = None,
    **given: Any,
) -> None:
    """Score a run on a file, split in time as it was for training."""
    from . import report_files, runs, terminal
    from .forecaster import Forecaster
    from .report import Report

    (reading, settings), run, out = sort_out(given), run.expanduser(), out and out.expanduser()
    if out:
        report_files.require_no_collision(out, file)
        runs.require_free(out, overwrite=False)
    elif plot and (file or settings):
        raise ForecastError("--plot needs --out here, so that the run keeps its own report")
    forecaster = Forecaster.load(run, device=device)
    fitted = forecaster.fitted
    series = fitted.read_data(file, reading | settings) if file else fitted.read_own_data(reading)
    report = Report(forecaster, series, **settings)
    terminal.show_scores(report)
    if out or plot:
        report.write(out or run, plot or ())
    elif not (file or settings):
        try:
            report.write(run)
        except DirectoryUnavailableError as error:
            typer.echo(f"Note: the report was not updated, because {error}.", err=True)


@app.command()
@flags_from(ReadOptions)
@flags_from(Options, ["missing"])
def predict(run: Run, file: Data, device: Device = None, **given: Any) -> None:
    """Write the steps after a file's end to standard output, as CSV."""
    from .forecaster import Forecaster
    from .outputs import forecast_csv
    from .summaries import describe_methods

    reading, settings = sort_out(given)
    forecaster = Forecaster.load(run, device=device)
    series = forecaster.fitted.read_data(file, reading | settings)
    forecast = forecaster.predict(series, **settings)
    for note in series.notes:
        typer.echo(f"Note: {note}.", err=True)
    for line in describe_methods(forecaster.fitted):
        typer.echo(line, err=True)
    sys.stdout.buffer.write(forecast_csv(forecast).encode())


@app.command()
@flags_from(ReadOptions)
@flags_from(Options, ["drop", "missing", "period", "lags", "seed"])
def graph(
    file: Data,
    out: Annotated[
        Path | None,
        Option(
            help="The edge list, by default FILE's name with _graph.csv. A .png goes beside it."
        ),
    ] = None,
    alpha: Annotated[
        float | None, Option(help="The chance that a series gets a false parent. [0.01]")
    ] = None,
    estimator: Annotated[
        str | None, Option(help="knn, or gaussian: quick, but only for linear links. [knn]")
    ] = None,
    max_parents: Annotated[int | None, Option(help="For each series. [5]")] = None,
    max_samples: Annotated[
        int | None, Option(help="Steps in each test. [4000, or 2000 for many series]")
    ] = None,
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those two files.")] = False,
    **given: Any,
) -> None:
    """Find which series drive which, and write the edges and a picture."""
    from . import graph_report, summaries, terminal
    from .graphs import discover
    from .layout import Layout
    from .missing import blank_markers, reject_outages
    from .processes import usable_device
    from .reading import read_series

    reading, settings = sort_out(given)
    options = validated(Options, settings)
    series = read_series(file, drop=options.drop, missing=options.missing, **reading)
    layout = Layout.choose(series, options)
    values, names = layout.select(series)[:, :, :1], layout.series_labels
    blank_markers(values, options.missing, names, None)
    reject_outages(values, options.missing, names)
    out = out or Path(f"{file.stem}_graph.csv")
    edges, picture = graph_report.claim(out, Path(str(series.source)), overwrite)
    terminal.say(summaries.of_series(series))
    terminal.say([f"Only {layout.channel_labels[0]} is read."] * (layout.shape[1] > 1))
    how = {"alpha": alpha, "estimator": estimator, "device": usable_device(device)}
    how |= {"max_parents": max_parents, "max_samples": max_samples}
    how |= {name: getattr(options, name) for name in ("period", "lags", "seed")}
    with terminal.progress_bar() as show:
        chosen = {name: value for name, value in how.items() if value is not None}
        found = discover(values[:, :, 0], series.dates, show, **chosen)
    terminal.say(summaries.of_graph(found, "causal", names))
    graph_report.write(found, names, edges, picture)
    terminal.say([f"The edges are in {edges}, and their picture in {picture}"])


@app.command()
def reproduce(
    folder: Annotated[Path, Argument(help="With any of PEMS03, 04, 07 and 08, as .npz files.")],
    out: Annotated[Path, Option(help="For the runs. Stopped ones go on.")] = Path("runs/paper"),
    epochs: Annotated[int | None, Option(help="In place of the recipe's 100.")] = None,
    device: Device = None,
) -> None:
    """Train AGCRN by its authors' recipe, and compare errors and time with published ones."""
    from .paper import reproduce

    reproduce(folder, out, epochs, device)


@app.command("app")
def web_page(
    port: Annotated[int, Option(min=1, max=65535, help="On 127.0.0.1.")] = 8080,
    runs: Annotated[Path, Option(help="The folder for runs and uploads.")] = Path("runs"),
    browser: Annotated[bool, Option(help="Open the page.")] = True,
    device: Device = None,
) -> None:
    """Train and forecast on a web page. It offers the data files in the current folder."""
    require_extra("app", "the web page", "nicegui")
    from .app.server import serve

    serve(port, runs, browser, device)


@app.command()
def info() -> None:
    """Show which backend serves each op on this machine, and why."""
    from ..diagnostics import describe

    typer.echo(describe())


@app.command()
def check(
    backend: Annotated[
        str | None, Option(help="cpp, triton or cuda. The default is those in use.")
    ] = None,
) -> None:
    """Compare every op, forward and backward, with its float64 reference."""
    from ..diagnostics import run_checks

    if not run_checks(backend, typer.echo):
        raise typer.Exit(1)
