"""Keeps one baseline per device model, and reports throughput and memory beside the times."""

import gc
import json
from pathlib import Path

import pytest

from . import machine, report

RESULTS = pytest.StashKey[list]()
NOTICE = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="append each result to this file as it comes")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    option, folder = config.option, Path(__file__).parent / "results" / machine.device_slug()
    config.stash[RESULTS] = []
    if option.benchmark_storage == "file://./.benchmarks":
        option.benchmark_storage = f"file://{folder}"
    else:
        folder = Path(option.benchmark_storage.removeprefix("file://"))
    option.benchmark_columns = option.benchmark_columns or ["median", "min", "max", "rounds"]
    if option.benchmark_compare is True:
        # By itself the plugin would look only among results of this Python version.
        saved = any(folder.glob("*/*.json"))
        option.benchmark_compare = "*/*" if saved else False
        if not saved:
            option.benchmark_save = option.benchmark_save or "baseline"
            config.stash[NOTICE] = (
                f"There is no baseline for {machine.device_name()}. "
                f"This run is saved as one, in {folder}."
            )


def pytest_collection_finish():
    gc.freeze()  # or the collection before each contender would take longer than its timing


def pytest_report_header(config):
    return [str(machine.describe()), config.stash.get(NOTICE, "")]


def pytest_benchmark_generate_machine_info():
    return machine.describe()


@pytest.fixture
def record(request):
    def add(result):
        request.config.stash[RESULTS].append(dict(result))
        if path := request.config.option.record:
            with path.open("a") as file:
                print(json.dumps(result), file=file)

    return add


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if results := config.stash[RESULTS]:
        terminalreporter.section(
            "stkernels, and each rival's time as a multiple (with its peak MiB)"
        )
        terminalreporter.line(report.markdown(results))
    if NOTICE in config.stash:
        terminalreporter.line(config.stash[NOTICE])
