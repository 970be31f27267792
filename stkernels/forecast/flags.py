"""Turns the fields of an options class into a command's flags."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Option

from .options import flag


def choices(annotation: Any) -> list[str]:
    """The words that an option of this type takes."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for part in get_args(annotation) for word in choices(part)]


def is_switch(entry: Field[Any]) -> bool:
    return entry.type in (bool, bool | None)


def _parameter(entry: Field[Any]) -> inspect.Parameter:
    """Text, which `validated` converts, so that every interface has the same checks."""
    help, kind, name = entry.metadata["help"], str, flag(entry.name)
    words = choices(entry.type)
    metavar = "|".join(words) if len(words) > 1 and entry.name != "period" else "VALUE"
    if is_switch(entry):
        kind, name = bool, f"{name}/--no-{name[2:]}"  # type: ignore[assignment]
    elif entry.default == ():
        kind, help = list[str], f"{help} May be repeated."  # type: ignore[assignment]
    if entry.default not in (None, ()) and entry.default is not False:
        help += f" [{'on' if entry.default is True else entry.default}]"
    option = Option(name, help=help, metavar=metavar, show_default=False)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        entry.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def flags_from(kind: type, only: Collection[str] | None = None) -> Callable[[Any], Any]:
    """For a command that takes them as `**given`. A flag that is left out is None."""

    def add(command: Any) -> Any:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        entries = [e for e in fields(kind) if e.name != "missing_text"]  # --missing takes it
        added = [_parameter(entry) for entry in entries if only is None or entry.name in only]
        command.__signature__ = signature.replace(parameters=own + added)
        return command

    return add
