"""A model with all that it needs to forecast and to go on training."""

from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..graph.graph import Graph
from . import baselines
from .clock import Clock
from .domain import Domain
from .errors import ForecastError
from .layout import Layout
from .levels import Levels
from .missing import blank_markers, reject_outages
from .options import Options, Reading, validated
from .origin import Origin
from .reading import as_series, split_missing_text
from .scaler import Scaler
from .series import Series
from .training import Checkpoint
from .windows import Windows, find_forecast_origin

_OF_ONE_FILE = ("header", "skip_rows", "delimiter", "decimal", "encoding")


@dataclass(frozen=True)
class Fitted:
    model: str
    arguments: dict[str, Any]  # that built the network, with the graphs
    graphs: list[Graph]
    graph_labels: list[str]  # what each was made from
    network: nn.Module
    options: Options
    layout: Layout
    clock: Clock
    scaler: Scaler
    deviation: np.ndarray  # [N, C], unpooled, for the scores; NaN if constant in training
    origin: Origin
    earlier: list[Origin]  # of the run that this one continued, if any
    state: Checkpoint
    levels: Levels | None = None
    domain: Domain | None = None
    baseline_losses: dict[str, baselines.VariableLosses] = field(default_factory=dict)

    @property
    def is_in_real_units(self) -> bool:
        return self.layout.shared_unit and self.layout.outputs == 1

    @property
    def loss_title(self) -> str:
        unit = "real units" if self.is_in_real_units else "training deviations"
        return f"{self.options.loss.upper()} in {unit}"

    def read_data(self, data: Any, reading: dict[str, Any]) -> Series:
        """As the training data was read, but for what `reading` says."""
        reading = split_missing_text(reading)
        given = {name: value for name, value in reading.items() if value not in (None, ())}
        markers = self.options.missing + validated(Reading, given).missing
        given |= {"drop": self.options.drop, "missing": markers}
        stored = dict(self.origin.read_with)
        start = stored.pop("start", None)
        if start and "start" not in given:
            del stored["freq"]  # it would average a file that has times
        if isinstance(data, Series):
            stored = {name: stored[name] for name in stored if name == "freq"}
        elif isinstance(data, str | PathLike) != bool(self.origin.source):
            stored = {name: stored[name] for name in stored if name in ("freq", "repeats")}
        # What described one file's looks would misread another that needs no help.
        general = {name: value for name, value in stored.items() if name not in _OF_ONE_FILE}
        series = None
        if general != stored:
            with suppress(ForecastError):
                series = as_series(data, **stored | given)
        if series is None or not self.origin.is_start_of(series):
            try:
                series = as_series(data, **general | given)
            except ForecastError:
                if series is None:
                    raise
        # Other rows have another start.
        if start and series.dates is None and self.origin.is_start_of(series):
            return as_series(series, start=start, freq=self.origin.read_with["freq"])
        return series

    def read_own_data(self, reading: dict[str, Any]) -> Series:
        source = self.origin.source
        if not source or not Path(source).is_file():
            raise ForecastError(f"the run's data ({source or 'no file'}) is not here; name a FILE")
        series = self.read_data(source, reading)
        if not self.origin.is_same(series):
            raise ForecastError(f"{source} has changed since training; name it as FILE to score it")
        return series

    def select_values(self, data: Series, markers: tuple[float | str, ...]) -> np.ndarray:
        """Return the model's [T, N, C] of `data`, with NaN for the sentinel values `markers`."""
        values = self.layout.select(data)
        blank_markers(values, markers, self.layout.series_labels, self.scaler)
        return values

    def windows(self, data: Series, device: torch.device, missing: Any = ()) -> Windows:
        """`missing` are markers besides those of the training data."""
        missing = split_missing_text({"missing": missing})["missing"]
        markers = self.options.missing + validated(Options, {"missing": missing}).missing
        values, calendar = self.select_values(data, markers), self.clock.inputs(data)
        if self.domain is not None:
            origin = find_forecast_origin(self.layout.select_targets(values))
            input_rows = slice(max(origin - self.options.history, 0), origin)
            reject_outages(values, markers, self.layout.series_labels, self.domain, input_rows)
        lengths = self.options.history, self.options.horizon
        return Windows(values, calendar, self.layout, self.scaler, self.levels, lengths, device)

    def select_methods(self, first_origin: int | None = None) -> list[str]:
        """Return "network" or a baseline's name for each variable.

        A baseline that needs more rows than precede `first_origin` is not a candidate.
        """
        losses = {}
        if self.options.baseline_fallback and self.state.variable_losses:
            season = self.clock.season
            periods = baselines.get_periods(season, first_origin or season or 0)
            losses = {name: row for name, row in self.baseline_losses.items() if name in periods}
            losses[baselines.NETWORK] = self.state.variable_losses
        is_masked = (
            np.zeros_like(self.scaler.mean) if self.levels is None else self.levels.is_masked
        )
        std = self.layout.select_targets(self.deviation).ravel()
        weights = np.ones_like(std) if self.is_in_real_units else std**-self.options.loss_power
        return baselines.select_methods(
            losses, weights, self.layout.select_targets(is_masked).ravel()
        )

    def rows_trained_on(self, data: Series) -> int:
        return max(
            origin.rows_trained_on(data, self.layout) for origin in (self.origin, *self.earlier)
        )
