"""`make gpu-check`: tests and benchmarks on a GPU, offline and within 8 minutes.

Each stage writes its log as it runs, and report.json is rewritten after each. With --rehearse the
stages run on a CPU, shortened, to test this script.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

TOTAL_TIMEOUT = 465
PYTEST = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider"]
KERNEL_TESTS = [
    f"tests/test_{name}.py" for name in ("planes", "kernels", "attention", "pyramid", "information")
]
OP_TESTS = [f"tests/test_{name}.py" for name in ("gpu", "gpu_training", "ops", "scan", "replay")]
SANITIZED_CASES = "on_planes or padded or each_tile or whole_layer or each_graph or planes or brute"


class Stage(NamedTuple):
    command: list[str]
    environment: Mapping[str, str] = MappingProxyType({})

    def run(self, log: Path, timeout: float) -> str:
        if not shutil.which(self.command[0]):
            return f"not run: {self.command[0]} is not on PATH"
        with log.open("w") as file:
            process = subprocess.Popen(
                self.command,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **self.environment},
                start_new_session=True,
            )
        try:
            return "FAILED" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            return "FAILED, then timed out" if " FAILED" in log.read_text() else "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def make_test_stages(is_rehearsal: bool) -> dict[str, Stage]:
    workers = ["-n", str(min(8, (os.cpu_count() or 2) // 2))] if find_spec("xdist") else []
    one_thread = {"OMP_NUM_THREADS": "1"}

    def select_tests(paths: list[str], selection: str) -> list[str]:
        if is_rehearsal:
            return [*PYTEST, "tests/test_ops.py", "-k", "node_matmul and not compile"]
        return [*PYTEST, *paths, "-k", selection]

    parity = select_tests(OP_TESTS + KERNEL_TESTS, "triton or cuda or gpu")
    sanitized = select_tests(KERNEL_TESTS, f"(triton or cuda) and ({SANITIZED_CASES}) and not 720")
    if not is_rehearsal:
        sanitized[:0] = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=_kernel"]
    return {
        "parity": Stage([*parity, *workers, *["--dist=worksteal"] * bool(workers)], one_thread),
        # Without torch's cache, every tensor is an allocation that the sanitizer can guard.
        "sanitizer": Stage(sanitized, one_thread | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    }


def measure_startup() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as cache_directory:
        command = [sys.executable, "-m", "benchmarks.startup"]
        environment = os.environ | {"TRITON_CACHE_DIR": cache_directory}
        runs = [
            subprocess.run(command, env=environment, capture_output=True, text=True)
            for _ in range(2)
        ]
    return {
        f"first_step_seconds_{cache}": f"FAILED: {run.stderr[-300:]}"
        if run.returncode
        else run.stdout.strip()
        for cache, run in zip(("cold", "warm"), runs, strict=True)
    }


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    parser.add_argument("--timeout", type=float, default=TOTAL_TIMEOUT, help="in seconds")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    from . import machine, report

    if not (machine.ON_GPU or arguments.rehearse):
        sys.exit("torch sees no GPU. To try the stages on a CPU: make gpu-check FLAGS=--rehearse")
    out, results_path = arguments.out, arguments.out / "benchmarks.jsonl"
    out.mkdir(parents=True, exist_ok=True)
    results_path.write_text("")
    outcomes = measure_startup() if machine.ON_GPU else {}

    def get_seconds_until(fraction: float) -> float:
        return start + fraction * arguments.timeout - time.monotonic()

    def run_stage(name: str, stage: Stage, deadline_fraction: float) -> None:
        outcomes[name] = stage.run(out / f"{name}.log", get_seconds_until(deadline_fraction))
        print(f"{name}: {outcomes[name]}, after {time.monotonic() - start:.0f} s", flush=True)
        (out / "report.json").write_text(json.dumps(machine.describe() | outcomes, indent=2) + "\n")

    # The tests run while the benchmarks compile, and end before any timing.
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as executor:
        tests_ended = Path(directory, "tests_ended")
        benchmarks = [sys.executable, "-m", "benchmarks.gpu_speed", str(results_path)]
        benchmarks += [f"--prepare-timeout={get_seconds_until(0.72)}", f"--wait-for={tests_ended}"]
        benchmarks += ["--select=node_matmul"] * arguments.rehearse
        timing = executor.submit(run_stage, "benchmarks", Stage(benchmarks), 1.0)
        stages = make_test_stages(arguments.rehearse)
        list(executor.map(run_stage, stages, stages.values(), [0.72] * len(stages)))
        tests_ended.touch()
        timing.result()
    if machine.ON_GPU:
        information = [*PYTEST, "benchmarks/test_information_speed.py", f"--record={results_path}"]
        run_stage("information", Stage(information), 1.0)
    print(report.format_gpu_table([json.loads(line) for line in results_path.open()]))
    print(f"Logs and results are in {out}")
    sys.exit(outcomes["parity"] != "passed" or any("FAILED" in text for text in outcomes.values()))


if __name__ == "__main__":
    main()
