"""Each unedited layer is patched, and gives the same results from the fused ops."""

import copy
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import foreign, stand_ins
from stkernels import accelerate
from stkernels.parity import relative_error

from .helpers import FACTORIES, SMALL, assert_parity, create_pair, create_subclass, every_family


@every_family
def test_results_and_gradients_come_from_one_op(backend, fused_calls, family):
    layer, args = FACTORIES[family](SMALL._replace(batch=2, nodes=3, steps=2))
    pair_on_device = (module.to(backend.device) for module in create_pair(layer))
    assert_parity(*pair_on_device, *(arg.to(backend.device) for arg in args))
    assert len(fused_calls) == 1


@every_family
def test_losses_agree_over_50_steps(fused_calls, family):
    layer, args = FACTORIES[family](SMALL)
    target, curves = torch.randn_like(tree_leaves(layer(*args))[0]), []
    for model in layer, copy.deepcopy(layer):
        curves.append((model, torch.optim.Adam(model.parameters(), 0.01), []))
    accelerate(curves[1][0], report=None)  # after its optimizer was created
    for model, optimizer, losses in curves:
        for _ in range(50):
            optimizer.zero_grad()
            (loss := (tree_leaves(model(*args))[0] - target).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
    assert curves[1][2] == pytest.approx(curves[0][2], rel=1e-3)
    assert curves[0][2][-1] < curves[0][2][0]
    assert len(fused_calls) == 50


@every_family
def test_autocast_is_fused(fused_calls, family):
    layer, args = FACTORIES[family](SMALL)
    layer, patched = create_pair(layer)
    with torch.autocast("cpu", torch.bfloat16):
        assert_parity(layer, patched, *args, tolerance=0.2)
    assert len(fused_calls) == 1


@every_family
def test_results_support_in_place_detach(fused_calls, family):
    layer, args = FACTORIES[family](SMALL)
    results = [leaf for leaf in tree_leaves(create_pair(layer)[1](*args)) if leaf is not None]
    assert not any(result.detach_().requires_grad for result in results)
    assert len(fused_calls) == 1


@pytest.mark.parametrize("order", [1, 3])
def test_chebyshev_orders_state_containers_and_keywords(fused_calls, order):
    layer, patched = create_pair(stand_ins.Encoder(2, 4, 3, order, 3))
    x, states, embeddings = torch.randn(2, 3, 5, 2), torch.randn(3, 2, 5, 4), torch.randn(5, 3)
    assert_parity(layer, patched, x, states, embeddings)
    assert_parity(layer, patched, x, tuple(states), embeddings)
    assert_parity(layer, patched, x, init_state=list(states), node_embeddings=embeddings)
    sequence, last = patched(x=x, init_state=states, node_embeddings=embeddings)
    (sequence.relu_().sum() + last[0].mul_(2).sum()).backward()
    assert fused_calls == ["agcrn_scan"] * 4


def test_encoder_with_indexed_loops_and_node_count_assertion(fused_calls):
    def forward(self, x, init_state, node_embeddings):
        if x.shape[2] != self.node_num or x.size(3) != 2:
            raise ValueError("unexpected shape")
        last_states = []
        for index in range(len(self.dcrnn_cells)):
            state, states = init_state[index], []
            for step in range(x.shape[1]):
                state = self.dcrnn_cells[index](x[:, step, :, :], state, node_embeddings)
                states.append(state)
            last_states.append(state)
            x = torch.stack(states, dim=1)
        return x, last_states

    cls = create_subclass(stand_ins.Encoder, forward=forward, node_num=5)
    layer, patched = create_pair(cls(2, 4, 2, 2, 3))
    x, states, embeddings = torch.randn(2, 30, 5, 2), torch.randn(2, 2, 5, 4), torch.randn(5, 3)
    assert_parity(layer, patched, x, states, embeddings / 2)
    with pytest.raises(ValueError, match="unexpected shape"):
        patched(x[:, :, :4], states[:, :, :4], embeddings[:4])
    assert fused_calls == ["agcrn_scan"]


@pytest.mark.parametrize("only_last", [False, True])
@pytest.mark.parametrize("concatenates", [False, True])
def test_tsl_encoder_options(fused_calls, concatenates, only_last):
    encoder = foreign.tsl().blocks.encoders.AGCRN(
        2, 3, 4, 5, 2, concatenates, only_last, bias=only_last
    )
    layer, patched = create_pair(encoder)
    assert_parity(layer, patched, torch.randn(2, 3, 5, 2))
    assert_parity(layer, patched, torch.randn(2, 3, 5, 2), list(torch.randn(2, 2, 5, 4)))
    assert set(fused_calls) == {"agcrn_scan"}


@pytest.mark.parametrize("batch_shape", [(), (2,), (2, 3)])
def test_tsl_attention_with_the_aten_calls_of_torch_scatter(fused_calls, monkeypatch, batch_shape):
    layer, functional = foreign.tsl().layers.GATConv(5, 6, 2), sys.modules["tsl.nn.functional"]
    scatter = functional.scatter

    def scatter_with_extension_calls(*args, **options):
        out = scatter(*args, **options)
        return out.masked_fill(out == torch.full_like(out, -torch.inf), 0)

    monkeypatch.setattr(functional, "scatter", scatter_with_extension_calls)
    assert_parity(*create_pair(layer), torch.randn(*batch_shape, 6, 5), torch.randint(6, (2, 9)))
    assert len(fused_calls) == 1


@pytest.mark.parametrize("edge_count", [0, 20])
@pytest.mark.parametrize(
    "options",
    [
        {"concat": False},
        {"add_self_loops": False, "bias": False},
        {"residual": True, "dropout": 0.6},
    ],
)
def test_pyg_options(fused_calls, options, edge_count):
    layer = foreign.pyg().GATConv(5, 3, heads=7, negative_slope=0.1, **options).eval()
    assert_parity(*create_pair(layer), torch.randn(9, 5), torch.randint(8, (2, edge_count)))
    assert len(fused_calls) == 1


def test_dense_pyg_ranks_masks_and_loops(fused_calls):
    layer, patched = create_pair(foreign.pyg().DenseGATConv(5, 3, heads=2))
    x, adjacency, mask = torch.randn(4, 6, 5), torch.eye(6).roll(1, 0), torch.rand(4, 6) > 0.3
    calls = [
        (x, adjacency.bool(), mask),
        (x, adjacency[None], mask[0]),
        (x, adjacency.expand(4, 6, 6), None, False),
        (x[:1], adjacency[None], mask[:1]),
        (x[0], adjacency, mask[0], False),
    ]
    for args in calls:
        assert_parity(layer, patched, *args)
    assert len(fused_calls) == len(calls)


def test_isolated_node_matches_its_family(cpp):
    x, adjacency = torch.randn(8, 60, 4), torch.eye(60).roll(1, 0)
    adjacency[2] = 0
    _, patched = create_pair(foreign.pyg().DenseGATConv(4, 2))
    assert patched(x, adjacency, add_loop=False).isnan().any(2)[0].nonzero().tolist() == [[2]]
    assert_parity(*create_pair(stand_ins.DenseAttention(4, 2)), x[0], adjacency)


def test_dropout_has_the_same_distribution(fused_calls):
    x, adjacency = torch.randn(60, 4), torch.eye(60) + torch.eye(60).roll(1, 0)
    with torch.no_grad():
        samples = [
            torch.stack([layer(x, adjacency) for _ in range(400)])
            for layer in create_pair(stand_ins.DenseAttention(4, 2, dropout=0.4, concat=False))
        ]
    assert relative_error(samples[1].mean(0), samples[0].mean(0)) < 0.1
    assert relative_error(samples[1].std(0), samples[0].std(0)) < 0.1
    assert len(fused_calls) == 400
