"""One kernel a level runs its GRU and, while its steps are in cache, makes the next level.

The levels above x and every eighth state are saved, which is about as much memory as x takes.
"""

from collections.abc import Sequence

from torch import Tensor

from ...kernels import Kernels
from ...kernels.pyramid import Level, LevelWeights, checkpoint_count, next_steps
from .._fused_op import FusedOp, Options, Shapes, Tensors
from . import reference


def _grouped(inputs: Tensors) -> tuple[list[Tensors], list[Tensors]]:
    end = 1 + 4 * ((len(inputs) + 1) // 6)
    grus = [inputs[i : i + 4] for i in range(1, end, 4)]
    return grus, [inputs[i : i + 2] for i in range(end, len(inputs), 2)]


class PyramidGRU(FusedOp):
    """Inputs: x [S, T, C], four tensors for each GRU, then two for each convolution. The option is
    the stride. Saved: the levels above x, then each level's checkpoints."""

    def reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        return [reference.pyramid_gru(inputs[0], *_grouped(inputs), options[0])]

    def result_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        return [(inputs[0].shape[0], len(_grouped(inputs)[0]), inputs[2].shape[1])]

    def saved_shapes(self, inputs: Tensors, options: Options) -> Shapes:
        (sequences, steps, channels), hidden = inputs[0].shape, inputs[2].shape[1]
        lengths = [steps]
        for weight, _ in _grouped(inputs)[1]:
            lengths.append(next_steps(lengths[-1], weight.shape[2], options[0]))
        return [
            *((sequences, length, channels) for length in lengths[1:]),
            *((checkpoint_count(length), sequences, hidden) for length in lengths),
        ]

    def forward(
        self, kernels: Kernels, inputs: Tensors, options: Options, results: Tensors, saved: Tensors
    ) -> None:
        if not saved:
            shapes = self.saved_shapes(inputs, options)
            saved = [kernels.scratch(*shape) for shape in shapes[: len(shapes) // 2]]
        for level, last in zip(_levels(inputs, options, saved), results[0].unbind(1), strict=True):
            kernels.level_forward(level._replace(last=last))

    def backward(
        self,
        kernels: Kernels,
        inputs: Tensors,
        options: Options,
        saved: Tensors,
        grads: Tensors,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        grad_x = None
        grus: list[Tensor | None] = []
        convs: list[Tensor | None] = []
        for index, level in reversed(list(enumerate(_levels(inputs, options, saved)))):
            allocate = kernels.scratch if index else kernels.empty
            grad_next, grad_x = grad_x, allocate(*level.x.shape) if index or needed[0] else None
            sums = kernels.level_backward(
                level._replace(grad_last=grads[0][:, index], grad_next=grad_next, grad_x=grad_x)
            )
            grus[:0] = sums[:4]
            if sums.conv is not None:
                convs[:0] = sums.conv.mT, sums.conv_bias
        # Copies, because the results of a custom op may not share memory.
        return [grad_x, *(grad if grad is None else grad.clone() for grad in grus + convs)]


def _levels(inputs: Tensors, options: Options, saved: Tensors) -> list[Level]:
    grus, convs = _grouped(inputs)
    x = inputs[0] if inputs[0].stride(2) == 1 else inputs[0].contiguous()
    above = saved[: len(convs)]
    checkpoints: Sequence[Tensor | None] = [*saved[len(convs) :]] or [None] * len(grus)
    tap_major = [(weight.mT, bias) for weight, bias in convs]
    return [
        Level(own, LevelWeights(*(t.contiguous() for t in (*gru, *conv))), options[0], made, kept)
        for own, gru, conv, made, kept in zip(
            [x, *above], grus, [*tap_major, ()], [*above, None], checkpoints, strict=True
        )
    ]
