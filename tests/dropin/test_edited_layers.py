"""Edited layers that agree with their family on a small graph, and so must not be patched."""

import functools
import math
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout

from benchmarks import foreign, stand_ins
from benchmarks.stand_ins import Cell, Convolution, DenseAttention, Encoder, TslAttention

from .helpers import create_encoder, create_subclass, get_report

SIZE = "depends on the input size"
DROPOUT = "dropout is not the usual one"
OPTIONS, LOG, CALL_COUNT = {"tau": 1.0}, [], 0


def assert_not_patched(layer, reason):
    cls, report = type(layer), get_report(layer)
    assert type(layer) is cls
    assert reason in report.left[0].reason


def get_scores(embeddings):
    return (embeddings @ embeddings.T).relu()


def create_convolution(edit):
    """`edit(layer, adjacency)` returns the adjacency matrix that is used."""
    cls = create_subclass(
        Convolution, adjacency=lambda self, e: edit(self, get_scores(e).softmax(1))
    )
    layer = cls(4, 4, 2, 3)
    layer.args, layer.options, layer.scales = SimpleNamespace(tau=1.0), {"tau": 1.0}, [1.0]
    layer.log, layer.nested, layer.call_count, layer.latest = [], (1, [1.0]), 0, None
    layer.register_buffer("is_sparse", torch.tensor(False))
    layer.register_buffer("step", torch.tensor(0))
    layer.register_buffer("warmup", torch.tensor(0.0))
    layer.norm, layer.num_nodes = nn.Identity(), 50
    return layer


def keep_top_k(a):
    return a * (a >= a.topk(min(20, len(a))).values[:, -1:])


def select_by_size(_, a):
    return [a, a.T][len(a) > 20]


def halve_until_small(_, a):
    size = len(a)
    while size > 64:
        a, size = a / 2, size // 2
    return a


def catch_shape_error(_, a):
    try:
        return a + torch.zeros(len(a), len(a))
    except RuntimeError:
        return a.T


