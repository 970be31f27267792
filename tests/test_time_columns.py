"""Columns that hold times or ids are recognized, and are never read as series."""

import re
import shlex
from dataclasses import replace
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from dateutil import tz

from stkernels.forecast import Forecaster, ForecastError, Series, read_series
from stkernels.forecast.clock import Clock
from stkernels.forecast.layout import Layout
from stkernels.forecast.options import Options
from stkernels.forecast.origin import Origin
from stkernels.forecast.reading import as_series
from stkernels.forecast.steps import Step

HOURS = pd.date_range("2024-01-30", periods=72, freq="h")
QUARTER_HOURS = pd.date_range("2024-01-30", periods=192, freq="15min")
DAYS = pd.date_range("2023-12-20", periods=60)
WEEKS = pd.date_range("2020-11-02", periods=20, freq="7D")  # includes week 53
MONTHS = pd.date_range("2020-01-01", periods=30, freq="MS")
QUARTERS = pd.date_range("2020-01-01", periods=12, freq="QS")
PANEL = 100.0 * np.arange(1, 4) + np.arange(20)[:, None] ** 2 / 8  # [20 steps, 3 series]


@pytest.fixture
def read_csv(tmp_path):
    def read_lines(lines, **options):
        (tmp_path / "data.csv").write_text("\n".join(filter(None, lines)) + "\n", encoding="utf-8")
        return read_series(tmp_path / "data.csv", **options)

    return read_lines


def make_lines(header, cells):
    return [f"{header},a", *(f"{cell},{index**2}.5" for index, cell in enumerate(cells))]


def make_long_lines(header, template):
    rows = [
        template.format(id=node + 1, step=step + 1, year=2000 + step, value=PANEL[step, node])
        for node in range(3)
        for step in range(20)
    ]
    return [header, *rows]


def assert_one_series(series, times):
    assert series.names == ["a"]
    assert list(series.times) == list(times)
    np.testing.assert_array_equal(series.values[:, 0], np.arange(len(times)) ** 2 + 0.5)


def format_interval(time, separator):
    return f"{time:%H:%M}{separator}{time + pd.Timedelta('15min'):%H:%M}"


def format_hour_ending(time, template):
    start = time - pd.Timedelta("1h")
    return template.format(day=start, hour=start.hour + 1)


