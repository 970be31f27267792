"""The effect of each training option on the weights."""

import numpy as np
import pytest
import torch
from torch import nn

from stkernels.forecast import Forecaster

from .test_forecast import TRAFFIC, LastValue


class Bias(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.bias = gain, nn.Parameter(torch.full((1,), 100 / gain))

    def forward(self, x):
        return (self.gain * self.bias).expand(len(x), 1, x.shape[2])


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 5), ({"clip_norm": 2}, 2), ({"clip_norm": 0}, 1000)]
)
def test_the_gradient_norm_is_clipped(options, expected):
    # Every forecast is too high, so the gradient of the MAE is the gain.
    model, norms = Bias(gain=1000), []
    options = options | {"epochs": 1, "learning_rate": 1e-6, "normalize_levels": False}
    forecaster = Forecaster(model, 1, 1, **options)
    forecaster.fit(TRAFFIC, on_step=lambda done, total: norms.append(float(model.bias.grad)))
    assert norms == pytest.approx([expected] * 6, rel=0.01)


@pytest.mark.parametrize("normalize_levels", [False, True])
def test_level_noise_shifts_inputs_and_labels_alike(normalize_levels):
    values = np.c_[np.random.default_rng(0).normal(size=300), np.arange(300.0)]
    losses, inputs = [], []
    for level_noise in 0, 0.5:
        model = LastValue(3)
        options = {"level_noise": level_noise, "normalize_levels": normalize_levels}
        (epoch,) = Forecaster(model, 4, 3, epochs=1, **options).fit(values).fitted.state.epochs
        losses.append(epoch.train_loss)
        inputs.append(torch.cat(model.seen)[:, :, 0, 0])
    shifts = inputs[1] - inputs[0]
    torch.testing.assert_close(shifts, shifts[:, :1].expand(-1, 4))
    assert float(shifts.std()) == pytest.approx(0.5, rel=0.2)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