SIZE_EDITS = {
    "top-k above a size": (lambda _, a: keep_top_k(a) if len(a) > 20 else a, SIZE),
    "unconditional top-k": (lambda _, a: keep_top_k(a), "uses topk"),
    "shape": (lambda _, a: a.T if a.shape[0] == 307 else a, SIZE),
    "size()": (lambda _, a: a.T if a.size(1) >= 100 else a, SIZE),
    "numel()": (lambda _, a: a.T if a.numel() > 1e4 else a, SIZE),
    "below a size": (lambda _, a: a.T if len(a) < 3 else a, SIZE),
    "parity": (lambda _, a: a if len(a) % 2 else a.T, SIZE),
    "shape tuple": (lambda _, a: a.T if a.shape == (170, 170) else a, SIZE),
    "membership": (lambda _, a: a.T if len(a) in (170, 307) else a, SIZE),
    "node count attribute": (lambda m, a: a.T if m.num_nodes > 20 else a, SIZE),
    "floor division": (lambda _, a: a * (1 + len(a) // 100), SIZE),
    "maximum": (lambda _, a: a * 20 / max(20, len(a)), SIZE),
    "math": (lambda _, a: a / math.ceil(len(a) / 64), SIZE),
    "comparison as a number": (lambda _, a: a * (len(a) < 20), SIZE),
    "comparison as an index": (select_by_size, SIZE),
    "clamped slice": (lambda _, a: torch.cat([a[:100], 0 * a[100:]]), SIZE),
    "first block": (lambda _, a: torch.cat([b.detach() for b in a.split(64)[1:]] or [a]), SIZE),
    "stepped range": (lambda _, a: a * len(range(0, len(a), 64)), SIZE),
    "stepped arange": (lambda _, a: sum(a for _ in torch.arange(0, len(a), 64)), "uses arange"),
    "while loop": (halve_until_small, SIZE),
    "squeeze": (lambda _, a: a[None].squeeze(), SIZE),
    "exception handler": (catch_shape_error, "try or with"),
}
VALUE_EDITS = {
    "clamp": (lambda _, a: a.clamp(max=1e3), "uses clamp"),
    "clamp by ReLU": (lambda _, a: a - (a - 2).relu(), "relu or softmax more often"),
    "branch on a value": (lambda _, a: a if a.sum() else a.T, "values of a tensor"),
    "item": (lambda _, a: a if a.sum().item() < 100 else a.T, "uses item"),
    "nan_to_num": (lambda _, a: a.nan_to_num(), "uses nan_to_num"),
    "transpose": (lambda _, a: a.T, "differ"),
    "scale": (lambda _, a: 1.01 * a, "differ"),
    "detach": (lambda _, a: a.detach(), "differ"),
    "dropout": (lambda m, a: dropout(a, 0.1, m.training), DROPOUT),
    "random": (lambda _, a: a * (random.random() < 2), "calls random"),
    "error": (lambda _, a: a.view(1, 2, 3), "a verification call failed (RuntimeError"),
}


def read_mutable_default(_, a, options={"tau": 1.0}):  # noqa: B006
    return a / options["tau"]


def import_setting(_, a):
    import os

    return a * float(os.environ.get("TAU", 1))


STATE_EDITS = {
    "namespace": (lambda m, a: a / m.args.tau, "Convolution.args, a mutable SimpleNamespace"),
    "dict": (lambda m, a: a / m.options["tau"], "a mutable dict"),
    "list": (lambda m, a: a / m.scales[0], "a mutable list"),
    "list in a tuple": (lambda m, a: a / m.nested[1][0], "a mutable tuple"),
    "global dict": (lambda _, a: a / OPTIONS["tau"], "OPTIONS, a mutable dict"),
    "mutable default": (read_mutable_default, "a default of read_mutable_default"),
    "bool buffer": (lambda m, a: a.T if m.is_sparse else a, "is_sparse, a mutable Tensor"),
    "integer buffer": (lambda m, a: a * (1 + m.step), "step, a mutable Tensor"),
    "float buffer": (lambda m, a: a + 1e-9 * m.warmup.detach(), "reads the tensor warmup"),
    "__dict__": (lambda m, a: a * m.__dict__.get("tau", 1), "Convolution.__dict__"),
    "vars": (lambda m, a: a * vars(m).get("tau", 1), "calls vars"),
    "globals": (lambda _, a: a * globals().get("TAU", 1), "calls globals"),
    "import": (import_setting, "IMPORT_NAME"),
    "partial": (functools.partial(lambda tau, _, a: a / tau, 1.0), "a mutable partial"),
}


def disable_autocast(_, a):
    with torch.autocast("cpu", enabled=False):
        return a.clone()


MODE_EDITS = {
    "grad mode": (lambda _, a: a if torch.is_grad_enabled() else a.T, "calls is_grad_enabled"),
    "inference mode": (
        lambda _, a: a.T if torch.is_inference_mode_enabled() else a,
        "calls is_inference_mode_enabled",
    ),
    "autocast mode": (
        lambda _, a: a.T if torch.is_autocast_enabled("cpu") else a,
        "calls is_autocast_enabled",
    ),
    "training": (lambda m, a: a.T if m.training else a, "differ"),
    "evaluation of a child": (lambda m, a: a if m.norm.training else a.T, "differ"),
    "frozen weight": (lambda m, a: a if m.bias_pool.requires_grad else a.T, "Tensor.requires_grad"),
    "stored gradient": (lambda m, a: a if m.bias_pool.grad is None else a.T, "Tensor.grad"),
    "weight class": (
        lambda m, a: a.T if isinstance(m.bias_pool, nn.Parameter) else a,
        "tests for Parameter",
    ),
    "is_cuda": (lambda _, a: a.T if a.is_cuda else a, "Tensor.is_cuda"),
    "device": (lambda _, a: a if a.device.type == "cpu" else a.T, "computes with a device"),
    "dtype": (lambda _, a: a if a.dtype == torch.float32 else a.T, "computes with a dtype"),
    "disabled autocast": (disable_autocast, "try or with"),
    "autocast decorator": (torch.autocast("cpu", enabled=False)(lambda _, a: a), "try or with"),
    "float()": (lambda _, a: a.float(), "uses float"),
    "fixed dtype": (lambda _, a: a.to(torch.float32), "fixed dtype or device"),
    "contiguity": (lambda _, a: a if a.is_contiguous() else a.T, "uses is_contiguous"),
}


def count_calls(layer, a):
    layer.call_count += 1
    return a


def count_calls_globally(_, a):
    global CALL_COUNT
    CALL_COUNT += 1
    return a


def count_calls_on_class(_, a):
    Convolution.call_count = 1
    return a


def store_result(layer, a):
    layer.latest = a
    return a


def add_auxiliary_loss(layer, a):
    layer.args.loss = a.sum()
    return a


def update_weight(layer, a):
    layer.bias_pool.detach().mul_(1)
    return a


SIDE_EFFECT_EDITS = {
    "tensor hook": (lambda _, a: [a.register_hook(lambda g: g), a][1], "uses register_hook"),
    "retain_grad": (lambda _, a: a.retain_grad() or a, "uses retain_grad"),
    "auxiliary loss": (add_auxiliary_loss, "a mutable SimpleNamespace"),
    "list attribute": (lambda m, a: m.log.append(a) or a, "a mutable list"),
    "global list": (lambda _, a: LOG.append(a) or a, "LOG, a mutable list"),
    "bound method": (lambda _, a, record=LOG.append: record(a) or a, "calls append"),
    "counter": (count_calls, "assigns Convolution.call_count"),
    "global counter": (count_calls_globally, "STORE_GLOBAL"),
    "class counter": (count_calls_on_class, "assigns Convolution.call_count"),
    "stored result": (store_result, "assigns Convolution.latest"),
    "setattr": (lambda m, a: setattr(m, "latest", a) or a, "calls setattr"),
    "weight update": (update_weight, "in place"),
    "print": (lambda _, a: print(a) or a, "calls print"),
}
CONVOLUTION_EDITS = SIZE_EDITS | VALUE_EDITS | STATE_EDITS | MODE_EDITS | SIDE_EFFECT_EDITS


def test_unedited_convolution_is_patched():
    assert get_report(create_convolution(lambda m, a: m.norm(a))).changed


@pytest.mark.parametrize("name", CONVOLUTION_EDITS)
def test_edited_convolution_is_not_patched_and_has_no_side_effect(name, capsys):
    edit, reason = CONVOLUTION_EDITS[name]
    layer = create_convolution(edit)
    assert_not_patched(layer, reason)
    assert (vars(layer.args), layer.log, layer.call_count) == ({"tau": 1.0}, [], 0)
    assert (LOG, CALL_COUNT, hasattr(Convolution, "call_count")) == ([], 0, False)
    assert (layer.latest, layer.bias_pool._version, capsys.readouterr().out) == (None, 0, "")


def test_modules_that_contain_an_edited_layer_are_not_patched():
    layer, _ = create_encoder()
    layer.dcrnn_cells[1].update.__class__ = create_subclass(
        Convolution, adjacency=lambda _, e: keep_top_k(get_scores(e)).softmax(1)
    )
    report = get_report(layer)
    assert [entry.name for entry in report.changed] == ["dcrnn_cells.0", "dcrnn_cells.1.gate"]
    assert [entry.name for entry in report.left] == ["", "dcrnn_cells.1", "dcrnn_cells.1.update"]
    assert all("uses topk" in entry.reason for entry in report.left), report


def create_recurrence(edit):
    """`edit(state, step, counter, states)` returns the state that the next step uses."""

    def forward(self, x, init_state, embeddings):
        state, states, counter = init_state[0], [], 0
        for step in range(x.shape[1]):
            states.append(self.dcrnn_cells[0](x[:, step], state, embeddings))
            state, counter = edit(states[-1], step, counter, states)
        return torch.stack(states, dim=1), [state]

    return create_subclass(Encoder, forward=forward)(1, 4, 1, 2, 3)


def truncate_if(condition, state):
    return state.detach() if condition else state


SCHEDULE = (False,) * 23 + (True,)
RECURRENCE_EDITS = {
    "step index": lambda s, t, n, _: (truncate_if((t + 1) % 24 == 0, s), n),
    "one step": lambda s, t, n, _: (truncate_if(t == 100, s), n),
    "counter": lambda s, t, n, _: (truncate_if(n == 23, s), (n + 1) % 24),
    "countdown": lambda s, t, n, _: (truncate_if(n < -24, s), n - 1),
    "list length": lambda s, t, n, states: (truncate_if(len(states) % 24 == 0, s), n),
    "list slice": lambda s, t, n, states: (truncate_if(states[24:], s), n),
    "schedule": lambda s, t, n, _: (truncate_if(SCHEDULE[t], s), n),
    "zip": lambda s, t, n, states: (
        truncate_if([1 for is_due, _ in zip(SCHEDULE, states, strict=False) if is_due], s),
        n,
    ),
    "batch size": lambda s, t, n, _: (truncate_if(len(s) == 1, s), n),
}


def test_unedited_recurrence_is_patched():
    assert not get_report(create_recurrence(lambda state, _, counter, __: (state, counter))).left


@pytest.mark.parametrize("name", RECURRENCE_EDITS)
def test_truncated_backpropagation_is_not_patched(name):
    assert_not_patched(create_recurrence(RECURRENCE_EDITS[name]), SIZE)


def write_states_back(self, x, init_state, embeddings):
    result = Encoder.forward(self, x, init_state, embeddings)
    init_state[0] = result[1][0]
    return result


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x, s, e: Encoder.forward(m, x[:, -48:], s, e), SIZE),
        (write_states_back, "in place"),
        (lambda m, x, s, e: Encoder.forward(m, 1e3 * (x / 1e3).tanh(), s, e), "tanh more often"),
        (lambda m, x, s: Encoder.forward(m, x, s, None), "signature differs"),
    ],
)
def test_edited_encoder_is_not_patched(forward, reason):
    assert_not_patched(create_subclass(Encoder, forward=forward)(1, 4, 1, 2, 3), reason)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"__call__": lambda m, x, e: nn.Module.__call__(m, x, e)}, "overrides __call__"),
        ({"__getattr__": lambda m, n: nn.Module.__getattr__(m, n)}, "overrides __getattr__"),
    ],
)
def test_cell_whose_child_overrides_the_module_protocol_is_not_patched(members, reason):
    cell = Cell(4, 4, 2, 3)
    cell.gate.__class__ = create_subclass(Convolution, **members)
    assert_not_patched(cell, reason)


