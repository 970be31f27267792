import numpy as np
import pytest
import torch

from benchmarks import rivals
from stkernels import nn
from stkernels.models import AGCRN
from stkernels.parity import TOLERANCE, relative_error


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_authors_outputs_and_gradients(backend, shared, order):
    with np.load(shared / f"vectors/agcrn_k{order}.npz") as file:
        vectors = {key: torch.tensor(file[key]) for key in file}
    nodes, input_dim, hidden, output_dim, *rest = vectors["config"].tolist()
    model = AGCRN(nodes, input_dim, output_dim, rest[0], hidden, *rest[1:]).to(backend.device)
    weights = {key[6:]: value for key, value in vectors.items() if key.startswith("param/")}
    model.load_state_dict(weights, strict=True)
    x = vectors["x"].float().to(backend.device).requires_grad_()
    y = model(x)
    y.backward(vectors["grad_y"].to(y))
    actual = {"y": y.detach(), "grad_x": x.grad}
    actual |= {f"grad/{key}": parameter.grad for key, parameter in model.named_parameters()}
    for key, value in actual.items():
        assert relative_error(value, vectors[key]) <= TOLERANCE, key


def test_keys_and_shapes_are_the_authors():
    model = AGCRN(7, input_dim=3, output_dim=2, horizon=4, hidden_dim=5, num_layers=1, embed_dim=6)
    assert {key: tuple(value.shape) for key, value in model.state_dict().items()} == {
        "node_embeddings": (7, 6),
        "encoder.dcrnn_cells.0.gate.weights_pool": (6, 2, 8, 10),
        "encoder.dcrnn_cells.0.gate.bias_pool": (6, 10),
        "encoder.dcrnn_cells.0.update.weights_pool": (6, 2, 8, 5),
        "encoder.dcrnn_cells.0.update.bias_pool": (6, 5),
        "end_conv.weight": (8, 1, 1, 5),
        "end_conv.bias": (8,),
    }
    assert model(torch.randn(2, 9, 7, 3)).shape == (2, 4, 7, 2)


@pytest.mark.parametrize("rival", [rivals.per_step, rivals.hoisted])
def test_the_rivals_compute_the_same_model(cpp, rival):
    model, x = AGCRN(9, input_dim=2, output_dim=2, hidden_dim=8), torch.randn(3, 5, 9, 2)
    ours, theirs = (
        [y.detach(), *torch.autograd.grad(y.square().sum(), model.parameters())]
        for y in (model(x), rival(model, x))
    )
    assert max(map(relative_error, ours, theirs)) <= TOLERANCE
    assert all(grad.isfinite().all() and grad.any() for grad in ours)


def test_encoder_cell_and_convolution_agree(cpp):
    encoder, embeddings = nn.AGCRNEncoder(2, 6, embed_dim=3, num_layers=2), torch.randn(5, 3)
    x, states = torch.randn(4, 1, 5, 2), list(torch.randn(2, 4, 5, 6))
    _, last_states = encoder(x, states, embeddings)
    step = x[:, 0]
    for cell, state, last in zip(encoder.dcrnn_cells, states, last_states, strict=True):
        reset, keep = cell.gate(torch.cat([step, state], -1), embeddings).sigmoid().chunk(2, -1)
        candidate = cell.update(torch.cat([step, reset * state], -1), embeddings).tanh()
        torch.testing.assert_close(keep * state + (1 - keep) * candidate, last)
        step = cell(step, state, embeddings)
        torch.testing.assert_close(step, last)


@pytest.mark.parametrize("size", ["horizon", "hidden_dim", "num_layers", "embed_dim", "cheb_k"])
def test_a_size_of_zero_is_named(size):
    with pytest.raises(ValueError, match=size):
        AGCRN(3, **{size: 0})


def test_xavier_gives_the_authors_initial_values():
    model = AGCRN(200, hidden_dim=32, horizon=200, xavier=True)
    for name, parameter in model.state_dict().items():
        low, high = 0, 1
        if parameter.dim() > 1:
            fan_sum = sum(parameter.shape[:2]) * parameter[0, 0].numel()
            low, high = -((6 / fan_sum) ** 0.5), (6 / fan_sum) ** 0.5
        uniform = (parameter - low) / (high - low)
        assert -1e-6 <= uniform.min() < 0.05, name
        assert 0.95 < uniform.max() <= 1 + 1e-6, name


def test_the_learned_graph_is_normalized_over_each_row():
    model = AGCRN(3, embed_dim=1)
    model.node_embeddings.data = torch.tensor([[1.0], [2.0], [-1.0]])
    scores = torch.tensor([[1.0, 2, 0], [2, 4, 0], [0, 0, 1]]).exp()
    torch.testing.assert_close(model.learned_graph(), scores / scores.sum(dim=1, keepdim=True))
