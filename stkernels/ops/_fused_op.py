"""The layers that every op shares: choice of backend, autocast, torch.library and autograd."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import backends
from ..kernels import Kernels
from ._arguments import result_dtype

Tensors = Sequence[Tensor]
Options = Sequence[Any]  # integers and floats
Shapes = list[tuple[int, ...]]
_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, *_HALVES)
_PLAIN_TYPES = (Tensor, Parameter)


def _is_plain_eager(tensors: Tensors) -> bool:
    """Whether nothing needs to see a custom op, whose dispatch costs 0.2 ms a step.

    The dispatcher also gives an unusual tensor plain memory, or calls a kernel for each sample.
    """
    if backends.is_observed():
        return False
    for t in tensors:
        if type(t) not in _PLAIN_TYPES or (
            t.dtype in _FLOATS
            and (t.is_neg() or t._is_zerotensor() or t.is_meta or not torch._C._has_storage(t))
        ):
            return False
    return True


def _run_plainly(run: Callable[..., Any], *arguments: Any) -> Any:
    """With autograd and autocast off. These guards cost a fraction of their Python forms."""
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        return run(*arguments)


class _EagerCall(torch.autograd.Function):
    """An op's registered autograd, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, op: "FusedOp", options: Options, backend: str, *inputs: Tensor) -> Any:
        ctx.op, outputs = op, op._run_forward(inputs, options, backend, True)
        op._remember(ctx, (inputs, options, backend, True), outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, None, *ctx.op._differentiate(ctx, grads)[0]


class FusedOp(ABC):
    """A function from a list of tensors and a list of numeric options to a list of results.

    An instance registers `stkernels::<name>` and `stkernels::<name>_backward`. Inputs that may be
    absent come last. The passes see float32 in place of other floats, and run with autocast and
    autograd off.
    """

    has_cuda_kernel = False
    result_count = 1
    # Whether only `contract` and copies touch the results and their gradients. Those then have the
    # kernels' `operand_dtype`, which under autocast spares a cast of each. A GPU then also takes
    # the first input in bf16, and its gradient must have that dtype.
    only_contracts = False

    @abstractmethod
    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        """The results in plain PyTorch."""

    @abstractmethod
    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes: ...

    def saved_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        """What the backward pass needs besides the inputs."""
        return []

    def get_saved_dtypes(
        self, inputs: Tensors, options: Options, plane_dtype: torch.dtype
    ) -> Iterable[torch.dtype]:
        """The dtype of each saved tensor, for a backend with this `Kernels.plane_dtype`."""
        return repeat(torch.float32)

    def allocate_saved(self, kernels: Kernels, inputs: Tensors, options: Options) -> list[Tensor]:
        specs = self._get_saved_specs(inputs, options, kernels.plane_dtype)
        return [kernels.scratch(*shape, dtype=dtype) for shape, dtype in specs]

    def _get_saved_specs(
        self, inputs: Tensors, options: Options, plane_dtype: torch.dtype
    ) -> list[tuple[tuple[int, ...], torch.dtype]]:
        dtypes = self.get_saved_dtypes(inputs, options, plane_dtype)
        return list(zip(self.saved_shapes(inputs, options), dtypes, strict=False))

    @abstractmethod
    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        """Fills `results` and `saved`. Nothing is saved when no gradient will be asked for."""

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        """From the results' contiguous `grads`, a new tensor for each input that is `needed`.

        Inputs after the last that can have a gradient may be left out. An op whose public
        function detaches its inputs needs no backward pass.
        """
        raise NotImplementedError(f"{self.name} has no gradient")

    def __init__(self, name: str) -> None:
        self.name = name
        self.eager_call: Any = type(f"stkernels_{name}", (_EagerCall,), {})  # named for profiles
        self.forward_op = self._register(
            name,
            "(Tensor[] inputs, Scalar[] options, str backend, bool save) -> Tensor[]",
            self._run_forward,
            self._fake_forward,
        )
        self.backward_op = self._register(
            f"{name}_backward",
            "(Tensor[] inputs, Scalar[] options, str backend, Tensor[] saved, Tensor[] grads,"
            " bool[] needed) -> Tensor[]",
            self._run_backward,
            self._fake_backward,
        )
        torch.library.register_autograd(
            self.forward_op, self._differentiate, setup_context=self._remember
        )
        torch.library.register_autograd(self.backward_op, self._refuse_second_derivative)

    def __call__(
        self, inputs: Tensors, options: Options = (), dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """Runs the op on inputs that have been checked. `dtype` overrides that of the results."""
        x = inputs[0]
        if backends.is_usual_on_cpu(x):  # as below, in a tenth of the time
            precision, backend = torch.float32, "cpp"
        else:
            precision = result_dtype(x)
            backend = backends.choose(self.name, x.device, precision, self.has_cuda_kernel)
            if backend == "reference":
                return [r.to(dtype or precision) for r in self.reference(inputs, options)]
            backend = backends.for_result(backend, precision)
            reads_bf16 = (
                self.only_contracts
                and x.dtype is torch.bfloat16
                and backends.uses_one_plane(backend)
            )
            inputs = [
                t.float() if t.dtype in _HALVES and (index or not reads_bf16) else t
                for index, t in enumerate(inputs)
            ]
        # Decided here, because grad mode is always off inside a custom op.
        save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if not _is_plain_eager(inputs):
            outputs = self.forward_op(inputs, options, backend, save)
        elif save:
            outputs = self.eager_call.apply(self, options, backend, *inputs)
        else:
            outputs = self._run_forward(inputs, options, backend, False)
        dtype = dtype or precision
        return [r if r.dtype is dtype else r.to(dtype) for r in outputs[: self.result_count]]

    @staticmethod
    def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        torch.library.define(f"stkernels::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(f"stkernels::{name}", ["cpu", "cuda"], run)
        torch.library.register_fake(f"stkernels::{name}", fake)
        return getattr(torch.ops.stkernels, name).default

    def _run_forward(self, inputs: Tensors, options: Options, backend: str, save: bool) -> Tensors:
        return backends.run_pass(backend, self._forward_pass, inputs, tuple(options), save)

    def _forward_pass(
        self, kernels: Kernels, inputs: Tensors, options: Options, save: bool
    ) -> Tensors:
        dtype = kernels.operand_dtype if self.only_contracts else torch.float32
        results = [
            kernels.empty(*shape, dtype=dtype) for shape in self.result_shapes(inputs, options)
        ]
        saved = self.allocate_saved(kernels, inputs, options) if save else []
        _run_plainly(self.forward, kernels, inputs, options, results, saved)
        return results + saved

    def _fake_forward(self, inputs: Tensors, options: Options, backend: str, save: bool) -> Tensors:
        x, plane_dtype = inputs[0], backends.get_plane_dtype(backend)
        saved = self._get_saved_specs(inputs, options, plane_dtype) if save else []
        dtype = backends.get_operand_dtype(backend) if self.only_contracts else torch.float32
        results = [x.new_empty(shape, dtype=dtype) for shape in self.result_shapes(inputs, options)]
        return results + [x.new_empty(shape, dtype=dtype) for shape, dtype in saved]

    def _run_backward(
        self,
        inputs: Tensors,
        options: Options,
        backend: str,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Tensors:
        tensors = [*inputs, *saved, *grads]
        return backends.run_pass(backend, self._backward_pass, tensors, tuple(options), *needed)

    def _backward_pass(
        self, kernels: Kernels, tensors: Tensors, options: Options, *needed: bool
    ) -> Tensors:
        inputs, saved = tensors[: len(needed)], tensors[len(needed) : -self.result_count]
        grads = [grad.contiguous() for grad in tensors[-self.result_count :]]
        computed = _run_plainly(self.backward, kernels, inputs, options, saved, grads, needed)
        pairs = zip(computed, needed, strict=False)
        return [grad.contiguous() for grad, wanted in pairs if wanted and grad is not None]

    def _fake_backward(self, inputs: Tensors, *arguments: Any) -> Tensors:
        pairs = zip(inputs, arguments[-1], strict=True)
        return [tensor.new_empty(tensor.shape) for tensor, wanted in pairs if wanted]

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        tensors, ctx.options, ctx.backend, _ = inputs
        ctx.needed = [tensor.requires_grad for tensor in tensors]
        saved = output[self.result_count :]
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)  # or autograd would fill zeros for all the saved state
        ctx.save_for_backward(*tensors, *saved)

    def _differentiate(self, ctx: Any, output_grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
        tensors = list(ctx.saved_tensors)
        inputs, saved = tensors[: len(ctx.needed)], tensors[len(ctx.needed) :]
        # torch.library takes an empty list for a list of tensors, and wants one back.
        for_options: list[None] | None = None if ctx.options else []
        if all(grad is None for grad in output_grads):
            return [None] * len(inputs), for_options, None, None
        grads = [
            inputs[0].new_zeros(self.result_shapes(inputs, ctx.options)[index])
            if grad is None
            else grad
            for index, grad in enumerate(output_grads[: self.result_count])
        ]
        # Only the custom op can refuse a second derivative.
        is_direct = not torch.is_grad_enabled() and _is_plain_eager(tensors + grads)
        run = self._run_backward if is_direct else self.backward_op
        computed = iter(run(inputs, ctx.options, ctx.backend, saved, grads, ctx.needed))
        return (
            [next(computed) if wanted else None for wanted in ctx.needed],
            for_options,
            None,
            None,
        )

    def _refuse_second_derivative(self, ctx: Any, grads: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.name} has no fused second derivative; "
            'run the forward pass under stkernels.use_backend("reference")'
        )
