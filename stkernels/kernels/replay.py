"""Runs a pass that has been seen before from a recording.

A small pass spends most of its time in Python, on views and on asking for kernels. All of that
depends only on shapes and strides, so it is recorded once. The kernels and the bits are the same.
"""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

from .base import Kernels
from .recorder import Loop, Place, Recorder, Step, Translation, Unrecordable

Pass = Callable[..., Sequence[Tensor]]  # of the kernels, the tensors and any hashable settings

# Recording takes as long as several plain calls do, so shapes that seldom recur go without.
PLAIN_CALLS = 2

logger = logging.getLogger("stkernels")


class Replay:
    """Its buffers are: address 0, the given tensors, the results, and one arena for the rest."""

    def __init__(self, recorder: Recorder, tensors: Sequence[Tensor], results: list[int]) -> None:
        given = len(tensors)
        self.results = [
            (n in recorder.private, (b := recorder.buffers[n]).shape, b.dtype) for n in results
        ]
        homes = {n: (i, 0) for i, n in enumerate([*range(given + 1), *results])}
        sizes = {n: buffer.nbytes for n, buffer in recorder.buffers.items() if n not in homes}
        starts, arena = _share_memory(sizes, _lifetimes(recorder.loops), recorder.line_bytes)
        homes |= {n: (given + len(results) + 1, start) for n, start in starts.items()}
        self.arena = arena // 4
        if arena > recorder.most_bytes:
            raise Unrecordable("too much memory")

        def moved(step: Step) -> Step:
            places = [Place(homes[n][0], homes[n][1] + at, move) for n, at, move in step.places]
            return step._replace(places=places)

        loops = [Loop(rounds, [*map(moved, steps)]) for rounds, steps in recorder.loops]
        self.program = recorder.compile(loops)

    def run(self, kernels: Kernels, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = [
            (kernels.scratch if is_private else kernels.empty)(*shape, dtype=dtype)
            for is_private, shape, dtype in self.results
        ]
        buffers = [*tensors, *results]
        if self.arena:
            buffers.append(kernels.scratch(self.arena))
        self.program(buffers)
        return results


def _lifetimes(loops: Sequence[Loop]) -> dict[int, tuple[int, int]]:
    """Each buffer's first and last use. A loop of several rounds counts as one moment."""
    lifetimes: dict[int, tuple[int, int]] = {}
    moments = [m for n, steps in loops for m in ([steps] if n > 1 else [[s] for s in steps])]
    for time, steps in enumerate(moments):
        for buffer in (place.buffer for step in steps for place in step.places):
            lifetimes[buffer] = lifetimes.get(buffer, (time,))[0], time
    return lifetimes


def _share_memory(
    sizes: dict[int, int], lifetimes: dict[int, tuple[int, int]], line: int
) -> tuple[dict[int, int], int]:
    """Each buffer's start, on a cache line, and the bytes for all. The largest choose first."""
    spans: dict[int, tuple[int, int]] = {}
    for buffer in sorted(sizes.keys() & lifetimes.keys(), key=lambda n: -sizes[n]):
        (born, dies), size, start = lifetimes[buffer], math.ceil(sizes[buffer] / line) * line, 0
        for other, (begin, end) in sorted(spans.items(), key=lambda item: item[1]):
            if lifetimes[other][0] <= dies and born <= lifetimes[other][1] and begin < start + size:
                start = max(start, end)
        spans[buffer] = start, start + size
    return {n: span[0] for n, span in spans.items()}, max((e for _, e in spans.values()), default=0)


def _trace(
    kernels: Kernels, function: Pass, tensors: Sequence[Tensor], settings: Sequence[Any]
) -> tuple[Recorder, Sequence[Tensor]]:
    """Run a pass on meta tensors. Return the recorder and the pass's results."""
    recorder = kernels.recorder()
    meta_tensors = [recorder.stand_in(tensor) for tensor in tensors]
    with Translation(recorder):
        return recorder, function(recorder, meta_tensors, *settings)


def record(kernels: Kernels, function: Pass, tensors: Sequence[Tensor], *settings: Any) -> Replay:
    recorder, returned = _trace(kernels, function, tensors, settings)
    results: list[int] = []
    for result in returned:
        # A result must be all of a new buffer. Any other is copied to one.
        number = recorder.place(result).buffer
        is_new = number > len(tensors) and number not in results
        if is_new and result.is_contiguous() and result.nbytes == recorder.buffers[number].nbytes:
            recorder.buffers[number] = result
        else:
            recorder.filled(result.shape, result, result.dtype)
            number = len(recorder.buffers)
        results.append(number)
    return Replay(recorder, tensors, results)


@dataclass
class _Seen:
    calls: int = 0
    was_tried: bool = False
    replay: Replay | None = None


@lru_cache(maxsize=256)
def _seen(*key: Hashable) -> _Seen:
    return _Seen()


forget = _seen.cache_clear


def run(
    kernels: Kernels, function: Pass, tensors: Sequence[Tensor], *settings: Hashable
) -> Sequence[Tensor]:
    """`function(kernels, tensors, *settings)`, which must only read them, and return new ones.

    The tensors' dtypes must follow from their order and from `kernels.replay_conditions`.
    """
    if (conditions := kernels.replay_conditions(tensors)) is None:
        return function(kernels, tensors, *settings)
    seen = _seen(function, settings, conditions, *[(t.shape, t.stride()) for t in tensors])
    if not seen.was_tried and seen.calls >= PLAIN_CALLS and kernels.can_record():
        seen.was_tried = True
        try:
            seen.replay = record(kernels, function, tensors, *settings)
        except Unrecordable as reason:
            logger.debug("%s is not replayed: %s", function, reason)
    if seen.replay is not None:
        return seen.replay.run(kernels, tensors)
    kernels.trace_pass = lambda: _trace(kernels, function, tensors, settings)[0]
    try:
        results = function(kernels, tensors, *settings)
    finally:
        kernels.trace_pass = None  # or a reference cycle would keep `tensors` alive
    seen.calls += 1
    return results
