"""Finds and builds a model: by its name among the `stkernels.models` entry points, or a user's."""

import copy
import inspect
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

import numpy as np
from torch import nn

from ..graph import Graph
from .errors import ForecastError

# A name, a module, or a class or function that builds one.
Model = str | nn.Module | Callable[..., nn.Module]
OWN = "own:"  # starts the stored name of a model that has no entry point
SIZES = ("num_nodes", "input_dim", "output_dim", "history", "horizon")  # that it may ask for
_KINDS: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number"}


def model_names() -> list[str]:
    return sorted(entry_points(group="stkernels.models").names)


def _as_it_was(module: nn.Module) -> Callable[[], nn.Module]:
    """So that a second fit starts where the first did, and not from rows that it will score."""
    weights = copy.deepcopy(module.state_dict())

    def restored() -> nn.Module:
        module.load_state_dict(weights)
        return module

    return restored


class Builder:
    def __init__(self, model: Model) -> None:
        self.build_with: Callable[..., nn.Module]
        self.defaults: dict[str, Any] = {}
        if isinstance(model, str):
            if model.startswith(OWN):
                raise ForecastError(
                    f"the run's model is your own {model.removeprefix(OWN)}; "
                    "open it in Python, with Forecaster.load(folder, model=...)"
                )
            if model not in (names := model_names()):
                raise ForecastError(f"the model must be one of {', '.join(names)}, not {model!r}")
            self.name, self.build_with = model, entry_points(group="stkernels.models")[model].load()
        elif isinstance(model, nn.Module):
            self.name, self.build_with = OWN + type(model).__name__, _as_it_was(model)
        elif callable(model):
            self.name, self.build_with = OWN + getattr(model, "__name__", "model"), model
        else:
            raise ForecastError(f"the model must be a name or a torch module, not {model!r}")
        self.parameters = inspect.signature(self.build_with).parameters
        if self.name.startswith(OWN):
            # Its width is fixed unless it asks for one, and it may read back to the host.
            self.defaults = {"calendar": "input_dim" in self.parameters, "cuda_graph": False}
            self.defaults |= {"learning_rate": 0.003, "weight_decay": 0, "level_noise": 0}
        self.defaults |= getattr(self.build_with, "forecast_defaults", {})
        takes_graph = "graph" in self.parameters
        self.max_graphs: int = getattr(self.build_with, "max_graphs", 1) if takes_graph else 0
        usual = self.defaults.pop("graph", "correlation")
        self.usual_graph: str | None = usual if takes_graph else None

    def checked(self, options: Any) -> dict[str, Any]:
        """As Python's own types, which a run can store. Each must be of its default's kind."""
        if not isinstance(options, Mapping):
            raise ForecastError(
                f"model_options must be a table of names and values, not {options!r}"
            )
        plain = {key: v.item() if isinstance(v, np.generic) else v for key, v in options.items()}
        for key, value in plain.items():
            kind = type(self.parameters[key].default) if key in self.parameters else None
            if kind in _KINDS and type(value) is not kind and (kind, type(value)) != (float, int):
                raise ForecastError(
                    f"model {self.name!r}: {key} must be {_KINDS[kind]}, not {value!r}"
                )
        return plain

    def arguments(self, sizes: tuple[int, ...], options: dict[str, Any]) -> dict[str, Any]:
        """All but the graph: the data's `sizes` that it asks for, `options`, and defaults.

        A run stores the defaults too, so that it still opens after one of them changes.
        """
        wanted = {
            key: value for key, value in zip(SIZES, sizes, strict=True) if key in self.parameters
        }
        if clash := sorted(set(options) & {*SIZES, "graph"}):
            raise ForecastError(f"model {self.name!r}: {clash[0]} comes from the data and the run")
        defaults = {key: p.default for key, p in self.parameters.items() if key != "graph"}
        return {k: v for k, v in defaults.items() if type(v) in (*_KINDS, str)} | wanted | options

    def build(self, arguments: dict[str, Any], graphs: list[Graph]) -> nn.Module:
        graph = {"graph": graphs if len(graphs) > 1 else graphs[0]} if graphs else {}
        try:
            return self.build_with(**arguments, **graph)
        except (TypeError, ValueError) as error:
            raise ForecastError(f"model {self.name!r}: {error}") from error
