"""Builds stkernels._cuda with the host compiler, so that its kernels run on CPU tensors."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc" / "cuda"


def build(folder):
    target = folder / "_cuda.so"
    includes = [HERE, pybind11.get_include(), sysconfig.get_path("include")]
    # A misaligned vector access traps, as it does on a card.
    flags = ["-std=c++17", "-O0", "-fPIC", "-shared", "-fvisibility=hidden"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    sources = [*SOURCES.glob("*.cu"), SOURCES / "bindings.cpp"]
    command = ["c++", *flags, *(f"-I{path}" for path in includes), "-x", "c++", *sources]
    subprocess.run([*command, "-o", target], check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cuda", target))
