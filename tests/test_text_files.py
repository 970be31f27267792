"""Delimiters, truncation, decimal marks and size limits of text files."""

import gzip
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from stkernels.forecast import ForecastError, read_series
from stkernels.forecast.reading import as_series, text

DAYS = pd.date_range("2024-01-01", periods=60, name="date")
FRAME = pd.DataFrame({"a": 60.25 + np.arange(60), "b": 300.75 - np.arange(60)}, DAYS)
RECORDS = FRAME.to_dict("records")


@pytest.fixture
def read_content(tmp_path):
    def read_file(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_series(path, **options)

    return read_file


@pytest.mark.parametrize("delimiter", [",", " "])
def test_line_longer_than_the_csv_field_limit(read_content, delimiter):
    values = np.random.default_rng(0).random((4, 7500))
    content = pd.DataFrame(values).add_prefix("s").to_csv(index=False, sep=delimiter)
    assert len(content.splitlines()[1]) > 2**17
    np.testing.assert_allclose(read_content(content).values, values, rtol=1e-11)


@pytest.mark.parametrize("row_count", [20, 20_000])
@pytest.mark.parametrize("title", ['"Report\t"', 'Report,"hall\t"', '"a;","b|"', 'Pipe of 5"'])
def test_quoted_delimiter_in_the_title(read_content, title, row_count):
    series = read_content(f"{title}\n\na,b,c\n" + "1.5,2.5,3.5\n" * row_count)
    assert (series.names, series.values.shape) == (["a", "b", "c"], (row_count, 3))


def test_unclosed_quote_is_named(read_content):
    with pytest.raises(ForecastError, match="a quote is not closed"):
        read_content('"Report\na,b\n' + "1.5,2.5\n" * 20_000)


def test_skip_rows_beyond_the_layout_sample(read_content):
    content = "A note; with a semicolon\n" * 150 + FRAME.to_csv()
    with pytest.raises(ForecastError, match="--skip-rows"):
        read_content(content)
    np.testing.assert_array_equal(read_content(content, skip_rows=150).values, FRAME)


def test_truncated_last_line_is_left_out(read_content):
    head, last_line = FRAME.to_csv(lineterminator="\n").rstrip().rsplit("\n", 1)
    for length in range(1, len(last_line)):
        series = read_content(f"{head}\n{last_line[:length]}")
        np.testing.assert_array_equal(series.values[:59], FRAME[:59])
        if last_line[:length].endswith("25,"):  # equal to a complete row with an empty last cell
            np.testing.assert_array_equal(series.values[59], [119.25, np.nan])
        else:
            assert len(series.values) == 59
    assert series.notes == ("the file ends in the middle of row 61, which was left out",)
    for ending in last_line, f"{last_line}\nSource: the meter", "2024-02-29,119.25\n":
        series = read_content(f"{head}\n{ending}")
        assert (series.values[-1, 0], series.notes) == (119.25, ())


@pytest.mark.parametrize("delimiter", "\t|,;")
def test_dot_among_integers_needs_the_decimal_option(read_content, delimiter):
    content = "date,a\n2024-01-01,962\n2024-01-02,1.229\n2024-01-03,805\n".replace(",", delimiter)
    with pytest.raises(ForecastError, match=r"'1\.229'.*--decimal"):
        read_content(content)
    assert read_content(content, decimal=",").values[:, 0].tolist() == [962, 1229, 805]
    assert read_content(content, decimal=".").values[:, 0].tolist() == [962, 1.229, 805]


def test_three_fixed_decimals_need_no_option(read_content):
    series = read_content("a\tb\n962.000\t100\n1.229\t200\n-999\t300\n")
    assert series.values[:, 0].tolist() == [962, 1.229, -999]


@pytest.mark.parametrize("missing", ["Null", ["Null", -200], ("-200", "Null")])
def test_text_sentinel_in_python(read_content, missing):
    frame = pd.DataFrame({"a": ["1.5", "Null", "3"]}, DAYS[:3])
    for series in read_content(frame.to_csv(), missing=missing), as_series(frame, missing=missing):
        np.testing.assert_array_equal(series.values[:, 0], [1.5, np.nan, 3])
        assert series.read_with.missing_text == ("Null",)


@pytest.mark.parametrize(
    "content",
    [
        "Dear all,\n\nthe meters were read in 2023, and again, as planned, in May.\nRegards\n",
        "Lorem ipsum dolor sit amet, consectetur adipiscing elit.\n" * 300,
        json.dumps(RECORDS),
        json.dumps(RECORDS * 200),
        json.dumps(RECORDS, indent=2),
        json.dumps(FRAME.to_numpy().tolist(), indent=1),
        "\n".join(map(json.dumps, RECORDS)),
        FRAME.to_html(),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"\xff\xd8\xff\xe0\0\x10JFIF\0",
        b"BM" + bytes(range(256)),
    ],
    ids=lambda content: repr(content[:12]),
)
def test_other_content_is_not_a_table(read_content, content):
    with pytest.raises(ForecastError, match="not a table") as error:
        read_content(content)
    assert "--drop" not in str(error.value)


def test_oversized_archive_is_not_held_in_memory(tmp_path, monkeypatch):
    (path := tmp_path / "data.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 2**18) * 100)
    monkeypatch.setattr(text, "MAX_BYTES", 64 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(ForecastError, match="above the limit"):
            read_series(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 << 20
