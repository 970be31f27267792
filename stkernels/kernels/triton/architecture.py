"""The limits that tilings are chosen for.

They are fixed per compute capability, so that GPUs of one architecture give the same bits.
"""

from functools import cache
from typing import NamedTuple

import torch


class Architecture(NamedTuple):
    capability: int  # 10 · major + minor
    multiprocessor_count: int  # of its most common data-center GPU
    max_shared_bytes: int  # per program


ARCHITECTURES = {
    80: Architecture(80, 108, 163 << 10),  # A100
    86: Architecture(86, 84, 99 << 10),  # A40
    89: Architecture(89, 142, 99 << 10),  # L40S
    90: Architecture(90, 132, 227 << 10),  # H100
    100: Architecture(100, 148, 227 << 10),  # B200
}
INTERPRETED_CAPABILITY = 90


@cache
def get_architecture(device: torch.device) -> Architecture:
    """An unlisted capability gets the smallest shared memory of any that has bf16 MMA."""
    if device.type != "cuda":
        return ARCHITECTURES[INTERPRETED_CAPABILITY]
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    return ARCHITECTURES.get(capability, ARCHITECTURES[89]._replace(capability=capability))
