"""A pyramid of strided convolutions along time, with a GRU on each level."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ._sizes import require_positive

_GRU_KEYS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")


class _GRUs(nn.ModuleList):
    """torch.compile refuses to look inside an nn.GRU, so it gets their own dicts of parameters."""

    _dicts: list[dict[str, Any]]

    def add_module(self, name: str, module: nn.Module | None) -> None:
        setattr(self, name, module)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.__dict__["_dicts"] = [gru._parameters for gru in self]

    def weights(self) -> list[list[Tensor]]:
        if torch.compiler.is_dynamo_compiling():
            return [[own[key] for key in _GRU_KEYS] for own in self._dicts]
        return [[getattr(gru, key) for key in _GRU_KEYS] for gru in self]


class PyramidGRU(nn.Module):
    """[..., T, channels] -> [..., levels, hidden_size]: the last state of each level's GRU.

    `convs` and `grus` hold the parameters, and are not called.
    """

    def __init__(
        self, channels: int, hidden_size: int, levels: int, kernel_size: int = 2, stride: int = 2
    ) -> None:
        super().__init__()
        require_positive(channels=channels, hidden_size=hidden_size, levels=levels)
        require_positive(kernel_size=kernel_size, stride=stride)
        self.channels, self.hidden_size, self.levels = channels, hidden_size, levels
        self.kernel_size, self.stride = kernel_size, stride
        self.convs = nn.ModuleList(
            nn.Conv1d(channels, channels, kernel_size, stride) for _ in range(levels - 1)
        )
        self.grus = _GRUs(nn.GRU(channels, hidden_size, batch_first=True) for _ in range(levels))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and (x.dim() < 2 or x.shape[-1] != self.channels):
            raise ValueError(
                f"PyramidGRU: x must have shape [..., T, {self.channels}], not {list(x.shape)}"
            )
        convs = [[getattr(conv, key) for key in ("weight", "bias")] for conv in self.convs]
        return ops.pyramid_gru(x, self.grus.weights(), convs, stride=self.stride)