def apply_dropout(layer, x):
    return dropout(x, layer.dropout, layer.training)


def renormalize(weights):
    return weights / (weights.sum(1, keepdim=True) + 1e-16)


def mask_with_small_value(self, h, adj):
    values = h @ self.W
    own, other = (values @ half for half in self.a.chunk(2))
    scores = torch.where(adj > 0, self.leakyrelu(own + other.T), -100.0)
    return nn.functional.elu(self.weights(scores) @ values)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"weights": lambda m, s: apply_dropout(m, s).softmax(1)}, DROPOUT),
        ({"weights": lambda m, s: s.softmax(1)}, DROPOUT),
        ({"weights": lambda m, s: dropout(s.softmax(1), m.dropout)}, DROPOUT),
        ({"weights": lambda m, s: dropout(s.softmax(1), 0.1, m.training)}, DROPOUT),
        ({"weights": lambda m, s: [apply_dropout(m, w := s.softmax(1)), w][1]}, DROPOUT),
        ({"weights": lambda m, s: s.softmax(1) * apply_dropout(m, s.new_ones(len(s)))}, DROPOUT),
        ({"weights": lambda m, s: renormalize(apply_dropout(m, s.softmax(1)))}, "uses div"),
        (
            {"weights": lambda m, s: apply_dropout(m, s.softmax(1)) * (1 - m.dropout)},
            "computes with dropout",
        ),
        ({"forward": lambda m, h, a: DenseAttention.forward(m, apply_dropout(m, h), a)}, DROPOUT),
        ({"forward": lambda m, h, a: DenseAttention.forward(m, h, a.T)}, "differ"),
        ({"forward": lambda m, h, a: DenseAttention.forward(m, h, a > 1e-30)}, "threshold"),
        ({"forward": lambda m, h, a: DenseAttention.forward(m, h, a > 0)}, "gt more often"),
        ({"forward": lambda m, h, a: DenseAttention.forward(m, h, a.mul_(2))}, "in place"),
        ({"forward": mask_with_small_value}, "masks scores with a value above"),
    ],
)
def test_edited_dense_attention_is_not_patched(members, reason):
    assert_not_patched(create_subclass(DenseAttention, **members)(5, 3, dropout=0.1), reason)


