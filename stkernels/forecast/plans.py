"""What a forecaster was asked for, and the model that training therefore starts from.

That is a new one, a stopped run to resume, or a finished run to continue on more data.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..graph.causal import Progress
from .clock import Clock
from .domain import Domain
from .errors import ForecastError
from .fitted import Fitted
from .graphs import graph_sources, require_options_apply
from .layout import Layout
from .levels import Levels
from .missing import blank_markers, reject_outages
from .options import Options, flag, validated
from .origin import Origin
from .registry import Builder, Model
from .scaler import Scaler, compute_moments
from .series import Series
from .splits import get_test_start, has_shares, require_window, split_rows
from .training import Checkpoint, seeded

# What the weights, the scaler and the graph depend on, and a continued run therefore keeps.
_BUILT_IN = {"history", "horizon", "target", "drop", "targets_only", "calendar", "shared_unit"}
_BUILT_IN |= {"scaler", "threshold", "directed", "distance_weights", "period", "lags"}
_BUILT_IN |= {"normalize_levels"}


class Plan:
    """None stands for what was left out, which a stored run or a default then decides."""

    def __init__(
        self, model: Model | None, graph: Any, model_options: Any, options: dict[str, Any]
    ) -> None:
        self.model, self.graphs = model, graph_sources(graph)
        self.builder = Builder("agcrn" if model is None else model)
        self.model_options = self.builder.checked(model_options or {})
        self.given = {name: value for name, value in options.items() if value is not None}
        self.options = validated(Options, self.builder.defaults | self.given)

    def start(self, data: Series, device: torch.device, on_graph: bool | Progress) -> Fitted:
        builder, options = self.builder, self.options
        sources = self.graphs or graph_sources(builder.usual_graph)
        if len(sources) > (most := builder.max_graphs):
            limit = f"at most {most} graph{'s' * (most > 1)}" if most else "no graph"
            raise ForecastError(f"the model {builder.name} takes {limit}")
        if all(source.kind != "given" for source in sources):
            require_options_apply(sources, options)
        layout, spans = Layout.choose(data, options), split_rows(data, options)
        for name, span in spans.items():
            require_window(name, span, options, len(data.values))
        values, rows = layout.select(data), len(spans["train"])
        blank_markers(values, options.missing, layout.series_labels, None)
        reject_outages(values, options.missing, layout.series_labels)
        training, dates = values[:rows], None if data.dates is None else data.dates[:rows]

        clock = Clock.choose(data, training, options)
        scaler = Scaler.fit(training, pooled=options.scaler == "pooled")
        before_test = values[: get_test_start(spans)]
        levels = None
        if options.normalize_levels:
            levels = Levels.fit(before_test, rows, layout, scaler, options, clock.season)
        sizes = values.shape[1], values.shape[2] + clock.width, layout.outputs
        arguments = builder.arguments(
            (*sizes, options.history, options.horizon), self.model_options
        )
        graphs = [
            source.read(data, layout, options)
            if source.is_users
            else source.estimate(training[:, :, 0], dates, options, on_graph, device)
            for source in sources
        ]
        with seeded(device, options.seed):
            network = builder.build(arguments, graphs).to(device, torch.float32)
        return Fitted(
            builder.name,
            arguments,
            graphs,
            [source.label for source in sources],
            network,
            options,
            layout,
            clock,
            scaler,
            compute_moments(training)[1],
            Origin.of(data, layout, rows),
            [],
            Checkpoint.initial(network),
            levels,
            Domain.fit(before_test),
        )

    def resume(self, stored: Fitted, folder: Path, data: Series) -> Fitted:
        if not stored.origin.is_same(data):
            raise ForecastError(
                f"the data is not what {folder} was trained on; to continue on new data, "
                f"pass --from {folder} with a new --out"
            )
        # A step that could not be captured must be able to go on without.
        options = self._options_over(stored, folder, data, set(self.given) - {"cuda_graph"})
        return replace(stored, options=options)

    def continue_from(self, stored: Fitted, folder: Path, data: Series) -> Fitted:
        if not stored.state.epochs:
            raise ForecastError(f"{folder} has not finished an epoch; train it with --resume")
        options = self._options_over(stored, folder, data, set(self.given) & _BUILT_IN)
        spans = split_rows(data, options)
        rows = len(spans["train"])
        is_fixed = not options.refit and "split" not in self.given and not has_shares(options)
        if is_fixed and not stored.origin.is_same(data):
            raise ForecastError(
                f"the --split of {folder} is fixed, so training would not reach the new rows; "
                "pass another, or --refit"
            )
        origin = Origin.of(data, stored.layout, rows)
        # Of the runs before, only the one that got furthest into this data matters.
        furthest = max(
            (stored.origin, *stored.earlier),
            key=lambda run: run.rows_trained_on(data, stored.layout),
        )
        # A refit has no validation split, so it keeps the earlier run's choice of baselines.
        state = Checkpoint.initial(stored.network)
        state = state._replace(variable_losses=stored.state.variable_losses)
        domain = stored.domain
        if domain is not None or options.preserve_sign:
            new_domain = Domain.fit(
                stored.select_values(data, options.missing)[: get_test_start(spans)]
            )
            domain = new_domain if domain is None else domain.merge(new_domain)
        return replace(
            stored, options=options, origin=origin, earlier=[furthest], state=state, domain=domain
        )

    def _options_over(self, stored: Fitted, folder: Path, data: Series, fixed: set[str]) -> Options:
        """The run's options, and over them those that were given. The `fixed` ones must agree."""
        options = validated(Options, asdict(stored.options) | self.given)
        pairs = {flag(n): (getattr(stored.options, n), getattr(options, n)) for n in sorted(fixed)}
        if "missing" in fixed:  # "none" disables checks, and changes no value
            stored_markers, markers = (
                [m for m in o.missing if m != "none"] for o in (stored.options, options)
            )
            pairs["--missing"] = stored_markers, markers
        if isinstance(self.model, str):
            pairs = {"--model": (stored.model, self.model)} | pairs
        pairs |= {key: (stored.arguments.get(key), v) for key, v in self.model_options.items()}
        for name, (was, now) in pairs.items():
            if was != now:
                raise ForecastError(f"{folder} was trained with {name} {was}, not {now}")
        is_same = len(self.graphs) in (0, len(stored.graphs))
        for source, label, graph in zip(
            self.graphs, stored.graph_labels, stored.graphs, strict=False
        ):
            if source.is_users:
                given = source.read(data, stored.layout, options)
                is_same &= torch.equal(given.edge_index, graph.edge_index.cpu())
                is_same &= torch.equal(given.weights, graph.weights.cpu())
            else:
                is_same &= source.label == label
        if not is_same:
            raise ForecastError(f"{folder} was trained with another --graph")
        return options
