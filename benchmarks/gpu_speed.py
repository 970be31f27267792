"""The headline benchmarks of `make gpu-check`. Worker processes compile in parallel, and then
each is timed alone on the idle GPU.

    python -m benchmarks.gpu_speed RESULTS.jsonl [--prepare-timeout SECONDS] [--select REGEX]
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
import traceback
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from . import cases, machine
from .report import Result
from .workloads import Workload

# The workloads of one process at each precision. Each AGCRN baseline takes minutes to compile.
GROUPS = [
    ["agcrn-307x64"],
    ["agcrn-883x64"],
    ["agcrn-170x64"],
    [
        *("gat-21x3072x100", "gat-307x192x3", "gat-307x96x40", "gat-883x24x10"),
        "gat_large-100000x1",
    ],
    [
        *("pyramid-7296x48x32", "pyramid-3648x96x64", "pyramid-10007x30x48", "pyramid-2000x24x128"),
        *("dropin_agcrn_encoder-307x64", "dropin_agcrn_cell-307x64", "dropin_pyg_gat-307x64"),
        *(f"{op}-307x64x64" for op in cases.OP_SIZES),
    ],
]
# These are never the fastest baseline, or are no baseline.
SKIPPED_IMPLEMENTATIONS = ("per-step", "op")
SECONDS_PER_CASE = 0.04


class PreparedCase(NamedTuple):
    result: Result
    workload: Workload
    step: cases.Step
    expected: tuple[torch.Tensor, ...]


def list_implementations(name: str) -> list[str]:
    baselines = [b for b in cases.SUITE[name][1] if b not in SKIPPED_IMPLEMENTATIONS]
    if machine.ON_GPU and not name.startswith("dropin") and "+compile" not in " ".join(baselines):
        baselines.append(f"{baselines[0]}+compile")
    return ["stkernels", *baselines]


def prepare_case(workload: Workload, result: Result) -> PreparedCase:
    expected = cases.compute_expected(workload, result["mode"])
    step = cases.build_step(workload, result["contender"], result["precision"], result["mode"])
    step()
    get_peak_bytes = machine.watch_memory()
    for _ in range(3):  # a pass that recurs is recorded
        step()
    result["peak_bytes"] = get_peak_bytes()
    torch.cuda.empty_cache()  # the other workers need the memory
    return PreparedCase(result, workload, step, expected)


def list_results(names: list[str], precision: str) -> list[Result]:
    return [
        {"workload": name, "mode": mode, "precision": precision, "contender": implementation}
        for mode in ("train", "infer")
        for name in names
        for implementation in list_implementations(name)
    ]


def time_case(case: PreparedCase, uses_graph: bool) -> Result:
    step, result = case.step, dict(case.result)
    for _ in range(3):
        step()
    if uses_graph:
        step = cases.capture_graph(step)
        result["contender"] += "+graph"
    result["error"] = cases.check_step(step, case.expected, result, case.workload)
    samples: list[float] = []
    while len(samples) < 5 or sum(samples) < SECONDS_PER_CASE:
        samples.append(machine.seconds(step))
    return result | cases.describe_throughput(case.workload, result, statistics.median(samples))


def run_worker(
    names: list[str], precision: str, deadline: float, results_path: Path, parent: Connection
) -> None:
    """Prepare cases until `deadline`, tell the parent, and time them when it answers."""
    torch._dynamo.config.recompile_limit = 64  # one function serves several workloads
    prepared, has_failed = [], False
    with cases.use_precision(precision):
        build_workload = cache(lambda name: cases.SUITE[name][0]())
        for result in list_results(names, precision):
            if time.time() > deadline:
                print(f"timeout before {result}")
                break
            try:
                prepared.append(prepare_case(build_workload(result["workload"]), result))
            except Exception:
                has_failed = True
                traceback.print_exc()
            gc.freeze()  # or each collection would walk all of the compiler's objects
        machine.synchronize()
        parent.send(len(prepared))
        parent.recv()
        for case in prepared:
            name, implementation = case.result["workload"], case.result["contender"]
            for uses_graph in [False, True][: 1 + cases.can_capture(name, implementation)]:
                try:
                    result = time_case(case, uses_graph)
                except Exception:
                    has_failed = True
                    traceback.print_exc()
                    continue
                with results_path.open("a") as file:
                    print(json.dumps(result), file=file)
    parent.send(has_failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_path", type=Path)
    parser.add_argument("--prepare-timeout", type=float, default=240, help="in seconds")
    parser.add_argument("--select", default="", help="a regular expression for workload names")
    parser.add_argument("--wait-for", type=Path, help="start timing only once this file exists")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    context, deadline = (
        multiprocessing.get_context("spawn"),
        time.time() + arguments.prepare_timeout,
    )
    workers = []
    for group in GROUPS:
        names = [name for name in group if re.search(arguments.select, name)]
        for precision in cases.PRECISIONS * bool(names):
            connection, worker_connection = context.Pipe()
            job = names, precision, deadline - 20, arguments.results_path, worker_connection
            process = context.Process(target=run_worker, args=job)
            process.start()
            worker_connection.close()
            workers.append((process, connection))

    ready = []
    for process, connection in workers:
        if connection.poll(max(deadline - time.time(), 0)) and process.is_alive():
            connection.recv()
            ready.append((process, connection))
        else:
            process.kill()
    print(f"{len(ready)} of {len(workers)} workers are ready, {deadline - time.time():.0f} s early")
    while arguments.wait_for and not arguments.wait_for.exists():
        time.sleep(0.2)
    has_failed = len(ready) < len(workers)
    for process, connection in ready:
        connection.send(None)
        try:
            has_failed |= connection.recv()
        except EOFError:  # it crashed, and has printed why
            has_failed = True
        process.kill()  # an orderly exit takes seconds
        process.join()
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
