"""Which of the data's series and channels a model reads, and which of them it forecasts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .errors import ForecastError, listed
from .options import Options
from .series import Series


@dataclass(frozen=True)
class Layout:
    shape: list[int]  # [N, C] of the training data
    series: list[int]  # the positions of those that the model reads
    channels: list[int]  # likewise, with the targets first
    names: list[str] | None  # of those that the model reads
    channel_names: list[str] | None
    targets: list[int]  # positions in `series`
    outputs: int  # the number of target channels
    shared_unit: bool

    @staticmethod
    def choose(data: Series, options: Options) -> "Layout":
        _, nodes, width = data.channels.shape
        target_series, target_channels = _find(options.target, data, "--target")
        dropped_series, dropped_channels = _find(options.drop, data, "--drop")
        if set(target_series) & set(dropped_series) or set(target_channels) & set(dropped_channels):
            raise ForecastError("--drop removes a --target")
        series = sorted(set(range(nodes)) - set(dropped_series))
        channels = sorted(set(range(width)) - set(dropped_channels))
        if not series or not channels:
            raise ForecastError("--drop leaves nothing to forecast")
        target_series = target_series or _omit_non_targets(series, data.names, data)
        target_channels = (
            target_channels or _omit_non_targets(channels, data.channel_names, data)[:1]
        )
        if options.targets_only:
            series, channels = sorted(target_series), target_channels
        channels = list(dict.fromkeys(target_channels + channels))
        places = {position: place for place, position in enumerate(series)}
        return Layout(
            [nodes, width],
            series,
            channels,
            data.names and [data.names[i] for i in series],
            data.channel_names and [data.channel_names[i] for i in channels],
            [places[position] for position in target_series],
            len(target_channels),
            data.shared_unit if options.shared_unit is None else options.shared_unit,
        )

    @property
    def series_labels(self) -> list[str]:
        return self.names or [str(position) for position in self.series]

    @property
    def channel_labels(self) -> list[str]:
        return self.channel_names or [f"channel {position}" for position in self.channels]

    @property
    def variables(self) -> list[str]:
        """A label for each series and channel that is forecast, in the order of [N, outputs]."""
        names, channels = self.series_labels, self.channel_labels[: self.outputs]
        suffixes = [f" {channel}" for channel in channels] if self.outputs > 1 else [""]
        return [names[target] + suffix for target in self.targets for suffix in suffixes]

    def positions(self, data: Series) -> list[int]:
        """Of the model's series in this data, by name where both sides have names."""
        return self._match(data, 0, self.series, self.names, data.names)

    def select(self, data: Series) -> np.ndarray:
        """A new [T, N, C] as the model reads it."""
        channels = self._match(data, 1, self.channels, self.channel_names, data.channel_names)
        columns = np.add.outer(np.array(self.positions(data)) * data.channels.shape[2], channels)
        return data.channels.reshape(len(data.values), -1).take(columns, axis=1)

    def select_targets(self, array: np.ndarray) -> np.ndarray:
        """[..., N, C] as the model reads it -> [..., targets, outputs]"""
        return array[..., : self.outputs].take(self.targets, axis=-2)

    def _match(
        self,
        data: Series,
        axis: int,
        positions: list[int],
        wanted: list[str] | None,
        found: list[str] | None,
    ) -> list[int]:
        if wanted and found:
            # A spreadsheet turns the id 007 into 7.
            places = {name.lstrip("0"): i for i, name in enumerate(found) if name.isdecimal()}
            places |= {name: i for i, name in enumerate(found)}
            keys = [n if n in places or not n.isdecimal() else n.lstrip("0") for n in wanted]
            for name, key in zip(wanted, keys, strict=True):
                if key not in places or (key != name and found[places[key]] in wanted):
                    raise ForecastError(f"the data has no column {name!r}, which the model needs")
            return [places[key] for key in keys]
        if wanted and axis == 0 and not data.shared_unit:
            raise ForecastError(
                f"the table has no header, but the model needs {wanted[0]!r} by name"
            )
        if data.channels.shape[1 + axis] != self.shape[axis]:
            raise ForecastError(
                "the model takes {} series of {} channels, but the data has {} of {}".format(
                    *self.shape, *data.channels.shape[1:]
                )
            )
        return positions


def _omit_non_targets(indices: list[int], names: list[str] | None, data: Series) -> list[int]:
    """Return `indices` without those of id and calendar columns, unless no other remains."""
    return [i for i in indices if not names or names[i] not in data.non_target_columns] or indices


def _find(labels: Sequence[str], data: Series, option: str) -> tuple[list[int], list[int]]:
    """Series and channels. A number is a position: of a channel, if the data has that axis."""
    _, nodes, width = data.channels.shape
    axis = int(data.values.ndim == 3)
    known = {name: (0, i) for i, name in enumerate(data.names or [])}
    known |= {name: (1, i) for i, name in enumerate(data.channel_names or [])}
    if not (data.names, data.channel_names)[axis]:
        known = {str(i): (axis, i) for i in range((nodes, width)[axis])} | known
    found: tuple[list[int], list[int]] = [], []
    for label in labels:
        for name in [label] if label in known else map(str.strip, label.split(",")):
            if name not in known:
                names = listed(list(map(repr, known)), 12)
                kind = ("column", "channel or series")[axis]
                raise ForecastError(f"{option}: there is no {kind} {name!r}, only {names}")
            found[known[name][0]].append(known[name][1])
    return list(dict.fromkeys(found[0])), list(dict.fromkeys(found[1]))
