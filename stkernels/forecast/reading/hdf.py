"""Arrays and pandas DataFrames in HDF5 files, read without unpickling anything."""

import pickletools
from datetime import date, timedelta, timezone
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ForecastError, require_extra
from ..series import require_within_limit
from .column_roles import TIME_LIKE_NAME, has_id_name
from .faults import choose

_SAVE_AGAIN = "save it as Parquet or CSV"
_PICKLED_NONE = "N."


def read_hdf(path: Path, key: str | None) -> pd.DataFrame | np.ndarray:
    """An array, or a frame in pandas' fixed format. pandas.read_hdf would unpickle attributes."""
    with _open_file(path) as file:
        items: dict[str, Any] = {}
        file.visititems(items.__setitem__)
        frames = [name for name, item in items.items() if "pandas_type" in item.attrs]
        arrays = [name for name, item in items.items() if getattr(item, "ndim", 0) > 0]
        name = choose(frames or arrays, key and key.strip("/"), "tables or arrays", "--key")
        return _read_frame(items[name]) if frames else _read_dataset(items[name])


def list_matlab_variables(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    """Return the name, shape and class of each variable and struct field of a MATLAB 7.3 file."""
    variables = []

    def visit_group(group: Any) -> None:
        for name, item in group.items():
            matlab_class = _get_attribute(item, "MATLAB_class") or "double"
            if name.startswith("#"):  # #refs# and #subsystem# hold the parts of cells and objects
                continue
            if matlab_class == "struct" and hasattr(item, "items"):
                visit_group(item)
                continue
            shape = (0, 0) if "MATLAB_empty" in item.attrs else getattr(item, "shape", ())[::-1]
            is_sparse = "MATLAB_sparse" in item.attrs
            variables.append(
                (item.name.lstrip("/"), shape, "sparse" if is_sparse else matlab_class)
            )

    with _open_file(path) as file:
        visit_group(file)
    return variables


def _open_file(path: Path) -> Any:
    require_extra("formats", "an HDF5 file", "h5py", "hdf5plugin")
    import h5py
    import hdf5plugin  # noqa: F401  # registers Blosc and the other filters of PyTables

    return h5py.File(path)


def _read_dataset(dataset: Any) -> np.ndarray:
    from h5py import h5z

    if dataset.dtype.kind == "O":
        raise ForecastError(f"it holds Python objects, which could run code; {_SAVE_AGAIN}")
    require_within_limit(dataset.size)
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5z.filter_avail(code):
            raise ForecastError(
                f"its compression filter {name.decode() or code} is unsupported; {_SAVE_AGAIN}"
            )
    return dataset[()]


def _get_attribute(item: Any, name: str) -> str:
    value = item.attrs.get(name, "")
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return "" if text == _PICKLED_NONE else text


def _read_frame(group: Any) -> pd.DataFrame:
    if _get_attribute(group, "pandas_type") != "frame" or not {"axis0", "axis1"} <= set(group):
        raise ForecastError(
            f"it is not a plain DataFrame in the fixed format, the only safe one; {_SAVE_AGAIN}"
        )
    if any("shape" in group[axis].attrs for axis in ("axis0", "axis1")):  # marks an empty array
        return pd.DataFrame()
    index, blocks = _read_index(group, "axis1"), []
    for block in range(group.attrs["nblocks"]):
        dataset, labels = group[f"block{block}_values"], _read_index(group, f"block{block}_items")
        values, dtype = _read_dataset(dataset), _get_attribute(dataset, "value_type")
        if dtype:
            columns = values.reshape(len(index), len(labels)).T
            block_frame = pd.DataFrame(dict(enumerate(_decode(c, dtype, dataset) for c in columns)))
        else:
            block_frame = pd.DataFrame(values)
        blocks.append(block_frame.set_axis(labels, axis=1))
    name = _get_attribute(group["axis1"], "name")
    is_role_name = "\n" not in name and (TIME_LIKE_NAME.fullmatch(name) or has_id_name(name))
    frame = pd.concat(blocks, axis=1)[_read_index(group, "axis0")]
    return frame.set_axis(index.rename(name if is_role_name else None))


def _read_index(group: Any, key: str) -> pd.Index:
    dataset = group[key]
    values, dtype = _read_dataset(dataset), _get_attribute(dataset, "kind")
    if dtype == "category":
        categories = _read_index(group, f"{key}_categories")
        return pd.Index(np.asarray(pd.Categorical.from_codes(values, categories)))
    if dtype == "integer" and _get_attribute(dataset, "freq"):
        raise ForecastError(f"its index holds periods; {_SAVE_AGAIN}")
    return _decode(values, dtype, dataset)


def _decode(values: np.ndarray, dtype: str, dataset: Any) -> pd.Index:
    """Convert stored `values` to the `dtype` that pandas recorded for them."""
    if dtype.startswith(("datetime64", "timedelta64")):
        times: Any = pd.Index(values.view(dtype if "[" in dtype else f"{dtype}[ns]"))
        if zone := _get_attribute(dataset, "tz"):  # the stored times are in UTC
            return times.tz_localize("UTC").tz_convert(_parse_zone(zone))
        return times
    if dtype == "date":
        return pd.DatetimeIndex([date.fromordinal(ordinal) for ordinal in values])
    if dtype == "string":
        encoding = _get_attribute(dataset.parent, "encoding") or "utf-8"
        return pd.Index(np.char.decode(values, encoding))
    if dtype not in ("integer", "float", "bool"):
        raise ForecastError(f"it holds values of the unsupported type {dtype!r}; {_SAVE_AGAIN}")
    return pd.Index(values)


def _parse_zone(attribute: str) -> str | timezone:
    """`attribute` is a zone name or a pickled tzinfo, of which only the literals are read."""
    if "\n" not in attribute:
        return attribute
    tokens = [(op.name, argument) for op, argument, _ in pickletools.genops(attribute.encode())]
    classes = " ".join(str(argument) for name, argument in tokens if name == "GLOBAL")
    integers = [
        int(str(argument))
        for name, argument in tokens
        if name in ("INT", "LONG") and not isinstance(argument, bool)
    ]
    strings = [str(argument) for name, argument in tokens if name in ("UNICODE", "STRING")]
    if "ZoneInfo" in classes:
        return strings[-1]
    if "pytz FixedOffset" in classes:
        return timezone(timedelta(minutes=integers[0]))
    if "tzlocal" not in classes and "datetime timedelta" in classes:
        return timezone(timedelta(*integers[:3]))
    if "utc" in classes.lower():
        return "UTC"
    raise ForecastError(f"its time zone is a Python object without a name; {_SAVE_AGAIN}")
