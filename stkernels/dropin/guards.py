"""Generates the function that checks, at each call, what verification assumed.

The function is straight-line Python, which is cheap in eager mode and which `torch.compile`
converts into guards of its own.
"""

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

MISSING: Any = type(
    "Missing", (), {}
)  # a class, because torch.compile can compare those by identity
_COMPARED_BY_VALUE = (bool, int, float, str, torch.dtype, torch.device)
# Whether torch.compile can trace the attributes of a function, and `list(module.__dict__)`.
COMPILER_TRACES_INTROSPECTION = torch.__version__ >= "2.14"
_NUMPY_CLASSES = (np.generic, np.ndarray)
_COMPARED_BY_IDENTITY = (FunctionType, BuiltinFunctionType, ModuleType, type, torch.ScriptFunction)


def is_guardable(value: Any) -> bool:
    """Return whether `value` is immutable, or is code whose attributes are guarded when read."""
    if type(value) is tuple:
        return all(map(is_guardable, value))
    is_scalar = type(value) in _COMPARED_BY_VALUE or isinstance(value, np.number | np.bool_)
    return value is None or is_scalar or isinstance(value, _COMPARED_BY_IDENTITY)


class GuardBuilder:
    """Collects conditions as Python expressions, in evaluation order and without duplicates."""

    def __init__(self) -> None:
        self._statements: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self._namespace: dict[str, Any] = {
            "MISSING": MISSING,
            "Tensor": torch.Tensor,
            "is_compiling": torch.compiler.is_compiling,
            "strided": torch.strided,
            "autocast_dtypes": (torch.float32, torch.bfloat16, torch.float16),
        }

    def add_constant(self, value: Any) -> str:
        """Return an expression for `value`."""
        name = f"constant_{id(value)}"
        self._namespace[name] = value
        return name

    def add_variable(self, expression: str) -> str:
        """Return the name of a variable that holds `expression`, which is evaluated once."""
        if expression not in self._variables:
            self._variables[expression] = f"variable_{len(self._variables)}"
            self._statements[f"{self._variables[expression]} = {expression}"] = None
        return self._variables[expression]

    def require(self, condition: str) -> None:
        self._statements[f"if not ({condition}): return False"] = None

    def require_value(self, expression: str, value: Any) -> None:
        """Require that `expression` still equals `value`, which must be guardable."""
        if value is None or type(value) is bool:
            self.require(f"{expression} is {value}")
        elif isinstance(value, _COMPARED_BY_IDENTITY):
            self.require(f"{expression} is {self.add_constant(value)}")
        elif isinstance(value, np.generic):  # torch.compile presents it as an array
            variable, classes = self.add_variable(expression), self.add_constant(_NUMPY_CLASSES)
            self.require(f"isinstance({variable}, {classes}) and {variable}.ndim == 0")
            self.require(f"{variable}.item() == {self.add_constant(value.item())}")
        else:
            variable = self.add_variable(expression)
            self.require(f"type({variable}) is {self.add_constant(type(value))}")
            if type(value) is tuple:
                self.require(f"len({variable}) == {len(value)}")
                for index, item in enumerate(value):
                    self.require_value(f"{variable}[{index}]", item)
            else:
                self.require(f"{variable} == {self.add_constant(value)}")

    def require_not_shadowed(self, module: str, name: str) -> None:
        """Require that no instance attribute of `module` hides the class attribute `name`."""
        names = f"{module}.__dict__"
        if COMPILER_TRACES_INTROSPECTION:  # it does not guard a membership test on the dict
            names = f"(list({names}) if is_compiling() else {names})"
        self.require(f"{name!r} not in {names}")

    def require_unmodified(self, function: FunctionType) -> None:
        """Require the same code and defaults, which a reloader such as IPython's replaces."""
        name = self.add_constant(function)
        condition = f"{name}.__code__ is {self.add_constant(function.__code__)}"
        if function.__defaults__:
            condition += f" and {name}.__defaults__ == {self.add_constant(function.__defaults__)}"
        for key, value in (function.__kwdefaults__ or {}).items():
            condition += f" and {name}.__kwdefaults__[{key!r}] == {self.add_constant(value)}"
        self.require(
            condition if COMPILER_TRACES_INTROSPECTION else f"is_compiling() or {condition}"
        )

    def build(self, parameters: Sequence[str], result: str) -> Callable[..., bool]:
        """Return a function of `parameters` that gives `result` if every condition holds."""
        lines = [f"def check_guards({', '.join(parameters)}):", *self._statements]
        source = "\n    ".join([*lines, f"return {result}"])
        exec(compile(source, "<stkernels guards>", "exec"), self._namespace)
        return self._namespace["check_guards"]
