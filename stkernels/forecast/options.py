"""Every option, declared once for Python, the command line, TOML files and the web page.

This module loads quickly, because `stkernels --help` needs it. docs/accuracy.md gives the
measurements behind the defaults.
"""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_origin

from annotated_types import Ge, Interval

from .errors import ForecastError

Count = Annotated[int, Interval(ge=1, le=10**9)]
NotNegative = Annotated[float, Ge(0)]
_CONFIG = {"coerce_numbers_to_str": True, "allow_inf_nan": False}


def _option(default: Any, description: str, **metadata: Any) -> Any:
    """`if_absent` is the value for a stored run that lacks the option, if it is not `default`."""
    return field(default=default, metadata={"help": description, **metadata})


@dataclass(frozen=True)
class ReadOptions:
    """What a file cannot say for itself. A message names the one that is needed."""

    __pydantic_config__ = _CONFIG

    header: bool | None = _option(None, "Whether a first row of numbers holds names.")
    skip_rows: Annotated[int, Ge(0)] | None = _option(None, "The rows above the table.")
    delimiter: str | None = _option(None, "What separates cells: a character, tab or space.")
    decimal: Literal[".", ","] | None = _option(None, "The decimal mark.")
    encoding: str | None = _option(None, "Of text that is not UTF-8, as in cp1252 or utf-16.")
    sheet: str | None = _option(None, "The workbook's sheet to read.")
    key: str | None = _option(None, "The array or table to read, in .npz, .mat or .h5.")
    axes: str | None = _option(
        None, "An array's axes, as in series,time,channel. Axes with one name are merged."
    )
    names: str | None = _option(None, "A file with the series' names, one on each line.")
    time_column: str | None = _option(None, "The column of times.")
    id_column: str | None = _option(None, "The column that names the series in a long table.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = _option(None, "For dates like 01/02/2024.")
    repeats: Literal["mean", "first", "last"] | None = _option(
        None, "What to keep of different readings at one time."
    )
    start: str | None = _option(None, "The first row's time, for data without times.")
    freq: str | None = _option(
        None,
        "The step, as in 5min, h or D. Data with times is averaged onto it; none ignores them.",
    )
    missing_text: tuple[str, ...] = _option((), "Text that stands for a missing reading.")


@dataclass(frozen=True)
class Options:
    """All that decides a run's result, besides its data, model and graph."""

    __pydantic_config__ = _CONFIG

    history: Count = _option(12, "Steps that the model reads.")
    horizon: Count = _option(12, "Steps that it forecasts.")
    target: tuple[str, ...] = _option(
        (), "A column or channel to forecast. The default is every column, or channel 0."
    )
    drop: tuple[str, ...] = _option((), "A column or channel to leave out.")
    targets_only: bool = _option(False, "Leave out all that is not a target.")
    missing: tuple[float | Literal["none"], ...] = _option(
        (), "A number that marks a missing reading, or none if extremes and zeros are real."
    )
    calendar: bool = _option(True, "Time of day and day of week as inputs, when times are known.")
    shared_unit: bool | None = _option(
        None, "Whether the loss is in real units. By default it is for arrays, and not for tables."
    )
    scaler: Literal["series", "pooled"] = _option(
        "series", "Standardise each series, or all with one mean and deviation."
    )
    normalize_levels: bool = _option(
        True, "Subtract a drifting series' last value from each window.", if_absent=False
    )
    baseline_fallback: bool = _option(
        True, "Forecast a variable with a baseline that wins on validation.", if_absent=False
    )
    preserve_sign: bool = _option(
        True, "Bound a forecast at 0 if its series has never changed sign.", if_absent=False
    )

    threshold: Annotated[float, Interval(ge=0, le=1)] | None = _option(
        None, "The absolute correlation that makes an edge; 0.6 by default."
    )
    directed: bool = _option(False, "An edge list's edges go one way only.")
    distance_weights: bool = _option(False, "Weigh an edge list's edges by exp(-(d/σ)²).")
    period: Annotated[int, Ge(2)] | Literal["auto", "none"] = _option(
        "auto", "Steps in a season, for the causal graph and the seasonal baseline; or none."
    )
    lags: Count = _option(1, "How many steps earlier a cause may act.")

    split: str = _option(
        "0.6,0.2,0.2",
        "Training, validation and test as shares or row counts, or the dates of the two cuts.",
    )
    reach_back: bool = _option(False, "A span's first windows read the rows before it.")
    refit: bool = _option(False, "Train on all rows, and claim no score.")
    stride: Count = _option(1, "An epoch takes every n-th window.")

    loss: Literal["mae", "mse"] = _option("mae", "What training lowers.")
    epochs: Count = _option(8, "Passes over the training span. The schedule spans them all.")
    patience: Count = _option(15, "Stop after this many epochs without a better validation loss.")
    batch_size: Count = _option(32, "Windows in a step, over all processes.")
    learning_rate: Annotated[float, Interval(gt=0, le=1e30)] = _option(0.02, "The schedule's peak.")
    schedule: Literal["linear", "cosine", "constant"] = _option("linear", "How the rate falls.")
    optimizer: Literal["muon", "adam"] = _option("muon", "muon uses Adam for the smaller weights.")
    weight_decay: NotNegative = _option(0.05, "Decoupled, as in AdamW.")
    level_noise: NotNegative = _option(
        0.15, "Random shift of each series' training window, in standard deviations."
    )
    clip_norm: NotNegative = _option(5.0, "The largest norm of a gradient; 0 for no limit.")
    precision: Literal["float32", "bf16", "fp16"] = _option("float32", "Of the training steps.")
    cuda_graph: bool = _option(True, "On a GPU, replay the step as a CUDA graph.")
    seed: Annotated[int, Interval(ge=0, lt=2**32)] = _option(0, "Of every random draw.")

    @property
    def loss_power(self) -> int:
        return 2 if self.loss == "mse" else 1


@dataclass(frozen=True)
class Reading(ReadOptions):
    """With the two options of a run that reading must know."""

    drop: tuple[str, ...] = ()
    missing: tuple[float | Literal["none"], ...] = ()


Kind = TypeVar("Kind")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_of(kind: type) -> list[str]:
    return [entry.name for entry in fields(kind)]


@cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def validated(kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    """Takes text for any type, and a single value for a list. None leaves the default."""
    from pydantic import ValidationError

    types, values = {entry.name: entry.type for entry in fields(cast(Any, kind))}, {}
    for name, value in given.items():
        if name not in types:
            raise ForecastError(f"there is no option {name!r}; `stkernels train --help` lists them")
        value = value.tolist() if hasattr(value, "tolist") else value
        is_list = isinstance(value, list | tuple | range)
        if name in ("split", "axes") and is_list:
            value = ",".join(map(str, value))
        elif name in ("start", "names") and value is not None:
            value = str(value)
        elif get_origin(types[name]) is tuple and not is_list and value is not None:
            value = [value]
        if value is not None:
            values[name] = value
    try:
        return _validator(cast(Any, kind)).validate_python(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        faults = [fault for fault in error.errors() if fault["loc"][0] == name]
        wanted = [f["msg"].removeprefix("Input should be ").split(", unable")[0] for f in faults]
        raise ForecastError(
            f"{flag(name)} must be {' or '.join(wanted)}, not {faults[0]['input']!r}"
        ) from error


def sort_out(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Flags, a TOML file or a form, as those for reading and the rest. Empty ones are dropped.

    There `missing` takes text as well as numbers.
    """
    rest = {name: value for name, value in given.items() if value not in (None, "", [], ())}
    reading = {name: rest.pop(name) for name in names_of(ReadOptions) if name in rest}
    markers = rest.pop("missing", [])
    for marker in markers if isinstance(markers, list | tuple) else [markers]:
        text = str(marker).strip().replace("−", "-")
        if re.fullmatch(r"none|[-+]?\.?\d[\d.]*(e[-+]?\d+)?", text.lower()):
            rest["missing"] = [*rest.get("missing", []), text.lower()]
        elif re.fullmatch(r"[-\d.]+,[-\d., ]+", text):
            raise ForecastError(f"give --missing once for each number, as in -9.5; not {text!r}")
        else:
            reading["missing_text"] = [*reading.get("missing_text", []), str(marker)]
    return reading, rest


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file whose keys are the flags' names."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ForecastError(f"{path} is not TOML in UTF-8: {error}") from error
    return {key.replace("-", "_"): value for key, value in config.items()}
