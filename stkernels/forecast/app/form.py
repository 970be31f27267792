"""The form with the model and its options."""

from collections.abc import Collection
from dataclasses import Field, fields
from typing import Any

from nicegui import ui

from ..flags import choices, is_switch
from ..options import Options, ReadOptions, flag, names_of
from ..registry import Builder, model_names
from .list_fields import split_list_field

MAIN_LABELS = {
    "history": "History",
    "horizon": "Horizon",
    "learning_rate": "Learning rate",
    "epochs": "Epochs",
}
LIST_OPTIONS = ("target", "drop", "missing")
# The web UI reads no graph or names file, and `missing` accepts text too.
HIDDEN_OPTIONS = ("names", "missing_text", "directed", "distance_weights")


class OptionsForm:
    def __init__(self) -> None:
        # Fields that keep their value when the model changes.
        self._edited_names: set[str] = set()
        self._is_applying_defaults = False
        model = ui.select(model_names(), label="Model", value="agcrn").classes("w-full")
        self._inputs: dict[str, Any] = {"model": model}
        with ui.grid(columns=2).classes("w-full gap-y-0"):
            self._inputs |= {name: ui.input(label) for name, label in MAIN_LABELS.items()}
            self._inputs["graph"] = ui.select(["causal", "correlation", "identity"], label="Graph")
            self._inputs["threshold"] = ui.input("Graph threshold", value="0.6")
        for title, options in (
            ("Columns and missing values", [o for o in fields(Options) if o.name in LIST_OPTIONS]),
            ("How to read the file", fields(ReadOptions)),
            ("More on training", fields(Options)),
        ):
            with ui.expansion(title).classes("w-full").props("dense"):
                for option in options:
                    if option.name not in (*self._inputs, *HIDDEN_OPTIONS):
                        self._inputs[option.name] = _create_input(option)
        self._apply_model_defaults()
        model.on_value_change(self._apply_model_defaults)
        self._inputs["graph"].on_value_change(self._update_threshold_input)
        for name in (*MAIN_LABELS, "graph"):
            self._inputs[name].on_value_change(lambda _, name=name: self._record_edit(name))

    def get_training_values(self) -> dict[str, Any]:
        return self._get_values(self._inputs)

    def get_reading_values(self) -> dict[str, Any]:
        """Return the options that `stkernels predict` accepts."""
        return self._get_values([*names_of(ReadOptions), "missing"])

    def _get_values(self, names: Collection[str]) -> dict[str, Any]:
        return {
            name: split_list_field(name, field.value) if name in LIST_OPTIONS else field.value
            for name, field in self._inputs.items()
            if name in names and field.enabled and field.value
        }

    def _record_edit(self, name: str) -> None:
        if not self._is_applying_defaults:
            self._edited_names.add(name)

    def _apply_model_defaults(self) -> None:
        builder = Builder(self._inputs["model"].value)
        defaults: dict[str, str | None] = {
            name: str(builder.defaults.get(name, getattr(Options, name))) for name in MAIN_LABELS
        }
        self._is_applying_defaults = True
        for name, default in (defaults | {"graph": builder.usual_graph}).items():
            if name not in self._edited_names or not self._inputs[name].value:
                self._edited_names.discard(name)
                self._inputs[name].value = default
        self._is_applying_defaults = False
        self._inputs["graph"].set_enabled(builder.max_graphs > 0)
        self._update_threshold_input()

    def _update_threshold_input(self) -> None:
        graph = self._inputs["graph"]
        self._inputs["threshold"].set_enabled(graph.enabled and graph.value == "correlation")


def _create_input(option: Field[Any]) -> Any:
    """The label is the command-line flag, because error messages name options that way."""
    values = ["true", "false"] if is_switch(option) else choices(option.type)
    is_choice = len(values) > 1 and option.name != "period"
    label = flag(option.name)
    field = ui.select(values, label=label, clearable=True) if is_choice else ui.input(label)
    field.classes("w-full").props("dense")
    hint = " Separate several with commas." if option.name in LIST_OPTIONS else ""
    ui.label(option.metadata["help"] + hint).classes("text-xs text-gray-500 -mt-3")
    return field
