"""Arrays from NumPy's and MATLAB's files."""

import math
import re
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import ForecastError, listed, require_extra
from ..options import ReadOptions
from ..series import Series, require_within_limit
from .faults import choose
from .hdf import list_matlab_variables, read_hdf

SUFFIXES = (".npy", ".npz", ".mat")
AXES = ("time", "series", "channel")
_MATLAB_NUMERIC_CLASS = re.compile(r"double|single|u?int\d+|logical")
_MATLAB_ADVICE = "save a full numeric array, or export a table with writetable or writetimetable"


def from_array(array: np.ndarray, axes: str | None = None) -> Series:
    if array.dtype.kind not in "biuf":
        raise ForecastError(f"the array holds {array.dtype}, not real numbers")
    require_within_limit(array.size)
    array = _in_order(array, axes) if axes else array
    values = np.ma.filled(array.astype(np.float64, order="C"), np.nan)
    return Series(values[:, None] if values.ndim == 1 else values, shared_unit=True)


def _in_order(array: np.ndarray, axes: str) -> np.ndarray:
    names = [name.strip().lower() for name in axes.split(",")]
    if len(names) != array.ndim or not {"time"} <= set(names) <= set(AXES):
        raise ForecastError(
            f"--axes must call each axis of {list(array.shape)} time, series or channel, "
            f"as in series,time,time; not {axes!r}"
        )
    groups = [[axis for axis, name in enumerate(names) if name == kind] for kind in AXES]
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    ordered = array.transpose([axis for group in groups for axis in group])
    return ordered.reshape(shape if groups[2] else shape[:2])


def read_array(path: Path, options: ReadOptions) -> np.ndarray:
    """Of several arrays in a .npz file, the default is `data`."""
    if path.suffix.lower() == ".mat":
        return _read_mat(path, options)
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return _read_npy(file)
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if {"format", "shape", "data"} <= set(names):
            raise ForecastError("it is a sparse matrix; save its toarray() with numpy.savez")
        key = choose(names, options.key or ("data" if "data" in names else None), "arrays", "--key")
        with archive.open(key + ".npy") as member:
            return _read_npy(member)


def _read_npy(file: IO[bytes]) -> np.ndarray:
    # The header is enough to refuse an array that is too large.
    npy = np.lib.format
    is_short = npy.read_magic(file) == (1, 0)
    shape, _, _ = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)
    require_within_limit(math.prod(shape))
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_mat(path: Path, options: ReadOptions) -> np.ndarray:
    require_extra("formats", "a .mat file", "scipy")
    from scipy.io import loadmat, matlab, whosmat

    is_hdf = matlab.matfile_version(str(path))[0] == 2
    try:
        variables = list_matlab_variables(path) if is_hdf else whosmat(path)
    except TypeError as error:  # whosmat finds no shape in an object's header
        raise ForecastError(f"it holds a MATLAB object; {_MATLAB_ADVICE}") from error
    shapes, unsupported = {}, {}
    for name, shape, matlab_class in variables:
        if not _MATLAB_NUMERIC_CLASS.fullmatch(matlab_class):
            unsupported[name] = f"{name!r} is a MATLAB {matlab_class}"
        elif math.prod(shape) > 1 and name != "__function_workspace__":  # the objects' contents
            shapes[name] = shape
    key = options.key and options.key.strip("/")
    if key in unsupported or (unsupported and not shapes):
        cause = unsupported[key] if key in unsupported else listed(list(unsupported.values()))
        raise ForecastError(f"{cause}; {_MATLAB_ADVICE}")
    key = choose(list(shapes), key, "arrays", "--key")
    require_within_limit(math.prod(shapes[key]))
    if is_hdf:  # which stores the axes in reverse order
        array = np.asarray(read_hdf(path, key)).T
    else:
        array = np.asarray(loadmat(path, variable_names=[key])[key])
    if not options.axes and (array.ndim > 2 or array.shape[0] <= array.shape[-1]):
        example = "series,time,time for [stations, days, slots]" * (array.ndim > 2) or "series,time"
        raise ForecastError(
            f"its array is {list(array.shape)}, and which axes are time cannot be guessed; "
            f"pass --axes, as in {example}"
        )
    return array
