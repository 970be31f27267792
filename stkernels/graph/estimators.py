"""I(X; Y | Z) for many X, by nearest neighbours or for a Gaussian."""

import torch
from torch import Tensor

from .. import ops

ESTIMATORS = ("knn", "gaussian")


def require_estimator(estimator: str) -> None:
    if estimator not in ESTIMATORS:
        raise ValueError(f"estimator must be {' or '.join(ESTIMATORS)}, not {estimator!r}")


def residuals(values: Tensor, regressors: Tensor) -> Tensor:
    """What a constant and `regressors` [n, R] leave of `values` [n, M], by least squares."""
    centred = (regressors - regressors.mean(dim=0)).double()
    # By eigenvectors, since regressors may repeat each other.
    variances, directions = torch.linalg.eigh(centred.T @ centred)
    kept = variances > 1e-10 * variances.sum()
    basis = (centred @ (directions[:, kept] * variances[kept].rsqrt())).to(values.dtype)
    values = values - values.mean(dim=0)
    return values - basis @ (basis.T @ values)


def gaussian_information(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """−½ ln(1 − ρ²) of the partial correlation, for standardised x [n, M], y [n] and z [n, d]."""
    left = residuals(torch.cat([x, y[:, None]], dim=1).double(), z)
    # Of a series that z explains, only rounding is left.
    left /= left.norm(dim=0).clamp(min=1e-5 * len(left) ** 0.5)
    correlation = left[:, -1] @ left[:, :-1]
    return -0.5 * torch.log1p(-correlation.square().clamp(max=1 - 1e-15))


def estimate(x: Tensor, y: Tensor, z: Tensor, estimator: str, k: int, theiler: int) -> Tensor:
    """In float64."""
    if estimator == "gaussian":
        return gaussian_information(x, y, z)
    floats = (tensor.float() for tensor in (x, y, z))
    return ops.conditional_mutual_information(*floats, k=k, theiler=theiler).double()
