"""setup.py's search for nvcc, its architecture list, and its handling of a failing toolkit."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CUDA_12_4 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
CUDA_13 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]
DEFAULT_CODES = {"sm_80", "sm_90", "compute_90"}


@pytest.fixture
def setup_script(monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "PYTORCH_NVCC", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    for name in ("STKERNELS_NO_CUDA", "STKERNELS_REQUIRE_CUDA"):
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.spec_from_file_location("setup_script", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write_executable(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def get_code_names(flags):
    return {flag.rpartition("code=")[2] for flag in flags}


@pytest.mark.parametrize(
    ("arch_list", "nvcc_capabilities", "expected"),
    [
        ("", CUDA_13, DEFAULT_CODES),
        ("7.0;8.0", CUDA_13, {"sm_80", "compute_80"}),
        ("Volta", CUDA_13, DEFAULT_CODES),
        ("Turing", CUDA_13, DEFAULT_CODES),
        ("Maxwell+Tegra Ampere+Tegra", CUDA_13, {"sm_87", "compute_87"}),
        ("8.0+PTX 9.0a", CUDA_13, {"sm_80", "compute_80", "sm_90a", "compute_90"}),
        ("Blackwell", CUDA_13, {"sm_100", "sm_103", "sm_120", "sm_121", "compute_121"}),
        ("Rubin;12.0", CUDA_13, {"sm_103", "compute_103", "sm_120", "compute_120"}),
        ("8.0;10.0a", CUDA_12_4, {"sm_80", "sm_90", "compute_90"}),
    ],
)
def test_gencode_flags(setup_script, arch_list, nvcc_capabilities, expected):
    flags = setup_script.get_gencode_flags(arch_list, nvcc_capabilities)
    assert get_code_names(flags) == expected


def test_named_architectures_cover_those_of_torch(setup_script, monkeypatch):
    from torch.utils import cpp_extension

    source = Path(cpp_extension.__file__).read_text(encoding="utf-8")
    names = re.findall(r"\('([A-Z][\w+]+)', '\d+\.\d", source)
    assert "Volta" in names
    for name in names:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", name)
        torch_codes = get_code_names(cpp_extension._get_cuda_arch_flags())
        expected = {code for code in torch_codes if int(code.partition("_")[2]) >= 80}
        actual = get_code_names(setup_script.get_gencode_flags(name, list(range(80, 200))))
        assert {code for code in expected if code.startswith("sm_")} <= actual, name


@pytest.mark.parametrize(
    ("nvidia_smi", "expected"),
    [
        ("echo 8.9; echo 7.5; echo 8.9", {"sm_89", "compute_89"}),
        ("echo No devices were found; exit 6", DEFAULT_CODES),
        (None, DEFAULT_CODES),
    ],
)
def test_native_builds_for_the_installed_gpus(
    setup_script, tmp_path, monkeypatch, nvidia_smi, expected
):
    if nvidia_smi:
        write_executable(tmp_path / "nvidia-smi", nvidia_smi)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert get_code_names(setup_script.get_gencode_flags("native", CUDA_13)) == expected


def test_nvcc_search_order(setup_script, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "PATH/bin"))
    monkeypatch.setattr(setup_script, "DEFAULT_CUDA_HOME", str(tmp_path / "default"))
    assert setup_script.find_nvcc() is None
    for source in ("default", "PATH", "CUDA_PATH", "CUDA_HOME"):  # in increasing precedence
        nvcc = write_executable(tmp_path / source / "bin/nvcc")
        if source.startswith("CUDA_"):
            monkeypatch.setenv(source, str(tmp_path / source))
        assert setup_script.find_nvcc() == [nvcc]
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert setup_script.find_nvcc() is None
    monkeypatch.setenv("PYTORCH_NVCC", "ccache nvcc")
    assert setup_script.find_nvcc() == ["ccache", "nvcc"]


LIST_ARCHITECTURES = '[ "$1" = --list-gpu-arch ] && echo compute_80 compute_90 && exit'


@pytest.mark.parametrize(
    ("nvcc_script", "arch_list", "expected"),
    [
        (f"{LIST_ARCHITECTURES}\necho unsupported GNU version; exit 1", "", "unsupported GNU"),
        ("exit 127", "", "--list-gpu-arch failed"),
        ("echo compute_75", "", "cannot compile for compute_80"),
        (LIST_ARCHITECTURES, "8.0;sm_90", "unknown entry 'sm_90'"),
    ],
    ids=["compile error", "does not run", "too old", "unknown architecture"],
)
def test_failing_cuda_build_fails_the_install(
    setup_script, tmp_path, nvcc_script, arch_list, expected
):
    write_executable(tmp_path / "bin/nvcc", nvcc_script)
    environment = os.environ | {
        "CUDA_HOME": str(tmp_path),
        "TORCH_CUDA_ARCH_LIST": arch_list,
        "CXX": shutil.which("true"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
    }
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    build = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert build.returncode == 1
    assert expected in build.stdout + build.stderr
    assert "STKERNELS_NO_CUDA=1" in build.stderr


def test_cuda_extension_can_be_disabled(setup_script, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVCC", "nvcc")
    assert setup_script.list_extensions()[0].name == "stkernels._cuda"
    monkeypatch.setenv("STKERNELS_NO_CUDA", "1")
    setup_script.__spec__.loader.exec_module(setup_script)
    names = [extension.name for extension in setup_script.list_extensions()]
    assert names == ["stkernels._cpu", "stkernels._launcher"]
