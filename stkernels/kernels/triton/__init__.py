"""The primitives on a GPU, in Triton."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ..attention import Attention
from ..base import Kernels, addresses
from ..information import Information
from ..layout import Contraction
from ..planes import GROUP_SIZE, ONE_PLANE, TWO_PLANES, get_dot_precision, round_up
from ..pyramid import Level
from ..recorder import Recorder, Unrecordable
from ..reference import ReferenceKernels
from . import validation
from .adjacency import make_adjacency_launch
from .architecture import get_architecture
from .attention_lists import lists_launches
from .attention_mask_launch import BLOCK_N, make_mask_launches
from .copy import make_copy_launch
from .gemm_launch import choose_tiling, make_gemm_launches
from .gru_launch import can_hold_weights
from .launch import Launch
from .pyramid import choose_level_tiling, level_launch
from .pyramid_planes import InvalidKernelError, run_level_on_planes
from .self_tests.attention import check_attention, get_attention_shape
from .self_tests.buffers import TOLERANCES
from .self_tests.linear import (
    check_adjacency,
    check_copy,
    check_gemm,
    get_copy_shape,
    get_gemm_coverage,
)
from .self_tests.pyramid import check_level
from .validation import SelfTest


class TritonKernels(Kernels):
    checked_devices = ("cuda",)  # the interpreter compiles nothing, so it cannot miscompile
    short_floats = 1 << 21
    has_split_k = True
    size_multiple = 16  # or Triton loads one float at a time

    def __init__(
        self,
        device: torch.device,
        may_fall_back: bool = False,
        is_half: bool = False,
        plane_dtype: torch.dtype = torch.float32,
    ) -> None:
        """TF32 holds all the digits of a result that `is_half`, with a third of the MMAs."""
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(device)
        self.may_fall_back, self.plane_dtype = may_fall_back, plane_dtype
        self.operand_dtype = torch.bfloat16 if plane_dtype is torch.bfloat16 else torch.float32
        self.precision = "tf32" if is_half else get_dot_precision()
        self.architecture, self.is_interpreted = get_architecture(device), device.type == "cpu"

    def replay_conditions(self, tensors: Sequence[Tensor]) -> Hashable:
        formats = tuple([(tensor.dtype, tensor.data_ptr() % 16) for tensor in tensors])
        settings = self.may_fall_back, self.precision, self.plane_dtype
        return type(self), self.device, settings, formats

    def can_record(self) -> bool:
        # Recording may run a self-test, which synchronizes.
        return not (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    def recorder(self) -> Recorder:
        from .recorder import TritonRecorder

        return TritonRecorder(self)

    def stream(self) -> int:
        is_gpu = self.device.type == "cuda"
        return torch._C._cuda_getCurrentRawStream(self.device.index) if is_gpu else 0

    def launch(self, launch: Launch) -> None:
        launch.run(self.device)

    def call(self, native: Callable[..., None], tensors: Sequence[Tensor | None]) -> None:
        """Calls a function of csrc/cuda with the addresses, the device and the stream."""
        native(addresses(tensors), self.device.index or 0, self.stream())

    def validate_kernel(self, self_test: SelfTest) -> bool:
        """Return whether `self_test` passes. It runs once for each key.

        After a failure this warns, or raises if the backend was forced.
        """
        if self.device.type not in self.checked_devices:
            return True
        key = self.device, self_test.get_key()
        if key not in validation.errors:
            if not self.can_record():
                return True  # during graph capture, the self-test waits for a later call
            self._compile_pass()
            validation.errors[key] = validation.run_self_test(self_test, self.device)
        if error := validation.errors[key]:
            message = f"a GPU kernel failed its self-test ({error})"
            if not self.may_fall_back:
                raise RuntimeError(message)
            warnings.warn(f"stkernels: {message}, so PyTorch's operations replace it", stacklevel=1)
        return not error

    def _compile_pass(self) -> None:
        """Compile all kernels of the running pass in parallel, when the first is needed."""
        trace_pass, self.trace_pass = self.trace_pass, None
        if trace_pass is not None and not self.is_interpreted:
            with suppress(Unrecordable):
                steps = [step for _, steps in trace_pass().loops for step in steps]
                launches = [step.arguments[0] for step in steps if step.kernel == "launch"]
                validation.compile_in_parallel(launches, self.device)

    def launch_if_valid(
        self, launches: Sequence[Launch], self_test: Callable[[], None], coverage: Hashable = None
    ) -> bool:
        """Return False, without a launch, if the caller must fall back to PyTorch."""
        if not self.validate_kernel(SelfTest(self_test, launches, coverage)):
            return False
        for launch in launches:
            self.launch(launch)
        return True

    def run(self, problem: Contraction) -> None:
        operand_dtypes = tuple([t.dtype for t in problem.tensors[: 2 * len(problem.layout.depths)]])
        tiling = choose_tiling(problem.layout, operand_dtypes, self.precision, self.architecture)
        self_test = partial(check_gemm, problem, tiling, self.device)
        coverage = get_gemm_coverage(problem.layout)
        if not self.launch_if_valid(make_gemm_launches(problem, tiling), self_test, coverage):
            ReferenceKernels(self.device).run(problem)

    def copy(self, to: Tensor, x: Tensor | None, scale: float, accumulate: bool = False) -> None:
        if to.numel():
            launch = make_copy_launch(to, x, scale, accumulate)
            self_test = partial(check_copy, launch, self.device)
            if not self.launch_if_valid([launch], self_test, get_copy_shape(launch)):
                ReferenceKernels(self.device).copy(to, x, scale, accumulate)

    def adjacency(
        self, receivers: Tensor, senders: Tensor, grad: Tensor | None, out: Tensor
    ) -> None:
        tensors = (receivers, senders, grad, out)
        self_test = partial(check_adjacency, *tensors, self.device)
        if not self.launch_if_valid([make_adjacency_launch(*tensors)], self_test):
            ReferenceKernels(self.device).adjacency(*tensors)

    def run_level(self, level: Level) -> Tensor | None:
        # A state narrower than one MMA gains nothing from planes.
        if level.hidden >= GROUP_SIZE and can_hold_weights(
            level.hidden, self.plane_dtype, self.architecture
        ):
            with suppress(InvalidKernelError):
                return run_level_on_planes(self, level)
        tiling = choose_level_tiling(level, self.architecture)
        launch, partials = level_launch(level, tiling, self.precision)
        self_test = partial(check_level, level, tiling.rows, self.precision, self.device)
        if not self.launch_if_valid([launch], self_test):
            return ReferenceKernels(self.device).run_level(level)
        return partials

    def information(self, problem: Information) -> None:
        message = "nearest-neighbour information has a CUDA kernel, but none in Triton"
        if not self.may_fall_back:
            raise RuntimeError(message)
        warnings.warn(
            f"stkernels: {message}, so it runs by brute force; see `stkernels info`", stacklevel=1
        )
        ReferenceKernels(self.device).information(problem)

    def run_attention(self, problem: Attention) -> None:
        attend = self.attend_mask if self.prefers_mask(problem) else self.attend_lists
        if not attend(problem):
            ReferenceKernels(self.device).run_attention(problem)

    def prefers_mask(self, problem: Attention) -> bool:
        """A pair of the padded mask costs about an eighth of an edge in CSR form."""
        _, _, neighbours, mask = problem.topology
        if mask is None or neighbours is None:
            return mask is not None
        return 8 * neighbours.shape[1] >= round_up(mask.shape[1], BLOCK_N) ** 2

    def attend_mask(self, problem: Attention) -> bool:
        precision = {ONE_PLANE: "bf16", TWO_PLANES: "bf16x2"}.get(self.plane_dtype, self.precision)
        make_launches = partial(
            make_mask_launches, precision=precision, dot_precision=self.precision
        )
        coarsest = max(precision, self.precision, key=TOLERANCES.__getitem__)
        return self._attend(problem, make_launches, True, coarsest)

    def attend_lists(self, problem: Attention) -> bool:
        return self._attend(problem.as_lists(), lists_launches, False, "tf32x3")

    def _attend(
        self,
        problem: Attention,
        make_launches: Callable[[Attention], list[Launch]],
        uses_mask: bool,
        precision: str,
    ) -> bool:
        def run_unvalidated(problem: Attention) -> None:
            for launch in make_launches(problem):
                launch.run(self.device)

        self_test = partial(
            check_attention, problem, run_unvalidated, uses_mask, precision, self.device
        )
        return self.launch_if_valid(make_launches(problem), self_test, get_attention_shape(problem))
