"""Keeps the CPU kernels' large private buffers from one call to the next.

torch hands big blocks back to the operating system, and faulting them in again costs up to a third
of a training step. The system can still take a large idle block when it runs short.
"""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _cpu

SMALLEST_BLOCK = 1 << 18  # floats; malloc recycles anything smaller by itself
_CPU = torch.device("cpu")


def allocate(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    tensor = torch.empty(*shape, dtype=dtype, device=_CPU)
    if tensor.nbytes >= 2 << 20:
        _cpu.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class BlockCache:
    """Never holds more than a quarter above the most that was in use at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A finalizer can run inside the lock, so it only appends here.
        self._returned: deque[Tensor] = deque()
        self._idle: list[Tensor] = []  # longest idle first
        self._in_use = self._most_in_use = 0

    def lend(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape)
        if size < SMALLEST_BLOCK:
            return allocate(shape, dtype)
        block = self._take(-(-size * dtype.itemsize // 4))
        # The tensor's storage owns this array, so the array dies with the tensor's last view.
        lease = block.numpy().view(f"f{dtype.itemsize}")[:size].reshape(shape)
        weakref.finalize(lease, self._give_back, block).atexit = False
        tensor = torch.from_numpy(lease)
        return tensor if tensor.dtype is dtype else tensor.view(dtype)  # NumPy has no bf16

    def clear(self) -> None:
        with self._lock:
            self._collect()
            self._idle.clear()
            self._most_in_use = self._in_use

    def _give_back(self, block: Tensor) -> None:
        if block.nbytes >= 32 << 20:  # the advice would show in the time of a smaller block's work
            _cpu.advise_reclaimable(block.data_ptr(), block.nbytes)
        self._returned.append(block)

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._in_use -= self._idle[-1].numel()

    def _take(self, size: int) -> Tensor:
        with self._lock:
            self._collect()
            sizes = [block.numel() for block in self._idle]
            # The tightest fit, and of those the one most likely to be in cache.
            fits = [(found, -i) for i, found in enumerate(sizes) if size <= found <= 1.5 * size]
            block = self._idle.pop(-min(fits)[1]) if fits else allocate([size])
            self._in_use += block.numel()
            self._most_in_use = max(self._most_in_use, self._in_use)
            excess = 0 if fits else self._in_use + sum(sizes) - 1.25 * self._most_in_use
            while excess > 0:
                dropped = self._idle.pop(0)
                _cpu.advise_unused(dropped.data_ptr(), dropped.nbytes)  # malloc would keep it
                excess -= dropped.numel()
            return block


BLOCKS = BlockCache()
if hasattr(os, "register_at_fork"):  # a child would inherit the lock that another thread holds
    os.register_at_fork(after_in_child=lambda: setattr(BLOCKS, "_lock", threading.Lock()))
