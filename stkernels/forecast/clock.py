"""What a model knows of time: the step of its data, its season, and its calendar inputs."""

from dataclasses import dataclass
from datetime import timezone, tzinfo

import numpy as np
import pandas as pd

from ..graph.seasons import period_of_times, period_of_values
from .errors import ForecastError
from .options import Options
from .series import Series
from .steps import DAY, Step, find_step, find_uniform_step

_WIDTHS = {"time of day": 2, "day of week": 3}


@dataclass(frozen=True)
class Clock:
    step: Step | None
    zone: str | None
    features: list[str]  # keys of _WIDTHS
    season: int | None  # steps, for the seasonal baseline

    @staticmethod
    def choose(data: Series, training: np.ndarray, options: Options) -> "Clock":
        """A feature needs two of its cycles in the `training` rows, or it would not be learned."""
        step, dates, features = step_of(data), data.dates, []
        if options.calendar and step and dates is not None:
            cycles = {"time of day": DAY, "day of week": 7 * DAY}
            span = len(training) * step.seconds
            features = [name for name, cycle in cycles.items() if step.seconds < cycle <= span / 2]
        season = options.period if isinstance(options.period, int) else None
        if options.period == "auto":
            some = training[:, :: -(-training.shape[1] // 64), 0]
            season = period_of_times(dates) or period_of_values(some)
        zone = None if dates is None or dates.tz is None else get_zone_name(dates.tz)
        return Clock(step, zone, features, season)

    @property
    def width(self) -> int:
        return sum(_WIDTHS[name] for name in self.features)

    def step_in(self, data: Series) -> Step | None:
        """The step of the data's times, which must be the model's."""
        expected, actual, times = self.step, step_of(data), data.times
        if expected is None or (expected.unit == "counts") != (data.dates is None):
            return actual
        if times is None or actual in (expected, None):
            return expected
        # A few rows can fit several steps: Monday to Friday are both days and business days.
        if (expected.range(times[:1], len(times)) == times).all():
            return expected
        # Format 1 stores a --freq such as BMS as its most frequent duration.
        if data.read_with.freq and find_uniform_step(times)[0] == expected:
            return actual
        raise ForecastError(f"the model takes a step of {expected}, but the data's is {actual}")

    def inputs(self, data: Series) -> np.ndarray:
        """[T, width], after checking that the data keeps this clock."""
        dates, _ = data.dates, self.step_in(data)
        if not self.features:
            return np.zeros((len(data.values), 0))
        if dates is None:
            raise ForecastError(
                f"the model reads the {' and the '.join(self.features)}, but the data has no "
                "times; pass --start and --freq"
            )
        if dates.tz is not None and self.zone:
            dates = dates.tz_convert(self.zone)
        elif dates.tz is not None or self.zone:
            raise ForecastError(
                f"the model's times had {self.zone or 'no zone'}, but the data's have "
                f"{dates.tz or 'no zone'}; write them in the same way"
            )
        return _calendar(dates, self.features)


def get_zone_name(zone: tzinfo) -> str:
    """Return a name for `zone` that `tz_convert` accepts, or "UTC" if it has none."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo, pytz
        return name
    if (offset := zone.utcoffset(None)) is not None:
        return str(timezone(offset))
    if path := getattr(zone, "_filename", None):  # dateutil
        return "dateutil/" + path.rpartition("zoneinfo/")[2]
    return "tzlocal()" if str(zone) == "tzlocal()" else "UTC"


def step_of(data: Series) -> Step | None:
    return None if data.times is None or len(data.times) < 2 else find_step(data.times)[0]


def _calendar(dates: pd.DatetimeIndex, features: list[str]) -> np.ndarray:
    day = np.asarray(dates.hour * 3600 + dates.minute * 60 + dates.second) / DAY
    weekday = np.asarray(dates.day_of_week)

    def circle(turns: np.ndarray) -> list[np.ndarray]:
        return [np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)]

    columns = {"time of day": circle(day), "day of week": [*circle(weekday / 7), weekday >= 5]}
    return np.stack([column for name in features for column in columns[name]], axis=1)
