"""A recorded pass on a CPU is one native call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..recorder import Loop, Program, Recorder, Step
from . import CppKernels


class CppRecorder(Recorder, CppKernels):
    most_steps = 1000
    most_bytes = 128 << 20
    line_bytes = 64

    def launch(self, kernel: str, arguments: tuple[Any, ...], tensors: Sequence[Any]) -> None:
        step = Step(kernel, arguments, [self.place(tensor) for tensor in tensors])
        self.note(step, self._deferred)

    def launch_loop(self, loop: Loop) -> None:
        self.loops += [loop, Loop(1, [])]

    def compile(self, loops: Sequence[Loop]) -> Program:
        program, threads = self.program(loops), self.threads
        return lambda buffers: program.run([0, *map(Tensor.data_ptr, buffers)], threads)
