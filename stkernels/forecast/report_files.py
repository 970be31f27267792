"""The files of a report, and the manifest that records them.

A file belongs to a run only while its SHA-256 is in the manifest. No other file is ever replaced
or deleted. The caller of `write_report` and `remove_report` holds the directory's lock.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from itertools import count, takewhile
from pathlib import Path

from . import runs
from .errors import ForecastError

MANIFEST_FILE = ".stkernels-report.json"
TABLES = ("step", "horizon", "variable")
DEFAULT_PAGE_COUNT = 4  # of forecast plots, unless the variables are named


def get_table_name(table: str) -> str:
    return f"{runs.REPORT_FOLDER}/by_{table}.csv"


def get_plot_name(plot: str) -> str:
    return f"{runs.REPORT_FOLDER}/{plot}.png"


def get_page_name(number: int) -> str:
    return get_plot_name(f"forecast_{number}")


_COMMON_NAMES = (runs.METRICS_FILE, get_plot_name("loss"), get_plot_name("graph"))
_SCORED_NAMES = (get_plot_name("error_by_step"), *map(get_table_name, TABLES))
DEFAULT_NAMES = (
    *_COMMON_NAMES,
    *_SCORED_NAMES,
    *map(get_page_name, range(1, DEFAULT_PAGE_COUNT + 1)),
)


def require_no_collision(
    directory: Path, source: str | os.PathLike[str] | None, names: Iterable[str] = DEFAULT_NAMES
) -> dict[str, str]:
    """Raise unless a report of `names` would spare `source` and every file that is not the run's.

    Returns the hashes of the run's own files by name.
    """
    report_directory, owned = directory / runs.REPORT_FOLDER, _find_owned_files(directory)
    if os.path.lexists(report_directory) and not report_directory.is_dir():
        raise ForecastError(f"{report_directory} is not a directory; choose another --out")
    for name in names:
        if name not in owned and os.path.lexists(directory / name):
            raise ForecastError(
                f"the report would replace {directory / name}, which stkernels did not write or "
                "which was edited since; move it, or choose another --out"
            )
    if source and Path(source).expanduser().resolve() in {(directory / n).resolve() for n in owned}:
        raise ForecastError(f"the report would replace the input {source}; choose another --out")
    return owned


def write_report(directory: Path, contents: Mapping[str, bytes], source: str | None) -> None:
    """Replace the report. The old one is untouched until every new file is on the disk."""
    old = require_no_collision(directory, source, contents)
    new = {name: _compute_hash(content) for name, content in contents.items()}
    runs.make_writable(directory / runs.REPORT_FOLDER)
    files = {directory / name: content for name, content in contents.items()}
    with runs.stage_files(files | {directory / MANIFEST_FILE: _encode_manifest(new.items())}):
        # If the process is killed between two renames, both versions of a file are still recorded.
        runs.replace(directory / MANIFEST_FILE, _encode_manifest([*old.items(), *new.items()]))
        for name in old.keys() - new.keys():
            (directory / name).unlink()


def remove_report(directory: Path) -> None:
    # In reverse order, so that metrics.json, which identifies a format 1 report, is the last.
    for name in (*sorted(_find_owned_files(directory), reverse=True), MANIFEST_FILE):
        (directory / name).unlink(missing_ok=True)


def _compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _encode_manifest(entries: Iterable[tuple[str, str]]) -> bytes:
    return json.dumps(list(entries), indent=1).encode()


def _find_owned_files(directory: Path) -> dict[str, str]:
    """Return the hashes by name of the files that are as the run wrote them."""

    def hash_files(names: Iterable[str]) -> set[tuple[str, str]]:
        paths = {name: directory / name for name in names}
        return {
            (name, _compute_hash(path.read_bytes()))
            for name, path in paths.items()
            if path.is_file() and not path.is_symlink()
        }

    if not (manifest := directory / MANIFEST_FILE).exists():
        return dict(hash_files(_list_format_1_report(directory)))
    try:
        entries = {(name, digest) for name, digest in json.loads(manifest.read_bytes())}
        names = [name for name, _ in entries if name in DEFAULT_NAMES or _is_page_name(name)]
    except (TypeError, ValueError) as error:
        raise ForecastError(f"{manifest} is damaged ({error}); delete it") from error
    return dict(hash_files(names) & entries)


def _is_page_name(name: str) -> bool:
    return re.fullmatch(rf"{runs.REPORT_FOLDER}/forecast_\d+\.png", name) is not None


def _list_format_1_report(directory: Path) -> list[str]:
    """A format 1 run has no manifest, so the keys of its metrics.json identify its report."""
    try:
        keys = set(json.loads((directory / runs.METRICS_FILE).read_bytes()))
    except (OSError, TypeError, ValueError):
        return []
    is_scored = keys >= {"test_last_value", "by_horizon", "masking"}
    if not is_scored and not (keys == {"refit"} and (directory / runs.MODEL_FILE).exists()):
        return []
    pages = takewhile(lambda name: (directory / name).exists(), map(get_page_name, count(1)))
    return [*_COMMON_NAMES, *pages, *(_SCORED_NAMES if is_scored else ())]
