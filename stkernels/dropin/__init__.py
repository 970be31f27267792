"""`accelerate`: runs the supported layers of third-party models on the fused ops."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import nn

from .adapters import find_adapter
from .patching import patch_layer, unpatch_layer

__all__ = ["Layer", "Report", "accelerate", "restore"]

Model = TypeVar("Model", bound=nn.Module)


class Layer(NamedTuple):
    name: str  # as in named_modules()
    family: str
    reason: str | None  # why it was not patched


class Report(NamedTuple):
    changed: list[Layer]
    left: list[Layer]

    def __str__(self) -> str:
        lines = [
            f"accelerated {layer.name or 'the model'} ({layer.family})" for layer in self.changed
        ]
        lines += [
            f"left {layer.name or 'the model'} ({layer.family}): {layer.reason}"
            for layer in self.left
        ]
        return "\n".join(f"stkernels: {line}" for line in lines or ["found no layer that it knows"])


def accelerate(model: Model, *, report: Callable[[Report], object] | None = print) -> Model:
    """Patch `model` in place, and return it. Its parameters, keys and results stay the same.

    A layer is patched only if its code is verified to compute what the fused op does. `report`
    receives the patched layers, and the unpatched ones with their reasons.
    """
    result = Report([], [])
    covered: set[nn.Module] = set()
    for name, module in _list_modules(model):
        if adapter := find_adapter(module):
            reason = patch_layer(module, adapter)
            # The submodules of a patched layer are patched too, for the calls that it declines.
            if module not in covered:
                (result.left if reason else result.changed).append(
                    Layer(name, adapter.name, reason)
                )
            if not reason:
                covered.update(module.modules())
    if report:
        report(result)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate` in place, and return the model."""
    for _, module in _list_modules(model):
        unpatch_layer(module)
    return model


def _list_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return list(model.named_modules())
