"""One pass of graph attention, as a backend gets it."""

from typing import Any, NamedTuple

from torch import Tensor

from .attention_dropout import Dropout
from .topology import Topology


class Fields(NamedTuple):
    """Each is [graphs, N, heads] or, with adjacent channels, [graphs, N, heads, C].

    A forward pass fills `out`. A backward pass has none, and fills the last three from `grad`.
    """

    values: Tensor
    receiver_scores: Tensor
    sender_scores: Tensor
    out: Tensor | None = None
    bias: Tensor | None = None  # the same for all graphs and nodes
    grad: Tensor | None = None
    grad_values: Tensor | None = None
    grad_receiver: Tensor | None = None
    grad_sender: Tensor | None = None


class Attention(NamedTuple):
    topology: Topology
    slope: float
    dropout: Dropout
    fields: Fields

    def as_lists(self) -> "Attention":
        return self._replace(topology=self.topology.as_lists(both_ways=self.fields.out is None))

    def native(self, extension: Any) -> Any:
        """As csrc/attention/problem.h, without the addresses."""
        _, spans, _, mask = self.topology
        count = len(mask) if mask is not None else spans.shape[1]  # type: ignore[union-attr]
        return extension.Attention(
            (*self.fields.values.shape, count),
            self.fields.out is None,
            [(0, 0, 0) if field is None else field.stride()[:3] for field in self.fields],
            self.slope,
            self.dropout.drop_below,
            self.dropout.keep_scale,
        )

    def tensors(self) -> list[Tensor | None]:
        """Those whose addresses a native kernel takes, in the order of csrc/attention/binding.h."""
        _, spans, neighbours, mask = self.topology
        lists: list[Tensor | None] = [None] * 4
        if mask is None and spans is not None and neighbours is not None:
            lists = [part[way] for way in (0, -1) for part in (spans, neighbours)]
        return [mask, *lists, self.dropout.seed, *self.fields]