def to_serial(time):
    return (time - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("header", "times", "formatter"),
    [
        ("time", HOURS, "%d %m %Y %H:%M"),
        ("time", HOURS, "%Y %m %d %H"),
        ("time", HOURS, "%d. %m. %Y %H:%M"),
        ("time", HOURS, "%d/%m/%Y - %H:%M"),
        ("time", HOURS, "%Y-%b-%d %H:%M"),
        ("time", HOURS, "%d/%b/%Y %H:%M"),
        ("time", HOURS, "%a %b %d %H:%M:%S %Y"),
        ("time", HOURS, "%Y-%m-%d %H:%M IST"),
        ("time", HOURS, lambda t: f"{t.year}年{t.month}月{t.day}日 {t:%H:%M}"),
        ("time", HOURS, lambda t: format_hour_ending(t, "{day:%d %b %Y} {hour:02}:00")),
        ("time", HOURS, lambda t: format_hour_ending(t, "{day:%Y%m%d}{hour:02}")),
        ("date,time", HOURS, lambda t: format_hour_ending(t, "{day:%Y-%m-%d},{hour:02}:00")),
        ("date,hour", HOURS, lambda t: f"{t:%Y-%m-%d},{100 * t.hour}"),
        ("date,hour", HOURS, lambda t: format_hour_ending(t, "{day:%Y-%m-%d},{hour}00")),
        ("date,hour", HOURS, "%Y-%m-%d,H%H"),
        ("date,time", HOURS, "%Y%m%d,%H"),
        ("date,time", HOURS, "%Y%m%d,%H:%M"),
        ("date,time", QUARTER_HOURS, "%Y-%m-%d,%H%M"),
        ("date,time", QUARTER_HOURS, "%Y%m%d,%H%M%S"),
        ("date,time", HOURS, lambda t: f"{t:%Y-%m-%d},{t.hour / 24}"),
        ("timestamp,clock", HOURS, "%Y-%m-%d %H:%M,%H:%M"),
        ("year,month,day,hour", QUARTER_HOURS, "%Y,%m,%d,%H%M"),
        ("year,month,day,time", HOURS, "%Y,%b,%d,%H:%M"),
        ("YEAR,DOY,HR", HOURS, "%Y,%j,%H"),
        ("date,slot", QUARTER_HOURS, lambda t: f"{t:%Y-%m-%d},{format_interval(t, ' - ')}"),
        ("date,slot", QUARTER_HOURS, lambda t: f"{t:%Y-%m-%d},{format_interval(t, '-')}"),
        ("date,slot", QUARTER_HOURS, lambda t: f"{t:%Y-%m-%d},{format_interval(t, '–')}"),
        ("when", QUARTER_HOURS, lambda t: f"{t:%Y-%m-%d} {format_interval(t, '-')}"),
        ("MTU", HOURS, lambda t: f"{t:%d.%m.%Y %H:%M} - {t + HOURS.freq:%d.%m.%Y %H:%M}"),
        ("date,period", QUARTER_HOURS, lambda t: f"{t:%F},{4 * t.hour + t.minute // 15 + 1}"),
        ("Datum", DAYS, "%Y%m%d"),
        ("päivä", DAYS, "%Y%m%d"),
        ("timestamp", HOURS, to_serial),
        ("timestamp", DAYS, to_serial),
        ("timestamp", HOURS, lambda t: f'"{to_serial(t):,.6f}"'),
        ("time", MONTHS, to_serial),
        ("time", QUARTER_HOURS, lambda t: f"{to_serial(t):.4f}"),
        ("week", WEEKS, "%G%V"),
        ("yw", WEEKS, "%G%V"),
        ("week", WEEKS, "%G-%V"),
        ("when", WEEKS, "%G-W%V"),
        ("year,week", WEEKS, "%G,%V"),
        ("when", WEEKS, lambda t: f"{t:%Y-%m-%d}/{t + pd.Timedelta('6D'):%Y-%m-%d}"),
        ("month", MONTHS, "%Y%m"),
        ("when", MONTHS, "%YM%m"),
        ("year,quarter", QUARTERS, lambda t: f"{t.year},{t.quarter}"),
        ("year,quarter", QUARTERS, lambda t: f"{t.year},Q{t.quarter}"),
        ("when", QUARTERS, lambda t: f"Q{t.quarter} {t.year}"),
    ],
)
def test_time_formats_give_the_same_series(read_csv, header, times, formatter, is_reversed):
    cells = times.strftime(formatter) if isinstance(formatter, str) else map(formatter, times)
    header, *rows = make_lines(header, cells)
    assert_one_series(read_csv([header, *(rows[::-1] if is_reversed else rows)]), times)


def test_headerless_compact_dates_are_sorted(read_csv):
    series = read_csv(make_lines("", DAYS.strftime("%Y%m%d"))[:0:-1])
    assert list(series.times) == list(DAYS)
    assert series.values[-1].tolist() == [59**2 + 0.5]


def test_week_53_selects_the_epidemiological_calendar(read_csv):
    series = read_csv(make_lines("week", [201451, 201452, 201453, 201501]))
    assert_one_series(series, pd.date_range("2014-12-14", periods=4, freq="7D"))


def test_a_counter_in_the_range_of_serial_dates_stays_a_number(read_csv):
    for counter in 45_000 + np.arange(9), 45_000 + np.arange(9) / 2:
        assert_one_series(read_csv(make_lines("time", counter)), counter)


