import torch
from torch import Tensor

from ...kernels import Kernels
from ...kernels.information import UNIT, Information
from .._fused_op import FusedOp, Options, Shapes, Tensors
from . import reference


class ConditionalMutualInformation(FusedOp):
    """Inputs: x [B, n, M], y [B, n] and z [B, n, d], all finite. Options: k and theiler."""

    has_cuda_kernel = True

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        estimates = [
            reference.conditional_mutual_information(x, y, z, *options)
            for x, y, z in zip(*inputs, strict=True)
        ]
        return [torch.stack(estimates) if estimates else inputs[0][:, 0]]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [(inputs[0].shape[0], inputs[0].shape[2])]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        if not results[0].numel():
            return
        samples, (k, theiler) = inputs[0].shape[1], options
        constant = reference.constant_terms(samples, k, theiler, inputs[2].shape[2] > 0)
        for x, y, z, out in zip(*inputs, results[0], strict=True):
            problem = Information.prepare(x, y, z, k, theiler)
            kernels.information(problem)
            out.copy_(constant - problem.sums.double() / (UNIT * samples))
