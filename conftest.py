"""Lets the tests and benchmarks run in a checkout that is not installed, as on a machine with no
network: only an install maps models/ to stkernels.models."""

from importlib.util import find_spec
from pathlib import Path

import stkernels

if find_spec("stkernels.models") is None:
    stkernels.__path__.append(str(Path(__file__).parent))
