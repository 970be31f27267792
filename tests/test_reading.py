"""Tables as people save them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stkernels.forecast import ForecastError, read_series
from stkernels.forecast.reading import as_series, text

VALUES = [[1.5, 20], [2.25, 10], [0, 40], [7, np.nan]]
ROWS = ["1.5,20", "2.25,10", "0,40", "7,"]
DATED = [f"2024-01-3{t // 2} {12 * (t % 2):02}:00,{row}" for t, row in enumerate(ROWS)]
LONG = [
    f"{name},{row.split(',')[0]},{row.split(',')[1 + column]}"
    for column, name in enumerate("ab")
    for row in DATED
]


@pytest.fixture
def read(tmp_path):
    def read(lines, end="\n", saved_as="utf-8", **options):
        (tmp_path / "data.csv").write_bytes(end.join(lines).encode(saved_as))
        return read_series(tmp_path / "data.csv", **options)

    return read


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (["a,b", *ROWS], {}),
        (["a,b", *ROWS], {"end": "\r\n", "saved_as": "utf-8-sig"}),
        (["a,b", *ROWS], {"end": "\r"}),
        (["", ",", " a , b", *ROWS, ",", "", ""], {}),
        ([f",{line}," for line in ["a,b", *ROWS]], {}),
        ([line.replace(",", ";") for line in ["a,b", *ROWS]], {}),
        ([line.replace(",", "\t") for line in ["a,b", *ROWS]], {}),
        ([",a,b", *(f"{t},{row}" for t, row in enumerate(ROWS))], {}),
        (["t,a,b", *(f"{1700000000 + 300 * t},{row}" for t, row in enumerate(ROWS))], {}),
        (["when,a,b", *DATED], {}),
        (["a,b,when", *(f"{row},2024-01-0{t + 1}" for t, row in enumerate(ROWS))], {}),
        (["when,a,b", *DATED[::-1]], {}),
        (["when,a,b", *DATED[:2], "", *DATED[2:]], {}),
        (["when,a,b", *DATED, DATED[1]], {}),
        ([",when,a,b", *(f"{t},{row}" for t, row in enumerate(DATED))], {}),
        ([line.replace(",", ";").replace(".", ",") for line in ["a,b", *ROWS]], {}),
        (["a,b", '"1,5",20', '"2,25",10', "0,40", "7,"], {}),
        (["a  b", "1.5 20", " 2.25  10", "0 40 ", "7 nan"], {}),
        (["a,b", *ROWS], {"saved_as": "utf-16", "encoding": "utf-16"}),
        (["My sensors", "a,b", *ROWS], {}),
        (["My sensors,", ",", "a,b", *ROWS], {}),
        (["sep=;", *(line.replace(",", ";") for line in ["a,b", *ROWS])], {}),
        (["Plant 7, hall 2", "Exported,2024-02-01", "", "when,a,b", *DATED], {}),
        (["# made by a logger, version 2", "when,a,b", *DATED], {}),
        (["x,y", "z,w", "a,b", *ROWS], {"skip_rows": 2}),
        (["when,a,b", ",kW,°C", *DATED], {}),
        (["when,a,b", *DATED, "Total,10.75,70", "", "Source: the meter"], {}),
        (["a,b", *ROWS[:3], "7,?"], {"missing_text": "?"}),
        (["id,when,v", *LONG], {}),
        ([",id,when,v", *(f"{i % 4},{row}" for i, row in enumerate(LONG))], {}),
        (["Exported,2024-03-01,4.5", "when,a,b", *DATED], {}),
        (["a,b,timestamp", *[f"{row},{1700000000 + t}" for t, row in enumerate(ROWS)][::-1]], {}),
        (["day,a,b", *[f"{t},{row}" for t, row in enumerate(ROWS)][::-1]], {}),
        (["id,when,v", *LONG[::-1]], {}),
        (["id,when,v", *LONG[:-1]], {}),
    ],
)
def test_the_same_table_saved_in_other_ways(read, lines, options):
    series = read(lines, **options)
    np.testing.assert_array_equal(series.values, VALUES)
    assert series.names == ["a", "b"]
    assert not series.shared_unit


@pytest.mark.parametrize("lines", [ROWS, DATED])
def test_no_header(read, lines):
    series = read(lines)
    np.testing.assert_array_equal(series.values, VALUES)
    assert series.names is None


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("when", "%Y-%m-%d %H:%M"),
        ("when", "%Y/%m/%dT%H:%M:%S.000"),
        ("when", "%d/%m/%Y %H:%M"),
        ("when", "%d.%m.%y %H:%M:%S"),
        ("when", "%m/%d/%Y %I:%M %p"),
        ("when", "%d %b %Y %H:%M"),
        ("when", '"%B %d, %Y %I:%M %p"'),
        ("time", "%Y%m%d%H%M"),
        ("Date,Time", "%d/%m/%Y,%H.%M.%S"),
        ("Date,Hour Ending", "%Y-%m-%d,%H"),
        ("date,hour,minute", "%Y%m%d,%H,%M"),
        ("year,month,day,hour", "%Y,%m,%d,%H"),
    ],
)
def test_ways_to_write_a_time(read, header, form):
    times = pd.date_range("2024-01-30", periods=8, freq="12h")
    series = read([f"{header},a", *(f"{time:{form}},{i * i}.5" for i, time in enumerate(times))])
    assert list(series.times) == list(times)
    assert series.names == ["a"]


@pytest.mark.parametrize("freq", ["100ms", "5min", "D", "B", "W-WED", "MS", "ME", "QS", "YS"])
def test_a_skipped_time_is_missing(read, freq):
    times = pd.date_range("2023-01-02", periods=14, freq=freq)
    series = read(["when,a", *(f"{time},{i}" for i, time in enumerate(times) if i != 7)])
    assert list(series.times) == list(times)
    assert np.isnan(series.values[:, 0]).tolist() == [i == 7 for i in range(14)]
    assert "1 of the 14 steps have no row" in series.notes[0]


def test_times_as_numbers(read):
    for header, first, step in ("date", 45321.5, 0.5), ("timestamp", 1706616000, 43200):
        times = read([f"{header},a", *(f"{first + i * step},{i * i}" for i in range(3))]).times
        assert str(times[1].tz_localize(None)) == "2024-01-31 00:00:00"


def test_days_keep_their_local_date(read):
    days = pd.date_range("2024-03-29", periods=4, tz="Europe/Berlin")
    assert list(read(["when,a", *(f"{day},1" for day in days)]).times.day) == [29, 30, 31, 1]
    assert list(read(["when,a", *(f"2023-0{m}-28,1" for m in (2, 3, 4))]).times.day) == [28] * 3


def test_a_marker_is_not_averaged(read):
    lines = ["when,a", *(f"2024-01-01 00:{t:02},{-9999 if t == 3 else t}" for t in range(10))]
    with pytest.raises(ForecastError, match="--missing -9999"):
        read(lines, freq="5min")
    assert read(lines, freq="5min", missing=-9999).values[:, 0].tolist() == [1.75, 7]


def test_a_change_of_the_clocks(read):
    times = pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Berlin")
    assert list(read(["when,a", *(f"{t},{t.hour}.5" for t in times)]).times) == list(times)
    local = ["when,a", *(f"{t.tz_localize(None)},{i}" for i, t in enumerate(times))]
    with pytest.raises(ForecastError, match=r"02:00:00 is on several rows.*--repeats"):
        read(local)
    for repeats, kept in ("mean", 2.5), ("first", 2), ("last", 3):
        assert read(local, repeats=repeats).values[:, 0].tolist() == [0, 1, kept, 4, 5]


def test_dates_that_fit_two_orders(read):
    lines = ["when,a", "01/02/2024,1", "02/02/2024,2", "03/02/2024,4"]
    with pytest.raises(ForecastError, match=r"01 February 2024 or 02 January 2024.*--date-order"):
        read(lines)
    assert list(read(lines, date_order="dmy").times.day) == [1, 2, 3]
    assert list(read(lines, date_order="mdy").times.month) == [1, 2, 3]
    with pytest.raises(ForecastError, match="--date-order"):
        read(["when,a", "24/01/13,1", "24/01/14,2", "24/01/15,4"])


def test_irregular_times(read):
    lines = ["when,a", *(f"2024-01-01 00:{minute:02},{minute}" for minute in (0, 5, 10, 12, 20))]
    with pytest.raises(ForecastError, match=r"irregular.*00:12:00 follows.*--freq"):
        read(lines)
    np.testing.assert_array_equal(read(lines, freq="5min").values[:, 0], [0, 5, 11, np.nan, 20])
    assert read(lines, freq="none").values[:, 0].tolist() == [0, 5, 10, 12, 20]
    jittered = [
        "when,a",
        "2024-01-01 00:00:00,1",
        "2024-01-01 00:04:59.999,2",
        "2024-01-01 00:10,3",
    ]
    assert list(read(jittered).times.minute) == [0, 5, 10]


def test_thousands(read):
    for lines in ["a;b", "1.234,5;2.000", "−7;1 000"], ["a,b", '"1,234.5","2,000"', "-7,1000"]:
        assert read(lines, header=True).values.tolist() == [[1234.5, 2000], [-7, 1000]]
    for cell, marks in ("1,234", ",."), ("1.234", ".,"):
        lines = ["a;b", f"{cell};5", "7;8"]
        with pytest.raises(ForecastError, match="--decimal"):
            read(lines)
        assert [read(lines, decimal=mark).values[0, 0] for mark in marks] == [1.234, 1234]
    late = read(["a;b", *["1;2"] * 300, "3,5;4"])
    assert late.values[-1].tolist() == [3.5, 4]


def test_a_long_table_with_channels_and_numeric_ids(read):
    rows = [
        f"2024-01-0{day},{id},{day}.5,{int(id)}.25" for day in (1, 2, 3) for id in ("010", "002")
    ]
    series = read(["day,sensor,flow,speed", *rows])
    assert (series.names, series.channel_names) == (["002", "010"], ["flow", "speed"])
    assert series.values[2].tolist() == [[3.5, 2.25], [3.5, 10.25]]


def test_a_column_of_text_can_be_dropped(read):
    lines = ["when,a,b,sky", *(f"{row},{'rain' if '0,4' in row else 'sun'}" for row in DATED)]
    with pytest.raises(ForecastError, match=r"'sky'.*--drop"):
        read(lines)
    np.testing.assert_array_equal(read(lines, drop="sky").values[:, :2], VALUES)


def test_a_dataframe_is_read_as_its_file(read):
    expected = read(["when,a,b", *DATED])
    wide = pd.DataFrame(VALUES, expected.times.rename("when"), ["a", "b"])
    long = wide.reset_index().melt("when")
    for frame in wide, wide[::-1], wide.reset_index(), long, long.set_index(["when", "variable"]):
        series = as_series(frame)
        np.testing.assert_array_equal(series.values, VALUES)
        assert (series.names, list(series.times)) == (["a", "b"], list(expected.times))


@settings(max_examples=40)
@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("|", ".")]),
    st.sampled_from(["", "Report\n\n", "\ufeff"]),
    st.booleans(),
)
def test_any_table_comes_back(tmp_path, seed, marks, title, is_long):
    random = np.random.default_rng(seed)
    shape = random.integers(4, 150), random.integers(2, 6)
    values = random.normal(size=shape) * 10.0 ** random.integers(-8, 8, shape[1])
    values[random.random(shape) < 0.1] = np.nan
    times = pd.date_range("2024-02-27", periods=shape[0], freq="15min", name="time")
    frame = pd.DataFrame(values, times).add_prefix("s").reset_index()
    frame = (frame.melt("time") if is_long else frame).sample(frac=1, random_state=random)
    content = title + frame.to_csv(sep=marks[0], decimal=marks[1], index=False)
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    series = read_series(tmp_path / "a.csv")
    np.testing.assert_allclose(series.values, values, rtol=1e-12)  # pandas 2 keeps 17 digits
    assert list(series.times) == list(times)


def test_empty_rows_without_times(read):
    np.testing.assert_array_equal(read(["a,b", ROWS[0], "", " ", *ROWS[1:]]).values, VALUES)
    assert np.isnan(read(["a,b", ROWS[0], "NaN,NaN", *ROWS[1:]]).values[1]).all()
    with pytest.raises(ForecastError, match="row 3 is empty"):
        read(["a,b", ROWS[0], ",", *ROWS[1:]])


def test_a_named_series_that_rises_evenly_stays_a_series(read):
    assert read(["a,b", "0,5", "1,3", "2,4"]).names == ["a", "b"]


def test_numeric_ids(read):
    readings = ["61.5,58,60", "62,57.5,66", "60,59,61.5"]
    assert read(["0773,767541,717447", *readings]).names == ["0773", "767541", "717447"]
    assert read(["0,1,2", *readings]).names == ["0", "1", "2"]
    counts = ["0,1,2", "3,0,1", "1,4,0", "2,2,5"]
    with pytest.raises(ForecastError, match="--header or --no-header"):
        read(counts)
    assert [len(read(counts, header=header).values) for header in (True, False)] == [3, 4]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "is empty"),
        (["a,b"], "no readings"),
        (["a,b", "1,2", "3,oops"], "row 3 has 'oops' in column 'b'"),
        (["a;b", "1,5;2", "3.25;4"], "row 3 has '3.25'"),
        (["a,b", "1,2", "3,inf", "2,1"], "'b' is inf"),
        (["a,a", *ROWS], "more than one column is named 'a'"),
        (["a,b", "1,2,3", "4,5,6"], "without a name"),
        (["a,b", *ROWS * 50, "1,2,3"], "do not line up"),
        (["a", "1,5", "2,25", "3,5"], "--delimiter"),
        (["id,when,v", "A" + LONG[0][1:], *LONG[1:]], "'A' and 'a' look like one series"),
        (["id,when,v", *LONG[:-1], LONG[-1] + "#REF!"], "row 9 has '#REF!'"),
        (["year,quarter,a", *(f"{2020 + i // 4},{i % 4},{i}.5" for i in range(16))], "valid date"),
        (["time,sensor_id,a", *(f"{i},{i % 2},{i}.5" for i in range(16))], "--id-column"),
        (["id,2024-01-01,2024-01-02,2024-01-03", "7,1.5,2,3", "9,4,5,6"], "header holds times"),
        (["#DIV/0!,2.5", *ROWS], "among its readings"),
        (["when,a,b", *DATED, "2204-03-01 00:00,1,2"], "irregular"),
        (["when,a,b", *DATED[:2], "soon,1,2", *DATED[2:]], "row 4 has 'soon'"),
        (["when,a,b", *DATED[:2], ",1,2", *DATED[2:]], "row 4 has ''"),
    ],
)
def test_a_fault_is_named(read, lines, message):
    with pytest.raises(ForecastError, match=message):
        read(lines)


@pytest.mark.parametrize("saved_as", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(read, saved_as):
    with pytest.raises(ForecastError, match=r"not UTF-8.*--encoding"):
        read(["Zürich,b", *ROWS], saved_as=saved_as)
    assert read(["Zürich,b", *ROWS], saved_as=saved_as, encoding=saved_as).names[0] == "Zürich"


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zip"])
def test_compression_and_the_limit(tmp_path, monkeypatch, suffix):
    pd.DataFrame(VALUES * 99, columns=["a", "b"]).to_csv(path := tmp_path / f"a.csv{suffix}")
    np.testing.assert_array_equal(read_series(path).values, VALUES * 99)
    monkeypatch.setattr(text, "MAX_BYTES", 2000)
    with pytest.raises(ForecastError, match="above the limit"):
        read_series(path)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("pems08.npz", {}, (17856, 170, 1)),
        ("los_speed.csv", {}, (2016, 207)),
        ("ETTh1.csv", {}, (17420, 7)),
        ("pm25_ground.txt", {}, (8759, 36)),
        ("AirQualityUCI.csv", {}, (9357, 13)),
        ("japan_flu.txt", {}, (348, 47)),
        ("exchange_rate.txt.gz", {}, (7588, 8)),
        ("finance_returns.csv", {}, (4000, 25)),
        ("hangzhou_metro.mat", {"axes": "series,time,time"}, (2700, 80)),
        ("battery_pandas_fixed.h5", {"freq": "none"}, (4133, 2)),
    ],
)
def test_real_files(shared, name, options, shape):
    assert read_series(shared / "data" / name, **options).values.shape == shape
    for option in options:
        with pytest.raises(ForecastError, match=f"--{option}"):
            read_series(shared / "data" / name)
