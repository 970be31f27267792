"""Times conditional information for 170 candidates: beside ennemi, or on a GPU beside 2 cores."""

import os

import numpy as np
import pytest
import torch

from stkernels import ops
from stkernels.graph import mutual_information

from . import machine

CANDIDATES, K = 170, 5
# ennemi makes one estimate after another on each core, so its time is scaled from this many.
SAMPLED = min(CANDIDATES, 8 * (os.cpu_count() or 1))
SIZES = [(2000, 1), (2000, 3), (2000, 5), (5000, 2), (10_000, 1), (10_000, 3), (10_000, 5)]


def on_two_cores(*inputs):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        return ops.conditional_mutual_information(*inputs, k=K)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.filterwarnings("error:stkernels")
@pytest.mark.parametrize(
    "contender", ["stkernels", "arrays", "cpu" if machine.ON_GPU else "ennemi"]
)
@pytest.mark.parametrize(("samples", "conditions"), SIZES)
def test_information(benchmark, record, samples, conditions, contender):
    # Standard normal series that share a fifth of their variance.
    random = np.random.default_rng(0)
    table = random.normal(size=(samples, CANDIDATES + 1 + conditions))
    table += 0.5 * random.normal(size=(samples, 1))
    table /= table.std(axis=0)
    x, y, z = table[:, :CANDIDATES], table[:, CANDIDATES], table[:, CANDIDATES + 1 :]
    on_cpu = [torch.tensor(part, dtype=torch.float32) for part in (x, y, z)]
    inputs = [tensor.to(machine.DEVICE) for tensor in on_cpu]
    ennemi = pytest.importorskip("ennemi") if contender == "ennemi" else None
    run = {
        "stkernels": lambda: ops.conditional_mutual_information(*inputs, k=K).cpu(),
        "arrays": lambda: mutual_information(x, y, z, k=K, device=machine.DEVICE),
        "cpu": lambda: on_two_cores(*on_cpu),
        "ennemi": lambda: ennemi.estimate_mi(y, x[:, :SAMPLED], k=K, cond=z, preprocess=False)[0],
    }
    expected = run["stkernels"]()
    benchmark.group = f"information-{samples}x{conditions}"
    found = benchmark.pedantic(run[contender], rounds={"ennemi": 2, "cpu": 3}.get(contender, 7))
    np.testing.assert_allclose(found, expected[: len(found)], atol=2e-4)
    if benchmark.enabled:
        seconds = benchmark.stats.stats.median * CANDIDATES / len(found)
        benchmark.extra_info.update(
            workload=benchmark.group,
            mode="infer",
            precision="float32",
            contender=contender,
            seconds=seconds,
        )
        record(benchmark.extra_info)
