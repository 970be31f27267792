import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure

from benchmarks import foreign
from stkernels import accelerate
from stkernels.parity import TOLERANCE, relative_error

SMALL = foreign.Size(batch=3, nodes=11, steps=4, width=8, embed=3, degree=2)
FACTORIES = {
    f"stand-in {name}": create for name, create in foreign.STAND_INS.items()
} | foreign.REAL
every_family = pytest.mark.parametrize("family", FACTORIES)


def get_report(model):
    reports = []
    assert accelerate(model, report=reports.append) is model
    return reports[0]


def create_pair(layer):
    """Return the layer and a patched copy."""
    report = get_report(patched := copy.deepcopy(layer))
    assert (len(report.changed), report.left) == (1, []), report
    return layer, patched


def create_subclass(base, **members):
    return type(base.__name__, (base,), members)


def create_encoder():
    """Return an encoder and its arguments."""
    return foreign.STAND_INS["agcrn_encoder"](SMALL)


def create_graph_inputs():
    """Return x [6, 5] and an edge index."""
    return torch.randn(6, 5), torch.randint(6, (2, 9))


def compute_outputs_and_gradients(layer, *args, **kwargs):
    args = [
        a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a
        for a in args
    ]
    result = layer(*args, **kwargs)
    outputs = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.requires_grad]
    leaves = [t for t in (*args, *layer.parameters()) if getattr(t, "requires_grad", False)]
    loss = sum(output.float().sin().sum() for output in outputs)
    grads = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    return tree_structure(result), [tensor.detach() for tensor in (*outputs, *grads)]


def assert_parity(layer, patched, *args, tolerance=TOLERANCE, **kwargs):
    (expected_structure, expected_tensors), (actual_structure, actual_tensors) = (
        compute_outputs_and_gradients(model, *args, **kwargs) for model in (layer, patched)
    )
    assert actual_structure == expected_structure
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.dtype == expected.dtype
        is_rounding = tolerance and (actual - expected).abs().max() < 1e-6  # of a sum that cancels
        assert is_rounding or relative_error(actual.float(), expected.float()) <= tolerance
