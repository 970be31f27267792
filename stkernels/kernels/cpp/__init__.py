"""The primitives on a CPU, from csrc/cpu."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _cpu
from ..attention import Attention
from ..base import Kernels, addresses
from ..epilogues import NAMES, Store
from ..information import Information
from ..layout import Contraction, copy_axes
from ..pyramid import SEGMENT, Level
from ..recorder import Loop, Place, Recorder, Step
from .memory import BLOCKS, allocate

INSTRUCTION_SETS = _cpu.instruction_sets()  # fastest first
_EPILOGUES = {epilogue: int(getattr(_cpu.Epilogue, name)) for epilogue, name in NAMES.items()}


class CppKernels(Kernels):
    instruction_set = next(iter(INSTRUCTION_SETS))
    cached_floats = 1 << 20

    def __init__(self, device: torch.device, is_bf16: bool = False) -> None:
        """If the op's result `is_bf16`, so may its products' operands be."""
        super().__init__(device)
        self.native, self.threads = INSTRUCTION_SETS[self.instruction_set], torch.get_num_threads()
        self.bf16 = is_bf16 and _cpu.has_bf16 and self.instruction_set == "avx512"
        self.operand_dtype = torch.bfloat16 if self.bf16 else torch.float32
        self._deferred: list[Step] | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return allocate(shape, dtype)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return BLOCKS.lend(shape, dtype)

    def fills_tiles(self, rows: int, width: int) -> bool:
        # Each block of 480 rows gathers the runs again.
        return width >= (16 if rows <= 480 else 48)

    def replay_conditions(self, tensors: Sequence[Tensor]) -> Hashable:
        return self.native, self.bf16, self.threads

    def recorder(self) -> Recorder:
        from .recorder import CppRecorder

        return CppRecorder(self)

    def launch(self, kernel: str, arguments: tuple[Any, ...], tensors: Sequence[Any]) -> None:
        """A tensor that is absent is None."""
        if self._deferred is None:
            getattr(self.native, kernel)(*arguments).run(addresses(tensors), self.threads)
        else:
            self._deferred.append(Step(kernel, arguments, [self.place(t) for t in tensors]))

    def place(self, tensor: Tensor | None) -> Place:
        return Place(0, 0 if tensor is None else tensor.data_ptr())

    def launch_loop(self, loop: Loop) -> None:
        self.program([loop]).run([0], self.threads)

    def program(self, loops: Sequence[Loop]) -> _cpu.Program:
        return _cpu.Program(
            [
                (rounds, [(getattr(self.native, s.kernel)(*s.arguments), s.places) for s in steps])
                for rounds, steps in loops
            ]
        )

    def repeat(self, step: Callable[[int], None], times: range) -> None:
        """A small step takes less time to run than to ask for, so the loop runs natively."""
        if len(times) <= 3:
            return super().repeat(step, times)
        first, second, last = (self._steps_of(step, times[index]) for index in (0, 1, -1))
        steps = []
        for one, two, end in zip(first, second, last, strict=True):
            pairs = zip(one.places, two.places, strict=True)
            places = [Place(a.buffer, a.offset, b.offset - a.offset) for a, b in pairs]
            reached = [(at, offset + (len(times) - 1) * move, 0) for at, offset, move in places]
            if end != (*one[:2], reached):
                raise RuntimeError("a repeated step is not linear in its time")
            steps.append(Step(*one[:2], places))
        self.launch_loop(Loop(len(times), steps))

    def _steps_of(self, step: Callable[[int], None], time: int) -> list[Step]:
        steps: list[Step] = []
        outside, self._deferred = self._deferred, steps
        try:
            step(time)
        finally:
            self._deferred = outside
        return steps

    def run(self, problem: Contraction) -> None:
        layout, tensors, epilogue, *addend_and_scales, _ = problem
        arguments = (layout.packed, _EPILOGUES[epilogue], len(epilogue._fields), *addend_and_scales)
        halves = [False] * 3
        if self.bf16:
            left, right, *rest = found = [tensor.dtype is torch.bfloat16 for tensor in tensors]
            halves, terms = [left, right, rest[-1] and epilogue is Store], len(layout.depths)
            if found != [*halves[:2] * terms, *[False] * (len(found) - 2 * terms - 1), halves[2]]:
                raise TypeError("only whole sides of a contraction, or its result, can be bf16")
        self.launch("contraction", (*arguments, self.bf16, halves), tensors)

    def copy(self, to: Tensor, x: Tensor | None, scale: float, accumulate: bool = False) -> None:
        if to.numel():
            axes = copy_axes(to.shape, to.stride(), None if x is None else (x.shape, x.stride()))
            halves = [t is not None and t.dtype is torch.bfloat16 for t in (to, x)]
            self.launch("copy", (axes, scale, accumulate, *halves), [to, x])

    def adjacency(
        self, receivers: Tensor, senders: Tensor, grad: Tensor | None, out: Tensor
    ) -> None:
        self.launch("adjacency", (*out.shape, senders.shape[0]), [receivers, senders, grad, out])

    def run_level(self, level: Level) -> Tensor | None:
        sizes = (*level.x.shape, level.hidden, SEGMENT, *level.windows, level.stride)
        strides = (*level.x.stride()[:2], level.last_stride, level.weight_count)
        shape = _cpu.PyramidLevel(sizes + strides, level.last is None, self.bf16)
        partials = None
        if level.last is None:
            partials = self.scratch(self.native.level_parts(shape), level.weight_count)
        grads = [None] * 6 if partials is None else level.split_grads(partials)
        workspace = self.scratch(self.native.level_workspace(shape, self.threads))
        self.launch("level", (shape,), [level.x, *level[3:], *level.weights, *grads, workspace])
        return partials

    def information(self, problem: Information) -> None:
        problem = problem.with_line() if len(problem.yz) == 2 else problem
        self.native.information(problem.native(_cpu), self.threads)

    def run_attention(self, problem: Attention) -> None:
        _, _, neighbours, mask = problem.topology
        in_bands, most = False, -1
        if mask is not None:
            in_bands = self.prefers_bands(problem)
            most = int(self.most_listed_degree(problem) * mask.shape[0] * mask.shape[1])
            if neighbours is not None:  # the edges are counted and listed already
                problem, most = problem.as_lists() if neighbours.shape[1] <= most else problem, -1
        shape = problem.native(_cpu)
        workspace = self.scratch(self.native.attention_workspace(shape, in_bands, self.threads))
        self.launch("attention", (shape, most, in_bands), [*problem.tensors(), workspace])

    def prefers_bands(self, problem: Attention) -> bool:
        """Whether graphs and heads are too few for the lanes, by measured costs."""
        graphs, nodes, heads, channels = problem.fields.values.shape
        return graphs * heads <= (12 if nodes * channels >= 4000 else 4)

    def most_listed_degree(self, problem: Attention) -> float:
        """Above this a mask is faster than lists, by measured costs."""
        graphs, nodes, heads, _ = problem.fields.values.shape
        # At one edge per node the scores' gradients are 0, which only the lists give exactly.
        return max(1, (nodes - 4) / (5 if graphs * heads <= 2 else 3))
