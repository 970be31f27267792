"""The graph of series that move together."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .graph import Graph, as_tensor
from .outages import count_outages

BAND_PAIRS = 1 << 22  # correlations held at once


def correlation_graph(
    series: Any, threshold: float = 0.6, *, min_overlap: int = 20, mask_outages: bool = True
) -> Graph:
    """Joins, both ways, the series whose absolute Pearson correlation exceeds `threshold`.

    series: [T, N], with NaN for a missing reading. A pair is judged on the steps where both are
    present. It has no edge if one is constant there, or if gaps leave fewer than `min_overlap`
    such steps. An edge weighs the absolute correlation, and there are no self loops.

    With `mask_outages`, zeros count as missing in a series that drops abruptly into runs of them.
    """
    values = as_tensor(series).double()
    if values.dim() != 2 or len(values) < 3 or values.shape[1] < 1:
        raise ValueError(f"series must be [T, N] with at least 3 steps, not {list(values.shape)}")
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, not {threshold}")
    if values.isinf().any():
        raise ValueError("series holds an infinite value; use NaN for a missing reading")
    if mask_outages:
        outage_counts = np.apply_along_axis(count_outages, 0, values.detach().cpu().numpy())
        has_outage = torch.tensor(outage_counts > 0, device=values.device)
        values = values.masked_fill(has_outage & (values == 0), torch.nan)
    steps, nodes = values.shape
    present = ~values.isnan()
    # A median is one of the readings, so a constant series becomes exactly 0.
    centred = (values - values.nanmedian(dim=0).values).where(present, 0)
    centred /= centred.abs().amax(dim=0).clamp(min=1e-300)
    counted = None if present.all() else present.double()

    edges, weights = [], []
    for band in torch.arange(nodes, device=values.device).split(max(1, BAND_PAIRS // nodes)):
        # Each pair is computed once, so that rounding cannot leave an edge with one direction.
        first = int(band[0])
        rest = None if counted is None else counted[:, first:]
        strength = _correlations(centred[:, first:], rest, len(band), min(min_overlap, steps))
        pairs = (strength > threshold).triu(1).nonzero().T
        edges += [pairs + first, pairs.flip(0) + first]
        weights += [strength[pairs[0], pairs[1]]] * 2
    return Graph(torch.cat(edges, dim=1), nodes, torch.cat(weights))


def _correlations(x: Tensor, present: Tensor | None, rows: int, min_overlap: int) -> Tensor:
    """Absolute correlations of the first `rows` series with all. A missing reading is 0 in `x`."""

    def pair_sums(terms: Tensor) -> tuple[Tensor, Tensor]:
        """For each pair, the sums of its two series' terms over the steps that both have."""
        if present is None:
            totals = terms.sum(dim=0)
            return totals[:rows, None], totals
        return terms[:, :rows].T @ present, present[:, :rows].T @ terms

    count = x.new_tensor(len(x)) if present is None else present[:, :rows].T @ present
    (left, right), (left_squares, right_squares) = pair_sums(x), pair_sums(x * x)
    left_spread, right_spread = left_squares - left**2 / count, right_squares - right**2 / count
    varies = (left_spread > 1e-11 * left_squares) & (right_spread > 1e-11 * right_squares)
    covariance = x[:, :rows].T @ x - left * right / count
    correlation = covariance / (left_spread.sqrt() * right_spread.sqrt())
    return correlation.abs().clamp(max=1).where(varies & (count >= min_overlap), 0)
