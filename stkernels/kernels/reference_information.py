"""Neighbour counts by brute force, in plain PyTorch."""

import torch
from torch import Tensor

PAIRS_AT_ONCE = 1 << 22


def neighbour_counts(
    x: Tensor, y: Tensor, z: Tensor, times: Tensor, k: int, theiler: int
) -> Tensor:
    """n_xz, n_yz and n_z as [3, n, M], from x [n, M], y [n] and z [n, d]."""
    samples, candidates = x.shape
    # Never empty, so that the maximum over no conditions is 0.
    z = torch.cat([z, z.new_zeros(samples, 1)], dim=1)
    band, bands = max(1, PAIRS_AT_ONCE // (samples * max(candidates, z.shape[1]))), []
    for first in range(0, samples, band):
        rows = slice(first, first + band)
        is_close = (times[rows, None] - times).abs() <= theiler
        in_z = (z[rows, None] - z).abs().amax(dim=2).masked_fill(is_close, torch.inf)[..., None]
        in_yz = torch.maximum(in_z, (y[rows, None] - y).abs()[..., None])
        in_xz = torch.maximum(in_z, (x[rows, None] - x).abs())  # [band, n, M]
        radius = torch.maximum(in_xz, in_yz).topk(k, dim=1, largest=False).values[:, -1:]
        bands.append(torch.stack([(space < radius).sum(dim=1) for space in (in_xz, in_yz, in_z)]))
    return torch.cat(bands, dim=1)
