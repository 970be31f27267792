"""`python -m benchmarks.sweep`: seeded sizes that nobody tuned for, through each interface.

A ratio is the fastest plain PyTorch's time over ours. Each result is a line of JSON in `--out`.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stkernels.parity import relative_error

from . import machine, report
from .sweep_cases import FEATURES, draw
from .workloads import make_step

# On a processor with AVX-512, these hold PyTorch to what it has on one without.
ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
ONLY_AVX2 |= {"ONEDNN_MAX_CPU_ISA": "AVX2"}


def race(steps: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy moment falls on all alike."""
    best, spent, rounds = dict.fromkeys(steps, math.inf), 0.0, 0
    while rounds < 4 or (spent < seconds and rounds < 200):
        for name, step in steps.items():
            took = machine.seconds(step)
            best[name], spent = min(best[name], took), spent + took
        rounds += 1
    return best


def measure(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name, feature in FEATURES.items():
        if not name.startswith(tuple(arguments.features or [""])):
            continue
        for index, sizes in enumerate(draw(name, arguments.seed, arguments.cases)):
            mode = "train" if index % 2 == 0 else "infer"
            workload = feature.build(mode, **sizes)
            forwards, plain = dict(workload.forwards), {}
            if arguments.bf16:
                plain = {"float32": forwards["stkernels"]}
                forwards = {key: partial(_in_bf16, forward) for key, forward in forwards.items()}
            make = feature.step or partial(make_step, leaves=workload.leaves, mode=mode)
            steps = {key: make(forward) for key, forward in (forwards | plain).items()}
            ours, theirs = (step()[0] for step in list(steps.values())[:2])
            assert relative_error(ours, theirs) < (0.1 if arguments.bf16 else 3e-3), (name, sizes)
            times = race(steps, arguments.seconds)
            own, in_float32 = times.pop("stkernels"), times.pop("float32", None)
            rival = min(times, key=times.__getitem__)
            yield {"feature": name, "mode": mode, "sizes": sizes, "seconds": own} | {
                "rival": rival,
                "ratio": times[rival] / own,
                "over_float32": in_float32 and in_float32 / own,
                "share_of_peak": workload.flops
                * (3 if mode == "train" else 1)
                / own
                / machine.peak_flops("float32"),
            }


def _in_bf16(forward: Callable[[], torch.Tensor]) -> torch.Tensor:
    with torch.autocast(machine.DEVICE.type, torch.bfloat16):
        return forward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"the start of any of {', '.join(FEATURES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=8, help="for each feature")
    parser.add_argument("--seconds", type=float, default=0.4, help="the least time for a case")
    parser.add_argument("--avx2", action="store_true", help="both sides without AVX-512")
    parser.add_argument("--bf16", action="store_true", help="both sides under autocast")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    if arguments.avx2:
        if not ONLY_AVX2.items() <= os.environ.items():
            command = [sys.executable, "-m", "benchmarks.sweep", *sys.argv[1:]]
            sys.exit(subprocess.call(command, env=os.environ | ONLY_AVX2))
        from stkernels.kernels.cpp import CppKernels

        CppKernels.instruction_set = "avx2"
    results = []
    with arguments.out.open("w") if arguments.out else nullcontext() as file:
        about = machine.describe() | {"seed": arguments.seed, "bf16": arguments.bf16}
        print(json.dumps(about), file=file or sys.stdout)
        for result in measure(arguments):
            results.append(result)
            print(report.sweep_line(result), flush=True)
            if file:
                print(json.dumps(result), file=file, flush=True)
    print(report.sweep_table({"ratio": results}))


if __name__ == "__main__":
    main()
