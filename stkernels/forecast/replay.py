"""Replays a training step as a CUDA graph."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from .errors import ForecastError

# Real steps, in which the kernels compile and check themselves and the optimiser makes its state.
EAGER_STEPS = 3


class Replayed:
    """A function of tensors on one GPU, with a graph for each size of batch.

    It must not read back to the host. Its result is valid until the next call.
    """

    def __init__(self, step: Callable[..., Tensor], device: torch.device) -> None:
        self.step, self.device = step, device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()  # the graphs never run at the same time
        self.calls: Counter[int] = Counter()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        size = len(inputs[0])
        self.calls[size] += 1
        with torch.cuda.device(self.device):
            if self.calls[size] == EAGER_STEPS + 1:
                self._capture(size, [tensor.clone() for tensor in inputs])
            if size not in self.graphs:
                return self._run_aside(inputs)
            graph, slots, result = self.graphs[size]
            for slot, tensor in zip(slots, inputs, strict=True):
                slot.copy_(tensor)
            graph.replay()
            return result

    def _run_aside(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """On the capture's stream, so that autograd and cuBLAS set themselves up for it."""
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            result = self.step(*inputs)
        current.wait_stream(self.stream)
        return result

    def _capture(self, size: int, slots: list[Tensor]) -> None:
        """Records the step, and runs none of it."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as the web page's, may go on using the GPU.
        try:
            with (
                torch.cuda.stream(self.stream),  # which a failed capture would not leave
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                result = self.step(*slots)
        except RuntimeError as error:
            raise ForecastError(
                f"the step cannot be a CUDA graph ({str(error).splitlines()[0]}); "
                "pass --no-cuda-graph"
            ) from error
        self.graphs[size] = graph, slots, result
