"""Notes what a pass asks of a backend's kernels, without running any.

The pass gets meta tensors, which have no values, so what it asks can depend only on shapes and
strides. The operations of torch's own that it uses to move data become `Kernels.copy`.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from .base import Kernels
from .planes import count_spanned_elements

META = torch.device("meta")
# Torch's factories, and what each fills its tensor with.
_FILLS = {"zeros": 0.0, "ones": 1.0, "empty": None}

Program = Callable[[Sequence[Tensor]], None]  # of the buffers, from number 1


class Place(NamedTuple):
    """An address, as in csrc/cpu/program.h. Buffer 0 starts at address 0."""

    buffer: int
    offset: int
    move: int = 0


class Step(NamedTuple):
    kernel: str
    arguments: tuple[Any, ...]
    places: list[Place]


class Loop(NamedTuple):
    rounds: int
    steps: list[Step]


class Unrecordable(Exception):
    """The pass reads values, computes outside the kernels, or is too large to gain."""


class Recorder(Kernels):
    """Comes before a backend's class among the bases of its recorder."""

    most_steps: int
    most_bytes: int  # of temporary tensors; beyond that, Python's share of the time is slight
    line_bytes: int  # each of those starts at a multiple of this

    def __init__(self, real: Kernels) -> None:
        vars(self).update(vars(real))
        self.real: Any = real
        self.loops = [Loop(1, [])]
        self.buffers: dict[int, Tensor] = {}  # numbered from 1
        self.private: set[int] = set()  # those that are scratch
        self._numbers: dict[int, int] = {}  # by storage
        self._steps = 0

    @abstractmethod
    def compile(self, loops: Sequence[Loop]) -> Program:
        """Return a function that runs `loops` on the buffers of one replay."""

    def _new_buffer(self, tensor: Tensor) -> Tensor:
        number = len(self.buffers) + 1
        self.buffers[number], self._numbers[tensor.untyped_storage()._cdata] = tensor, number
        return tensor

    def stand_in(self, real: Tensor) -> Tensor:
        """Return a meta tensor with the same alignment, on which Triton specializes."""
        offset = real.data_ptr() % 16 // real.itemsize
        size = offset + count_spanned_elements(real.shape, real.stride())
        storage = torch.empty(size, dtype=real.dtype, device=META)
        return self._new_buffer(storage.as_strided(real.shape, real.stride(), offset))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self._new_buffer(torch.empty(shape, dtype=dtype, device=META))

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self.private.add(len(self.buffers) + 1)
        return self.empty(*shape, dtype=dtype)

    def note(self, step: Step, among: list[Step] | None = None) -> None:
        self._steps += 1
        if self._steps > self.most_steps:
            raise Unrecordable("too many steps")
        (self.loops[-1].steps if among is None else among).append(step)

    def place(self, tensor: Tensor | None) -> Place:
        if tensor is None or not tensor.numel():
            return Place(0, 0)
        if not (number := self._numbers.get(tensor.untyped_storage()._cdata)):
            raise Unrecordable("a tensor from outside the pass")
        buffer = self.buffers[number]
        start = int(buffer.storage_offset()) * buffer.itemsize
        return Place(number, int(tensor.storage_offset()) * tensor.itemsize - start)

    def information(self, problem: Any) -> NoReturn:
        raise Unrecordable("information")

    def filled(
        self, shape: Sequence[int], value: Tensor | float | None, dtype: torch.dtype
    ) -> Tensor:
        out = self.empty(*shape, dtype=dtype)
        return out if value is None else self.assign(out, value)

    def assign(self, to: Tensor, value: Tensor | float) -> Tensor:
        self.copy(to, *((value, 1.0) if isinstance(value, Tensor) else (None, value)))
        return to

    def joined(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        shape, sizes = list(parts[0].shape), [part.shape[axis] for part in parts]
        shape[axis] = sum(sizes)
        out = self.empty(*shape, dtype=parts[0].dtype)
        for to, part in zip(out.split_with_sizes(sizes, axis), parts, strict=True):
            self.assign(to, part)
        return out


class Translation(TorchDispatchMode):
    """Hands a recorder the ATen operations that make or move floats, and refuses others."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    # Torch's own forms also save and restore flags that all threads share.
    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *error: object) -> None:
        _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder, name = kwargs or {}, self.recorder, func.overloadpacket.__name__
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode leaves these whole, and one may be a view or a copy
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if name == "new_empty":  # of any dtype, since nothing is computed
            return recorder.empty(*args[1], dtype=kwargs.get("dtype") or args[0].dtype)
        types = [kwargs.get("dtype"), *(a.dtype for a in args if isinstance(a, Tensor))]
        if {*types} - {None, torch.float32, recorder.operand_dtype, recorder.plane_dtype}:
            raise Unrecordable(f"{name} of {types}")
        match name.split("_"), args:
            case ["new", "zeros" | "ones" as kind], [x, shape]:
                return recorder.filled(shape, _FILLS[kind], types[0] or x.dtype)
            case ["empty" | "zeros" as kind, "like"], [x]:
                return recorder.filled(x.shape, _FILLS[kind], types[0] or x.dtype)
            case ["clone"], [x]:  # contiguous, whatever torch would have chosen
                return recorder.filled(x.shape, x, x.dtype)
            case ["copy", ""], [to, x, *_]:
                return recorder.assign(to, x)
            case ["zero", ""], [to]:
                return recorder.assign(to, 0.0)
            case ["cat"], [parts, *axis]:
                return recorder.joined(parts, *axis)
            case ["stack"], [parts, axis]:
                return recorder.joined([part.unsqueeze(axis) for part in parts], axis)
            case ["", "unsafe", "view"], [x, shape]:
                return x.view(shape)
        raise Unrecordable(name)
