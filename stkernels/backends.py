"""Which backend serves a call, and why."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec

import torch
from torch.autograd import forward_ad

from .kernels import Kernels, replay
from .kernels.planes import ONE_PLANE, TWO_PLANES, get_dot_precision

BACKENDS = ("reference", "cpp", "triton", "cuda")
# The default on a GPU: Triton, with the CUDA kernels where they were built, and with PyTorch
# replacing a kernel that fails its self-test.
_BEST_ON_GPU = "gpu"

# "0" keeps a GPU's GEMM operands in float32, and "1" uses planes even with TF32 off.
PLANES_SETTING = os.environ.get("STKERNELS_PLANES")

# A plain global, because torch.compile cannot trace a ContextVar.
_forced: str | None = None
# The open `use_backend` blocks of all threads, oldest first. They may exit in any order.
_open_blocks: dict[object, str] = {}
_open_blocks_lock = threading.Lock()


class _ThreadState(threading.local):
    uses_reference = False


_thread_state = _ThreadState()


def _load_failure(extension: str, remedy: str) -> str | None:
    try:
        import_module(extension, __package__)
    except ModuleNotFoundError:
        return f"its kernels were not built; install {remedy}, then reinstall stkernels"
    except ImportError as error:
        return f"its kernels do not load ({error}); reinstall stkernels on this machine"
    return None


_CPP_FAILURE = _load_failure("._cpu", "a C++17 compiler (GCC or Clang)")
if not _CPP_FAILURE:
    from .kernels.cpp import CppKernels
    from .kernels.cpp.memory import BLOCKS


def _triton_failure() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed; run `pip install triton`"
    # Read from the metadata, because importing Triton is slow. Nightly builds go by other names.
    for found in distributions(name="triton"):
        if tuple(map(int, found.version.split(".")[:2])) < (3, 5):
            return f"it needs Triton 3.5 or later, which comes with torch 2.9, not {found.version}"
    return None


_TRITON_FAILURE = _triton_failure()


@cache
def _cuda_failure(index: int) -> str | None:
    failure = _load_failure("._cuda", "the CUDA toolkit")
    return failure or import_module("._cuda", __package__).obstacle(index)


def obstacle(backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot take float32 tensors on `device`, or None when it can."""
    if backend == "cpp":
        return _CPP_FAILURE if device.type == "cpu" else f"it takes CPU tensors, not {device.type}"
    if backend == "triton":
        if _TRITON_FAILURE or device.type == "cpu":
            return _TRITON_FAILURE
    elif backend == "reference":
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU"
    if backend == "cuda":
        # Its ops take their matrix products from Triton.
        index = torch.cuda.current_device() if device.index is None else device.index
        return obstacle("triton", device) or _cuda_failure(index)
    if torch.cuda.get_device_properties(device).major < 8:
        return "it needs compute capability 8.0 or later"
    return None


def default_device() -> torch.device:
    """The GPU when there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Makes every op in this process run on one backend, or raise if it cannot.

    `name` is "reference", "cpp", "triton" or "cuda". "triton" runs CPU tensors in Triton's
    interpreter. A backward pass always runs on the backend of its forward pass.
    """
    global _forced
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {', '.join(BACKENDS)}, not {name!r}")
    if reason := obstacle(name, default_device() if name == "cuda" else torch.device("cpu")):
        raise RuntimeError(f"the {name} backend cannot run: {reason}")
    token = object()
    with _open_blocks_lock:
        _open_blocks[token] = _forced = name
    try:
        yield
    finally:
        with _open_blocks_lock:
            del _open_blocks[token]
            _forced = next(reversed(_open_blocks.values()), None)


@contextmanager
def use_reference_in_thread() -> Iterator[None]:
    """Run the calling thread's eager ops on the reference. This overrides `use_backend`."""
    previous, _thread_state.uses_reference = _thread_state.uses_reference, True
    try:
        yield
    finally:
        _thread_state.uses_reference = previous


def _thread_uses_reference() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _thread_state.uses_reference


def is_forced() -> bool:
    return _forced is not None


def explain(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """The backend that serves such tensors when none is forced, and the reason."""
    if dtype == torch.float64:
        return "reference", "the kernels compute in float32"
    if device.type not in ("cpu", "cuda"):
        return "reference", f"there are no kernels for {device.type}"
    backend = "cpp" if device.type == "cpu" else "triton"
    if reason := obstacle(backend, device):
        return "reference", f"the {backend} backend cannot run: {reason}"
    return backend, f"the fastest kernels for {device.type} tensors"


def is_exporting() -> bool:
    # Some versions of torch.compile trace torch.compiler.is_exporting() as True. Torch 2.6 has
    # only the second flag, and there only an export sets it. On later versions, code that read it
    # would be compiled again at every call.
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler._is_compiling_flag


def is_observed() -> bool:
    """Whether a compiler, a tracer, a transform or a dispatch mode must see every operation."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def can_read_back(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the tensor's values now."""
    is_capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or tensor.is_meta or is_exporting())


