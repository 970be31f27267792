"""From a file of readings to a trained and scored forecaster. Needs `stkernels[forecast]`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import ForecastError, require_extra

if TYPE_CHECKING:
    from .forecaster import Forecaster
    from .reading import read_series
    from .reading.graphs import read_graph
    from .series import Series

__all__ = ["ForecastError", "Forecaster", "Series", "read_graph", "read_series"]

_HOMES = {
    "Forecaster": "forecaster",
    "Series": "series",
    "read_graph": "reading.graphs",
    "read_series": "reading",
}

_NEEDED = "filelock lightning_fabric matplotlib pandas pydantic rich safetensors typer"
require_extra("forecast", "forecasting", *_NEEDED.split())


def __getattr__(name: str) -> Any:
    # As in the parent package, names load on first use so that `stkernels --help` is quick.
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
