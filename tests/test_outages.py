"""Zeros that mark outages, and zeros that are real."""

import numpy as np
import pytest

from stkernels.forecast import ForecastError
from stkernels.forecast.missing import reject_outages
from stkernels.graph import correlation_graph

from .test_forecast import fit

HOURS = np.arange(600)[:, None]


def generate_speeds(outage_starts=(), series_count=4):
    speeds = 66 + np.random.default_rng(0).normal(0, 2, (600, series_count))
    for start in outage_starts:
        speeds[start : start + 15] = 0
    return speeds


def test_outages_are_refused_until_missing_names_them():
    speeds = generate_speeds([40, 170, 330, 590])
    with pytest.raises(ForecastError, match=r"--missing 0 .* --missing none"):
        fit(speeds)
    np.testing.assert_allclose(fit(speeds, missing=0, epochs=1).fitted.scaler.mean, 66, atol=0.5)
    assert fit(speeds, missing="none", epochs=1).fitted.scaler.mean.max() < 62


@pytest.mark.parametrize(("row_count", "zero_count"), [(600, 1), (600, 9), (4, 2), (4, 4)])
def test_an_outage_in_the_inputs_of_a_forecast_is_refused(row_count, zero_count):
    forecaster, speeds = fit(generate_speeds(), epochs=1), generate_speeds()[-row_count:]
    speeds[-zero_count:, 2] = 0
    with pytest.raises(ForecastError, match="'2' drops abruptly to 0"):
        forecaster.predict(speeds)


def test_a_named_outage_is_forecast_from_the_values_before_it():
    forecaster, speeds = fit(generate_speeds(), epochs=1), generate_speeds()
    speeds[-3:, 2] = 0
    np.testing.assert_allclose(forecaster.predict(speeds, missing=0), 66, atol=3)


REAL_ZEROS = {
    "rare counts": lambda random: random.poisson(0.15, (600, 4)),
    "counts": lambda random: random.poisson(2, (600, 4)),
    "night traffic": lambda random: random.poisson(100 * np.sin(np.pi * HOURS / 96) ** 4),
    "solar power": lambda random: (
        (np.sin(2 * np.pi * HOURS / 24).clip(-0.2) + 0.2) * random.uniform(0.5, 1, (600, 4))
    ),
    "opening hours": lambda random: generate_speeds() * (HOURS % 24 < 16),
    "weekends": lambda random: generate_speeds() * (HOURS % 7 < 5),
    "intermittent demand": lambda random: generate_speeds() * (random.random((600, 4)) < 0.2),
    "switch": lambda random: np.repeat(random.random((60, 4)) < 0.8, 10, axis=0),
}


@pytest.mark.parametrize("name", REAL_ZEROS)
def test_real_zeros_need_no_option(name):
    values = REAL_ZEROS[name](np.random.default_rng(0)).astype(float)
    assert (values == 0).mean() > 0.05
    assert np.isfinite(fit(values, epochs=1, stride=20).predict(values)).all(axis=None)
    masked, unmasked = (correlation_graph(values, 0, mask_outages=flag) for flag in (True, False))
    assert masked.weights.tolist() == unmasked.weights.tolist()


def test_one_old_outage_among_real_zeros_is_accepted():
    values = np.c_[generate_speeds(), np.random.default_rng(0).poisson(1, 600)]
    values[100:120, 0] = 0
    assert np.isfinite(fit(values, epochs=1).predict(values)).all(axis=None)
    with pytest.raises(ForecastError, match="'0' drops abruptly"):
        fit(values[:120], epochs=1)


@pytest.mark.parametrize("row_count", [2000, 17856])
def test_pems08_needs_no_option(shared, row_count):
    values = np.load(shared / "data/pems08.npz")["data"][:row_count].astype(float)
    assert (values == 0).sum() > 1000
    reject_outages(values, (), [str(index) for index in range(170)], None, slice(-12, None))


def test_shared_outages_add_no_correlation_edge():
    speeds = generate_speeds([40, 170, 330], series_count=6)
    speeds[:, 1] = speeds[:, 0] * 1.1
    assert correlation_graph(speeds).edge_index.tolist() == [[0, 1], [1, 0]]
    assert correlation_graph(speeds, mask_outages=False).num_edges == 30
