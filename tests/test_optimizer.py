import copy

import pytest
import torch

from stkernels.forecast.optimizer import Optimizer, orthogonalize
from stkernels.forecast.options import Options
from stkernels.models import AGCRN


@pytest.mark.parametrize("shape", [(3, 8, 20), (2, 130, 64)])
def test_muon_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = torch.randn(shape)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert 0.6 < values.min() < values.max() < 1.25
    expected = (left * values[:, None] @ right).float()
    torch.testing.assert_close(orthogonalize(matrices), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["muon", "adam"])
def test_weight_decay_shrinks_only_the_documented_parameters(name):
    model = AGCRN(3, hidden_dim=4, num_layers=1, xavier=True)
    before = copy.deepcopy(model.state_dict())
    optimizer = Optimizer(model, Options(optimizer=name, learning_rate=0.5), torch.device("cpu"))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for key, parameter in model.state_dict().items():
        is_decayed = key.endswith("weights_pool") if name == "muon" else parameter.dim() > 1
        torch.testing.assert_close(parameter, before[key] * (1 - 0.5 * 0.05 * is_decayed))
