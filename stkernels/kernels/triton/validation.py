"""Runs each compiled kernel's self-test before its first use, and caches the result."""

import hashlib
import logging
import os
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.runtime.cache import get_cache_manager

from .launch import Launch

MAX_COMPILE_THREADS = 16
_PASSED_FILE = "self_test_passed"
logger = logging.getLogger("stkernels")

# By device and kernel specialization: the self-test's error message, or None if it passed.
errors: dict[Hashable, str | None] = {}


class SelfTest(NamedTuple):
    run: Callable[[], None]
    launches: Sequence[Launch] = ()  # the real ones, whose kernels it tests
    # What else it depends on, such as which axes are longer than 1 in its problem.
    coverage: Hashable = None

    def get_key(self) -> Hashable:
        return self.coverage, *[launch.get_specialization() for launch in self.launches]


def compile_in_parallel(launches: Iterable[Launch], device: torch.device) -> None:
    """Triton's compiler releases the GIL. A failure recurs in the self-test, which reports it."""

    def load_kernel(launch: Launch) -> None:
        with suppress(Exception):
            launch.load(device)

    distinct = {launch.get_specialization(): launch for launch in launches}
    start = time.perf_counter()
    triton.runtime.driver.active.get_current_target()  # or each thread would create the driver
    thread_count = min(os.cpu_count() or 1, MAX_COMPILE_THREADS)
    # Triton 3.6 changes the warning filters while it compiles, and threads restore them wrongly.
    with warnings.catch_warnings(), ThreadPoolExecutor(thread_count) as executor:
        executor.map(load_kernel, distinct.values())
    logger.info(
        "compiled or loaded %d kernels in %.2f s", len(distinct), time.perf_counter() - start
    )


@cache
def _hash_self_tests() -> str:
    sources = sorted(Path(__file__).with_name("self_tests").glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _run_unless_cached(self_test: SelfTest, device: torch.device) -> None:
    """A pass is recorded in Triton's cache, under the hashes of the compiled kernels."""
    disk_cache = None
    if self_test.launches and device.type == "cuda":
        hashes = [launch.load(device).hash for launch in self_test.launches]
        key = repr(
            [*hashes, self_test.coverage, torch.cuda.get_device_name(device), _hash_self_tests()]
        )
        disk_cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        if disk_cache.get_file(_PASSED_FILE):
            return
    start = time.perf_counter()
    self_test.run()
    logger.info("a self-test passed in %.2f s", time.perf_counter() - start)
    if disk_cache is not None:
        disk_cache.put(b"", _PASSED_FILE)


def run_self_test(self_test: SelfTest, device: torch.device) -> str | None:
    """Return why the tested kernels cannot be used, or None."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # an earlier error is not this kernel's
        try:
            _run_unless_cached(self_test, device)
        except (torch.OutOfMemoryError, OSError):
            raise  # these say nothing about the kernel
        except Exception as error:  # compilers and drivers raise many types
            return f"{type(error).__name__}: {error}"
    return None
