"""`python -m benchmarks.manual`: writes the manual's tables and chart from the saved results.

A table stands between `<!-- results: NAME -->` and `<!-- end -->`. With `RUN TABLE LABEL`, it first
adds that run's scores to accuracy.json.
"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from . import report
from .report import Result

RESULTS = Path(__file__).parent / "results"
DOCS = RESULTS.parent.parent / "docs"
DEVICE = RESULTS / "amd-epyc-26-2-avx512-2-threads"  # the one that the manual shows
GPU = RESULTS / "nvidia-h100-80gb-hbm3"  # from `make gpu-check`
ACCURACY = RESULTS / "accuracy.json"
SWEEPS = {"AVX-512": "avx512", "AVX2": "avx2", "bf16 autocast": "bf16"}


def sweep(name: str) -> list[Result]:
    _, *lines = (DEVICE / f"sweep-{name}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def losses(sweeps: dict[str, list[Result]]) -> str:
    rows = []
    for title, results in sweeps.items():
        lost = [result for result in results if result["ratio"] < 1]
        for place, result in enumerate(sorted(results, key=lambda r: r["ratio"])[:3]):
            sizes = ", ".join(f"{axis} {size}" for axis, size in result["sizes"].items())
            rows.append(
                {
                    "Sweep": f"{title}: {len(lost)} of {len(results)}" * (place == 0),
                    "Case": f"{result['feature']}, {result['mode']}, {sizes}",
                    "Ratio": f"{result['ratio']:.2f}×",
                    "ms": f"{1e3 * result['seconds']:.2f}",
                }
            )
    return report.table(rows)


def tables() -> dict[str, str]:
    sweeps = {title: sweep(name) for title, name in SWEEPS.items()}
    found = {"sweep": report.sweep_table(sweeps), "losses": losses(sweeps)}
    found["bf16"] = report.sweep_table({"Over our float32": sweep("bf16")}, "over_float32")
    saved = [r for path in sorted(DEVICE.glob("*/*.json")) for r in report.saved_results(path)]
    gpu_results = list(map(json.loads, (GPU / "benchmarks.jsonl").read_text().splitlines()))
    found["gpu"] = report.format_gpu_table(gpu_results)
    for family in (*report.FAMILIES, "ops"):
        found[family] = report.markdown(
            [r for r in saved if report.family_of(r["workload"]) == family]
        )
    for name, rows in json.loads(ACCURACY.read_text("utf-8")).items():
        found[name] = report.table(rows)
    return found


def filled(page: str) -> str:
    known = tables()
    pattern = r"(?s)(<!-- results: (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda block: f"{block[1]}\n{known[block[2]]}\n\n{block[3]}", page)


def draw_chart() -> None:
    from matplotlib.figure import Figure

    results = sweep("avx512")
    features = list(dict.fromkeys(result["feature"] for result in results))[::-1]
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for row, feature in enumerate(features):
        ratios = [result["ratio"] for result in results if result["feature"] == feature]
        mean = geometric_mean(ratios)
        axes.barh(row, mean - 1, 0.6, 1, color="#9ec5e8", label="geometric mean" * (row == 0))
        axes.plot(ratios, [row] * len(ratios), ".", color="#1f4e79", label="one size" * (row == 0))
        features[row] += f"  {mean:.1f}×"
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlabel="Times as fast as the fastest plain PyTorch, on 2 CPU cores")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(features)), features)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.grid(axis="x", alpha=0.25)
    axes.legend(loc="upper right")
    figure.savefig(DOCS / "speed.png", dpi=110)


def record(run: str, table: str, label: str) -> None:
    from stkernels.forecast import runs

    scores = json.loads(Path(run, runs.METRICS_FILE).read_text())
    saved: dict[str, Any] = json.loads(ACCURACY.read_text("utf-8"))
    row = {"": label, "Validation MAE": f"{scores['validation']['mae']:.2f}"}
    titles = {"mae": "Test MAE", "rmse": "RMSE", "mape": "MAPE %"}
    row |= {title: f"{scores['test'][key]:.2f}" for key, title in titles.items()}
    saved[table] = [row, *(old for old in saved.get(table, []) if old[""] != label)]
    ACCURACY.write_text(json.dumps(saved, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    if sys.argv[1:]:
        record(*sys.argv[1:])
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart()
