"""What a backend supplies. Tensors are on its device, and float32 unless it allows halves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .attention import Attention
from .epilogues import Epilogue, Store
from .information import Information
from .layout import Contraction, plan
from .pyramid import Level, LevelWeights

if TYPE_CHECKING:
    from .recorder import Recorder


def addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    """For native code, where an absent tensor is a null pointer."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class Kernels(ABC):
    # How many may wait in a cache for the next kernel. A GPU would rather have fewer launches.
    cached_floats = 1 << 62
    # A product over operands of fewer floats is worth putting off, to make several in one launch.
    short_floats = 0
    # Whether `contract` parallelizes a long sum that has a small result.
    has_split_k = False
    # Padding an operand's adjacent axis to a multiple of this makes `contract` faster.
    size_multiple = 1
    # A type that `contract` also takes for all left or all right operands, and for a stored result.
    operand_dtype = torch.float32
    # The format (kernels/planes.py) of intermediates that `contract` will read as operands. Only
    # `contract`, `copy` and `adjacency` may write one, apart from a fill with zeros.
    plane_dtype = torch.float32
    # Set by kernels/replay.py during an uncached pass: runs that pass again on a recorder.
    trace_pass: "Callable[[], Recorder] | None" = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Like `empty`, for memory that the caller of the op never sees."""
        return self.empty(*shape, dtype=dtype)

    def fills_tiles(self, rows: int, width: int) -> bool:
        """Whether `contract` runs well on columns that lie in separate runs of this width."""
        return width % 32 == 0 or width >= 48

    def contract(
        self,
        equation: str,
        terms: Sequence[tuple[Tensor, Tensor]],
        into: Tensor | Epilogue,
        *,
        scale: float = 1.0,
        addend: Tensor | None = None,
        addend_scale: float = 1.0,
        is_lhs_padded: bool = False,
    ) -> None:
        """Hands `scale · Σ einsum(equation, left, right) + addend_scale · addend` to `into`.

        There are one or two terms, which may differ in the sizes of the axes that they sum over.
        The addend and the epilogue's tensors broadcast to the result, may be the same memory as
        each other, and are contiguous along its last axis. The terms can have any strides.
        If `is_lhs_padded`, the rows of the left operand's storage are zero-padded to whole groups.
        """
        epilogue = Store(into) if isinstance(into, Tensor) else into
        tensors = [tensor for term in terms for tensor in term]
        if addend is not None:
            tensors.append(addend)
        tensors += epilogue
        geometry = tuple([(tensor.shape, tensor.stride()) for tensor in tensors])
        if layout := plan(equation, len(terms), geometry):
            options = addend is not None, scale, addend_scale, is_lhs_padded
            self.run(Contraction(layout, tensors, type(epilogue), *options))

    def add(self, total: Tensor, x: Tensor, scale: float = 1.0, *, to_zero: bool = False) -> None:
        """total += scale · x or, `to_zero`, total = x."""
        self.copy(total, x, scale, accumulate=not to_zero)

    @abstractmethod
    def copy(self, to: Tensor, x: Tensor | None, scale: float, accumulate: bool = False) -> None:
        """to = x or, to `accumulate`, to += scale · x. Without x, to = scale."""

    def replay_conditions(self, tensors: Sequence[Tensor]) -> Hashable:
        """All but shapes and strides that a pass on `tensors` depends on. None bars a replay."""
        return None

    def can_record(self) -> bool:
        return True

    def recorder(self) -> "Recorder":
        raise NotImplementedError

    def repeat(self, step: Callable[[int], None], times: range) -> None:
        """Calls `step` at each time. A backend may instead run what a few of the calls ask for.

        So a step must only call `contract` and `add`, with the same shapes each time, on tensors
        whose addresses are linear in the time.
        """
        for time in times:
            step(time)

    def sum(self, equation: str, x: Tensor) -> Tensor:
        """As in "bnf->nf": sums over one or two axes, and keeps the result's first as the group.

        It is a product with ones, because torch.sum splits its work by the number of threads.
        """
        axes, result = equation.split("->")
        summed = "".join(axis for axis in axes if axis not in result)
        sizes = dict(zip(axes, x.shape, strict=True))
        ones = x.new_ones([sizes[axis] for axis in summed], dtype=torch.float32).expand(
            sizes[result[0]], *[-1] * len(summed)
        )
        out = self.empty(*(sizes[axis] for axis in result))
        self.contract(f"{result[0]}{summed},{equation}", [(ones, x)], out)
        return out

    def attend(self, problem: Attention) -> None:
        """Runs a forward or a backward pass of graph attention."""
        fields = problem.fields
        if fields.values.numel():
            self.run_attention(problem)
        elif fields.grad_receiver is not None and fields.grad_sender is not None:
            fields.grad_receiver.zero_()
            fields.grad_sender.zero_()

    def level_forward(self, level: Level) -> None:
        if len(level.x):
            self.run_level(level)

    def level_backward(self, level: Level) -> LevelWeights:
        """Returns the weights' gradients, which share their memory."""
        size = level.weight_count
        partials = self.run_level(level) if len(level.x) else level.x.new_empty(0, size)
        assert partials is not None
        total = self.empty(size)
        self.contract("p,pw->w", [(total.new_ones(len(partials)), partials)], total)
        return level.split_grads(total)

    @abstractmethod
    def run_level(self, level: Level) -> Tensor | None:
        """Carries out a pass over at least one sequence.

        A backward pass returns the weights' gradients as partial sums [parts, all their elements].
        """

    @abstractmethod
    def information(self, problem: Information) -> None:
        """Fills the problem's sums, for at least one candidate."""

    @abstractmethod
    def run_attention(self, problem: Attention) -> None:
        """Carries out a pass whose values are not empty, on the form of its graph that is best."""

    @abstractmethod
    def run(self, problem: Contraction) -> None:
        """Carries out a contraction whose result is not empty."""

    @abstractmethod
    def adjacency(
        self, receivers: Tensor, senders: Tensor, grad: Tensor | None, out: Tensor
    ) -> None:
        """Writes softmax(ReLU(receivers @ senders)) or, given its `grad`, the scores' gradient.

        receivers: [rows, D]; senders: [D, N]; grad and out: [rows, N]. All are contiguous.
        If `out` is planes, it has further columns up to a whole group, which get zeros.
        """