def is_usual_on_cpu(x: torch.Tensor) -> bool:
    """Whether `choose` would give "cpp" for float32, and autocast is off."""
    return (
        x.is_cpu
        and x.dtype is torch.float32
        and not (_forced or _CPP_FAILURE or forward_ad._current_level >= 0 or is_observed())
        and not (torch.is_autocast_enabled("cpu") or _thread_state.uses_reference)
    )


def choose(op: str, device: torch.device, dtype: torch.dtype, has_cuda_kernel: bool = False) -> str:
    """The backend for one call."""
    if is_exporting() or torch.jit.is_tracing() or _thread_uses_reference():
        return "reference"
    # A custom op would drop forward-mode tangents in silence, and torch.func cannot enter one.
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        if _forced not in (None, "reference"):
            raise RuntimeError(f"{op}: forward-mode and torch.func run only on the reference")
        return "reference"
    if _forced is None:
        backend, reason = explain(device, dtype)
        expected = dtype == torch.float64 or device.type not in ("cpu", "cuda")
        if backend == "reference" and not expected and not torch.compiler.is_compiling():
            warnings.warn(f"stkernels runs as plain PyTorch, because {reason}", stacklevel=1)
        return _BEST_ON_GPU if backend == "triton" else backend
    if _forced == "cuda" and not has_cuda_kernel:
        refusal: str | None = "this op has no CUDA C++ kernel; Triton serves it on a GPU"
    elif _forced != "reference" and dtype == torch.float64:
        refusal = "float64 runs only on the reference"
    elif _forced == "cuda" and torch.compiler.is_compiling():
        refusal = obstacle("triton", device)  # use_backend has asked the extension, which is opaque
    else:
        refusal = obstacle(_forced, device)
    if refusal:
        raise RuntimeError(f"{op} cannot run on the {_forced} backend: {refusal}")
    return _forced


def for_result(backend: str, dtype: torch.dtype) -> str:
    """A result of 16 bits lets a backend round the operands of its products, as autocast does."""
    return backend + {torch.bfloat16: "+bf16", torch.float16: "+fp16"}.get(dtype, "")


def load_kernels(backend: str, device: torch.device) -> Kernels:
    """The primitives of a backend from `choose` or `for_result`. Triton loads on first use."""
    plane_dtype = get_plane_dtype(backend)
    backend, _, result = backend.partition("+")
    if backend == "cpp":
        return CppKernels(device, is_bf16=result == "bf16")
    may_fall_back = backend == _BEST_ON_GPU
    if backend == "cuda" or (may_fall_back and not obstacle("cuda", device)):
        from .kernels.cuda import CudaKernels

        return CudaKernels(device, may_fall_back, bool(result), plane_dtype)
    from .kernels.triton import TritonKernels

    return TritonKernels(device, may_fall_back, bool(result), plane_dtype)


def uses_one_plane(backend: str) -> bool:
    return backend.endswith("+bf16") and not backend.startswith("cpp") and PLANES_SETTING != "0"


def get_plane_dtype(backend: str) -> torch.dtype:
    """Return `Kernels.plane_dtype` of `backend`, without importing Triton.

    Two planes have about 15 times float32's error, which is PyTorch's matmul precision "high".
    """
    if backend.startswith("cpp") or PLANES_SETTING == "0":
        return torch.float32
    if uses_one_plane(backend):
        return ONE_PLANE
    allows_rounding = backend.endswith("+fp16") or get_dot_precision() == "tf32"
    return TWO_PLANES if allows_rounding or PLANES_SETTING == "1" else torch.float32


def get_operand_dtype(backend: str) -> torch.dtype:
    """Return `Kernels.operand_dtype` of `backend`, without importing Triton."""
    if backend.startswith("cpp"):
        return load_kernels(backend, torch.device("cpu")).operand_dtype
    return ONE_PLANE if uses_one_plane(backend) else torch.float32


def run_pass(
    backend: str,
    function: Callable[..., Sequence[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    *settings: Hashable,
) -> Sequence[torch.Tensor]:
    """`function(kernels, tensors, *settings)`. A call that recurs is replayed."""
    return replay.run(load_kernels(backend, tensors[0].device), function, tensors, *settings)


def empty_cache() -> None:
    """Frees the recordings of passes, and the buffers that the CPU kernels keep between calls."""
    replay.forget()
    if not _CPP_FAILURE:
        BLOCKS.clear()
