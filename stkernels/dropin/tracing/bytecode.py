"""A stack machine for the bytecode of CPython 3.10 to 3.14.

It implements only data movement and jumps. `Tracer` decides every operation on a value, and an
opcode without a handler fails verification.
"""

import dis
import inspect
import operator
import re
import sys
from collections.abc import Generator
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from .values import Location

if TYPE_CHECKING:
    from .tracer import Tracer

_VERSION = sys.version_info[:2]
_NULL: Any = object()
_NO_OPS = {"NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "GEN_START", "NOT_TAKEN"}
_NO_OPS |= {"TO_BOOL"}  # a conditional jump or UNARY_NOT follows it
_EXCEPTION_HANDLERS = {"SETUP_FINALLY", "SETUP_WITH", "PUSH_EXC_INFO"}
_ALIASES = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_CLOSURE": "LOAD_FAST",
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": "LOAD_FAST_LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "POP_ITER": "POP_TOP",
    "CALL_METHOD": "CALL",
    "JUMP_ABSOLUTE": "JUMP",
    "JUMP_FORWARD": "JUMP",
    "JUMP_BACKWARD": "JUMP",
    "JUMP_BACKWARD_NO_INTERRUPT": "JUMP",
}
# By the symbol of BINARY_OP, and by the opcode suffix of Python 3.10.
_BINARY_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv"}
_BINARY_OPERATORS |= {"%": "mod", "**": "pow", "@": "matmul", "ADD": "add", "SUBTRACT": "sub"}
_BINARY_OPERATORS |= {"MULTIPLY": "mul", "TRUE_DIVIDE": "truediv", "FLOOR_DIVIDE": "floordiv"}
_BINARY_OPERATORS |= {"MODULO": "mod", "POWER": "pow", "MATRIX_MULTIPLY": "matmul"}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_FUNCTION_ATTRIBUTES = {8: "closure", 4: "annotations", 2: "kwdefaults", 1: "defaults"}


