"""Results as Markdown tables. `python -m benchmarks.report FILE.json` prints a saved run's."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Result = dict[str, Any]
FAMILIES = ("agcrn", "gat", "pyramid", "information", "dropin")


def table(rows: list[dict[str, str]]) -> str:
    header = list(
        dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    )
    cells = [header, *([row.get(name, "") for name in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def family_of(workload: str) -> str:
    return next((family for family in FAMILIES if workload.startswith(family)), "ops")


def _memory(result: Result) -> str:
    return "?" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 2**20:.0f}"


def markdown(results: list[Result]) -> str:
    """A row per workload, with each rival's time as a multiple of that of stkernels."""
    groups: dict[tuple[str, ...], dict[str, Result]] = defaultdict(dict)
    for result in results:
        groups[result["precision"], result["mode"], result["workload"]][result["contender"]] = (
            result
        )

    def order(key: tuple[str, ...]) -> tuple[Any, ...]:
        name, _, sizes = key[2].partition("-")
        return key[0], key[1] != "train", name, [int(size) for size in sizes.split("x")]

    # Workloads of a family share a table, though some lack a rival.
    tables: dict[tuple[str, str], list[dict[str, str]]] = defaultdict(list)
    for key in sorted(groups, key=order):
        others = dict(groups[key])
        if ours := others.pop("stkernels+graph", None) or others.pop("stkernels", None):
            row = {key[0]: key[2], "pass": key[1], "ms": f"{1e3 * ours['seconds']:.1f}"}
            if ours.get("share_of_ceiling"):
                row["samples/s"] = f"{ours['samples_per_second']:.1f}"
                row["of peak"] = f"{ours['share_of_ceiling']:.0%}"
            if "peak_bytes" in ours:
                row["MiB"] = _memory(ours)
            if op := others.pop("op+graph", None) or others.pop("op", None):
                others.pop("op", None)
                row["op ms"] = f"{1e3 * op['seconds']:.1f}"
                if pyg := [r["seconds"] for name, r in others.items() if "GATConv" in name]:
                    row["PyG / op"] = f"{min(pyg) / op['seconds']:.1f}×"
            for name, rival in others.items():
                row[name] = f"{rival['seconds'] / ours['seconds']:.2f}×"
                row[name] += f" ({_memory(rival)})" if "peak_bytes" in rival else ""
            tables[key[0], family_of(key[2])].append(row)
    return "\n\n".join(map(table, tables.values()))


def format_gpu_table(results: list[Result]) -> str:
    """A row per workload and pass. A cell has our time, and the fastest baseline's as a multiple.

    Both run as CUDA graphs, or both eagerly.
    """
    columns: dict[tuple[str, str], dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        execution = "graph" if "+graph" in result["contender"] else "eager"
        column = f"{result['precision']}, {execution}"
        columns[result["workload"], result["mode"]][column].append(result)

    def format_cell(group: list[Result]) -> str:
        seconds = {r["contender"].removesuffix("+graph"): r["seconds"] for r in group}
        baselines = [s for name, s in seconds.items() if name not in ("stkernels", "op", "arrays")]
        if "stkernels" not in seconds or not baselines:
            return ""
        return (
            f"{1e3 * seconds['stkernels']:.2f} ms, **{min(baselines) / seconds['stkernels']:.1f}×**"
        )

    def get_order(key: tuple[str, str]) -> tuple[Any, ...]:
        name, _, sizes = key[0].partition("-")
        family = (*FAMILIES, "ops").index(family_of(name))
        return key[1] != "train", family, name, [int(size) for size in sizes.split("x")]

    titles = [f"{p}, {e}" for p in ("float32", "tf32", "bf16") for e in ("graph", "eager")]
    titles = [title for title in titles if any(title in row for row in columns.values())]
    return table(
        [
            {"": key[0], "pass": key[1]}
            | {title: format_cell(columns[key][title]) for title in titles}
            for key in sorted(columns, key=get_order)
        ]
    )


def sweep_line(result: Result) -> str:
    sizes = " ".join(f"{axis} {size}" for axis, size in result["sizes"].items())
    line = f"{result['ratio']:6.2f}× {result['rival']:12} {1e3 * result['seconds']:8.2f} ms"
    line += f" {result['share_of_peak']:4.0%} {result['feature']}, {result['mode']}, {sizes}"
    return line + (f"; {gain:.2f}× float32" if (gain := result["over_float32"]) else "")


def sweep_table(columns: dict[str, list[Result]], key: str = "ratio") -> str:
    """A row per feature, with the geometric mean and the range in each column."""

    def cell(results: list[Result]) -> str:
        if not (ratios := [result[key] for result in results]):
            return ""
        return f"**{geometric_mean(ratios):.2f}×** ({min(ratios):.2f} to {max(ratios):.1f})"

    features = dict.fromkeys(result["feature"] for rows in columns.values() for result in rows)
    return table(
        [
            {"": feature or "All"}
            | {
                title: cell([row for row in rows if feature in (None, row["feature"])])
                for title, rows in columns.items()
            }
            for feature in (*features, None)
        ]
    )


def saved_results(path: Path) -> list[Result]:
    return [benchmark["extra_info"] for benchmark in json.loads(path.read_text())["benchmarks"]]


if __name__ == "__main__":
    print(markdown(saved_results(Path(sys.argv[1]))))
