"""The interface between the drop-in and one family of third-party layers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ..errors import UnsupportedCall

Randn = Callable[..., Tensor]  # seeded standard normal samples of a shape


class ExampleSizes(NamedTuple):
    """The extents that may differ from call to call."""

    batch_size: int
    step_count: int
    node_count: int
    edge_count: int


class Example:
    """The arguments of one call of a layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def require(condition: Any) -> None:
    """Run the layer's own code for this call unless `condition` holds."""
    if not condition:
        raise UnsupportedCall


def has_weight(layer: Any, name: str) -> bool:
    """Test for a tensor without evaluating a parametrization, which may have side effects."""
    if not isinstance(layer, nn.Module):
        return False
    is_parametrized = name in getattr(layer, "parametrizations", ())
    return is_parametrized or isinstance(getattr(layer, name, None), Tensor)


class Adapter(ABC):
    name: ClassVar[str]
    # The operations, other than polynomials, that the layer's own code may use.
    nonlinear_operations: ClassVar[frozenset[str]]
    # Which of "dropout" and "negative_slope" `run` reads at each call, so that they may change.
    variable_settings: ClassVar[tuple[str, ...]] = ()
    # The names of weights whose first axis is the node axis.
    per_node_weights: ClassVar[tuple[str, ...]] = ()
    # Whether the layer runs once per time step, so that no weight may have a parametrization.
    is_recurrent: ClassVar[bool] = False
    # Whether torch.compile can trace `run`. If not, it compiles the layer's own code.
    supports_compile: ClassVar[bool] = True

    @abstractmethod
    def matches(self, layer: Any) -> bool:
        """Return whether `layer` has this family's structure."""

    @abstractmethod
    def create_examples(self, layer: Any, sizes: ExampleSizes, randn: Randn) -> list[Example]:
        """Return calls that cover every path of `run`, the most common one first.

        A call is fused only if its types, ranks and shapes fit a verified example. The layer is
        patched only if the first example is verified.
        """

    def find_excess_operation(
        self, call_counts: Counter[str], element_counts: Counter[str]
    ) -> str | None:
        """Return a nonlinear operation that the layer's own code uses more than the family does.

        An additional one can implement a threshold that the examples do not reach.
        """
        return next((name for name, count in call_counts.items() if count > 1), None)

    def is_slower_on_cpu(self, x: Tensor) -> bool:
        """Return whether to decline a CPU call by the size of its first argument `x`."""
        return False

    def is_slower_on_cuda(self, x: Tensor) -> bool:
        """Return whether to decline a CUDA call by the size of its first argument `x`."""
        return False

    # Takes the layer and then the arguments of its `forward`, whose names may differ. It raises
    # UnsupportedCall to decline a call. Any other exception reaches the caller.
    run: Callable[..., Any]
