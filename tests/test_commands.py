"""The command line."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from stkernels.forecast import Forecaster, runs
from stkernels.forecast.metrics import MASKING_RULE

from .test_forecast import TABLE, TRAFFIC

TRAIN = "train data.csv --out run --epochs 1 --history 3 --horizon 2 --model-option hidden_dim=8"


def test_train_then_evaluate(command):
    code, trained = command(TRAIN)
    assert code == 0
    assert MASKING_RULE in trained
    scores = json.loads(Path("run/metrics.json").read_text())
    for line in "evaluate run", "evaluate run data.csv":
        code, output = command(line)
        assert code == 0
        assert f"{scores['test']['mae']:.4g}" in output
        assert "[red]a" in output
        assert output in trained

    assert "--overwrite" in command(TRAIN)[0]
    assert command(TRAIN + " --overwrite")[0] == 0
    Path("data.csv").write_text(Path("data.csv").read_text() + "1,2,3,4\n")
    assert "has changed" in command("evaluate run")[0]
    assert command("evaluate run data.csv --out newer --plot b")[0] == 0
    assert json.loads(Path("newer/metrics.json").read_text()) != scores
    assert json.loads(Path("run/metrics.json").read_text()) == scores


def test_the_report_and_the_forecast_keep_names_as_text(command):
    names = ["=1+1", "<b>", "$x^$", "-Zürich, \x1b[2J"]
    table = TABLE.set_axis(names, axis=1)
    table.to_csv("data.csv", sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", encoding="cp1252")
    code, output = command(TRAIN + " --encoding cp1252")
    assert (code, "\x1b[2J" in output) == (0, False)
    pictures = ["error_by_step.png", "forecast_1.png", "graph.png", "loss.png"]
    tables = ["by_horizon.csv", "by_step.csv", "by_variable.csv"]
    assert sorted(os.listdir("run/report")) == tables + pictures
    safe = ["'=1+1", "<b>", "$x^$", "'" + names[3]]
    by_variable = pd.read_csv("run/report/by_variable.csv")
    assert by_variable["variable"].tolist() == safe
    assert {"mae", "last_value_mape", "seasonal_standardized_mse"} < set(by_variable)
    forecast = pd.read_csv(io.StringIO(command("predict run data.csv")[1]))
    assert list(forecast) == ["time", *safe]
    assert forecast["time"].tolist() == ["2024-02-06 00:00:00", "2024-02-06 03:00:00"]


def test_flags_come_before_a_toml_file(command):
    Path("a.toml").write_text(
        'epochs = 5\nlearning-rate = 0.004\ntarget = ["b", "c"]\nmissing = -200\n'
        'start = 2024-01-01\nfreq = "h"\n[model_options]\nhidden_dim = 4\nnum_layers = 1\n'
    )
    assert command(TRAIN + " --config a.toml")[0] == 0
    run = Forecaster.load("run")
    options, arguments = run.options, run.fitted.arguments
    assert (options.epochs, options.learning_rate, options.target) == (1, 0.004, ("b", "c"))
    assert (arguments["hidden_dim"], arguments["num_layers"]) == (8, 1)
    assert command("predict run data.csv")[1].startswith("time,b,c\n2024-01-13 00:00:00,")
    for text, message in [("epoch = 1", "no option 'epoch'"), ("epochs: 1", "not TOML")]:
        Path("a.toml").write_text(text)
        assert message in command("train data.csv --out other --config a.toml")[0]


def test_a_daily_refresh(command):
    assert command(TRAIN)[0] == 0
    Path("data.csv").write_text(Path("data.csv").read_text() + "30,31,32,33\n" * 2)
    code, output = command("train data.csv --from run --out today --refit")
    assert (code, "no test score" in output) == (0, True)
    assert "test" not in json.loads(Path("today/metrics.json").read_text())
    assert command("predict today data.csv")[1].splitlines()[1].startswith("290,")


def test_the_authors_recipe(command):
    Path("pems").mkdir()
    np.savez("pems/PEMS08.npz", data=np.stack([TRAFFIC] * 3, axis=2))
    code, output = command("reproduce pems --epochs 1")
    assert code == 0
    assert "The target is channel 0" in output
    assert (output.count("not run"), "16.50" in output) == (3, True)
    fitted = Forecaster.load("runs/paper/PEMS08").fitted
    assert (fitted.arguments["embed_dim"], fitted.arguments["input_dim"]) == (2, 1)
    np.testing.assert_allclose(fitted.scaler.deviation, TRAFFIC[:173].std())
    assert runs.read_description(Path("runs/paper/PEMS08"))["required_features"] == []
    assert (fitted.levels, set(fitted.select_methods())) == (None, {"network"})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train absent.csv --out run", "No such file"),
        ("train empty.csv --out run", "is empty"),
        ("train text.csv --out run", "row 3 has 'x'"),
        ("train data.csv --out run --history 100", "a window needs 112"),
        ("train data.csv --out run --model lstm", "must be one of agcrn"),
        ("train data.csv --out run --epochs 0", "--epochs must be greater than or equal to 1"),
        ("train data.csv --out run --learning-rate nan", "--learning-rate must be"),
        ("train data.csv --out run --target e", "no column 'e'"),
        ("train data.csv --out run --target b --drop b", "removes a --target"),
        ("train data.csv --out run --split 2024-01-01,2024-02-01", "needs times"),
        ("train data.csv --out run --device abacus", "cannot be used"),
        ("train data.csv --out run --device cpu --precision fp16", "needs a GPU"),
        ("train data.csv --out run --encoding klingon", "unknown encoding"),
        ("train data.csv --out run --model-option hidden_dim=9999999", "not enough memory"),
        ("train data.csv --out run --from absent", "is not a run"),
        ("train data.csv --out data.csv", "exists"),
        ("evaluate run", "is not a run"),
        ("predict run data.csv", "is not a run"),
        ("reproduce .", "has none of"),
    ],
)
def test_bad_input_gets_one_line(command, line, message):
    Path("empty.csv").touch()
    Path("text.csv").write_text("a,b\n1,2\n3,x\n5,6\n")
    error, _ = command(line)
    assert message in error
    assert "\n" not in error
    assert not Path("run").exists()


def test_demo_info_and_check(command):
    for line, expected in [
        ("demo --epochs 1", "last value"),
        ("info", "agcrn_scan"),
        ("check", "ok"),
        ("train --help", "--date-order"),
    ]:
        code, output = command(line)
        assert code == 0
        assert expected in output
