"""Decides whether a third-party layer computes what its adapter does, and builds its guards.

Each example runs through the layer's own code, in the interpreter of `tracing`, and through the
adapter, at two sizes and with random weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from ..backends import use_reference_in_thread
from ..parity import TOLERANCE, relative_error
from .adapters.base import Adapter, Example, ExampleSizes
from .errors import VerificationError
from .guards import MISSING
from .signatures import ArgumentBinder, CallPattern, get_argument_name
from .tracing import ROOT, LayerState, ProbeSettings, Trace, Tracer, get_original_class

# Every extent differs between the two, and no two extents form the same pair.
_SIZES = ExampleSizes(2, 3, 7, 11), ExampleSizes(3, 5, 9, 13)
_DROPOUT_MISMATCH = "its dropout is not the usual one, on the attention weights alone"


def verify_layer(layer: nn.Module, adapter: Adapter) -> Callable[..., bool]:
    """Return `check_guards(layer, dtype, *arguments)`, or raise `VerificationError`.

    That function tells whether a call is equivalent to a verified one. `dtype` is that of the first
    argument, or None under autocast.
    """
    if "forward" in vars(layer):
        raise VerificationError("its forward has been replaced")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        use_reference_in_thread(),
        _convert_exceptions(),
    ):
        if any(nn.parameter.is_lazy(weight) for weight in layer.parameters()):
            raise VerificationError("its sizes are not known yet; call the model once first")
        return _Verifier(layer, adapter).build_guards()


@contextmanager
def _convert_exceptions() -> Iterator[None]:
    """Third-party code can raise anything. The report shows the exception."""
    try:
        yield
    except VerificationError:
        raise
    except Exception as error:
        summary = str(error).partition("\n")[0]
        message = f"a verification call failed ({type(error).__name__}: {summary})"
        raise VerificationError(message) from error


class _PrivateDropoutSeed(TorchFunctionMode):
    """Keeps the fused ops from advancing the global generator, which other threads may use."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        overrides = {"generator": torch.Generator()} if func is torch.randint else {}
        return func(*args, **(kwargs or {}) | overrides)


class _Run(NamedTuple):
    result: Any
    inputs: list[Tensor]  # in the order of the adapter's parameters
    weights: dict[tuple[str, str], Tensor]
    trace: Trace


def _prepare_input(tensor: Tensor) -> Tensor:
    """Return a copy that is not a leaf, so that an in-place update succeeds and is detected."""
    return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()


def _compute_gradients(run: _Run, weight_keys: Sequence[tuple[str, str]]) -> list[Tensor | None]:
    """Return the gradient of each input and weight, for a random linear loss."""
    generator = torch.Generator().manual_seed(1)
    outputs = [out for out in tree_leaves(run.result) if isinstance(out, Tensor)]
    loss: Any = sum((out * torch.randn(out.shape, generator=generator)).sum() for out in outputs)
    sources = [*run.inputs, *(run.weights.get(key) for key in weight_keys)]
    differentiable = [s for s in sources if s is not None and s.requires_grad]
    gradients = iter(torch.autograd.grad(loss, differentiable, allow_unused=True))
    return [next(gradients) if s is not None and s.requires_grad else None for s in sources]


def _is_close(actual: Any, expected: Any) -> bool:
    (actual, actual_structure), (expected, expected_structure) = map(
        tree_flatten, (actual, expected)
    )
    return actual_structure == expected_structure and all(map(_is_leaf_close, actual, expected))


