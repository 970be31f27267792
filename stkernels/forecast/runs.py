"""The run directory: its lock, atomic writes, and the model file."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import DirectoryUnavailableError, ForecastError

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"  # one file holds all of a run, so its parts cannot disagree
METRICS_FILE = "metrics.json"
REPORT_FOLDER = "report"
LOCK_FILE = ".stkernels.lock"


def holds_model(directory: Path) -> bool:
    """Return whether `directory` has a report, or a model that has finished an epoch."""
    if not os.path.lexists(directory / MODEL_FILE):
        return (directory / METRICS_FILE).exists()
    return bool(read_description(directory)["epochs"])


def require_free(directory: Path, overwrite: bool) -> None:
    """Even with `overwrite`, a model file that cannot be identified as a run is refused."""
    if directory.exists() and not directory.is_dir():
        raise ForecastError(f"{directory} exists, and is not a directory")
    if holds_model(directory) and not overwrite:
        raise ForecastError(
            f"{directory} already holds a run; choose another, or pass --resume or --overwrite"
        )


def make_writable(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise DirectoryUnavailableError(f"{directory} is not writable")


@contextmanager
def claimed(directory: Path, overwrite: bool) -> Iterator[None]:
    """Hold the exclusive lock of `directory`, which is created if necessary."""
    require_free(directory, overwrite)
    make_writable(directory)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise DirectoryUnavailableError(f"another process is writing to {directory}") from error
    with lock:
        require_free(directory, overwrite)
        for path in directory.glob(f".{MODEL_FILE}.*"):
            if path.suffix[1:].isdecimal():  # staged by a process that was killed
                path.unlink()
        yield


@contextmanager
def stage_files(contents: Mapping[Path, bytes]) -> Iterator[None]:
    """Write temporary files, run the block, then rename them to their paths in order."""
    staged = {path: path.with_name(f".{path.name}.{uuid4().int % 10**9}") for path in contents}
    try:
        for path, content in contents.items():
            with _translate_write_error(path), staged[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        yield
        for path, temporary in staged.items():
            with _translate_write_error(path):
                temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


@contextmanager
def _translate_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForecastError(f"{path} cannot be written: {error.strerror or error}") from error


def replace(path: Path, content: bytes) -> None:
    """Write `path` atomically."""
    with stage_files({path: content}):
        pass


def encode_model(description: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    try:
        run = json.dumps(description)
    except TypeError as error:
        raise ForecastError(f"the model's options cannot be stored: {error}") from error
    plain = {
        key: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "run": run,
        "checksum": _checksum(run, plain),
    }
    return safetensors.torch.save(plain, metadata)


def _checksum(run: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(run.encode())
    for key in sorted(tensors):
        if tensors[key].numel():
            total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


@contextmanager
def _opened(folder: Path) -> Iterator[Any]:
    path = folder / MODEL_FILE
    if not path.is_file():
        raise ForecastError(f"{folder} is not a run: it has no {MODEL_FILE}")
    try:
        with safe_open(path, framework="pt") as file:
            if (version := int(file.metadata()["format_version"])) > FORMAT_VERSION:
                raise ForecastError(f"{path} has format {version}; upgrade stkernels to open it")
            yield file
    except ForecastError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ForecastError(f"{path} is damaged, or is not from stkernels ({error})") from error


def read_description(folder: Path) -> dict[str, Any]:
    with _opened(folder) as file:
        return json.loads(file.metadata()["run"])


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with _opened(folder) as file:
        # Copied, so that they outlive the file. safe_open has keys, but cannot be iterated.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata()
        if metadata["checksum"] != _checksum(metadata["run"], tensors):
            raise ValueError("its checksum is wrong")
        return json.loads(metadata["run"]), tensors