@pytest.mark.parametrize("library", ["stand-in", "PyG"])
@pytest.mark.parametrize(
    "limit_edges",
    [
        lambda x, edges: edges[:, :1000],
        lambda x, edges: edges[:, : 10 * len(x)],
        lambda x, edges: edges[:, ::2] if edges.size(1) > 1000 else edges,
        lambda x, edges: edges.chunk(1 + edges.shape[1] // 1000, 1)[0],
        lambda x, edges: edges.split(1000, dim=1)[0],
    ],
)
def test_edge_budget_is_not_patched(library, limit_edges):
    base = foreign.pyg().GATConv if library == "PyG" else TslAttention
    cls = create_subclass(base, forward=lambda m, x, e: base.forward(m, x, limit_edges(x, e)))
    assert_not_patched(cls(5, 3, 2), SIZE)


def test_edited_pyg_callbacks_are_not_patched():
    base = foreign.pyg().GATConv

    class SizeDependentMessage(base):
        def message(self, x_j, alpha, size_i):
            return super().message(x_j, alpha if size_i < 100 else alpha.detach())

    class LoggedUpdate(base):
        def update(self, inputs):
            LOG.append(inputs)
            return inputs

    class RenormalizedDropout(base):
        def message(self, x_j, alpha, index, size_i):
            sums = scatter(alpha, index, 0, size_i)
            return super().message(x_j, alpha / (sums[index] + 1e-16))

    class HookInForward(base):
        def forward(self, x, edge_index):
            self.register_message_forward_hook(print)
            return super().forward(x, edge_index)

    scatter = pytest.importorskip("torch_geometric.utils").scatter
    assert_not_patched(SizeDependentMessage(5, 3), SIZE)
    assert_not_patched(LoggedUpdate(5, 3), "LOG, a mutable list")
    assert_not_patched(RenormalizedDropout(5, 3), DROPOUT)
    assert_not_patched(HookInForward(5, 3), "mutable")
    assert not LOG


def test_fixed_slope_is_not_patched(monkeypatch):
    monkeypatch.setattr(stand_ins, "leaky_relu", lambda s, _: nn.functional.leaky_relu(s, 0.2))
    assert_not_patched(TslAttention(5, 3, 2), "differ")