@pytest.mark.parametrize(
    ("zone", "start"), [("Europe/Berlin", "2022-10-29"), ("America/Chicago", "2022-11-05")]
)
@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("time", "%Y-%m-%d %H:%M:%S %Z"),
        ("time", "%d %b %Y %H:%M:%S %z"),
        ("time", "%d %b %Y %I:%M %p %Z"),
        ("time", "%a %b %d %H:%M:%S %Z %Y"),
        ("time", "%a %b %d %Y %H:%M:%S GMT%z (Local Time)"),
        ("time", "%Y-%m-%d %H:%M:%S %z %Z"),
        ("date,time", "%Y-%m-%d,%H:%M %Z"),
    ],
)
def test_zones_across_the_end_of_daylight_saving(read_csv, zone, start, header, template):
    times = pd.date_range(start, periods=48, freq="h", tz=zone)
    assert_one_series(read_csv(make_lines(header, times.strftime(template))), times)


@pytest.mark.parametrize(
    ("header", "template", "names"),
    [
        ("unique_id,ds,y", "{id},{step},{value}", "1 2 3"),
        ("unique_id,ds,y", "H{id},{step},{value}", "H1 H2 H3"),
        (",unique_id,ds,y", "{id}{step:02},H{id},{step},{value}", "H1 H2 H3"),
        ("y,time_idx,TurbID", "{value},{step},{id}", "1 2 3"),
        ("TURBID,T,Y", "{id},{step},{value}", "1 2 3"),
        ("country,year,gdp", "C{id},{year},{value}", "C1 C2 C3"),
        ("winkel,volgnummer,omzet", "W{id},{step},{value}", "W1 W2 W3"),
        ("", "H{id},{step},{value}", "H1 H2 H3"),
        ("station,clock,y", "{id},00:{step:02},{value}", "1 2 3"),
    ],
)
def test_long_table_without_dates(read_csv, header, template, names):
    series = read_csv(make_long_lines(header, template))
    assert series.names == names.split()
    np.testing.assert_array_equal(series.values, PANEL)


def test_long_table_with_units_and_totals(read_csv):
    header, *rows = make_long_lines("unique_id,ds,y", "H{id},{step},{value}")
    series = read_csv([header, "-,days,kW", *rows, "Total,630,9000.5", "Source: the meters"])
    np.testing.assert_array_equal(series.values, PANEL)


def test_invalid_cell_does_not_make_the_time_a_series(read_csv):
    for cell in "", "n.a.":
        with pytest.raises(ForecastError, match=f"row 12 has '{cell}' in column 'week'"):
            read_csv(make_lines("week", [*range(201601, 201611), cell, *range(201612, 201630)]))


def test_long_table_of_one_series(read_csv):
    for template, name in ("{id},{step},{value}", "1"), ("H{id},{step},{value}", "H1"):
        series = read_csv(make_long_lines("unique_id,ds,y", template)[:21])
        assert series.names == [name]
        np.testing.assert_array_equal(series.values, PANEL[:, :1])


@pytest.mark.parametrize(("name", "template"), [("Tmstamp", "%H:%M"), ("hour", "%H%M")])
def test_day_number_and_clock(read_csv, name, template):
    times = pd.date_range("2024-01-01", periods=288, freq="10min")
    rows = [
        f"{turbine},{time.day},{time:{template}},{step}.5,{turbine}00.5"
        for turbine in (1, 2, 3)
        for step, time in enumerate(times)
    ]
    series = read_csv([f"TurbID,Day,{name},Wspd,Patv", *rows])
    assert (series.names, series.channel_names) == (["1", "2", "3"], ["Wspd", "Patv"])
    assert series.values[:, 2, 0].tolist() == [step + 0.5 for step in range(288)]
    assert series.values[-1, :, 1].tolist() == [100.5, 200.5, 300.5]


def test_clock_without_date_continues_past_midnight(read_csv):
    header, *rows = make_lines("clock", HOURS[5:].strftime("%H:%M"))
    assert_one_series(read_csv([header, *rows]), 3600 * np.arange(5, 72))
    assert_one_series(read_csv([header, *rows[::-1]]), 3600 * np.arange(5 - 48, 72 - 48))


