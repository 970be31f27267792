"""One object that trains, scores, saves and loads a model, and forecasts with it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..graph.causal import Progress
from . import baselines, metrics, report_files, run_format, runs, summaries
from .errors import ForecastError
from .fitted import Fitted
from .graphs import GraphSource
from .options import Options, ReadOptions, names_of
from .plans import Plan
from .prediction import Predictor
from .processes import is_main_process, launch, usable_device
from .reading import as_series, split_missing_text
from .registry import SIZES, Model
from .series import Series
from .splits import require_window, split_rows, window_origins
from .training import Epoch, Trainer
from .windows import Windows, find_forecast_origin

Folder = str | PathLike[str]


class Forecaster:
    """Forecasts the `target` columns or channels, `horizon` steps ahead from `history` steps.

    `model` is "agcrn" (the default), "gat-transformer" or "pyramid", whose constructor gets the
    `model_options`. It may also be your own module, from [B, history, N, C] to [B, horizon, N,
    target channels], or a class or function that builds one. A `graph` is "causal", "correlation",
    "identity", a file, a `Graph` or an adjacency matrix; "pyramid" also takes a list of two. Other
    keywords are the fields of `Options`, and those left out take the model's defaults.

    Data is a file, a `Series`, a DataFrame, an array or a tensor. Keywords that follow it are the
    fields of `ReadOptions`, such as `start` and `freq`.
    """

    def __init__(
        self,
        model: Model | None = None,
        history: int | None = None,
        horizon: int | None = None,
        target: str | int | Sequence[str | int] | None = None,
        *,
        graph: Any = None,
        model_options: dict[str, Any] | None = None,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> None:
        if misplaced := sorted(set(options) & set(names_of(ReadOptions))):
            raise ForecastError(f"{misplaced[0]} describes the data, so pass it to fit")
        options = split_missing_text(options)
        self._missing_text = options.pop("missing_text")
        given = {"history": history, "horizon": horizon, "target": target} | options
        self._plan = Plan(model, graph, model_options, given)
        self.device = usable_device(device)
        self._fitted: Fitted | None = None

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise ForecastError("this forecaster has not been fitted")
        return self._fitted

    @property
    def options(self) -> Options:
        return self._plan.options if self._fitted is None else self._fitted.options

    def fit(
        self,
        data: Any,
        out: Folder | None = None,
        *,
        overwrite: bool = False,
        resume: bool = False,
        start_from: Folder | None = None,
        on_graph: bool | Progress = True,
        on_start: Callable[[Fitted, Series], None] = lambda untrained, series: None,
        on_step: Callable[[int, int], None] = lambda done, total: None,
        on_epoch: Callable[[Epoch], None] = lambda epoch: None,
        **reading: Any,
    ) -> "Forecaster":
        """Trains on the first span of `data`, and keeps the epoch that is best on the second.

        Each epoch is saved in the folder `out`, from which `resume` goes on, if it holds a run.
        `start_from` is an earlier run, whose weights, scaler and graph this one continues.
        """
        folder = None if out is None else Path(out).expanduser()
        earlier = None if start_from is None else Path(start_from).expanduser()
        if resume and (folder is None or overwrite):
            raise ForecastError("--resume needs --out, and cannot go with --overwrite")
        if folder and earlier and folder.resolve() == earlier.resolve():
            raise ForecastError("--from continues a run into a new one; choose another --out")
        resume = resume and folder is not None and (folder / runs.MODEL_FILE).exists()
        writes_to = folder if is_main_process() else None
        if writes_to:  # before any long work
            source = data.source if isinstance(data, Series) else data
            report_files.require_no_collision(
                writes_to, source if isinstance(source, str | PathLike) else None
            )
            runs.require_free(writes_to, overwrite or resume)
        fitted, series = self._starting_point(
            data, reading, folder if resume else None, earlier, on_graph
        )
        options, windows = fitted.options, fitted.windows(series, self.device)
        origins = _training_origins(fitted, series, windows)
        if "validation" in origins:
            losses = baselines.compute_losses(
                windows, origins["validation"], fitted.clock.season, options
            )
            fitted = replace(fitted, baseline_losses=losses)
        fabric = launch(self.device, options.precision)
        trainer = Trainer(
            fabric, fitted.network, windows, origins, fitted.layout.shared_unit, options
        )
        with ExitStack() as stack:
            if writes_to:
                stack.enter_context(runs.claimed(writes_to, overwrite or resume))
                if not runs.holds_model(writes_to):  # else that stays until this one has a model
                    run_format.write_run(writes_to, fitted)
            self._fitted = fitted if fitted.state.epochs else self._fitted
            on_start(fitted, series)
            epochs = trainer.epochs(fitted.state, bool(fitted.earlier), on_step)
            stack.callback(epochs.close)
            for state in epochs:
                self._fitted = replace(fitted, state=state)
                if writes_to:
                    run_format.write_run(writes_to, self._fitted)
                on_epoch(state.epochs[-1])
        return self

    def _starting_point(
        self,
        data: Any,
        reading: dict[str, Any],
        stopped: Path | None,
        earlier: Path | None,
        on_graph: bool | Progress,
    ) -> tuple[Fitted, Series]:
        reading = {"missing_text": self._missing_text} | reading
        if (stored := stopped or earlier) is None:
            known = {name: getattr(self._plan.options, name) for name in ("drop", "missing")}
            series = as_series(data, **known | reading)
            return self._plan.start(series, self.device, on_graph), series
        fitted = run_format.read_run(stored, self._plan.model, self.device)
        series = fitted.read_data(data, {"missing": self._plan.options.missing} | reading)
        begin = self._plan.resume if stopped else self._plan.continue_from
        return begin(fitted, stored, series), series

    def spans(self, series: Series) -> dict[str, range]:
        """The rows for training, validation and testing."""
        return split_rows(series, self.options)

    def scored_origins(self, series: Series) -> dict[str, range]:
        """The validation and test windows, without any that the model was trained on."""
        options, seen = replace(self.options, refit=False), self.fitted.rows_trained_on(series)
        spans = split_rows(series, options)
        require_window("test", spans["test"], options, len(series.values))
        origins = {
            name: _after(window_origins(spans[name], options), seen) for name in list(spans)[1:]
        }
        if not origins["test"]:
            raise ForecastError(
                "the model was trained on the rows of this test span, so it has no test score; "
                "score it on newer data"
            )
        return {name: found for name, found in origins.items() if found}

    def evaluate(self, data: Any, *, missing: Any = (), **reading: Any) -> dict[str, Any]:
        """Scores on the validation and test spans of `data`, and two baselines' on the latter."""
        series = self.fitted.read_data(data, reading | {"missing": missing})
        windows = self.fitted.windows(series, self.device, missing)
        return self.score(windows, self.scored_origins(series))

    def score(self, windows: Windows, origins: dict[str, range]) -> dict[str, Any]:
        """`evaluate`, for a caller that already has the windows."""
        fitted = self.fitted
        forecasts: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
            name: Predictor(fitted, windows, split.start) for name, split in origins.items()
        }
        for name, period in baselines.get_periods(
            fitted.clock.season, origins["test"].start
        ).items():
            forecasts[f"test_{name}"] = partial(windows.repeat_period, period)
        std, batch_size = fitted.layout.select_targets(fitted.deviation), self.options.batch_size
        sums = {
            name: metrics.sum_errors(
                forecast, windows, origins[name.partition("_")[0]], batch_size, std
            )
            for name, forecast in forecasts.items()
        }
        methods = dict(
            zip(fitted.layout.variables, fitted.select_methods(origins["test"].start), strict=True)
        )
        return metrics.summarize(sums, fitted.layout.variables) | {"methods": methods}

    def predict(self, data: Any, *, missing: Any = (), **reading: Any) -> pd.DataFrame:
        """The steps after the last target value, in real units. Without times, rows count on."""
        fitted, series = self.fitted, self.fitted.read_data(data, reading | {"missing": missing})
        windows, horizon = fitted.windows(series, self.device, missing), self.options.horizon
        origin = find_forecast_origin(windows.raw.cpu().numpy())
        if origin < windows.history:
            raise ForecastError(
                f"the model reads {windows.history} rows, but the data has {origin} up to its "
                "last target value"
            )
        predictor = Predictor(fitted, windows, origin)
        for message in summaries.describe_forecast(fitted, windows, origin):
            warnings.warn(message, stacklevel=2)
        forecast = predictor.forecast_origin(origin)
        if not np.isfinite(forecast).all():
            raise ForecastError("the forecast is not finite; check the data for extreme values")
        index: pd.Index = pd.RangeIndex(origin, origin + horizon, name="step")
        if series.times is not None and (step := fitted.clock.step_in(series)):
            index = step.range(series.times[origin - 1 : origin], horizon + 1)[1:]
            index = index.rename("step" if series.dates is None else "time")
        return pd.DataFrame(forecast, index, fitted.layout.variables)

    def save(self, folder: Folder, *, overwrite: bool = False) -> None:
        run_directory, fitted = Path(folder).expanduser(), self.fitted
        if is_main_process():
            report_files.require_no_collision(run_directory, fitted.origin.source)
            with runs.claimed(run_directory, overwrite):
                run_format.write_run(run_directory, fitted)

    @classmethod
    def load(
        cls, folder: Folder, model: Model | None = None, *, device: str | torch.device | None = None
    ) -> "Forecaster":
        """A run holds no code, so one of your own `model` needs that again."""
        fitted = run_format.read_run(Path(folder).expanduser(), model, usable_device(device))
        if not fitted.state.epochs:
            raise ForecastError(f"{folder} has not finished an epoch; train it with --resume")
        graphs = [GraphSource(graph, fitted.layout.names) for graph in fitted.graphs]
        chosen = {key: value for key, value in fitted.arguments.items() if key not in SIZES}
        forecaster = cls(
            fitted.model if model is None else model,
            graph=graphs or None,
            model_options=chosen,
            device=device,
            **asdict(fitted.options),
        )
        forecaster._fitted = fitted
        return forecaster


def _training_origins(fitted: Fitted, series: Series, windows: Windows) -> dict[str, range]:
    """Each span's windows. The held-out ones begin after what an earlier run was trained on."""
    counts = [run.rows_trained_on(series, fitted.layout) for run in fitted.earlier]
    seen, origins = max(counts, default=0), {}
    for name, span in split_rows(series, fitted.options).items():
        require_window(name, span, fitted.options, len(series.values))
        origins[name] = _after(window_origins(span, fitted.options), 0 if name == "train" else seen)
        if not origins[name]:
            raise ForecastError(
                f"the earlier run was trained on this {name} span; pass --refit, or a "
                f"--split whose validation begins after row {seen}"
            )
        if windows.raw[origins[name].start : span.stop].isnan().all():
            raise ForecastError(f"every reading to forecast in the {name} span is missing")
    return origins


def _after(origins: range, rows: int) -> range:
    return range(max(origins.start, rows), origins.stop)
