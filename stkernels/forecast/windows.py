"""Standardized values on a device, from which batches of windows are gathered by index."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .errors import ForecastError
from .layout import Layout
from .levels import LevelNormalizer, Levels
from .scaler import Scaler, fill_gaps

Network = Callable[[Tensor], Tensor]


def find_forecast_origin(targets: np.ndarray) -> int:
    """Return the index after the last row of `targets` [T, ...] that has a value, or else 0."""
    has_value = ~np.isnan(targets).reshape(len(targets), -1).all(axis=1)
    return int(np.flatnonzero(has_value).max(initial=-1)) + 1


class Windows:
    """A window is identified by its origin, the first row that it forecasts."""

    def __init__(
        self,
        values: np.ndarray,  # [T, N, C], as `layout` selects them
        calendar: np.ndarray,  # [T, K]
        layout: Layout,
        scaler: Scaler,
        levels: Levels | None,
        lengths: tuple[int, int],  # history and horizon
        device: torch.device,
    ) -> None:
        def to_tensor(array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, dtype)

        self.device, self.outputs, (self.history, self.horizon) = device, layout.outputs, lengths
        self.targets = torch.tensor(layout.targets, device=device)
        self.past = torch.arange(-self.history, 0, device=device)
        self.future = torch.arange(self.horizon, device=device)
        self.mean, self.deviation = (self.of_targets(to_tensor(p, torch.float64)) for p in scaler)
        # Scores and baselines use the original values, in which a zero is exactly zero.
        targets = layout.select_targets(values)
        self.raw = to_tensor(targets, torch.float64)
        filled_targets = fill_gaps(targets, layout.select_targets(scaler.mean))
        self.raw_filled = to_tensor(filled_targets, torch.float64)

        is_masked = np.zeros(values.shape[1:], bool) if levels is None else levels.is_masked
        self.is_masked = to_tensor(layout.select_targets(is_masked), torch.bool)
        self.normalizer = None if levels is None else LevelNormalizer(levels, device)
        standardized = scaler.transform(values)
        standardized[:, is_masked] = np.nan
        standardized = standardized.astype(np.float32)
        self.labels = self.of_targets(to_tensor(standardized))  # they keep their NaN
        self.filled = to_tensor(fill_gaps(standardized, 0))
        self.calendar = to_tensor(calendar)

    def of_targets(self, tensor: Tensor) -> Tensor:
        """[..., N, C] -> [..., targets, outputs]"""
        return tensor[..., : self.outputs].index_select(-2, self.targets)

    def batches(self, origins: range, size: int) -> tuple[Tensor, ...]:
        return torch.tensor(origins, dtype=torch.int64, device=self.device).split(size)

    def gather_inputs(self, origins: Tensor, shift: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        """Return the network's inputs [B, history, N, C + K] and level offsets [B, 1, N, C].

        `shift` [B, 1, N, C] is added to the standardized values.
        """
        rows = origins[:, None] + self.past
        values = self.filled[rows]
        if self.normalizer is None:
            values, offset = values + shift, torch.zeros_like(values[:, :1])
        else:
            values, offset = self.normalizer.normalize(values, shift)
        calendar = self.calendar[rows][:, :, None].expand(-1, -1, values.shape[2], -1)
        return torch.cat([values, calendar], dim=3), offset

    def ahead(self, rows: Tensor, origins: Tensor) -> Tensor:
        """The `horizon` rows from each origin on."""
        return rows[origins[:, None] + self.future]

    def run(self, network: Network, origins: Tensor, shift: Tensor | float = 0) -> Tensor:
        """The standardized forecast [B, horizon, targets, outputs]."""
        inputs, offset = self.gather_inputs(origins, shift)
        expected = [len(origins), self.horizon, inputs.shape[2], self.outputs]
        forecast = network(inputs)
        shape = list(forecast.shape) if isinstance(forecast, Tensor) else type(forecast).__name__
        if shape != expected and not (self.outputs == 1 and shape == expected[:3]):
            raise ForecastError(
                f"the model must turn {list(inputs.shape)} into {expected}, not {shape}"
            )
        forecast = self.of_targets(forecast.reshape(expected))
        if self.normalizer is None:
            return forecast
        return forecast * self.of_targets(self.normalizer.scale) + self.of_targets(offset)

    def in_real_units(self, forecast: Tensor) -> Tensor:
        return forecast.double() * self.deviation + self.mean

    def repeat_period(self, period: int, origins: Tensor) -> Tensor:
        """The baseline that repeats the last `period` values, in real units."""
        return self.raw_filled[origins[:, None] - period + self.future % period]
