import numpy as np
import torch
from torch import Tensor

from ...kernels.reference_information import neighbour_counts


def _digamma(counts: Tensor, most: int) -> Tensor:
    """ψ(count + 1), from the harmonic numbers, because ONNX has no ψ."""
    terms = 1 / torch.arange(1, most + 1, dtype=torch.float64, device=counts.device)
    return torch.cat([terms.new_zeros(1), terms.cumsum(dim=0)])[counts] - np.euler_gamma


def constant_terms(samples: int, k: int, theiler: int, is_conditional: bool) -> Tensor:
    """ψ(k) and, without conditions, the mean of ψ(n_z + 1), where every other sample counts."""
    own = _digamma(torch.tensor([k - 1], device="cpu"), k)[0]
    if is_conditional:
        return own
    times = torch.arange(samples, device="cpu")
    too_close = times.clamp(max=theiler) + times.flip(0).clamp(max=theiler)
    return own + _digamma(samples - 1 - too_close, samples).mean()


def conditional_mutual_information(x: Tensor, y: Tensor, z: Tensor, k: int, theiler: int) -> Tensor:
    """x [n, M], y [n] and z [n, d] give [M], in float64."""
    times = torch.arange(len(x), device=x.device)
    in_xz, in_yz, in_z = _digamma(neighbour_counts(x, y, z, times, k, theiler), len(x))
    terms = in_xz + in_yz - in_z if z.shape[1] else in_xz + in_yz
    return constant_terms(len(x), k, theiler, z.shape[1] > 0) - terms.mean(dim=0)