def _is_leaf_close(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    actual, expected = actual.detach(), expected.detach()
    # A gradient that cancels exactly leaves only rounding error.
    return relative_error(actual, expected) <= TOLERANCE or actual.allclose(expected, 0, 1e-6)


class _Verifier:
    def __init__(self, layer: nn.Module, adapter: Adapter) -> None:
        generator = torch.Generator().manual_seed(0)
        self.randn = lambda *shape: torch.randn(shape, generator=generator)
        self.adapter, self.binder = adapter, ArgumentBinder(get_original_class(layer), adapter)
        self.state = LayerState(layer, adapter, self.randn)

    def build_guards(self) -> Callable[..., bool]:
        verified: list[tuple[CallPattern, list[bool], bool]] = []
        for pattern, pairs in self._group_examples():
            try:
                with _convert_exceptions():
                    for pair in pairs:
                        is_feature = self._verify_example(pair)
                    if not verified and "dropout" in self.adapter.variable_settings:
                        self._verify_dropout_scale(pairs[0][0])
                verified.append((pattern, is_feature, self._supports_autocast(pairs[0][0])))
            except VerificationError:
                if not verified:
                    raise
        self.state.add_weight_guards()
        conditions = [
            pattern.format_condition(is_feature, self.state.node_counts, supports_autocast)
            for pattern, is_feature, supports_autocast in verified
        ]
        arguments = map(get_argument_name, range(len(self.binder.defaults)))
        return self.state.guards.build([ROOT, "dtype", *arguments], " or ".join(conditions))

    def _group_examples(self) -> list[tuple[CallPattern, list[Sequence[Example]]]]:
        """Return each call pattern with its examples. Each example is a pair, one for each size."""
        examples = [
            self.adapter.create_examples(
                Tracer(self.state, ProbeSettings(sizes.node_count)).root, sizes, self.randn
            )
            for sizes in _SIZES
        ]
        groups: dict[Any, tuple[CallPattern, list[Sequence[Example]]]] = {}
        for pair in zip(*examples, strict=True):
            values: list[Any] = [self.binder.bind(item.args, item.kwargs) for item in pair]
            if values[0] is not None and not any(value is MISSING for value in values[0]):
                pattern = CallPattern(values, _SIZES)
                groups.setdefault(pattern.key, (pattern, []))[1].append(pair)
            elif not groups:
                raise VerificationError("its signature differs from its family's")
        return list(groups.values())

    def _run(self, example: Example, settings: ProbeSettings, *, is_fused: bool) -> _Run:
        tracer = Tracer(self.state, settings)
        args, kwargs = tree_map_only(Tensor, _prepare_input, (example.args, example.kwargs))
        values: Any = self.binder.bind(args, kwargs)
        inputs = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        if is_fused:
            result = self.adapter.run(tracer.root, *values)
        else:
            leaves = tree_leaves(values)
            result = tracer.run_forward(*args, **kwargs)
            is_updated = any(tensor._version for tensor in (*inputs, *tracer.weights.values()))
            if is_updated or list(map(id, tree_leaves(values))) != list(map(id, leaves)):
                raise VerificationError("it modifies an argument or a weight in place")
        return _Run(result, inputs, tracer.weights, tracer.trace)

    def _verify_example(self, pair: Sequence[Example]) -> list[bool]:
        """Return, for each tensor argument, whether it is differentiable."""
        for training in False, True:
            # In evaluation mode the rate is positive, and must have no effect.
            settings = [
                ProbeSettings(sizes.node_count, training, dropout=0.0 if training else 0.5)
                for sizes in _SIZES
            ]
            calls = list(zip(pair, settings, strict=True))
            runs = [self._run(*call, is_fused=False) for call in calls]
            if differences := runs[0].trace.pins ^ runs[1].trace.pins:
                location = min(str(location) for location, _ in differences)
                raise VerificationError(f"its behavior depends on the input size ({location})")
            for run, call in zip(runs, calls, strict=True):
                self._verify_operations(run.trace, training)
                is_feature = self._compare_runs(self._run(*call, is_fused=True), run)
            if not runs[0].trace.reads_training and not self.adapter.variable_settings:
                break
        return is_feature

    def _verify_operations(self, trace: Trace, training: bool) -> None:
        if name := self.adapter.find_excess_operation(trace.call_counts, trace.element_counts):
            raise VerificationError(f"it uses {name} more often than its family does")
        has_dropout = "dropout" in self.adapter.variable_settings
        if trace.dropout_count != (training and has_dropout and trace.softmax_output is not None):
            raise VerificationError(_DROPOUT_MISMATCH)

    def _compare_runs(self, fused: _Run, own: _Run) -> list[bool]:
        for _, name in own.weights.keys() - fused.weights.keys():
            raise VerificationError(f"it reads the tensor {name}, which its family does not")
        actual, expected = (_compute_gradients(run, list(fused.weights)) for run in (fused, own))
        if not _is_close((fused.result, actual), (own.result, expected)):
            raise VerificationError("its results or gradients differ from its family's")
        return [gradient is not None for gradient in actual[: len(fused.inputs)]]

    def _verify_dropout_scale(self, example: Example) -> None:
        """Reject renormalized weights, and a use of the weights that bypasses the dropout."""

        def compute_result(rate: float, is_fused: bool = False) -> Any:
            settings = ProbeSettings(_SIZES[0].node_count, training=True, dropout=rate)
            return self._run(example, settings, is_fused=is_fused).result

        with _PrivateDropoutSeed():
            all_dropped = compute_result(1.0, is_fused=True)
        is_renormalized = _is_close(compute_result(0.5), compute_result(0.0))
        if is_renormalized or not _is_close(all_dropped, compute_result(1.0)):
            raise VerificationError(_DROPOUT_MISMATCH)

    def _supports_autocast(self, example: Example) -> bool:
        """Return whether both results have the same dtypes under autocast."""
        settings = ProbeSettings(_SIZES[0].node_count)
        try:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), _convert_exceptions():
                runs = [self._run(example, settings, is_fused=flag) for flag in (False, True)]
        except VerificationError:
            return False
        own, fused = (tree_map_only(Tensor, lambda out: out.dtype, run.result) for run in runs)
        return bool(own == fused)
