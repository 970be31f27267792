from collections.abc import Sequence

from torch import Tensor

from ...kernels import Kernels
from ...kernels.attention import Fields
from .._fused_op import FusedOp, Options, Shapes, Tensors
from . import reference
from .attending import Attending


class GatAggregate(FusedOp):
    """Inputs: values [B, N, H, C], both scores [B, N, H], then those of `Attending`.

    Nothing is saved: the backward pass makes the weights again.
    """

    has_cuda_kernel = True

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        values, receiver_scores, sender_scores, *rest = inputs
        attending = Attending.unpack(rest, options)
        return [reference.gat_aggregate(values, receiver_scores, sender_scores, *attending)]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [tuple(inputs[0].shape)]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        fields = _fields(inputs)._replace(out=results[0])
        kernels.attend(Attending.unpack(inputs[3:], options).over(fields))

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        values, receiver, sender = (kernels.empty(*tensor.shape) for tensor in inputs[:3])
        fields = _fields(inputs)._replace(
            grad=grads[0], grad_values=values, grad_receiver=receiver, grad_sender=sender
        )
        kernels.attend(Attending.unpack(inputs[3:], options).over(fields))
        return [values, receiver, sender]


def _fields(inputs: Tensors) -> Fields:
    values = inputs[0] if inputs[0].stride(3) == 1 else inputs[0].contiguous()
    return Fields(values, inputs[1], inputs[2])
