"""A run's forecast in real units: the network or a baseline per variable, then the sign bound."""

import numpy as np
import torch
from torch import Tensor

from . import baselines
from .fitted import Fitted
from .windows import Windows


class Predictor:
    """Forecasts from origins of `windows` that are at least `first_origin`."""

    def __init__(self, fitted: Fitted, windows: Windows, first_origin: int) -> None:
        self.network, self.windows = fitted.network.eval(), windows
        self.methods = fitted.select_methods(first_origin)
        methods = np.reshape(self.methods, windows.mean.shape)
        self.baseline_masks = {
            period: torch.tensor(methods == name, device=windows.device)
            for name, period in baselines.get_periods(fitted.clock.season, first_origin).items()
            if name in self.methods
        }
        self.sign = torch.zeros_like(windows.mean)
        if fitted.domain is not None and fitted.options.preserve_sign:
            self.sign = self.sign.new_tensor(fitted.layout.select_targets(fitted.domain.sign))
        # The bound holds up to the first row that has the opposite sign.
        has_opposite, first_row = (windows.raw * self.sign < 0).max(dim=0)
        self.last_bounded_origin = first_row.where(has_opposite, len(windows.raw))

    @torch.no_grad()
    def __call__(self, origins: Tensor) -> Tensor:
        """[B] -> [B, horizon, targets, outputs]"""
        forecast = self.windows.in_real_units(self.windows.run(self.network, origins))
        for period, mask in self.baseline_masks.items():
            forecast = self.windows.repeat_period(period, origins).where(mask, forecast)
        is_bounded = origins[:, None, None, None] <= self.last_bounded_origin
        return forecast.masked_fill(is_bounded & (forecast * self.sign < 0), 0)

    def forecast_origin(self, origin: int) -> np.ndarray:
        """Return [horizon, variables]."""
        origins = torch.tensor([origin], device=self.windows.device)
        return self(origins)[0].flatten(1).cpu().numpy()
