"""Which files a run may replace or delete, and the atomicity of its report."""

import errno
import json
import os
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch

from stkernels.forecast import Forecaster, ForecastError, report_files, runs
from stkernels.forecast.report import Report

from .test_commands import TRAIN

TRAIN_HERE = TRAIN.replace("--out run", "--out .")


def read_files(directory="."):
    paths = (path for path in Path(directory).rglob("*") if path.name != runs.LOCK_FILE)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def create_file(name, content=b"user data"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def load_report():
    forecaster = Forecaster.load("run")
    return Report(forecaster, forecaster.fitted.read_own_data({}))


def test_unrelated_files_survive_train_and_evaluate(command):
    for directory in ".", "scores":
        create_file(f"{directory}/report/by_hour.csv", Path("data.csv").read_bytes())
        for name in "report/forecast_2024.png", ".lock", ".model.safetensors.bak":
            create_file(f"{directory}/{name}")
    before, train = read_files(), TRAIN_HERE.replace("data.csv", "report/by_hour.csv")
    for line in train, train + " --overwrite", "evaluate .", "evaluate . --out scores":
        assert command(line)[0] == 0
        assert before.items() <= read_files().items()


@pytest.mark.parametrize(
    "name", ["metrics.json", "report/by_step.csv", "report/forecast_1.png", "report"]
)
def test_a_name_collision_is_refused_before_training(command, name):
    create_file(name, b'{"accuracy": 1}')
    before = read_files()
    error, output = command(TRAIN_HERE + " --overwrite")
    assert (name in error, "epoch" in output) == (True, False)
    assert name in command("evaluate run --out .")[0]
    assert read_files() == before


def test_another_programs_model_file_is_not_overwritten(command):
    safetensors.torch.save_file({"weight": torch.ones(2)}, "model.safetensors")
    before = read_files()
    assert "is not from stkernels" in command(TRAIN_HERE + " --overwrite")[0]
    assert read_files() == before


def test_an_edited_report_file_and_the_input_are_kept(command):
    assert command(TRAIN)[0] == 0
    assert "the input" in command("train run/report/by_step.csv --out run --overwrite")[0]
    create_file("run/report/by_step.csv")
    before = read_files()
    for line in "evaluate run", TRAIN + " --overwrite":
        assert "by_step.csv, which stkernels did not write" in command(line)[0]
    assert read_files() == before


@pytest.mark.parametrize("has_manifest", [True, False], ids=["format 2", "format 1"])
def test_only_the_old_report_is_removed_with_its_model(command, has_manifest):
    assert command(TRAIN)[0] == 0
    create_file("run/report/by_hour.csv")
    if not has_manifest:
        Path("run", report_files.MANIFEST_FILE).unlink()
    assert command(TRAIN + " --overwrite --refit")[0] == 0
    expected = ["by_hour.csv", "forecast_1.png", "graph.png", "loss.png"]
    assert sorted(os.listdir("run/report")) == expected


def test_a_manifest_cannot_name_other_files(tmp_path):
    create_file(tmp_path / "data.csv")
    entry = ["../data.csv", report_files._compute_hash(b"user data")]
    create_file(tmp_path / "run" / report_files.MANIFEST_FILE, json.dumps([entry]).encode())
    report_files.remove_report(tmp_path / "run")
    assert (tmp_path / "data.csv").exists()


def test_a_failed_write_keeps_the_old_report(tmp_path, monkeypatch):
    names = runs.METRICS_FILE, *map(report_files.get_page_name, (1, 2))
    report_files.write_report(tmp_path, dict.fromkeys(names, b"old"), None)
    before = read_files(tmp_path)
    for success_count in range(4):  # two files, and the manifest twice
        outcomes = [None] * success_count + [OSError(errno.ENOSPC, "No space left on device")]
        monkeypatch.setattr(os, "fsync", Mock(side_effect=outcomes))
        with pytest.raises(ForecastError, match="No space"):
            report_files.write_report(tmp_path, dict.fromkeys(names[:2], b"new"), None)
        assert read_files(tmp_path) == before


def test_a_report_interrupted_between_renames_can_be_replaced(tmp_path, monkeypatch):
    names = runs.METRICS_FILE, report_files.get_page_name(1)
    report_files.write_report(tmp_path, dict.fromkeys(names, b"old"), None)

    def interrupt_rename(source, target):
        if target.suffix == ".png":
            raise KeyboardInterrupt
        os.replace(source, target)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patches.setattr(Path, "replace", interrupt_rename)
        report_files.write_report(tmp_path, dict.fromkeys(names, b"new"), None)
    assert [(tmp_path / name).read_bytes() for name in names] == [b"new", b"old"]
    report_files.write_report(tmp_path, dict.fromkeys(names, b"newer"), None)
    assert [(tmp_path / name).read_bytes() for name in names] == [b"newer"] * 2


def test_a_report_needs_the_lock_and_its_own_model(command):
    assert command(TRAIN)[0] == 0
    stale_report = load_report()
    with runs.claimed(Path("run"), True), pytest.raises(ForecastError, match="another process"):
        stale_report.write(Path("run"))
    assert command(TRAIN + " --overwrite --seed 1")[0] == 0
    before = read_files()
    with pytest.raises(ForecastError, match="now holds another model"):
        stale_report.write(Path("run"))
    assert read_files() == before


def test_evaluate_prints_the_scores_of_a_read_only_run(command, monkeypatch):
    assert command(TRAIN)[0] == 0
    before, mae = read_files(), load_report().scores["test"]["mae"]
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root ignores chmod
    monkeypatch.setattr(os, "fsync", Mock(side_effect=PermissionError))
    code, output = command("evaluate run")
    assert (code, f"{mae:.4g}" in output) == (0, True)
    assert "not writable" in command("evaluate run --plot b")[0]
    assert read_files() == before
