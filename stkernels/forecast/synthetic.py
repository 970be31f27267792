"""Coupled, traffic-like series for the demo and the tests."""

import numpy as np
import pandas as pd

from .series import Series

STEPS_PER_DAY = 288


def synthetic_traffic(sensors: int = 24, days: int = 14, seed: int = 0) -> Series:
    """Vehicles per 5 minutes along a ring road: two rush hours, surges that travel, and noise."""
    random = np.random.default_rng(seed)
    steps = days * STEPS_PER_DAY
    hour = (np.arange(steps)[:, None] * 24 / STEPS_PER_DAY - random.normal(0, 0.3, sensors)) % 24

    def bump(centre: float, width: float) -> np.ndarray:
        return np.exp(-0.5 * ((hour - centre) / width) ** 2)

    inbound = random.uniform(0.2, 0.8, sensors)
    profile = 0.1 + 0.5 * bump(13, 4.5) + inbound * bump(8, 1.2) + (1 - inbound) * bump(17.5, 1.5)
    surge = random.normal(0, 0.04, (steps, sensors))
    for t in range(4, steps):
        surge[t] += 0.6 * surge[t - 1] + 0.37 * np.roll(surge[t - 4], 1)  # 20 minutes from upstream
    flow = random.poisson(random.uniform(200, 500, sensors) * profile * np.exp(surge))
    return Series(
        flow.astype(np.float64),
        [f"sensor {index + 1}" for index in range(sensors)],
        pd.date_range("2024-01-01", periods=steps, freq="5min"),
        shared_unit=True,
    )
