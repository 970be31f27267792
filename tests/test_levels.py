"""Drift, units, series without training data, baseline fallback and sign bounds."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from stkernels.forecast import Forecaster
from stkernels.forecast.baselines import select_methods
from stkernels.forecast.summaries import describe_methods

from .test_forecast import SMALL, TABLE, fit


def generate_noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def generate_seasonal_table(row_count=500):
    phases = 2 * np.pi * np.arange(row_count)[:, None] / 24 + np.arange(3)
    values = 20 + 5 * np.sin(phases) + 0.5 * generate_noise(row_count, 3)
    times = pd.date_range("2024-01-01", periods=row_count, freq="h")
    return pd.DataFrame(values, times, list("abc"))


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value, self.unused = value, nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x.new_full((len(x), 3, x.shape[2]), self.value) + 0 * self.unused


@pytest.mark.parametrize("model", ["agcrn", "gat-transformer", "pyramid"])
def test_each_network_beats_the_last_value_on_a_trend(model):
    line = np.linspace(0, 100, 500)[:, None] + generate_noise(500, 1)
    options = {"model_options": SMALL} if model == "agcrn" else {"graph": "identity"}
    forecaster = Forecaster(model, 12, 12, **options).fit(line)
    scores = forecaster.evaluate(line)
    assert scores["methods"] == {"0": "network"}
    assert scores["test"]["mae"] < scores["test_last_value"]["mae"]
    np.testing.assert_allclose(forecaster.predict(line)["0"], 100 + 0.2 * np.arange(1, 13), atol=2)


def test_a_level_shift_after_training_shifts_the_forecast():
    values = generate_noise(300, 2)
    forecaster = fit(values)
    assert not forecaster.fitted.levels.is_drifting.any()
    shifted = values + np.array([100, 0])
    np.testing.assert_allclose(forecaster.predict(shifted)["0"], shifted[-1, 0], atol=1)


def test_only_drifting_series_are_normalized():
    table = generate_seasonal_table()
    normalized, unnormalized = (fit(table, normalize_levels=flag) for flag in (True, False))
    torch.testing.assert_close(normalized.fitted.state.last, unnormalized.fitted.state.last)
    table["b"] += np.arange(500) / 10
    assert fit(table, epochs=1).fitted.levels.is_drifting[:, 0].tolist() == [False, True, False]


def test_less_drift_is_enough_to_normalize_a_covariate():
    drift = np.linspace(-1, 1, 400)[:, None] * 1.4  # 30% of the variance before the test split
    levels = fit(generate_noise(400, 2) + drift, target=0, epochs=1).fitted.levels
    assert levels.is_drifting[:, 0].tolist() == [False, True]


def test_etth1_oil_temperature_is_not_worse_than_the_last_value(shared):
    table = pd.read_csv(shared / "data/ETTh1.csv", index_col=0, parse_dates=True, nrows=4000)
    forecaster = Forecaster(target="OT", epochs=2, model_options=SMALL).fit(table)
    scores = forecaster.evaluate(table)
    assert scores["test"]["mae"] <= scores["test_last_value"]["mae"]


@pytest.mark.parametrize("factor", [1e-200, 1e-9, 1e40])
def test_scaling_a_column_scales_only_its_forecast(factor):
    table = generate_seasonal_table(200).assign(trend=np.arange(200.0), constant=3.7)
    factors = [factor, 1, 1, factor, factor]
    original, scaled = fit(table), fit(table * factors)
    expected = original.predict(table) * factors
    np.testing.assert_allclose(scaled.predict(table * factors), expected, rtol=1e-5)
    expected_rmse = original.evaluate(table)["test"]["normalized_rmse"]
    actual_rmse = scaled.evaluate(table * factors)["test"]["normalized_rmse"]
    assert actual_rmse == pytest.approx(expected_rmse, rel=1e-5)


@pytest.mark.parametrize("shared_unit", [False, True])
@pytest.mark.parametrize("training_value", [np.nan, 0, 0.1])
def test_a_series_that_starts_after_training_changes_no_other(training_value, shared_unit):
    idle = generate_seasonal_table().assign(new=float(training_value))
    live = idle.copy()
    live.iloc[350:, 3] = 3000 + 100 * generate_noise(150)
    forecaster = fit(live, shared_unit=shared_unit)
    forecast = forecaster.predict(live)
    assert (forecast["new"] == live["new"].iloc[-1]).all()
    idle.iloc[-1, 3] = training_value
    reference = fit(idle, shared_unit=shared_unit)
    scores, expected = (
        run.evaluate(data)["by_variable"]["test"]
        for run, data in ((forecaster, live), (reference, idle))
    )
    assert [scores[name] for name in "abc"] == [expected[name] for name in "abc"]
    assert scores["new"]["normalized_rmse"] is None


@pytest.mark.parametrize("loss", ["mae", "mse"])
def test_a_baseline_that_wins_on_validation_forecasts(tmp_path, loss):
    table = generate_seasonal_table()
    table["b"], table["c"] = generate_noise(500).cumsum(), generate_noise(500)
    table.iloc[:, 1] += 0.5 * np.arange(500)
    Forecaster(Constant(-0.1), 4, 3, epochs=1, loss=loss).fit(table, tmp_path)
    forecaster = Forecaster.load(tmp_path, Constant(-0.1))
    scores, forecast = forecaster.evaluate(table), forecaster.predict(table)
    assert scores["methods"] == {"a": "seasonal", "b": "last_value", "c": "network"}
    assert forecast["a"].tolist() == table["a"].iloc[-24:-21].tolist()
    assert forecast["b"].tolist() == [table["b"].iloc[-1]] * 3
    assert scores["by_variable"]["test"]["a"] == scores["by_variable"]["test_seasonal"]["a"]
    last_value, seasonal = describe_methods(forecaster.fitted)
    assert ("the last value" in last_value, last_value[-3:]) == (True, ": b")
    assert ("the seasonal baseline" in seasonal, seasonal[-3:]) == (True, ": a")

    with pytest.warns(UserWarning, match="seasonal baseline needs 24 rows, but the data has 9"):
        assert (forecaster.predict(table[-9:])["a"] == table["a"].iloc[-1]).all()
    refit = Forecaster(Constant(-0.1), refit=True).fit(table, start_from=tmp_path)
    assert refit.predict(table).equals(forecast)


@pytest.mark.parametrize(("second_loss", "expected"), [(1.2, "seasonal"), (2.0, "network")])
def test_the_seasonal_baseline_must_win_overall(second_loss, expected):
    losses = {"seasonal": [0.5, second_loss, 9.0], "network": [1.0, 1.0, None]}
    methods = select_methods(losses, np.ones(3), np.array([False, False, True]))
    assert methods == [expected, "network", "last_value"]


def test_continuing_on_data_with_a_negative_value_removes_the_bound(tmp_path):
    Forecaster(Constant(-50), 4, 3, epochs=1, baseline_fallback=False).fit(TABLE, tmp_path)
    changed = TABLE.copy()
    changed.iloc[5, 0] = -0.5
    forecaster = Forecaster(Constant(-50)).fit(changed, start_from=tmp_path)
    assert np.sign(forecaster.predict(changed[-9:]).iloc[0]).tolist() == [-1, 0, 0, 0]


def test_the_test_split_does_not_affect_the_choice_of_methods():
    changed = TABLE.copy()
    changed.iloc[-57:] = generate_noise(57, 4)
    first, second = (fit(table).fitted for table in (TABLE, changed))
    assert first.baseline_losses == second.baseline_losses
    assert first.state.variable_losses == second.state.variable_losses
    np.testing.assert_equal((first.levels, first.domain), (second.levels, second.domain))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_forecast_keeps_the_sign_of_its_series(sign):
    counts = sign * np.random.default_rng(0).poisson(0.15, (300, 2)).astype(float)
    counts[5, 1] = -sign
    forecaster = Forecaster(Constant(-sign), 4, 3, epochs=1, baseline_fallback=False).fit(counts)
    forecast = sign * forecaster.predict(counts)
    assert (forecast["0"] == 0).all()
    assert (forecast["1"] < 0).all()
    counts[-20, 0] = -sign
    assert (sign * forecaster.predict(counts)["0"] < 0).all()


@pytest.mark.parametrize("has_times", [True, False])
def test_a_forecast_starts_after_the_last_target_value(has_times):
    table = TABLE if has_times else TABLE.reset_index(drop=True)
    planned = table.copy()
    planned.iloc[-2:, :2] = np.nan
    forecaster = fit(planned, target=["a", "b"])
    with pytest.warns(UserWarning, match="last 2 rows have no target value.*after row 286"):
        forecast = forecaster.predict(planned)
    assert forecast.index[0] == table.index[-2]
    assert forecast.equals(forecaster.predict(table[:-2]))
