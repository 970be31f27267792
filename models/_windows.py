import math

from torch import Tensor


def as_windows(x: Tensor, shape: list[int]) -> Tensor:
    """Checks a model's input against [T, N, C], and gives it one batch axis."""
    if list(x.shape[-3:]) != shape:
        raise ValueError(f"x must have shape [..., {str(shape)[1:]}, not {list(x.shape)}")
    return x.reshape(math.prod(x.shape[:-3]), *shape)