def test_timedelta_index_gives_seconds():
    frame = pd.DataFrame({"a": np.arange(72) ** 2 + 0.5}, HOURS - HOURS[0])
    assert_one_series(as_series(frame), 3600 * np.arange(72))


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        (make_long_lines("id,name,ds,y", "{id},N{id},{step},{value}"), ["1", "2", "3"]),
        (make_long_lines("plant,ds,y", "{id},{step},{value}"), ["1", "2", "3"]),
        (make_long_lines("", "2024-01-{step:02},90{id},{value}"), ["901", "902", "903"]),
    ],
)
def test_following_the_advice_gives_the_series(read_csv, lines, names):
    with pytest.raises(ForecastError) as error:
        read_csv(lines)
    words = shlex.split(" ".join(re.findall(r"--[\w-]+ [\w,]+", str(error.value))))
    options = {f[2:].replace("-", "_"): v for f, v in zip(words[::2], words[1::2], strict=True)}
    series = read_csv(lines, **options)
    assert series.names == names
    np.testing.assert_array_equal(series.channels[:, :, -1], PANEL)


def test_two_id_columns_name_a_series_together(read_csv):
    rows = [f"{day:%F},{s},{i},{s}{i}.5" for day in DAYS[:5] for s in (1, 2) for i in (7, 8)]
    lines = ["date,store,item,sales", *rows]
    for options in {}, {"id_column": "store"}:
        with pytest.raises(ForecastError, match=r"pass --id-column store,item$"):
            read_csv(lines, **options)
    series = read_csv(lines, id_column="store,item")
    assert series.names == ["1/7", "1/8", "2/7", "2/8"]
    assert series.values[-1].tolist() == [17.5, 18.5, 27.5, 28.5]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (make_long_lines("unique_id,y", "H{id},{value}"), {}, "no column holds times"),
        (make_long_lines("unique_id,y", "{id},{value}"), {}, "no column holds times"),
        (make_long_lines("", "H{id},{value}"), {}, "no column holds times"),
        (make_long_lines("", "{id},{step},{value}"), {}, "--time-column and --id-column"),
        (make_long_lines("id,ds,y", "H{id},{step},{value}"), {"drop": "id"}, "remove that from"),
        (make_long_lines("", "{id},00:{step:02},{value}"), {}, "days or the series"),
        (make_long_lines("date,slot,y", "2024-01-{step:02},{id},{value}"), {}, "join it"),
        (make_lines("when", DAYS.strftime("%d. Mär %Y")), {}, "unsupported format"),
        (make_lines("when", MONTHS.strftime("%b-%y")), {}, "unsupported format"),
        (make_lines("time,sensor", [f"{t},s{t % 2}" for t in range(16)]), {}, "share no time"),
        (make_lines("time", [f"2024-01-01 0{t}:00 {'XY'[t % 2]}ST" for t in range(4)]), {}, "XST"),
    ],
)
def test_no_advice_that_merges_series_or_loses_times(read_csv, lines, options, message):
    with pytest.raises(ForecastError, match=message) as error:
        read_csv(lines, **options)
    assert not re.search("(with|pass|and) --drop|--repeats", str(error.value))


def test_dropped_time_column_still_orders_the_rows(read_csv):
    header, *rows = make_lines("when", DAYS.strftime("%d %m %Y"))
    series = read_csv([header, *rows[::-1]], drop="when")
    assert (series.names, list(series.times)) == (["when", "a"], list(DAYS))
    assert read_csv(make_lines("when", DAYS.strftime("%d. Mär %Y")), drop="when").times is None


def get_target_values(series, **options):
    layout = Layout.choose(series, Options(**options))
    return layout.select(series)[:, layout.targets, 0]


def test_headerless_long_table_uses_file_column_numbers(read_csv):
    lines = make_long_lines("", "01/{step:02}/2019 00:00,90000{id},N,{value},0.5,1.5,2.5,3.5")
    with pytest.raises(ForecastError, match="in column '3'; leave that column out with --drop"):
        read_csv(lines, id_column=2)
    series = read_csv(lines, id_column=2, drop=3)
    np.testing.assert_array_equal(get_target_values(series, drop=("3",), target=("4",)), PANEL)
    assert np.isnan(series.values).all(axis=(0, 1)).tolist() == [True, *[False] * 5]