@lru_cache(maxsize=256)
def _disassemble(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """Return the instructions, and the index of each bytecode offset among them."""
    instructions = list(dis.get_instructions(code))
    return instructions, {item.offset: index for index, item in enumerate(instructions)}


def _bind_arguments(function: FunctionType, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    code = function.__code__
    if code.co_varnames[:1] == (".0",):  # a comprehension
        return {".0": args[0]}
    # `inspect.signature` would follow the original's __wrapped__ or __signature__.
    bare = FunctionType(code, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    bound = inspect.signature(bare).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


class Frame:
    """One call of a Python function. The method `_op_<name>` implements the opcode NAME."""

    def __init__(self, tracer: "Tracer", function: FunctionType, args: Any, kwargs: Any) -> None:
        self.tracer, self.function, self.code = tracer, function, function.__code__
        self.instructions, self.indices = _disassemble(self.code)
        self.locals = _bind_arguments(function, args, kwargs)
        self.locals.update(zip(self.code.co_freevars, function.__closure__ or (), strict=True))
        self.first_argument = args[0] if args else None
        self.stack: list[Any] = []
        self.keyword_names: tuple[str, ...] = ()
        self.next_index = 0
        if _VERSION < (3, 11):
            for name in self.code.co_cellvars:
                self._make_cell(name)

    def run(self) -> Any:
        """Return the function's result, which is a generator for a generator function."""
        steps = self._execute()
        if self.code.co_flags & inspect.CO_GENERATOR:
            return steps
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value

    def _execute(self) -> Generator[Any, None, Any]:
        trace, code = self.tracer.trace, self.code
        lines = {start: line for start, _, line in code.co_lines() if line}
        line, caller_location = code.co_firstlineno, trace.location
        if any(item.opname in _EXCEPTION_HANDLERS for item in self.instructions):
            trace.reject(f"{code.co_name} contains a try or with statement")
        while True:
            instruction = self.instructions[self.next_index]
            self.next_index += 1
            line = lines.get(instruction.offset, line)
            trace.location = Location(code.co_filename, line, instruction.offset)
            name = _ALIASES.get(instruction.opname, instruction.opname)
            if name in ("RETURN_VALUE", "RETURN_CONST"):
                trace.location = caller_location
                return self.stack.pop() if name == "RETURN_VALUE" else instruction.argval
            if name == "YIELD_VALUE":
                trace.location = caller_location
                yield self.stack.pop()
                caller_location = trace.location
                self.stack.append(None)
            elif name not in _NO_OPS:
                self._dispatch(name, instruction)

    def _dispatch(self, name: str, instruction: dis.Instruction) -> None:
        prefix, _, suffix = name.partition("_")
        if handler := getattr(self, f"_op_{name.lower()}", None):
            handler(instruction)
        elif match := re.fullmatch(r"POP_JUMP_(?:FORWARD_|BACKWARD_)?IF_(\w+)", name):
            if self._test_condition(match[1], self.stack.pop()):
                self._op_jump(instruction)
        elif match := re.fullmatch(r"JUMP_IF_(TRUE|FALSE)_OR_POP", name):
            if self._test_condition(match[1], self.stack[-1]):
                self._op_jump(instruction)
            else:
                self.stack.pop()
        elif prefix in ("BINARY", "INPLACE"):
            self._apply_binary(suffix, is_in_place=prefix == "INPLACE")
        elif prefix == "ROT" and suffix in ("TWO", "THREE", "FOUR"):
            self.stack.insert(-1 - ("TWO", "THREE", "FOUR").index(suffix), self.stack.pop())
        else:
            self._reject_instruction(instruction)

    def _reject_instruction(self, instruction: dis.Instruction) -> None:
        description = f"{instruction.opname} {instruction.argrepr}".strip()
        self.tracer.trace.reject(f"it uses the unsupported instruction {description}")

    def _pop(self, count: Any) -> list[Any]:
        start = len(self.stack) - count
        values, self.stack[start:] = self.stack[start:], []
        return values

    # Stack and local variables

    def _op_pop_top(self, _: dis.Instruction) -> None:
        self.stack.pop()

    def _op_push_null(self, _: dis.Instruction) -> None:
        self.stack.append(_NULL)

    def _op_dup_top(self, _: dis.Instruction) -> None:
        self.stack.append(self.stack[-1])

    def _op_dup_top_two(self, _: dis.Instruction) -> None:
        self.stack += self.stack[-2:]

    def _op_copy(self, instruction: dis.Instruction) -> None:
        self.stack.append(self.stack[-instruction.argval])

    def _op_swap(self, instruction: dis.Instruction) -> None:
        stack, index = self.stack, -instruction.argval
        stack[-1], stack[index] = stack[index], stack[-1]

    def _op_load_const(self, instruction: dis.Instruction) -> None:
        self.stack.append(instruction.argval)

    def _op_load_fast(self, instruction: dis.Instruction) -> None:
        self.stack.append(self.locals[instruction.argval])

    def _op_load_fast_and_clear(self, instruction: dis.Instruction) -> None:
        self.stack.append(self.locals.pop(instruction.argval, _NULL))

    def _op_store_fast(self, instruction: dis.Instruction) -> None:
        self.locals[instruction.argval] = self.stack.pop()

    def _op_delete_fast(self, instruction: dis.Instruction) -> None:
        del self.locals[instruction.argval]

    def _op_load_fast_load_fast(self, instruction: dis.Instruction) -> None:
        self.stack += [self.locals[name] for name in instruction.argval]

    def _op_store_fast_load_fast(self, instruction: dis.Instruction) -> None:
        stored_name, loaded_name = instruction.argval
        self.locals[stored_name] = self.stack.pop()
        self.stack.append(self.locals[loaded_name])

    def _op_store_fast_store_fast(self, instruction: dis.Instruction) -> None:
        for name in instruction.argval:
            self.locals[name] = self.stack.pop()

    # Cells, globals and attributes

    def _make_cell(self, name: str) -> None:
        cell = CellType(self.locals[name]) if name in self.locals else CellType()
        self.locals[name] = self.tracer.register_local(cell)

    def _op_make_cell(self, instruction: dis.Instruction) -> None:
        self._make_cell(instruction.argval)

    def _op_load_deref(self, instruction: dis.Instruction) -> None:
        name = instruction.argval
        self.stack.append(self.tracer.load_cell(self.locals[name], name))

    def _op_store_deref(self, instruction: dis.Instruction) -> None:
        name = instruction.argval
        self.tracer.store_cell(self.locals[name], name, self.stack.pop())

    def _op_load_global(self, instruction: Any) -> None:
        if _VERSION >= (3, 11) and instruction.arg & 1:
            self.stack.append(_NULL)
        self.stack.append(self.tracer.load_global(self.function, instruction.argval))

    def _op_load_attr(self, instruction: Any) -> None:
        if _VERSION >= (3, 12) and instruction.arg & 1:
            self._op_load_method(instruction)
        else:
            self.stack.append(self.tracer.load_attribute(self.stack.pop(), instruction.argval))

    def _op_load_method(self, instruction: dis.Instruction) -> None:
        self.stack += [_NULL, self.tracer.load_attribute(self.stack.pop(), instruction.argval)]

    def _op_load_super_attr(self, instruction: Any) -> None:
        function, *args = self._pop(3)
        owner = self.tracer.call(function, args, {})
        self.stack += [_NULL] * (instruction.arg & 1)
        self.stack.append(self.tracer.load_attribute(owner, instruction.argval))

    def _op_store_attr(self, instruction: dis.Instruction) -> None:
        value, owner = self._pop(2)
        self.tracer.store_attribute(owner, instruction.argval, value)

    # Operators

    def _apply_binary(self, symbol: str, is_in_place: bool) -> None:
        if symbol not in _BINARY_OPERATORS:
            self.tracer.trace.reject(f"it uses the unsupported operator {symbol}")
        lhs, rhs = self._pop(2)
        name = _BINARY_OPERATORS[symbol]
        self.stack.append(self.tracer.operators.apply_binary(name, lhs, rhs, is_in_place))

    def _op_binary_op(self, instruction: dis.Instruction) -> None:
        symbol = instruction.argrepr
        if symbol == "[]":
            self._op_binary_subscr(instruction)
        else:
            self._apply_binary(symbol.rstrip("="), is_in_place=symbol.endswith("="))

    def _op_unary_negative(self, _: dis.Instruction) -> None:
        self.stack.append(-1)
        self._apply_binary("*", is_in_place=False)

    def _op_unary_not(self, _: dis.Instruction) -> None:
        self.stack.append(self._test_condition("FALSE", self.stack.pop()))

    def _op_compare_op(self, instruction: dis.Instruction) -> None:
        lhs, rhs = self._pop(2)
        self.stack.append(self.tracer.operators.compare(_COMPARISONS[instruction.argval], lhs, rhs))

    def _op_is_op(self, instruction: dis.Instruction) -> None:
        lhs, rhs = self._pop(2)
        self.stack.append(self.tracer.operators.is_identical(lhs, rhs) != bool(instruction.arg))

    def _op_contains_op(self, instruction: dis.Instruction) -> None:
        item, container = self._pop(2)
        self.stack.append(self.tracer.operators.contains(container, item) != bool(instruction.arg))

    def _op_binary_subscr(self, _: dis.Instruction) -> None:
        container, index = self._pop(2)
        self.stack.append(self.tracer.operators.get_item(container, index))

    def _op_store_subscr(self, _: dis.Instruction) -> None:
        value, container, index = self._pop(3)
        self.tracer.operators.set_item(container, index, value)

    def _op_binary_slice(self, instruction: dis.Instruction) -> None:
        self.stack.append(slice(*self._pop(2)))
        self._op_binary_subscr(instruction)

    def _op_store_slice(self, instruction: dis.Instruction) -> None:
        self.stack.append(slice(*self._pop(2)))
        self._op_store_subscr(instruction)

    # Containers

    def _op_build_tuple(self, instruction: dis.Instruction) -> None:
        self.stack.append(tuple(self._pop(instruction.arg)))

    def _op_build_list(self, instruction: dis.Instruction) -> None:
        self.stack.append(self._pop(instruction.arg))

    def _op_build_slice(self, instruction: dis.Instruction) -> None:
        self.stack.append(slice(*self._pop(instruction.arg)))

    def _op_build_map(self, instruction: dis.Instruction) -> None:
        items = self._pop(2 * instruction.argval)
        self.stack.append(dict(zip(items[::2], items[1::2], strict=True)))

    def _op_build_const_key_map(self, instruction: dis.Instruction) -> None:
        *values, keys = self._pop(instruction.argval + 1)
        self.stack.append(dict(zip(keys, values, strict=True)))

    def _op_dict_merge(self, instruction: dis.Instruction) -> None:
        items = self.stack.pop()
        self.stack[-instruction.argval] = dict(**self.stack[-instruction.argval], **items)

    def _op_list_append(self, instruction: dis.Instruction) -> None:
        item = self.stack.pop()
        self.stack[-instruction.argval].append(item)

    def _op_list_extend(self, instruction: dis.Instruction) -> None:
        items = self.tracer.operators.iterate(self.stack.pop())
        self.stack[-instruction.argval].extend(items)

    def _op_list_to_tuple(self, _: dis.Instruction) -> None:
        self.stack.append(tuple(self.stack.pop()))

    def _op_call_intrinsic_1(self, instruction: dis.Instruction) -> None:
        if instruction.argrepr != "INTRINSIC_LIST_TO_TUPLE":
            self._reject_instruction(instruction)
        self._op_list_to_tuple(instruction)

    def _op_unpack_sequence(self, instruction: dis.Instruction) -> None:
        items = list(self.tracer.operators.iterate(self.stack.pop()))
        if len(items) != instruction.arg:
            raise ValueError(f"expected {instruction.arg} values to unpack, got {len(items)}")
        self.stack += reversed(items)

    # Control flow

    def _test_condition(self, condition: str, value: Any) -> bool:
        if condition in ("NONE", "NOT_NONE"):
            return operator.is_(value, None) == (condition == "NONE")
        return self.tracer.operators.is_true(value) == (condition == "TRUE")

    def _op_jump(self, instruction: dis.Instruction) -> None:
        self.next_index = self.indices[instruction.argval]

    def _op_get_iter(self, _: dis.Instruction) -> None:
        self.stack.append(self.tracer.operators.iterate(self.stack.pop()))

    def _op_for_iter(self, instruction: dis.Instruction) -> None:
        self.stack.append(next(self.stack[-1], _NULL))
        if self.stack[-1] is _NULL:
            self._op_jump(instruction)
            self._pop(2 if _VERSION < (3, 12) else 0)  # END_FOR does this in later versions

    def _op_end_for(self, _: dis.Instruction) -> None:
        self._pop(2 if _VERSION == (3, 12) else 1)

    def _op_return_generator(self, _: dis.Instruction) -> None:
        self.stack.append(None)  # the value that starts the generator

    def _op_load_assertion_error(self, _: dis.Instruction) -> None:
        raise AssertionError(f"at {self.tracer.trace.location}")

    def _op_load_common_constant(self, instruction: Any) -> None:
        self.stack.append(dis._common_constants[instruction.arg])  # type: ignore[attr-defined]

    # Calls

    def _call(self, callee_slots: list[Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        """`callee_slots` holds the callable, and NULL (on either side) or the first argument."""
        function, *args = [slot for slot in callee_slots if slot is not _NULL] + args
        if function is super and not args:
            args = [self.locals["__class__"].cell_contents, self.first_argument]
        self.stack.append(self.tracer.call(function, args, kwargs))

    def _call_with_names(self, slot_count: int, argument_count: int, names: Any) -> None:
        kwargs = dict(zip(names, self._pop(len(names)), strict=True))
        args = self._pop(argument_count - len(names))
        self._call(self._pop(slot_count), args, kwargs)

    def _op_kw_names(self, instruction: Any) -> None:
        self.keyword_names = self.code.co_consts[instruction.arg]

    def _op_call(self, instruction: dis.Instruction) -> None:
        names, self.keyword_names = self.keyword_names, ()
        self._call_with_names(2, instruction.argval, names)

    def _op_call_kw(self, instruction: dis.Instruction) -> None:
        self._call_with_names(2, instruction.argval, self.stack.pop())

    def _op_call_function(self, instruction: dis.Instruction) -> None:
        self._call_with_names(1, instruction.argval, ())

    def _op_call_function_kw(self, instruction: dis.Instruction) -> None:
        self._call_with_names(1, instruction.argval, self.stack.pop())

    def _op_call_function_ex(self, instruction: Any) -> None:
        kwargs = self.stack.pop() if _VERSION >= (3, 14) or instruction.arg & 1 else _NULL
        args = list(self.tracer.operators.iterate(self.stack.pop()))
        callee_slots = self._pop(2 if _VERSION >= (3, 11) else 1)
        self._call(callee_slots, args, {} if kwargs is _NULL else kwargs)

    def _push_function(self, code: CodeType, attributes: dict[str, Any]) -> None:
        # Python 3.13 supplies the closure afterwards, with SET_FUNCTION_ATTRIBUTE.
        closure = attributes.get("closure") or tuple(CellType() for _ in code.co_freevars)
        defaults = attributes.get("defaults")
        function = FunctionType(code, self.function.__globals__, None, defaults, closure)
        function.__kwdefaults__ = attributes.get("kwdefaults")
        self.stack.append(self.tracer.register_local(function))

    def _op_make_function(self, instruction: dis.Instruction) -> None:
        code, flags = self._pop(2 if _VERSION < (3, 11) else 1)[0], instruction.arg or 0
        names = [name for flag, name in _FUNCTION_ATTRIBUTES.items() if flags & flag]
        self._push_function(code, {name: self.stack.pop() for name in names})

    def _op_set_function_attribute(self, instruction: Any) -> None:
        value, function = self._pop(2)
        names = ("closure", "kwdefaults", "defaults")
        attributes = {name: getattr(function, f"__{name}__") for name in names}
        attributes[_FUNCTION_ATTRIBUTES.get(instruction.arg, "annotations")] = value
        self._push_function(function.__code__, attributes)
