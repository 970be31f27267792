"""The primitives on a GPU, with csrc/cuda for attention over edge lists and for information."""

from functools import partial

from .. import _cuda
from .attention import Attention
from .information import Information
from .recorder import Recorder
from .reference import ReferenceKernels
from .triton import TritonKernels
from .triton.recorder import TritonRecorder
from .triton.self_tests.attention import check_attention, get_cuda_specialization
from .triton.self_tests.information import check_information
from .triton.validation import SelfTest


def _launch_attention(kernels: TritonKernels, problem: Attention) -> None:
    native = problem.native(_cuda)
    workspace = kernels.scratch(_cuda.attention_workspace(native))
    kernels.call(partial(_cuda.attend, native), [*problem.tensors(), workspace])


class CudaKernels(TritonKernels):
    def prefers_mask(self, problem: Attention) -> bool:
        # Only the default choice may fall back. Forced, the CUDA kernel serves masks too.
        return self.may_fall_back and super().prefers_mask(problem)

    def attend_lists(self, problem: Attention) -> bool:
        run = partial(_launch_attention, TritonKernels(self.device))
        self_test = partial(check_attention, problem, run, False, "tf32x3", self.device)
        if not self.validate_kernel(SelfTest(self_test, coverage=get_cuda_specialization(problem))):
            return False
        _launch_attention(self, problem.as_lists())
        return True

    def information(self, problem: Information) -> None:
        def run(problem: Information) -> None:
            native = problem.native(_cuda)
            workspace = self.scratch(_cuda.information_workspace(native))
            _cuda.information(native, workspace.data_ptr(), self.device.index or 0, self.stream())

        self_test = partial(check_information, problem, run)
        if self.validate_kernel(SelfTest(self_test, coverage=("information", problem.k))):
            run(problem)
        else:
            ReferenceKernels(self.device).information(problem)

    def recorder(self) -> Recorder:
        return CudaRecorder(self)


class CudaRecorder(TritonRecorder, CudaKernels):
    pass
