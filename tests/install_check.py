"""`make install-check`: installs the committed tree by every route, and runs the demo each time.

It uses a new environment outside the checkout. Other arguments go to pip, as in `torch==2.6.0`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_REQUIREMENTS = ["hypothesis", "playwright", "pytest", "tables"]
# Together they use every dependency of the `app` extra.
INTERFACE_TESTS = [
    "test_app.py",
    "test_app_access.py",
    "test_commands.py",
    "test_formats.py",
    "test_reading.py",
]


def run_command(*command, directory, **environment):
    process = subprocess.run(
        command,
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stdout}{process.stderr}")
    return process.stdout + process.stderr


def resolve_lowest_versions(python, directory):
    """Return a constraints file with the oldest compatible wheel of each direct dependency."""
    constraints = directory / "lowest.txt"
    run_command(python, "-m", "pip", "install", "--quiet", "uv", directory=directory)
    run_command(
        *(python, "-m", "uv", "pip", "compile", "source/pyproject.toml", "--extra=app"),
        *("--resolution=lowest-direct", "--only-binary=:all:", "--python", python),
        *("--output-file", constraints),
        directory=directory,
    )
    return constraints


def check_install_routes(directory, requirements, use_lowest_versions):
    venv.create(directory / "env", with_pip=True)
    python, stkernels = directory / "env/bin/python", directory / "env/bin/stkernels"
    pip_install = [python, "-m", "pip", "install", "--quiet"]
    run_command("git", "clone", "--quiet", ROOT, "source", directory=directory)
    if use_lowest_versions:
        pip_install += ["--constraint", resolve_lowest_versions(python, directory)]
    run_command(*pip_install, "build", *requirements, directory=directory)
    run_command(python, "-m", "build", "--outdir", "dist", "source", directory=directory)
    (wheel,), (sdist,) = (directory.glob(f"dist/*.{suffix}") for suffix in ("whl", "tar.gz"))

    def run_demo(route, environment):
        package = next(directory.glob("env/lib/*/site-packages/stkernels"))
        built = sorted(path.name.partition(".")[0] for path in package.glob("*.so"))
        output = run_command(stkernels, "demo", "--epochs", "1", directory=directory)
        assert "test, last value" in output
        assert (package / "py.typed").exists()
        assert ("_cpu" in built) == ("CXX" not in environment) != ("were not built" in output)
        assert ("_launcher" in built) == ("_cpu" in built)
        assert "_cuda" not in built or not environment
        print(f"From {route}, with the extensions {built}, the demo runs.", flush=True)

    run_command(*pip_install, f"{wheel}[forecast]", directory=directory)
    run_demo("a wheel", {})

    run_command(*pip_install, f"{wheel}[app]", *TEST_REQUIREMENTS, directory=directory)
    shutil.rmtree(directory / "source/stkernels")  # so that the tests import the installed package
    tests = [f"tests/{name}" for name in INTERFACE_TESTS]
    output = run_command(python, "-m", "pytest", "-q", *tests, directory=directory / "source")
    print(f"With the app extra: {output.splitlines()[-1]}", flush=True)

    no_nvcc = {"CUDA_HOME": str(directory)}
    routes = {
        "an sdist, without nvcc": (sdist, no_nvcc),
        "a git URL, without a compiler": (f"git+{ROOT.as_uri()}", no_nvcc | {"CXX": "absent"}),
    }
    for route, (source, environment) in routes.items():
        flags = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
        run_command(*pip_install, *flags, source, directory=directory, **environment)
        run_demo(route, environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--lowest", action="store_true", help="use the lower bounds in pyproject.toml"
    )
    arguments, pip_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_install_routes(Path(temporary_directory), pip_arguments, arguments.lowest)
