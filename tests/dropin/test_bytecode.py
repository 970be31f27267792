"""The interpreter gives CPython's result for each construct that it supports."""

import pytest

from benchmarks import stand_ins
from stkernels.dropin.adapters import find_adapter
from stkernels.dropin.tracing import LayerState, ProbeSettings, Tracer


def apply_operators(a, b):
    a += b
    a *= 2
    return a - b, a / b, a // b, a % b, a**b, -a, not a


def compare_values(a, b):
    return a < b < 10, a == b, a != b, a >= b, a is None, b is not None, a in (1, 2), b not in [3]


def branch(a, b):
    if a is None or (b is not None and not b):
        return "first"
    return (a and b), (0 or b), "x" if a > b else "y"


def run_loops(a, b):
    total = []
    for outer in range(b + 2):
        if outer == 1:
            continue
        for inner, item in enumerate((a, b)):
            total.append(outer * item + inner)
        if outer == b:
            break
    else:
        total.append(None)
    while len(total) < 9:
        total += [0]
    return total


def edit_containers(a, b):
    items = [a, b, *(a, b)]
    items[0], items[1] = items[1], items[0]
    items[2] += 10
    items[3:] = [7, 8]
    a, b, c = b, items[1:3], items[::2]
    options = {"a": a, "b": b}
    return items, c, options["b"], options.get("c", 0), {a: 1}, (*items, a)


def run_comprehensions(a, b):
    pairs = [(x, y) for x in range(a) for y in (a, b) if x != 1]
    first, second = (value * b for value in (1, 2))
    a_copy = [a for a in (7, 8)]  # noqa: C416
    return (
        pairs,
        first,
        second,
        a_copy,
        a,
        tuple(x + y for x, y in zip((1, 2), (a, b), strict=True)),
    )


def call_functions(a, b):
    def combine(x: int, y=a, *rest, scale=b, **options):
        nonlocal b
        b += 1
        return x, y, rest, scale, options

    def generate():
        yield a
        yield b

    results = combine(1), combine(1, y=5), combine(*(1, 2, 3), scale=0, **{"z": 1})
    return results, (lambda: b)(), list(generate())


@pytest.mark.parametrize(
    "function",
    [
        apply_operators,
        compare_values,
        branch,
        run_loops,
        edit_containers,
        run_comprehensions,
        call_functions,
    ],
)
@pytest.mark.parametrize("args", [(2, 3), (4, 1)])
def test_interpreter_matches_cpython(function, args):
    layer = stand_ins.Convolution(1, 1)
    tracer = Tracer(LayerState(layer, find_adapter(layer), randn=None), ProbeSettings(7))
    assert tracer.trace.concretize(tracer.call(function, args, {})) == function(*args)
