"""Devices, precision and processes, through Lightning Fabric."""

import logging
import os
from typing import TYPE_CHECKING, Any

import torch

from ..backends import default_device
from .errors import ForecastError

if TYPE_CHECKING:
    from lightning_fabric import Fabric

_PRECISIONS: dict[str, Any] = {"float32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def _from_torchrun(name: str, default: int) -> int:
    return int(os.environ[name]) if "TORCHELASTIC_RUN_ID" in os.environ else default


def is_main_process() -> bool:
    """The one that prints and writes."""
    return _from_torchrun("RANK", 0) == 0


def usable_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or default_device())
        if device.type == "cuda" and _from_torchrun("LOCAL_WORLD_SIZE", 1) > 1:
            device = torch.device("cuda", _from_torchrun("LOCAL_RANK", 0))
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError("choose cpu, cuda or cuda:N")
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # a CPU build of torch raises the latter
        raise ForecastError(
            f"the device {name} cannot be used: {str(error).splitlines()[0]}"
        ) from error


def launch(device: torch.device, precision: str) -> "Fabric":
    """Only torchrun makes several processes. By default Fabric would obey SLURM and MPI too."""
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment

    if precision == "fp16" and device.type == "cpu":
        raise ForecastError("--precision fp16 needs a GPU; on a CPU, use bf16")
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    world, local = _from_torchrun("WORLD_SIZE", 1), _from_torchrun("LOCAL_WORLD_SIZE", 1)
    fabric = Fabric(
        accelerator=device.type,
        strategy="ddp" if world > 1 else "auto",
        devices=[device.index] if device.type == "cuda" and local == 1 else local,
        num_nodes=world // local,
        precision=_PRECISIONS[precision],
        plugins=TorchElasticEnvironment() if world > 1 else LightningEnvironment(),
    )
    # Autocast rounds what it multiplies. Fabric would also round the readings themselves.
    fabric.strategy.precision.convert_input = lambda data: data  # type: ignore[method-assign]
    fabric.launch()
    return fabric
