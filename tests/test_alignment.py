"""Recognition of training rows in edited copies of the data."""

import base64
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from stkernels.forecast.layout import Layout
from stkernels.forecast.options import Options
from stkernels.forecast.origin import Origin, _hash_rows
from stkernels.forecast.reading import as_series

from .test_forecast import TABLE, fit

TIMES = pd.date_range("2024-01-01", periods=900, freq="h")
GENERATORS = {
    "noise": lambda random: random.normal(size=(900, 3)),
    "random walk": lambda random: random.normal(size=(900, 1)).cumsum(axis=0),
    "meter": lambda random: random.uniform(0.5, 1.5, (900, 1)).cumsum(axis=0),
    "season": lambda random: 5 * np.sin(np.arange(900) * np.pi / 12) + random.normal(0, 0.5, 900),
    "counts": lambda random: random.poisson(0.3, (900, 4)).astype(float),
}


@pytest.fixture(params=GENERATORS)
def table(request):
    return pd.DataFrame(GENERATORS[request.param](np.random.default_rng(0))).add_prefix("s")


def count_trained_rows(trained, other, is_format_1=False):
    series = as_series(trained)
    layout = Layout.choose(series, Options())
    origin = Origin.of(series, layout, len(trained))
    if is_format_1:
        hashes = base64.b64encode(_hash_rows(series.values).tobytes()).decode()
        origin = replace(origin, trained_signature=None, trained_marks=hashes)
    return origin.rows_trained_on(as_series(other), layout)


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize(("start", "stop"), [(0, 900), (100, 900), (250, 400), (330, 900)])
def test_a_corrected_cell(table, start, stop, is_format_1):
    edited = table[start:stop].reset_index(drop=True)
    edited.iloc[2, 0] += 1000
    assert count_trained_rows(table[100:600], edited, is_format_1) == 600 - start


@pytest.mark.parametrize("decimals", [2, 0])
def test_fewer_decimals(table, decimals):
    assert count_trained_rows(table[:600], table.round(decimals)) == 600
    assert count_trained_rows(table[:600].round(decimals), table) == 600


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize("is_zone_dropped", [False, True])
def test_another_time_zone(table, is_zone_dropped, is_format_1):
    table = table.set_axis(TIMES.tz_localize("UTC"))
    converted = table.tz_convert("Asia/Tokyo")
    converted = converted.tz_localize(None) if is_zone_dropped else converted
    assert count_trained_rows(table[:600], converted, is_format_1) == 600


@pytest.mark.parametrize("has_times", [False, True])
def test_new_rows_are_not_mistaken_for_training_rows(table, has_times):
    table = table.set_axis(TIMES) if has_times else table
    older, newer = (
        rows if has_times else rows.reset_index(drop=True) for rows in (table[:150], table[750:])
    )
    assert count_trained_rows(table[300:600], older) == 0
    assert count_trained_rows(table[300:600], newer) == 0


def test_an_edited_file_gets_the_same_test_origins():
    table = TABLE.reset_index(drop=True) / 7
    forecaster, edited = fit(table[:260], refit=True, epochs=1), table.round(1)
    edited.iloc[0, 0] += 1
    assert forecaster.scored_origins(as_series(edited)) == {"test": range(260, 286)}
