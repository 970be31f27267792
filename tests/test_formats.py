"""Binary files: arrays, workbooks, Parquet and HDF5."""

import pickle
import struct
import zipfile
from datetime import time, timedelta, timezone
from zoneinfo import ZoneInfo

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from dateutil import tz

from stkernels.forecast import ForecastError, errors, read_series

ARRAY = np.arange(24).reshape(4, 3, 2)
TIMES = pd.date_range("2024-01-31 23:50", periods=5, freq="5min")
FRAME = pd.DataFrame({"773869": [1.5, 2, np.nan, 4, 5.125], "Zürich": [5, 4, 3, 2, 7]}, TIMES)


def assert_is_frame(series):
    np.testing.assert_array_equal(series.values, FRAME)
    assert (series.names, list(series.times)) == (list(FRAME), list(TIMES))


def test_numpy(tmp_path):
    np.save(tmp_path / "data.npy", ARRAY)
    np.testing.assert_array_equal(read_series(tmp_path / "data.npy").values, ARRAY)
    path = tmp_path / "data.npz"
    for arrays in {"data": ARRAY, "other": ARRAY[0]}, {"flow": ARRAY}:
        np.savez_compressed(path, **arrays)
        np.testing.assert_array_equal(read_series(path).values, ARRAY)
    assert read_series(path).shared_unit
    for arrays, message in [
        ({"a": ARRAY, "b": ARRAY}, "'a', 'b'; name one with --key"),
        ({"data": np.array([{}])}, "allow_pickle"),
        ({"data": ARRAY[None]}, r"\[steps, series\]"),
        ({"data": ARRAY.astype(str)}, "not real numbers"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ForecastError, match=message):
            read_series(path)


def test_names_and_times_for_an_array(tmp_path):
    np.save(path := tmp_path / "data.npy", ARRAY)
    (names := tmp_path / "ids.txt").write_text("007\n8\n9\n\n")
    series = read_series(path, names=names, start="2024-01-03", freq="W")
    assert (series.names, list(series.times.day)) == (["007", "8", "9"], [3, 10, 17, 24])
    for options, message in [
        ({"start": "2024-01-03"}, "needs --freq"),
        ({"start": "01/03/2024", "freq": "h"}, "write --start"),
        ({"start": "2024-01-03", "freq": "often"}, "write --freq"),
        ({"axes": "time,series"}, "each axis"),
        ({"axes": "time,channel,series", "names": names}, "3 names"),
    ]:
        with pytest.raises(ForecastError, match=message):
            read_series(path, **options)


def test_a_huge_array_is_refused_from_its_header(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive,
        archive.open("data.npy", "w") as file,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("data", (10**6, 10**6), "f4", chunks=True)
    for name in "huge.npz", "huge.h5":
        with pytest.raises(ForecastError, match="limit"):
            read_series(tmp_path / name)


def test_matlab(tmp_path):
    path = tmp_path / "data.mat"
    scipy.io.savemat(path, {"flow": ARRAY[:, :, 0], "rate": 5})
    np.testing.assert_array_equal(read_series(path).values, ARRAY[:, :, 0])
    scipy.io.savemat(path, {"flow": ARRAY})
    with pytest.raises(ForecastError, match=r"\[4, 3, 2\].*--axes"):
        read_series(path)
    series = read_series(path, axes="series,time,time")
    np.testing.assert_array_equal(series.values, ARRAY.reshape(4, 6).T)


def save_matlab_7_3(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, (array, matlab_class) in variables.items():
            file[name] = array.T
            file[name].attrs["MATLAB_class"] = np.bytes_(matlab_class)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def test_matlab_7_3_reads_only_numeric_classes(tmp_path):
    path, handle = tmp_path / "data.mat", np.array([[0xDD000000, 2, 1, 1, 1, 1]], np.uint32).T
    variables = {"readings": (handle, "timetable"), "#refs#/b": (ARRAY[:, :, 1], "double")}
    save_matlab_7_3(path, variables)
    with pytest.raises(ForecastError, match=r"'readings' is a MATLAB timetable.*writetimetable"):
        read_series(path)
    variables |= {"title": (handle.astype(np.uint16), "char"), "flow": (ARRAY[:, :, 0], "double")}
    save_matlab_7_3(path, variables)
    np.testing.assert_array_equal(read_series(path).values, ARRAY[:, :, 0])
    with pytest.raises(ForecastError, match="'title' is a MATLAB char"):
        read_series(path, key="title")


def test_matlab_5_reads_only_numeric_classes(tmp_path):
    path, cells = tmp_path / "data.mat", np.array(["north", "south"], object)
    scipy.io.savemat(path, {"names": cells, "flow": ARRAY[:, :, 0]})
    np.testing.assert_array_equal(read_series(path).values, ARRAY[:, :, 0])
    with path.open("ab") as file:  # the header of a variable of class 17, an object
        file.write(struct.pack("=6I", 14, 16, 6, 8, 17, 0))
    with pytest.raises(ForecastError, match="MATLAB object"):
        read_series(path)


def test_a_workbook(tmp_path):
    path = tmp_path / "data.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Flow", "by the city"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Flow", startrow=2, startcol=1)
        book.sheets["Flow"]["A1"] = "Flow in January"
    assert_is_frame(read_series(path))
    with pd.ExcelWriter(path, mode="a") as book:
        (2 * FRAME).to_excel(book, sheet_name="Speed")
    with pytest.raises(ForecastError, match="'Flow', 'Speed'; name one with --sheet"):
        read_series(path)
    assert_is_frame(read_series(path, sheet="Flow"))


@pytest.mark.parametrize("clock_format", ["h:mm", "[h]:mm"])
def test_workbook_clock_24_00(tmp_path, clock_format):
    book, times = openpyxl.Workbook(), pd.date_range("2024-01-01 06:00", periods=8, freq="6h")
    book.active.append(["date", "time", "a"])
    for index in range(8):
        clock = time(6 * (index % 4 + 1)) if index % 4 < 3 else 1
        book.active.append([times[index // 4 * 4].date(), clock, [962, 1.229][index % 2]])
        book.active.cell(index + 2, 2).number_format = clock_format
    book.save(tmp_path / "data.xlsx")
    series = read_series(tmp_path / "data.xlsx")
    assert list(series.times) == list(times)
    assert series.values[:, 0].tolist() == [962, 1.229] * 4


def test_parquet(tmp_path):
    for frame in FRAME, FRAME.reset_index(names="when").melt("when", var_name="sensor"):
        frame.to_parquet(tmp_path / "data.parquet")
        assert_is_frame(read_series(tmp_path / "data.parquet"))


@pytest.fixture
def read_hdf(tmp_path):
    pytest.importorskip("tables")

    def save_and_read(frame, **options):
        frame.to_hdf(tmp_path / "data.h5", key="df", mode="w", **options)
        return read_series(tmp_path / "data.h5")

    return save_and_read


@pytest.mark.parametrize(
    "zone",
    [
        "CET",
        "UTC",
        ZoneInfo("Asia/Tokyo"),
        timezone(timedelta(hours=8)),
        timezone(timedelta(hours=-3.5), "NST"),
        tz.tzoffset(None, 3600),
        tz.tzutc(),
    ],
    ids=str,
)
def test_hdf_keeps_the_zone(read_hdf, zone):
    frame = FRAME.tz_localize(zone)
    for saved in frame, frame.reset_index(names="when"):
        times = read_hdf(saved).times
        assert [t.isoformat() for t in times] == [t.isoformat() for t in frame.index]
    days = pd.date_range("2024-01-01", periods=5)
    assert list(read_hdf(FRAME.set_axis(days.tz_localize(zone))).times) == list(days)


def test_hdf_index_types(read_hdf):
    days = pd.date_range("2024-01-01", periods=5)
    assert list(read_hdf(FRAME.set_axis(days.date)).times) == list(days)
    assert list(read_hdf(FRAME.set_axis(TIMES - TIMES[0])).times) == [0, 300, 600, 900, 1200]
    steps = pd.Index([5, 4, 3, 2, 1], name="step")
    np.testing.assert_array_equal(read_hdf(FRAME.set_axis(steps)).values, FRAME[::-1])
    with pytest.raises(ForecastError, match="periods"):
        read_hdf(FRAME.to_period())
    with pytest.raises(ForecastError, match="no readings"):
        read_hdf(FRAME[:0])


def test_hdf_categorical_labels(read_hdf):
    pytest.importorskip("pandas", minversion="3.1", reason="needed to write categorical labels")
    labels = pd.CategoricalIndex(FRAME.columns, categories=FRAME.columns[::-1])
    assert_is_frame(read_hdf(FRAME.set_axis(labels, axis=1)))


@pytest.mark.parametrize("library", ["blosc", "blosc:zstd", "blosc2", "bzip2", "zlib"])
def test_hdf_compression(read_hdf, library):
    frame = pd.DataFrame({"a": np.arange(4000.0) % 7})
    np.testing.assert_array_equal(read_hdf(frame, complib=library, complevel=5).values, frame)


def test_hdf_unknown_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("data", (9, 2), "f4", compression=305, allow_unknown_filter=True)
    with pytest.raises(ForecastError, match="compression filter 305"):
        read_series(tmp_path / "data.h5")


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_pandas_hdf_runs_no_pickle(tmp_path):
    pytest.importorskip("tables")
    path, trap = tmp_path / "data.h5", Trap(tmp_path / "sprung")
    FRAME.tz_localize("Europe/Berlin").to_hdf(path, key="df")
    assert read_series(path).times[0] == TIMES[0].tz_localize("Europe/Berlin")
    FRAME.to_hdf(path, key="df", mode="w")
    with h5py.File(path, "a") as file:
        file["df/axis1"].attrs["name"] = np.bytes_(pickle.dumps(trap, 0))
    assert_is_frame(read_series(path))
    with h5py.File(path, "a") as file:
        file["df/axis1"].attrs["tz"] = np.bytes_(pickle.dumps(trap, 0))
    with pytest.raises(ForecastError, match="time zone is a Python object"):
        read_series(path)
    with pytest.warns(pd.errors.PerformanceWarning):
        FRAME.assign(note=[trap] * 5).to_hdf(path, key="df", mode="w")
    with pytest.raises(ForecastError, match="could run code"):
        read_series(path)
    FRAME.to_hdf(path, key="df", mode="w", format="table")
    with pytest.raises(ForecastError, match="fixed format"):
        read_series(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "h5", "xlsx", "parquet", "csv.gz", "pkl"])
@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n" * 50])
def test_a_damaged_file_gets_one_line(tmp_path, suffix, content):
    (path := tmp_path / f"data.{suffix}").write_bytes(content)
    with pytest.raises(ForecastError, match=rf"^\S+data.{suffix}: [^\n]+$"):
        read_series(path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "data.parquet")
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r'needs pyarrow.*"\.\[formats\]"'):
        read_series(tmp_path / "data.parquet")
