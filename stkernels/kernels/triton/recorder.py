"""A recorded pass on a GPU is a list of compiled launches, which one native call issues."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..recorder import Loop, Program, Recorder, Step, Unrecordable
from . import TritonKernels
from .launch import BufferPointer, Launch
from .validation import SelfTest


class TritonRecorder(Recorder, TritonKernels):
    most_steps = 20_000
    most_bytes = 4 << 30
    line_bytes = 256

    def __init__(self, real: TritonKernels) -> None:
        super().__init__(real)
        self.self_tests: dict[Hashable, SelfTest] = {}

    def validate_kernel(self, self_test: SelfTest) -> bool:
        """Defer the self-test to `compile`, so that a pass can be traced without running any."""
        self.self_tests[self_test.get_key()] = self_test
        return True

    def _record_step(self, kernel: str, *arguments: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        self.note(Step(kernel, arguments, [self.place(tensor) for tensor in tensors]))

    def launch(self, launch: Launch) -> None:
        self._record_step("launch", launch)

    def call(self, native: Callable[..., None], tensors: Sequence[Tensor | None]) -> None:
        self._record_step("call", native, tensors)

    def compile(self, loops: Sequence[Loop]) -> Program:
        real = self.real
        # An uncached pass uses torch's copies, so it has not tested every copy kernel.
        if not all(map(real.validate_kernel, self.self_tests.values())):
            raise Unrecordable("a kernel failed its self-test")
        steps = [_replace_tensors(step) for _, steps in loops for step in steps]
        if real.is_interpreted:
            return partial(_interpret_steps, real, steps)
        if find_spec("stkernels._launcher") is None:
            raise Unrecordable("stkernels._launcher was not built")
        from .native import bind_launches
        from .self_tests.launcher import check_launcher

        self_test = partial(check_launcher, real.device, real.stream())
        if not real.validate_kernel(SelfTest(self_test, coverage="launcher")):
            raise Unrecordable("the launcher failed its self-test")

        segments: list[Callable[[list[int], int], None]] = []
        for kernel, group in groupby(steps, key=lambda step: step.kernel):
            if kernel == "launch":
                launches = [step.arguments[0] for step in group]
                segments.append(bind_launches(launches, real.device).run)
            else:
                device_index = real.device.index or 0
                segments += [partial(_call_native, device_index, *s.arguments) for s in group]

        def run_segments(buffers: Sequence[Tensor]) -> None:
            addresses, stream = [0, *map(Tensor.data_ptr, buffers)], real.stream()
            for segment in segments:
                segment(addresses, stream)

        return run_segments


def _replace_tensors(step: Step) -> Step:
    references = iter(step.places)

    def make_pointer(tensor: Tensor) -> BufferPointer:
        buffer_index, byte_offset, _ = next(references)
        return BufferPointer(tensor, buffer_index, byte_offset)

    return step._replace(arguments=tree_map_only(Tensor, make_pointer, step.arguments))


def _call_native(
    device_index: int,
    native: Callable[..., None],
    pointers: Sequence[BufferPointer | None],
    addresses: list[int],
    stream: int,
) -> None:
    resolved = [0 if p is None else addresses[p.buffer_index] + p.byte_offset for p in pointers]
    native(resolved, device_index, stream)


def _interpret_steps(
    kernels: TritonKernels, steps: Sequence[Step], buffers: Sequence[Tensor]
) -> None:
    for step in steps:
        arguments = tree_map_only(BufferPointer, lambda p: p.make_view(buffers), step.arguments)
        getattr(kernels, step.kernel)(*arguments)
