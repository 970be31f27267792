"""Run folders: stopping, resuming, continuing, and opening stored ones."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from stkernels.forecast import Forecaster, ForecastError, runs
from stkernels.forecast.options import read_config
from stkernels.forecast.paper import RECIPE

from .test_forecast import TABLE, assert_same_weights, fit, small

STORED = sorted((Path(__file__).parent / "runs").glob("format-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("model", ["agcrn", "gat-transformer", "pyramid"])
@pytest.mark.parametrize("step", [2, 15])
def test_resuming_after_ctrl_c(tmp_path, model, step):
    def make():
        graph = None if model == "agcrn" else "identity"
        return Forecaster(model, 4, 3, graph=graph, epochs=3, level_noise=0.1)

    def interrupt(done, total):
        if done == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make().fit(TABLE, tmp_path, on_step=interrupt)
    resumed = Forecaster().fit(TABLE, tmp_path, resume=True)
    assert_same_weights(resumed, make().fit(TABLE))
    assert_same_weights(resumed, make().fit(TABLE, tmp_path, resume=True))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_resuming_a_command_that_was_killed(command, stop):
    line = "train data.csv --history 4 --horizon 3 --epochs 40 --model-option hidden_dim=8 --out "
    arguments = [sys.executable, "-m", "stkernels", *(line + "run").split()]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background job ignores SIGINT, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(b"epoch   2" in text for text in process.stdout)
        process.send_signal(stop)
        output, errors = process.communicate()
    assert process.returncode != 0
    assert (b"--resume" in output, errors) == (stop == signal.SIGINT, b"")
    Path("run/.model.safetensors.1").write_text("half")
    code, output = command("train data.csv --out run --resume")
    assert (code, "Resuming after epoch" in output) == (0, True)
    assert command(line + "unbroken")[0] == 0
    assert_same_weights(Forecaster.load("run"), Forecaster.load("unbroken"))
    assert sorted(os.listdir("run")) == sorted(os.listdir("unbroken"))


def test_resuming_after_a_full_disk(tmp_path, monkeypatch):
    kept = {}

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(epoch):
        kept.update(contents(tmp_path))
        monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(ForecastError, match="cannot be written: No space"):
        small(epochs=3).fit(TABLE, tmp_path, on_epoch=fill_the_disk)
    monkeypatch.undo()
    assert contents(tmp_path) == kept
    assert_same_weights(small(epochs=3).fit(TABLE, tmp_path, resume=True), fit(TABLE, epochs=3))


def test_a_run_is_not_changed_unasked(tmp_path):
    small().fit(TABLE, tmp_path)
    before = contents(tmp_path)
    for forecaster, data, how, message in [
        (small(), TABLE, {}, "already holds a run"),
        (small(), TABLE[1:], {"resume": True}, "not what .* was trained on"),
        (small(), TABLE.shift(1, "h"), {"resume": True}, "not what .* was trained on"),
        (small(seed=1), TABLE, {"resume": True}, "with --seed 0, not 1"),
        (Forecaster("pyramid"), TABLE, {"resume": True}, "with --model agcrn, not pyramid"),
        (Forecaster(model_options={"hidden_dim": 9}), TABLE, {"resume": True}, "hidden_dim 8"),
        (small(), TABLE, {"start_from": tmp_path}, "another --out"),
        (small(), TABLE[:9], {"overwrite": True}, "a window needs"),
        (small(learning_rate=1e30), TABLE, {"overwrite": True}, "not finite"),
    ]:
        with pytest.raises(ForecastError, match=message):
            forecaster.fit(data, tmp_path, **how)
    with runs.claimed(tmp_path, True), pytest.raises(ForecastError, match="another process"):
        small().fit(TABLE, tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_resuming_refuses_another_graph(tmp_path):
    def make(graph):
        return Forecaster("pyramid", 4, 2, graph=graph, epochs=1)

    make(np.eye(4, k=1)).fit(TABLE, tmp_path)
    make(np.eye(4, k=1)).fit(TABLE, tmp_path, resume=True)
    for graph in np.eye(4, k=2), "identity":
        with pytest.raises(ForecastError, match="another --graph"):
            make(graph).fit(TABLE, tmp_path, resume=True)


def test_continuing_on_a_longer_file(tmp_path):
    first = small(epochs=4, baseline_fallback=False).fit(TABLE[:250], tmp_path / "monday")
    before = contents(tmp_path / "monday")
    how = {"start_from": tmp_path / "monday"}
    later = Forecaster(epochs=1, learning_rate=1e-3).fit(TABLE, tmp_path / "tuesday", **how)
    assert contents(tmp_path / "monday") == before
    np.testing.assert_array_equal(later.fitted.scaler, first.fitted.scaler)
    old, new = (run.evaluate(TABLE)["validation"]["mae"] for run in (first, later))
    assert new != old
    assert new == pytest.approx(old, rel=0.1)
    harmed = Forecaster(epochs=1, learning_rate=5).fit(TABLE, **how)
    assert harmed.predict(TABLE).equals(first.predict(TABLE))
    small(split=(150, 50, 50)).fit(TABLE[:250], tmp_path / "fixed")
    with pytest.raises(ForecastError, match="would not reach the new rows"):
        Forecaster().fit(TABLE, start_from=tmp_path / "fixed")
    with pytest.raises(ForecastError, match="with --history 4, not 5"):
        Forecaster(history=5).fit(TABLE, **how)


@pytest.mark.parametrize("table", [TABLE, TABLE.reset_index(drop=True)])
def test_rows_that_were_trained_on_are_never_scored(tmp_path, table):
    refit = small(refit=True).fit(table[:260], tmp_path)
    np.testing.assert_allclose(refit.fitted.scaler.mean[:, 0], table[:260].mean())
    with pytest.raises(ForecastError, match="no test score"):
        refit.evaluate(table[:260])
    for other in table[:259], table[9:250][list("dcba")].assign(e=1.0):
        with pytest.raises(ForecastError, match="no test score"):
            refit.evaluate(other)
    scores = refit.evaluate(table)
    assert refit.evaluate(table[5:])["test"] == scores["test"]
    assert "validation" not in scores
    errors = [table.to_numpy()[t : t + 3] - table.to_numpy()[t - 1] for t in range(260, 286)]
    assert scores["test_last_value"]["mae"] == pytest.approx(np.abs(errors).mean())
    with pytest.raises(ForecastError, match="trained on this validation span; pass --refit"):
        Forecaster(refit=False).fit(table, start_from=tmp_path)


def test_a_damaged_run_is_refused(tmp_path):
    fit(TABLE).save(tmp_path)
    path = tmp_path / "model.safetensors"
    whole = path.read_bytes()
    for content, message in [
        (b"", "damaged"),
        (whole[:-9], "damaged"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "checksum"),
        (whole.replace(b'"format_version":"2"', b'"format_version":"9"'), "upgrade stkernels"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ForecastError, match=message):
            Forecaster.load(tmp_path)
        with pytest.raises(ForecastError, match=message):
            small().fit(TABLE, tmp_path, resume=True)
        assert path.read_bytes() == content


def generate_stored_data(run_name):
    times = pd.date_range("2024-01-01", periods=100, freq="6h")
    table = pd.DataFrame(np.arange(300).reshape(100, 3) % 7 + 1, times, list("abc"))
    if run_name.startswith("format-2"):  # a drifting series, and one that starts after training
        table = table.assign(trend=np.arange(100) + table["a"] / 7, late=table["b"][70:])
    return table


@pytest.mark.parametrize("directory", STORED, ids=lambda directory: directory.name)
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_stored_run_opens_and_resumes(directory, tmp_path, is_saved_again):
    """Each was stopped after the first of two epochs, by the version that defined its format."""
    data, expected = (
        generate_stored_data(directory.name),
        json.loads((directory / "test.json").read_text()),
    )
    forecasts = json.loads((directory.parent / "forecasts.json").read_text())
    shutil.copy(directory / runs.MODEL_FILE, tmp_path)
    if is_saved_again:
        Forecaster.load(tmp_path).save(tmp_path, overwrite=True)
    forecaster = Forecaster.load(tmp_path)
    assert forecaster.evaluate(data)["test"] == pytest.approx(expected["stopped"], 1e-4)
    np.testing.assert_allclose(forecaster.predict(data), forecasts[directory.name], rtol=1e-5)
    resumed = Forecaster().fit(data, tmp_path, resume=True)
    assert resumed.evaluate(data)["test"] == pytest.approx(expected["resumed"], 1e-2)


def test_format_2_ignores_unknown_fields_unless_they_are_required(tmp_path):
    forecaster = small().fit(TABLE, tmp_path)
    description, tensors = runs.read_model(tmp_path)
    for record in (
        description,
        description["options"],
        description["origin"],
        description["epochs"][0],
    ):
        record["added_later"] = 1
    tensors["added_later.weight"] = tensors["scaler.added_later"] = tensors["scaler.mean"]
    (tmp_path / runs.MODEL_FILE).write_bytes(runs.encode_model(description, tensors))
    assert Forecaster.load(tmp_path).predict(TABLE).equals(forecaster.predict(TABLE))
    description["required_features"].append("added_later")
    (tmp_path / runs.MODEL_FILE).write_bytes(runs.encode_model(description, tensors))
    with pytest.raises(ForecastError, match="uses added_later; upgrade stkernels"):
        Forecaster.load(tmp_path)


def test_a_format_1_run_resumes_with_the_recipes_data_options(tmp_path):
    shutil.copy(STORED[0] / runs.MODEL_FILE, tmp_path)
    recipe = read_config(RECIPE)
    names = "normalize_levels", "baseline_fallback", "preserve_sign"
    missing = [*Forecaster.load(tmp_path).options.missing, recipe["missing"]]
    forecaster = Forecaster(missing=missing, **{name: recipe[name] for name in names})
    forecaster.fit(generate_stored_data(STORED[0].name), tmp_path, resume=True)
    assert len(forecaster.fitted.state.epochs) == 2
