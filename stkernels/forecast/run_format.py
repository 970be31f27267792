"""Converts between `Fitted` and the description and tensors of model.safetensors.

Format 2 grows without a new version number:

- A field or tensor group that a file lacks takes its default, which must reproduce the behavior
  from before the field existed. An option declares that value as `if_absent`.
- A reader ignores unknown fields and tensors. A writer therefore lists in `required_features` each
  addition that changes the forecast, and a reader refuses a feature that is not in `FEATURES`.

Format 1 is format 2 without any of the optional fields.
"""

import inspect
import warnings
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.causal import CausalGraph
from ..graph.graph import STATE_KEYS, Graph
from . import report_files, runs
from .clock import Clock
from .domain import Domain
from .errors import DirectoryUnavailableError, ForecastError, listed
from .fitted import Fitted
from .layout import Layout
from .levels import Levels
from .options import Options, validated
from .origin import Origin
from .registry import Builder, Model
from .scaler import Scaler
from .steps import Step
from .training import Checkpoint, Epoch

FEATURES = ("normalize_levels", "baseline_fallback", "preserve_sign")  # boolean options
_CAUSAL_GRAPH_FIELDS = ("period", "week", "notes")
_STATE_FIELDS = ("best_loss", "loss_scale", "variable_losses")
_STATE_PREFIXES = {"best": "network.", "last": "resume.network.", "optimizer": "resume.optimizer."}

Record = TypeVar("Record")


def write_run(run_directory: Path, fitted: Fitted) -> None:
    """Replace the model file, and remove the report, which describes the previous weights."""
    description = {
        key: getattr(fitted, key)
        for key in ("model", "arguments", "graph_labels", "baseline_losses")
    }
    description |= {
        key: asdict(getattr(fitted, key)) for key in ("options", "layout", "clock", "origin")
    }
    description["required_features"] = [name for name in FEATURES if getattr(fitted.options, name)]
    description["earlier"] = [asdict(origin) for origin in fitted.earlier]
    description["graphs"] = [
        {key: getattr(graph, key) for key in _CAUSAL_GRAPH_FIELDS if hasattr(graph, key)}
        for graph in fitted.graphs
    ]
    description["epochs"] = [epoch._asdict() for epoch in fitted.state.epochs]
    description |= {key: getattr(fitted.state, key) for key in _STATE_FIELDS}

    tensors = {"scaler.series_deviation": torch.tensor(fitted.deviation)}
    for group in "scaler", "levels", "domain":
        if (arrays := getattr(fitted, group)) is not None:
            tensors |= {f"{group}.{key}": torch.tensor(a) for key, a in arrays._asdict().items()}
    for name, prefix in _STATE_PREFIXES.items():
        tensors |= {prefix + key: value for key, value in getattr(fitted.state, name).items()}
    for index, graph in enumerate(fitted.graphs):
        tensors |= graph.state_dict(prefix=f"graph.{index}.")
    with runs.stage_files(
        {run_directory / runs.MODEL_FILE: runs.encode_model(description, tensors)}
    ):
        report_files.remove_report(run_directory)


def require_same_model(directory: Path, fitted: Fitted) -> None:
    """Raise if `directory` has a model other than `fitted`. The epochs' records identify one."""
    if (directory / runs.MODEL_FILE).exists():
        epochs = [
            _build_record(Epoch, epoch) for epoch in runs.read_description(directory)["epochs"]
        ]
        if epochs != fitted.state.epochs:
            raise DirectoryUnavailableError(f"{directory} now holds another model")


def read_run(run_directory: Path, model: Model | None, device: torch.device) -> Fitted:
    """`model` is needed only for a run of a user's own model."""
    description, tensors = runs.read_model(run_directory)
    if unknown := sorted(set(description.get("required_features", ())) - set(FEATURES)):
        raise ForecastError(f"{run_directory} uses {listed(unknown)}; upgrade stkernels to open it")

    def get_tensors(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    def get_arrays(group: str) -> dict[str, np.ndarray]:
        return {key: tensor.numpy() for key, tensor in get_tensors(f"{group}.").items()}

    graphs = [
        _build_graph(get_tensors(f"graph.{index}."), attributes)
        for index, attributes in enumerate(description["graphs"])
    ]
    state_fields = {key: description.get(key) for key in _STATE_FIELDS}
    state_fields |= {name: get_tensors(prefix) for name, prefix in _STATE_PREFIXES.items()}
    state_fields["epochs"] = [_build_record(Epoch, epoch) for epoch in description["epochs"]]
    state = _build_record(Checkpoint, state_fields)
    builder = Builder(description["model"] if model is None or isinstance(model, str) else model)
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the constructor's warnings were shown in training
        is_built = isinstance(model, nn.Module)
        network = builder.build(*(({}, []) if is_built else (description["arguments"], graphs)))
    try:
        network.load_state_dict(state.best)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ForecastError(
            f"the weights in {run_directory} do not fit the model: {cause}"
        ) from error
    options = {
        option.name: description["options"].get(option.name, option.metadata.get("if_absent"))
        for option in fields(Options)
    }
    clock = _build_record(Clock, description["clock"])
    scaler, levels, domain = map(get_arrays, ("scaler", "levels", "domain"))
    return Fitted(
        description["model"],
        description["arguments"],
        graphs,
        description["graph_labels"],
        network.to(device, torch.float32).eval(),
        validated(Options, options),
        _build_record(Layout, description["layout"]),
        replace(clock, step=clock.step and Step(*clock.step)),
        _build_record(Scaler, scaler),
        scaler["series_deviation"],
        _build_record(Origin, description["origin"]),
        [_build_record(Origin, origin) for origin in description["earlier"]],
        state,
        _build_record(Levels, levels) if levels else None,
        _build_record(Domain, domain) if domain else None,
        description.get("baseline_losses", {}),
    )


def _build_record(cls: type[Record], stored: dict[str, Any]) -> Record:
    """Construct a dataclass or named tuple from the `stored` fields that it declares."""
    return cls(**{key: stored[key] for key in inspect.signature(cls).parameters if key in stored})


def _build_graph(tensors: dict[str, Tensor], attributes: dict[str, Any]) -> Graph:
    edges, node_count, weights = (tensors[key] for key in STATE_KEYS)
    if "lags" not in tensors:
        return Graph(edges, node_count, weights)
    graph = CausalGraph(edges, node_count, weights, tensors["lags"])
    vars(graph).update({key: attributes[key] for key in _CAUSAL_GRAPH_FIELDS if key in attributes})
    return graph
