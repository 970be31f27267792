"""Whole models on a GPU, as users train them. `make gpu-check` runs these."""

import copy

import pytest
import torch

import stkernels
from benchmarks import foreign
from stkernels.graph import Graph
from stkernels.models import AGCRN
from stkernels.nn import GATConv, PyramidGRU
from stkernels.parity import relative_error

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("error:stkernels"),
]


class GatModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.graph = (
            GATConv(64, 16, 4),
            Graph.from_dense(torch.rand(307, 307) < 0.4).cuda(),
        )

    def forward(self, x):
        return self.conv(x, self.graph)


MODELS = {
    "agcrn": lambda: (AGCRN(307), torch.randn(64, 12, 307, 1)),
    "gat": lambda: (GatModel(), torch.randn(96, 307, 64)),
    "pyramid": lambda: (PyramidGRU(64, 64, 3), torch.randn(3648, 24, 64)),
}
each_model = pytest.mark.parametrize("name", MODELS)


def make_model(name):
    return tuple(part.cuda() for part in MODELS[name]())


def train_model(model, x, autocast_dtype=None, step_count=6):
    """Return the losses of a few steps, of which the later ones are replayed."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    scaler = torch.amp.GradScaler(init_scale=1024.0, enabled=autocast_dtype is torch.float16)
    for _ in range(step_count):
        with torch.autocast("cuda", autocast_dtype, enabled=autocast_dtype is not None):
            loss = (model(x).float() - 1).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return torch.stack(losses)


@each_model
@pytest.mark.parametrize(
    ("autocast_dtype", "tolerance"), [(None, 2e-5), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)]
)
def test_loss_curve_matches_float64(name, autocast_dtype, tolerance):
    model, x = make_model(name)
    expected = train_model(copy.deepcopy(model).double(), x.double())
    assert expected[-1] < 0.98 * expected[0]
    assert relative_error(train_model(model, x, autocast_dtype), expected) <= tolerance


@each_model
def test_resumed_training_is_bitwise_equal(name):
    model, x = make_model(name)
    train_model(model, x, step_count=3)
    resumed = copy.deepcopy(model)
    expected = train_model(model, x, step_count=3)
    stkernels.empty_cache()
    assert torch.equal(train_model(resumed, x, step_count=3), expected)


@each_model
@pytest.mark.parametrize("autocast_dtype", [None, torch.bfloat16])
def test_compiled_model_matches_eager(name, autocast_dtype):
    model, x = make_model(name)
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True)
    expected = train_model(model, x, autocast_dtype)
    error = relative_error(train_model(compiled, x, autocast_dtype), expected)
    assert error <= (1e-2 if autocast_dtype else 2e-5)


@pytest.mark.parametrize("family", ["agcrn_encoder", "agcrn_cell", "pyg_gat"])
def test_accelerated_layer_matches_unpatched(family):
    workload = foreign.workload(family, foreign.Size())
    for _ in range(4):
        assert (
            relative_error(*(forward().detach() for forward in workload.forwards.values())) <= 2e-5
        )
