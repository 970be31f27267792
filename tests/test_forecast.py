"""Training, scoring and forecasting in Python."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from stkernels.forecast import Forecaster, ForecastError
from stkernels.forecast.optimizer import Optimizer, rate_at
from stkernels.forecast.options import Options
from stkernels.forecast.synthetic import synthetic_traffic
from stkernels.models import AGCRN

TRAFFIC = synthetic_traffic(sensors=4, days=1).values
TABLE = pd.DataFrame(TRAFFIC, pd.date_range("2024-01-01", periods=288, freq="3h"), list("abcd"))
SMALL = {"hidden_dim": 8, "num_layers": 1}


def small(**options):
    return Forecaster("agcrn", 4, 3, model_options=SMALL, **{"epochs": 2} | options)


def fit(data, **options):
    return small(**options).fit(data)


def assert_same_weights(first, second):
    states = [(run.fitted.state.best, run.fitted.state.last) for run in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


class LastValue(nn.Module):
    """It keeps what it was given in training."""

    def __init__(self, horizon):
        super().__init__()
        self.horizon, self.unused, self.seen = horizon, nn.Parameter(torch.zeros(1)), []

    def forward(self, x):
        self.seen += [x] * self.training
        return x[:, -1:, :, 0].expand(-1, self.horizon, -1) + 0 * self.unused


def test_training_beats_both_baselines():
    series = synthetic_traffic(sensors=6, days=5)
    scores = Forecaster(model_options={"hidden_dim": 16}, epochs=4).fit(series).evaluate(series)
    for baseline in "test_last_value", "test_seasonal":
        assert scores["test"]["mae"] < 0.8 * scores[baseline]["mae"]


def test_the_test_span_changes_nothing_and_a_seed_repeats():
    changed, state = TRAFFIC.copy(), torch.get_rng_state()
    changed[-57:] += 1000
    first = fit(TRAFFIC)
    assert_same_weights(first, fit(changed))
    np.testing.assert_allclose(first.fitted.scaler.mean[:, 0], TRAFFIC[:173].mean(axis=0))
    assert torch.equal(torch.get_rng_state(), state)
    assert fit(TRAFFIC, seed=1).evaluate(TRAFFIC) != first.evaluate(TRAFFIC)


def test_the_unit_of_one_column_changes_no_weight():
    assert_same_weights(fit(TABLE), fit(TABLE * [1024, 1, 1, 1]))


def test_the_best_epoch_is_kept_and_patience_runs_out():
    forecaster = small(epochs=9, patience=2, baseline_fallback=False)

    def spoil(epoch):
        forecaster.fitted.network.end_conv.bias.data += 10

    scores = forecaster.fit(TRAFFIC, on_epoch=spoil).evaluate(TRAFFIC)
    epochs = forecaster.fitted.state.epochs
    assert [epoch.is_best for epoch in epochs] == [True, False, False]
    assert scores["validation"]["mae"] == pytest.approx(epochs[0].validation_loss, rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_scores_by_hand(batch_size):
    # The second series changes sign, so MAPE leaves it out. So it does a zero, however scaled.
    values = np.tile([[10, 1], [0, -1], [np.nan, 1], [4, -1], [8, 1]], (4, 1))
    options = {"split": (10, 5, 5), "period": 5, "epochs": 1, "batch_size": batch_size}
    forecaster = Forecaster(LastValue(1), 1, 1, baseline_fallback=False, **options)
    scores = forecaster.fit(values).evaluate(values)
    errors = np.array([10, 4, 4, 2, 2, 2, 2])
    standardized = (errors**2 / np.repeat(np.nanvar(values, axis=0), [3, 4])).mean()
    expected = {"mae": errors.mean(), "rmse": (errors**2).mean() ** 0.5, "mape": 75}
    expected |= {"normalized_rmse": standardized**0.5, "standardized_mse": standardized}
    assert scores["test"] == pytest.approx(expected, rel=1e-6)
    assert scores["test_last_value"] == pytest.approx(expected, rel=1e-12)
    assert scores["test_seasonal"]["mae"] == pytest.approx(0, abs=1e-6)
    by_variable = scores["by_variable"]["test"]
    assert [row["mae"] for row in by_variable.values()] == pytest.approx([6, 2])
    assert by_variable["1"]["mape"] is None


def test_scores_by_step_and_by_horizon():
    ramp = np.arange(100.0)[:, None]
    scores = Forecaster(LastValue(3), 2, 3, epochs=1).fit(ramp).evaluate(ramp)
    for part, expected in ("by_step", [1, 2, 3]), ("by_horizon", [1, 1.5, 2]):
        assert [row["mae"] for row in scores[part]["test"]] == pytest.approx(expected, rel=1e-4)


def test_missing_readings_constant_series_and_channels():
    values = np.stack([TRAFFIC, TRAFFIC[::-1]], axis=2)
    values[:, 0], values[:, 1], values[20:60] = 5, np.nan, np.nan
    scores = fit(torch.tensor(values), batch_size=1, epochs=1).evaluate(values)
    assert np.isfinite(list(scores["test"].values())).all()


def test_a_gap_is_filled_from_the_past_alone():
    values = np.array([np.nan, 1, 3, np.nan, np.nan, 5] + [4, 2] * 6)[:, None]
    model = LastValue(1)
    options = {"split": (7, 5, 5), "reach_back": True, "normalize_levels": False}
    Forecaster(model, 6, 1, epochs=1, **options).fit(values)
    expected = (np.array([3.25, 1, 3, 3, 3, 5]) - 3.25) / np.nanstd(values[:7])
    np.testing.assert_allclose(model.seen[0].flatten(), expected, rtol=1e-6)


@pytest.mark.parametrize("marker", [-200, -9999, 9999, -1, -999.9, 0])
def test_a_marker_is_the_same_as_an_empty_cell(marker):
    is_gap = np.random.default_rng(0).random(TRAFFIC.shape) < 0.1
    marked, empty = (np.where(is_gap, x, TRAFFIC).astype(np.float32) for x in (marker, np.nan))
    named, expected = fit(marked, missing=marker, epochs=1), fit(empty, epochs=1)
    assert_same_weights(named, expected)
    assert named.evaluate(marked) == expected.evaluate(empty)
    assert fit(marked, missing="none", epochs=1).evaluate(marked) != named.evaluate(marked)
    if marker:
        with pytest.raises(ForecastError, match=f"--missing {marker} .* --missing none"):
            fit(marked)


def test_a_new_marker_stops_a_forecast():
    forecaster, newer = fit(TABLE), TABLE[-20:].copy()
    newer.iloc[-1, 0] = -9999
    with pytest.raises(ForecastError, match="--missing -9999"):
        forecaster.predict(newer)
    expected = forecaster.predict(newer.replace(-9999, np.nan))
    pd.testing.assert_frame_equal(forecaster.predict(newer, missing=-9999), expected)


def test_targets_and_dropped_columns():
    forecaster = fit(TABLE.assign(note="text"), target=["c", "a"], drop=["b", "note"])
    assert_same_weights(forecaster, fit(TABLE[list("acd")], target=["c", "a"]))
    scores = forecaster.evaluate(TABLE)
    assert list(scores["by_variable"]["test"]) == list(forecaster.predict(TABLE)) == ["c", "a"]
    by_hand = np.mean([row["mae"] for row in scores["by_variable"]["test"].values()])
    assert scores["test"]["mae"] == pytest.approx(by_hand)
    changed = TABLE.copy()
    changed.iloc[-1, 3] += 50
    assert not forecaster.predict(changed).equals(forecaster.predict(TABLE))


def test_target_channels():
    values = np.stack([TRAFFIC, 1000 + TRAFFIC[::-1], -TRAFFIC], axis=2)
    assert_same_weights(fit(values, target=1, drop=2), fit(values[:, :, [1, 0]]))
    assert_same_weights(fit(values, targets_only=True), fit(TRAFFIC))
    forecast = fit(values, target=[2, 1]).predict(values)
    assert list(forecast)[:2] == ["0 channel 2", "0 channel 1"]
    assert (forecast.iloc[:, 0::2] < 500).all(axis=None)
    assert (forecast.iloc[:, 1::2] > 500).all(axis=None)


def test_a_users_graph_loses_the_dropped_series():
    chain = np.eye(4, k=-1)
    forecaster = Forecaster("pyramid", 4, 2, graph=chain, drop="b", epochs=1).fit(TABLE)
    assert forecaster.fitted.graphs[0].edge_index.tolist() == [[1], [2]]


def test_splits_agree():
    by_rows = fit(TABLE, split=(144, 72, 72))
    assert_same_weights(by_rows, fit(TABLE, split=(0.5, 0.25, 0.25)))
    assert_same_weights(by_rows, fit(TABLE, split=("2024-01-19", pd.Timestamp("2024-01-28"))))


def test_a_stride_takes_other_windows_in_each_epoch():
    ramp, model = np.arange(100.0)[:, None], LastValue(1)
    forecaster = Forecaster(model, 1, 1, stride=10, epochs=2, normalize_levels=False)
    scaler = forecaster.fit(ramp).fitted.scaler
    rows = [
        (x.flatten().sort()[0].numpy() * scaler.deviation + scaler.mean).round() for x in model.seen
    ]
    assert [epoch.ravel().tolist() for epoch in rows] == [[0, 10, 20, 30, 40], [1, 11, 21, 31, 41]]


def test_calendar_inputs():
    model = LastValue(1)
    Forecaster(model, 172, 1, calendar=True, epochs=1, reach_back=True).fit(TABLE)
    calendar = model.seen[0][0, :, 0, 1:]
    assert calendar[2].tolist() == pytest.approx([1, 0, 0, 1, 0], abs=1e-6)  # Monday at 6
    assert calendar[:, 4].tolist() == (TABLE.index[:172].day_of_week >= 5).tolist()
    assert fit(TABLE[:100]).fitted.clock.features == ["time of day"]

    forecaster = small(shared_unit=False).fit(TRAFFIC, start="2024-01-01", freq="3h")
    assert_same_weights(forecaster, fit(TABLE))
    assert forecaster.predict(TRAFFIC).index[0] == pd.Timestamp("2024-02-06")
    with pytest.raises(ForecastError, match="pass --start"):
        forecaster.predict(TRAFFIC[-50:])
    assert forecaster.predict(TRAFFIC[-8:], start="2024-02-05").equals(forecaster.predict(TRAFFIC))


@pytest.mark.parametrize("freq", ["5min", "B", "W", "MS", "ME"])
def test_a_forecast_is_dated_and_in_real_units(freq):
    times = pd.date_range("2001-01-01", periods=103, freq=freq)
    table = pd.DataFrame({"a": 1e9 + np.arange(100.0)}, times[:100])
    forecast = Forecaster(LastValue(3), 2, 3, epochs=1).fit(table).predict(table)
    assert list(forecast.index) == list(times[100:])
    np.testing.assert_allclose(forecast["a"], 1e9 + 99, atol=1e-3, rtol=0)


def test_a_saved_run_forecasts_in_a_new_process(tmp_path):
    forecaster = fit(TABLE)
    forecaster.save(tmp_path / "run")
    TABLE[list("dcba")].assign(extra=1.0)[-9:].to_csv(tmp_path / "new.csv")
    command = [sys.executable, "-m", "stkernels", "predict", tmp_path / "run", tmp_path / "new.csv"]
    (tmp_path / "out.csv").write_bytes(subprocess.check_output(command))
    forecast = pd.read_csv(tmp_path / "out.csv", index_col=0, parse_dates=True)
    assert list(forecast.index) == list(pd.date_range("2024-02-06", periods=3, freq="3h"))
    np.testing.assert_allclose(forecast[list("abcd")], forecaster.predict(TABLE), rtol=1e-6)

    loaded = Forecaster.load(tmp_path / "run")
    assert loaded.evaluate(TABLE[list("dcba")]) == forecaster.evaluate(TABLE)
    for data, message in [
        (TABLE[list("acd")], "no column 'b'"),
        (TRAFFIC[:, :3], "takes 4 series"),
        (TABLE[::2], "a step of 3 hours, but the data's is 6 hours"),
        (TABLE[:3], "reads 4 rows"),
        (TABLE.tz_localize("UTC"), "no zone"),
    ]:
        with pytest.raises(ForecastError, match=message):
            loaded.predict(data)


def test_the_next_file_is_read_by_its_own_looks(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,w,v\n" + TABLE.to_csv())
    forecaster = small().fit(tmp_path / "a.csv", skip_rows=1)
    TABLE[list("badc")].to_csv(tmp_path / "b.csv")
    assert forecaster.predict(tmp_path / "b.csv").equals(forecaster.predict(tmp_path / "a.csv"))
    TABLE.to_csv(tmp_path / "b.csv", header=False)
    with pytest.raises(ForecastError, match="no header"):
        forecaster.predict(tmp_path / "b.csv")
    assert small().fit(TRAFFIC.T, axes="series,time").predict(TRAFFIC.T).shape == (3, 4)


def test_a_forecast_from_no_recent_reading_is_not_silent():
    forecaster, table = fit(TABLE), TABLE.copy()
    table.iloc[-4:, 1] = np.nan
    with pytest.warns(UserWarning, match="no reading of b"):
        forecaster.predict(table)
    table.iloc[:] = np.nan
    with pytest.raises(ForecastError, match="has 0 up to its last target value"):
        forecaster.predict(table)


class Linear(nn.Module):
    def __init__(self, history, horizon, input_dim, gain=1.0):
        super().__init__()
        self.map, self.gain = nn.Linear(history * input_dim, horizon), gain

    def forward(self, x):
        return self.gain * self.map(x.transpose(1, 2).flatten(2)).mT[..., None]


@pytest.mark.parametrize("make", [lambda: Linear, lambda: Linear(4, 3, 1)])
def test_a_model_of_ones_own(tmp_path, make):
    forecaster = Forecaster(make(), 4, 3, epochs=3).fit(TABLE, tmp_path)
    once = forecaster.predict(TABLE)
    assert forecaster.fit(TABLE).predict(TABLE).equals(once)
    first, *_, last = forecaster.fitted.state.epochs
    assert last.train_loss < first.train_loss
    assert Forecaster.load(tmp_path, make()).predict(TABLE).equals(forecaster.predict(TABLE))
    with pytest.raises(ForecastError, match="your own Linear"):
        Forecaster.load(tmp_path)
    with pytest.raises(ForecastError, match=r"must turn .* into \[\d+, 3, 4, 1\]"):
        Forecaster(nn.Linear(1, 1), 4, 3).fit(TABLE)


def test_a_loss_that_is_not_finite_stops_with_advice_and_keeps_the_best(tmp_path):
    forecaster = small(epochs=3)

    def spoil(epoch):
        forecaster.fitted.network.end_conv.bias.data += torch.nan

    with pytest.raises(ForecastError, match=r"epoch 2; lower --learning-rate"):
        forecaster.fit(TRAFFIC, tmp_path, on_epoch=spoil)
    assert Forecaster.load(tmp_path).predict(TRAFFIC).equals(forecaster.predict(TRAFFIC))


def test_mixed_precision_trains_nearly_the_same():
    full, mixed = (fit(TRAFFIC, precision=p).evaluate(TRAFFIC)["test"] for p in ("float32", "bf16"))
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [0.1, 1, 0.75]), ("cosine", [0.1, 1, 0.854]), ("constant", [1, 1, 1])],
)
def test_schedules(schedule, expected):
    options = Options(learning_rate=1, schedule=schedule)
    rates = [rate_at(step, 1000, options) for step in (9, 99, 325)]
    assert rates == pytest.approx(expected, abs=1e-3)


def test_the_rate_stays_one_tensor_that_every_weight_obeys():
    model = AGCRN(3, **SMALL)
    optimizer = Optimizer(model, Options(), torch.device("cpu"))
    rates = [group["lr"] for group in optimizer.param_groups]
    for rate in 0.0, 0.1:
        before = [weight.clone() for weight in model.parameters()]
        model(torch.randn(2, 3, 3, 1)).sum().backward()
        optimizer.set_rate(rate)
        optimizer.step()
        assert set(map(torch.equal, before, model.parameters())) == {rate == 0}
    assert all(
        group["lr"] is rate for group, rate in zip(optimizer.param_groups, rates, strict=True)
    )


def test_two_processes_report_the_metrics_of_one(tmp_path):
    table = TABLE.mask(np.random.default_rng(0).random(TABLE.shape) < 0.2)
    table.to_csv(file := tmp_path / "data.csv", index=False)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    manual = (Path(__file__).parents[1] / "docs/forecasting.md").read_text("utf-8")
    command += re.search(r"torchrun --nproc-per-node 4 (.* train) FILE", manual)[1].split()
    command += [file, "--out", tmp_path, "--device=cpu", "--epochs=1"]
    command += ["--start", "2024-01-01", "--freq", "3h"]  # a prefix of torchrun's --start-method
    command += ["--history=4", "--horizon=3", "--stride=9", "--batch-size=4", "--split=160,64,64"]
    command += [f"--model-option={name}={value}" for name, value in SMALL.items()]
    output = subprocess.check_output(command, text=True)
    assert output.count("epoch   1") == 1
    alone = fit(table, epochs=1, stride=9, batch_size=4, split=(160, 64, 64), device="cpu")
    scores = json.loads((tmp_path / "metrics.json").read_text())
    for span in "validation", "test":
        assert scores[span] == pytest.approx(alone.evaluate(table)[span], rel=1e-4)
    (epoch,), (expected,) = (f.fitted.state.epochs for f in (Forecaster.load(tmp_path), alone))
    assert epoch[:3] == pytest.approx(expected[:3], rel=1e-4)
