"""csrc/launcher and its bindings, against a stub CUDA driver."""

import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

from .conftest import require_triton

require_triton()
if torch.cuda.is_available():
    pytest.skip("test_replay.py runs the launcher on the real driver", allow_module_level=True)

CONTEXT, FUNCTION, STREAM = 0xC0, 0xF0, 0x50


class LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(c_int)),
        ("attribute_count", c_uint),
    ]


class StubDriver:
    def __init__(self):
        self.launches, self.contexts, self.result = [], [], 0
        self.parameter_count = 19  # of a contiguous copy, with Triton's two scratch pointers
        signature = POINTER(LaunchConfig), c_void_p, POINTER(POINTER(c_uint64)), c_void_p
        self.cuLaunchKernelEx = CFUNCTYPE(c_int, *signature)(self.record_launch)
        self.cuCtxPushCurrent_v2 = CFUNCTYPE(c_int, c_void_p)(
            lambda c: self.contexts.append(c) or 0
        )
        self.cuCtxPopCurrent_v2 = CFUNCTYPE(c_int, c_void_p)(lambda _: self.contexts.pop() and 0)
        self.cuGetErrorString = CFUNCTYPE(c_int, c_int, POINTER(c_char_p))(lambda *_: 0)

    def cuCtxGetCurrent(self, reference):
        reference._obj.value = CONTEXT

    def record_launch(self, config, function, parameters, extra):
        config = config.contents
        attributes = config.attributes
        self.launches.append(
            SimpleNamespace(
                target=(list(self.contexts), function, config.stream),
                shape=(list(config.grid), list(config.block)),
                attributes=[(attributes[0], attributes[2])] * config.attribute_count,
                parameters=[parameters[index][0] for index in range(self.parameter_count)],
            )
        )
        return self.result


@pytest.fixture
def driver(monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from stkernels.kernels.triton import native
    from stkernels.kernels.triton.launch import Launch

    def load_stub(launch, device):
        kernel = launch.compile(device)
        kernel.function = FUNCTION
        return kernel

    triton_driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    stub = StubDriver()
    monkeypatch.setattr(triton.runtime.driver, "_active", triton_driver)
    monkeypatch.setattr(Launch, "load", load_stub)
    monkeypatch.setattr(native, "load_driver_library", lambda: stub)
    return stub


def record_subtraction(destination, source):
    from stkernels.kernels import replay
    from stkernels.kernels.triton import TritonKernels

    def subtract_rows(kernels, tensors):
        for row in range(2):
            kernels.add(tensors[0][row], tensors[1][row], -0.5)
        return []

    kernels = TritonKernels(torch.device("cpu"))
    kernels.is_interpreted, kernels.stream = False, lambda: STREAM
    return replay.record(kernels, subtract_rows, [destination, source]).program


def test_replay_passes_current_addresses_and_bound_scalars(driver):
    program = record_subtraction(torch.empty(2, 4096), torch.empty(2, 4096))
    destination, source = torch.empty(2, 4096), torch.empty(2, 4096)
    program([destination, source])
    (scale_bits,) = struct.unpack("I", struct.pack("f", -0.5))
    assert len(driver.launches) == 2
    for row, launch in enumerate(driver.launches):
        assert launch.target == ([CONTEXT], FUNCTION, STREAM)
        assert launch.shape == ([2, 1, 1], [128, 1, 1])
        assert launch.attributes == [(6, 1)]  # programmatic dependent launch
        # A stride or size of 1 is a compile-time constant, unless it is not specialized.
        tensors = [destination[row].data_ptr(), *[0] * 5, source[row].data_ptr(), *[0] * 5]
        assert launch.parameters == [*tensors, 1, 1, 1, 4096, scale_bits, 0, 0]
    assert driver.contexts == []


def test_driver_error_raises_and_restores_context(driver):
    tensors = torch.empty(2, 4096), torch.empty(2, 4096)
    program, driver.result = record_subtraction(*tensors), 700
    with pytest.raises(RuntimeError, match="CUDA error 700"):
        program(tensors)
    assert (len(driver.launches), driver.contexts) == (1, [])


def test_self_test_detects_a_driver_that_runs_nothing(driver):
    from stkernels.kernels.triton.self_tests.launcher import ROUND_COUNT, check_launcher

    driver.parameter_count = 1
    with pytest.raises(ArithmeticError, match="wrong result"):
        check_launcher(torch.device("cpu"), STREAM)
    assert len(driver.launches) == ROUND_COUNT


def test_self_test_accepts_correct_launches(driver, monkeypatch):
    from stkernels.kernels.triton.launch import BufferPointer
    from stkernels.kernels.triton.self_tests import launcher

    def bind_to_interpreter(launches, device):
        def run(addresses, stream):
            memory = (ctypes.c_float * (2 * 256**2)).from_address(addresses[0])
            values = torch.frombuffer(memory, dtype=torch.float32)

            def make_view(pointer):
                return values.as_strided(pointer.shape, pointer.strides, pointer.byte_offset // 4)

            for launch in tree_map_only(BufferPointer, make_view, launches):
                launch.run(device)

        return SimpleNamespace(run=run)

    monkeypatch.setattr(launcher, "bind_launches", bind_to_interpreter)
    monkeypatch.setattr(launcher, "ROUND_COUNT", 2)
    assert launcher.check_launcher(torch.device("cpu"), STREAM) is None