@pytest.mark.parametrize(
    ("template", "options", "text_column", "target"),
    [
        ("0.5,x{step},{value}", {}, "1", "2"),
        ("2024-01-{step:02},0.5,x{step},{value}", {}, "1", "2"),
        ("2024-01-{step:02},0.5,x{step},{value}", {"time_column": 1}, "3", "4"),
    ],
)
def test_headerless_wide_column_has_one_number(read_csv, template, options, text_column, target):
    lines = make_long_lines("", template)[:21]
    with pytest.raises(ForecastError, match=f"in column '{text_column}'"):
        read_csv(lines, **options)
    series = read_csv(lines, drop=text_column, **options)
    values = get_target_values(series, drop=(text_column,), target=(target,))
    np.testing.assert_array_equal(values, PANEL[:, :1])
    assert np.isnan(series.values[0]).tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["NO", "No", "index"])
def test_first_column_is_a_row_number_only_if_it_counts(read_csv, name):
    for cells, names in (37 * np.arange(60) % 89, [name, "a"]), (np.arange(60), ["a"]):
        cells = [f"{cell},{day:%F}" for cell, day in zip(cells, DAYS, strict=True)]
        assert read_csv(make_lines(f"{name},date", cells)).names == names


def test_values_with_time_like_names_stay_series(read_csv):
    random = np.random.default_rng(0)
    names = ["T", "travel_time", "day", "min", "sensor"]
    frame = pd.DataFrame(random.integers(10, 20, (60, 5)), columns=names)
    for data in frame, frame.set_axis(DAYS):
        series = as_series(data)
        assert (series.names, series.non_target_columns) == (names, ())
    rows = [f"{day:%F},{city},{day.day},40" for day in DAYS for city in "AB"]
    assert read_csv(["date,city,min,max", *rows]).channel_names == ["min", "max"]


def test_ids_and_calendar_fields_beside_the_time_are_not_targets():
    fields = {"id": np.arange(72) * 3, "year": HOURS.year, "weekday": HOURS.day_of_week}
    fields |= {"hour": HOURS.hour, "epoch": 3600 * np.arange(72), "station_id": 7}
    series = as_series(pd.DataFrame(fields | {"a": np.arange(72)}, HOURS))
    assert series.non_target_columns == tuple(fields)
    assert as_series(pd.DataFrame({"hour": HOURS.hour, "a": 0.5})).non_target_columns == ("hour",)


@pytest.mark.parametrize("passes_freq", [False, True])
@pytest.mark.parametrize("freq", ["BMS", "BME", "BQS", "SMS", "SME", "bh", "2bh"])
def test_calendar_offsets_continue_in_the_forecast(read_csv, freq, passes_freq):
    times = pd.date_range("2010-01-01", periods=123, freq=freq)
    series = read_csv(make_lines("time", times[:120]), freq=freq if passes_freq else None)
    assert_one_series(series, times[:120])
    clock = Clock.choose(series, series.channels, Options(period="none"))
    for start in range(100, 117):  # three rows may fit a simpler step too
        recent = read_csv(make_lines("time", times[start : start + 3]))
        next_times = clock.step_in(recent).range(recent.times[-1:], 4)
        assert list(next_times) == list(times[start + 2 : start + 6])


def test_any_offset_in_freq_becomes_the_step(read_csv):
    times = pd.date_range("2010-01-01", periods=21, freq="WOM-1MON")
    series = read_csv(make_lines("time", times[:20]), freq="WOM-1MON")
    clock = Clock.choose(series, series.channels, Options(period="none"))
    assert clock.step_in(series).range(series.times[-1:], 2)[1] == times[20]


