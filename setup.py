"""Builds csrc/ with ninja. All metadata is in pyproject.toml.

No extension links against torch, so one build serves every torch version.
"""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple, NoReturn

import pybind11
from ninja import ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
REQUIRE_CUDA = os.environ.get("STKERNELS_REQUIRE_CUDA") == "1"
NO_CUDA = os.environ.get("STKERNELS_NO_CUDA") == "1"
X86 = platform.machine().lower() in ("x86_64", "amd64")

CXX = shlex.split(os.environ.get("CXX", "c++"))
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wall"]
# The kernels are vectorised by hand, and each of these makes them 2 to 3% faster.
CXX_FLAGS += ["-falign-loops=64", "-fno-tree-vectorize"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if X86:
    CXX_FLAGS.append("-DSTK_X86")
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mfma", *(f"-mavx512{part}" for part in ("f", "dq", "vl", "bw"))]

# The GPU backends need TF32, so older compute capabilities are never built.
MIN_CAPABILITY = 80
DEFAULT_ARCH_LIST = "8.0;9.0"
# As in torch.utils.cpp_extension, which an isolated build cannot import.
NAMED_ARCHITECTURES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Rubin": "10.7+PTX",
}
DEFAULT_CUDA_HOME = "/usr/local/cuda"


class CudaTarget(NamedTuple):
    capability: int  # 10 * major + minor
    suffix: str  # "a" or "f" for architecture-specific or family-specific code
    has_ptx: bool


def find_nvcc() -> list[str] | None:
    """Return the nvcc command, in the search order of torch.utils.cpp_extension."""
    if command := os.environ.get("PYTORCH_NVCC"):
        return shlex.split(command)
    if cuda_home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        path = shutil.which(Path(cuda_home, "bin", "nvcc").absolute())
    else:
        path = shutil.which("nvcc") or shutil.which(Path(DEFAULT_CUDA_HOME, "bin", "nvcc"))
    return [str(path)] if path else None


def abort_cuda_build(cause: str) -> NoReturn:
    """Fail the install, because pip hides the output of a build that succeeds."""
    sys.exit(f"error: {cause}\nTo install without the CUDA extension, set STKERNELS_NO_CUDA=1.")


def query_gpu_arch_list() -> str:
    """Return the compute capabilities of this machine's GPUs; empty without a GPU or a driver."""
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return ";".join(re.findall(r"^\d+\.\d$", output, re.MULTILINE))


def query_nvcc_capabilities(nvcc: list[str]) -> list[int]:
    command = [*nvcc, "--list-gpu-arch"]
    try:
        output = subprocess.check_output(command, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        abort_cuda_build(f"{shlex.join(command)} failed: {error}")
    capabilities = [int(number) for number in re.findall(r"compute_(\d+)", output)]
    if MIN_CAPABILITY not in capabilities:
        abort_cuda_build(f"{shlex.join(nvcc)} cannot compile for compute_{MIN_CAPABILITY}")
    return capabilities


def parse_arch_list(arch_list: str) -> list[CudaTarget]:
    """Return the targets of a TORCH_CUDA_ARCH_LIST value that are at least MIN_CAPABILITY."""
    targets = []
    for name in arch_list.replace(";", " ").split():
        expanded = (
            query_gpu_arch_list() if name == "native" else NAMED_ARCHITECTURES.get(name, name)
        )
        for entry in filter(None, expanded.split(";")):
            if not (match := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)):
                abort_cuda_build(
                    f"TORCH_CUDA_ARCH_LIST has the unknown entry {entry!r}; expected a value "
                    "such as '8.0;9.0+PTX', 'Hopper' or 'native'"
                )
            targets.append(CudaTarget(int(match[1] + match[2]), match[3], bool(match[4])))
    return [target for target in targets if target.capability >= MIN_CAPABILITY]


def get_gencode_flags(arch_list: str, nvcc_capabilities: list[int]) -> list[str]:
    """Return flags for machine code of each target, and PTX of the newest for later GPUs.

    A target that nvcc does not know is clamped to the nearest older one, with PTX.
    """
    targets = parse_arch_list(arch_list) or parse_arch_list(DEFAULT_ARCH_LIST)
    newest = max(target.capability for target in targets)
    flags = set()
    for capability, suffix, has_ptx in targets:
        clamped = max(known for known in nvcc_capabilities if known <= capability)
        name = f"{clamped}{suffix if clamped == capability else ''}"
        flags.add(f"-gencode=arch=compute_{name},code=sm_{name}")
        if has_ptx or capability == newest or clamped != capability:
            flags.add(f"-gencode=arch=compute_{clamped},code=compute_{clamped}")
    return sorted(flags)


