"""Nearest-neighbour information for many candidates, as a backend gets it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_NEIGHBOURS = 256
MAX_SAMPLES = 1_000_000  # the time is quadratic in them
UNIT = 2**32  # of the fixed point in which terms are summed, so that their order does not matter


class Information(NamedTuple):
    """A backend adds ψ(n_xz + 1) + ψ(n_yz + 1) − ψ(n_z + 1) of every sample to `sums`.

    Without conditions it leaves out the last term. All values are finite.
    """

    x: Tensor  # [n, M rounded up to 16]
    yz: Tensor  # [1 + d, n rounded up to 16]
    times: Tensor  # [n rounded up to 16], int32
    digamma: Tensor  # [n], int64: ψ(count + 1) · UNIT
    sums: Tensor  # [M], int64
    k: int
    theiler: int
    # For a CPU and a single condition: x transposed [M, n], and the inverse of `times`.
    line: tuple[Tensor, ...] = ()

    @staticmethod
    def prepare(x: Tensor, y: Tensor, z: Tensor, k: int, theiler: int) -> "Information":
        """x: [n, M]; y: [n]; z: [n, d]."""
        samples, candidates = x.shape
        yz = torch.cat([y[None], z.T])
        # Sorted along one axis, samples that follow each other read the same neighbours' rows.
        order = yz[min(1, z.shape[1])].argsort(stable=True)
        counts = torch.arange(1, samples + 1, dtype=torch.float64, device=x.device)
        # Spare lanes repeat a candidate, so that they lengthen no walk.
        lanes = torch.cat([x, x[:, -1:].expand(-1, -candidates % 16)], dim=1)
        return Information(
            lanes.index_select(0, order).contiguous(),
            pad(yz[:, order], (0, -samples % 16)).contiguous(),
            pad(order.int(), (0, -samples % 16)),
            (counts.digamma() * UNIT).round().long(),
            torch.zeros(candidates, dtype=torch.int64, device=x.device),
            k,
            theiler,
        )

    def with_line(self) -> "Information":
        columns = self.x[:, : len(self.sums)].T.contiguous()
        return self._replace(line=(columns, self.times[: len(self.x)].argsort().int()))

    def native(self, extension: Any) -> Any:
        """As csrc/information/problem.h, which holds only addresses: `self` must outlive it."""
        sizes = len(self.x), len(self.sums), len(self.yz) - 1, self.k, self.theiler, self.x.shape[1]
        line = [tensor.data_ptr() for tensor in self.line] or [0, 0]
        return extension.Information(sizes, [tensor.data_ptr() for tensor in self[:5]] + line)