def test_business_hours_with_gaps_and_finer_rows(read_csv):
    times = pd.date_range("2022-01-03", periods=40, freq="bh")
    series = read_csv(make_lines("time", times.delete(17)))
    assert list(series.times) == list(times)
    finer = times.union(times + pd.Timedelta("30min"))
    assert read_csv(make_lines("time", finer), freq="bh").values[:2, 0].tolist() == [1, 7]
    with pytest.raises(ForecastError, match="2024-01-30 00:00 is outside the business hours"):
        read_csv(make_lines("time", HOURS), freq="bh")


def test_format_1_step_of_business_month_starts(read_csv):
    times = pd.date_range("2010-01-01", periods=121, freq="BMS")
    series = read_csv(make_lines("time", times[:120]), freq="BMS")
    step = Clock(Step(31 * 86_400.0, "seconds"), None, [], None).step_in(series)
    assert step.range(series.times[-1:], 2)[1] == times[120]


def test_stored_run_forecasts_first_workdays(tmp_path):
    times = pd.date_range("2010-01-01", periods=120, freq="BMS")
    frame = pd.DataFrame({"a": np.sin(np.arange(120)), "b": np.cos(np.arange(120))}, times)
    forecaster = Forecaster("agcrn", 4, 3, epochs=1, model_options={"hidden_dim": 4})
    forecaster.fit(frame, out=tmp_path / "run", freq="BMS")
    forecast = Forecaster.load(tmp_path / "run").predict(frame)
    assert list(forecast.index.strftime("%F")) == ["2020-01-01", "2020-02-03", "2020-03-02"]


@pytest.mark.parametrize(
    "zone",
    [
        "CET",
        "dateutil/Europe/Berlin",
        tz.tzoffset(None, -12_600),
        tz.tzutc(),
        tz.tzlocal(),
        timezone(timedelta(hours=8), "China time"),
    ],
    ids=str,
)
def test_calendar_inputs_in_any_zone_type(zone):
    times = pd.date_range("2024-03-29", periods=96, freq="h", tz=zone)
    series = Series(np.zeros((96, 1)), times=times)
    clock = Clock.choose(series, series.channels, Options(period="none"))
    inputs = clock.inputs(Series(series.values, times=times.tz_convert("UTC")))
    np.testing.assert_allclose(inputs[:, 0], np.sin(2 * np.pi * times.hour / 24), atol=1e-12)


def test_fixed_offset_survives_parquet(tmp_path):
    times = HOURS.tz_localize(timezone(timedelta(hours=-5)))
    pd.DataFrame({"a": np.arange(72.0)}, times).to_parquet(tmp_path / "data.parquet")
    series = read_series(tmp_path / "data.parquet")
    clock = Clock.choose(series, series.channels, Options(period="none"))
    assert clock.zone == "UTC-05:00"
    assert clock.inputs(series)[0].tolist() == [0, 1]


def test_calendar_field_is_a_target_only_by_name():
    series = as_series(pd.DataFrame({"hour": HOURS.hour, "a": np.arange(72.0)}, HOURS))
    assert Layout.choose(series, Options()).variables == ["a"]
    assert Layout.choose(series, Options(target=("hour",))).variables == ["hour"]


def test_forecaster_takes_a_text_sentinel():
    frame = pd.DataFrame({"a": np.sin(np.arange(72))}, HOURS).astype(object)
    frame.iloc[9] = "Null"
    options = {"epochs": 1, "missing": "Null", "model_options": {"hidden_dim": 4}}
    forecaster = Forecaster("agcrn", 4, 3, **options).fit(frame)
    assert forecaster.predict(frame.replace("Null", "?"), missing="?").equals(
        forecaster.predict(frame)
    )


def test_data_is_recognized_by_a_run_that_stored_no_channel_names():
    series = Series(np.arange(60.0).reshape(10, 3, 2), channel_names=["3", "4"])
    origin = Origin.of(series, Layout.choose(series, Options()), trained_rows=6)
    assert replace(origin, names=[None, None]).is_same(series)
    assert not replace(origin, names=[None, ["3", "5"]]).is_same(series)