class NinjaBuild(build_ext):
    """setuptools drives neither nvcc nor ninja, nor builds one file with several sets of flags."""

    def build_extension(self, ext: Extension) -> None:
        if not shutil.which(CXX[0]):
            raise CompileError(f"no C++ compiler: {CXX[0]} was not found")
        build_directory = Path(self.build_temp, ext.name).resolve()
        build_directory.mkdir(parents=True, exist_ok=True)
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        cxx = [*CXX, *CXX_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        link = ["-shared", *shlex.split(os.environ.get("LDFLAGS", ""))]
        if sys.platform == "darwin":
            link += ["-undefined", "dynamic_lookup"]

        # Each object file's source and command.
        objects: dict[str, tuple[Path, list[str]]] = {}
        if ext.name == "stkernels._cpu":
            sources = ROOT / "csrc" / "cpu"
            cxx += self.get_openmp_flags(build_directory)
            for name, flags in INSTRUCTION_SETS.items():
                command = [*cxx, *flags, f"-DSTK_ISA={name}"]
                objects[f"{name}.o"] = (sources / "kernels.cpp", command)
            linker = [*cxx, *link]
        elif ext.name == "stkernels._launcher":
            sources, linker = ROOT / "csrc" / "launcher", [*cxx, *link]
        else:
            sources = ROOT / "csrc" / "cuda"
            if (nvcc := find_nvcc()) is None:
                raise CompileError(
                    "STKERNELS_REQUIRE_CUDA=1, but nvcc was not found; set CUDA_HOME to the "
                    "directory that contains bin/nvcc"
                )
            arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
            nvcc += get_gencode_flags(arch_list, query_nvcc_capabilities(nvcc))
            linker = [*nvcc, "-shared"]
            command = [*nvcc, "-std=c++17", "-O3", "-Xcompiler=-fPIC"]
            for source in sorted(sources.glob("*.cu")):
                objects[f"{source.stem}.o"] = (source, command)
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        objects["bindings.o"] = (sources / "bindings.cpp", [*cxx, *includes, "-O1"])

        with (build_directory / "build.ninja").open("w") as file:
            ninja = ninja_syntax.Writer(file)
            ninja.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d")
            ninja.rule("link", "$tool $in -o $out")
            for name, (source, command) in objects.items():
                ninja.build(name, "compile", str(source), variables=format_tool_variable(command))
            ninja.build(str(target), "link", list(objects), variables=format_tool_variable(linker))
        if subprocess.run(["ninja", "-C", str(build_directory)], check=False).returncode:
            cause = f"{ext.name} failed to build with {linker[0]}; its output is above"
            if ext.name == "stkernels._cuda":
                abort_cuda_build(cause)
            sys.exit(f"error: {cause}")  # setuptools ignores an optional extension's CompileError

    @staticmethod
    def get_openmp_flags(build_directory: Path) -> list[str]:
        """Apple's compiler has no OpenMP, and there the kernels run on one thread."""
        probe = subprocess.run(
            [*CXX, "-fopenmp", "-x", "c++", "-", "-o", str(build_directory / "openmp")],
            input=b"#include <omp.h>\nint main() { return omp_get_thread_num(); }",
            capture_output=True,
            check=False,
        )
        return [] if probe.returncode else ["-fopenmp"]


def format_tool_variable(command: list[str]) -> dict[str, str | list[str] | None]:
    return {"tool": ninja_syntax.escape(shlex.join(command))}


def list_extensions() -> list[Extension]:
    """The CUDA extension is first, so that a broken toolkit fails before the long CPU build."""
    extensions = [Extension(f"stkernels.{n}", [], optional=True) for n in ("_cpu", "_launcher")]
    if REQUIRE_CUDA or (not NO_CUDA and find_nvcc()):
        extensions.insert(0, Extension("stkernels._cuda", [], optional=not REQUIRE_CUDA))
    return extensions


if __name__ == "__main__":
    setup(ext_modules=list_extensions(), cmdclass={"build_ext": NinjaBuild})
