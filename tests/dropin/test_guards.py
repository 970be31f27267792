"""A patched layer follows every change that is made after `accelerate`."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from benchmarks import foreign, stand_ins
from stkernels import accelerate, restore
from stkernels.dropin.guards import COMPILER_TRACES_INTROSPECTION

from .helpers import (
    SMALL,
    assert_parity,
    create_encoder,
    create_graph_inputs,
    create_pair,
    create_subclass,
    get_report,
)

GLOBAL_SCALE = 1.0


class Config:
    scale = 1.0


def get_default_scale(scale=1.0, *, factor=1.0):
    return scale * factor


def create_scale_accessors():
    scale = 1.0

    def set_scale(value):
        nonlocal scale
        scale = value

    return lambda: scale, set_scale


class ScaledBase(stand_ins.Convolution):
    inherited_scale = 1.0

    def get_scale(self):
        return 1.0


class Scaled(ScaledBase):
    """Equal to its family while `read_scale(self)` is 1."""

    def __init__(self, read_scale):
        super().__init__(8, 8, 2, 3)
        self.read_scale, self.scale, self.scales, self.step = read_scale, 1.0, (1, 1), np.int64(0)
        self.is_sharp, self.optional = False, None
        self.register_buffer("prior", None)

    @property
    def scale_property(self):
        return self.scale

    def get_scale(self):
        return super().get_scale()

    def adjacency(self, embeddings):
        return super().adjacency(embeddings * self.read_scale(self))


def assign(name, value):
    return lambda layer, _: setattr(layer, name, value)


def replace(owner, name, value):
    return lambda _, monkeypatch: monkeypatch.setattr(owner, name, value)


THIS_MODULE = sys.modules[__name__]
CHANGES = {
    "float": (lambda m: m.scale, assign("scale", 2.0)),
    "bool": (lambda m: 2 if m.is_sharp else 1, assign("is_sharp", True)),
    "float to tensor": (lambda m: m.scale, assign("scale", torch.tensor([1.0, 2.0, 3.0]))),
    "numpy counter": (lambda m: 2 if m.step > 100 else 1, assign("step", np.int64(101))),
    "tuple": (lambda m: m.scales[1], assign("scales", (1, 2))),
    "None buffer": (
        lambda m: 1 if m.prior is None else m.prior,
        assign("prior", torch.tensor(2.0)),
    ),
    "None to module": (lambda m: 1 if m.optional is None else 2, assign("optional", nn.Tanh())),
    "getattr default": (lambda m: getattr(m, "late", 1), assign("late", 2)),
    "hasattr": (lambda m: 2 if hasattr(m, "late") else 1, assign("late", nn.Tanh())),
    "property": (lambda m: m.scale_property, assign("scale", 2.0)),
    "function attribute": (lambda m: 1, assign("read_scale", lambda m: 2)),
    "method on instance": (lambda m: m.get_scale(), assign("get_scale", lambda: 2)),
    "shadowed class attribute": (lambda m: m.inherited_scale, assign("inherited_scale", 2.0)),
    "base class attribute": (
        lambda m: m.inherited_scale,
        replace(ScaledBase, "inherited_scale", 2),
    ),
    "base class method": (lambda m: m.get_scale(), replace(ScaledBase, "get_scale", lambda _: 2)),
    "global": (lambda m: GLOBAL_SCALE, replace(THIS_MODULE, "GLOBAL_SCALE", 2.0)),
    "module attribute": (
        lambda m: THIS_MODULE.GLOBAL_SCALE,
        replace(THIS_MODULE, "GLOBAL_SCALE", 2.0),
    ),
    "configuration class": (lambda m: Config.scale, replace(Config, "scale", 2.0)),
    "helper function": (lambda m: 1, replace(stand_ins, "_adjacency", lambda e: e @ e.T)),
    "default": (lambda m: get_default_scale(), replace(get_default_scale, "__defaults__", (2.0,))),
    "keyword default": (
        lambda m: get_default_scale(),
        replace(get_default_scale, "__kwdefaults__", {"factor": 2.0}),
    ),
    "reloaded code": (
        lambda m: get_default_scale(),
        replace(get_default_scale, "__code__", (lambda scale, *, factor: 2.0).__code__),
    ),
}


def get_convolution_inputs():
    return foreign.STAND_INS["agcrn_convolution"](SMALL)[1]


@pytest.mark.parametrize("name", CHANGES)
def test_state_change_runs_the_layers_own_code(fused_calls, monkeypatch, name):
    (read_scale, change), args = CHANGES[name], get_convolution_inputs()
    layer, patched = create_pair(Scaled(read_scale))
    initial = patched(*args)
    for model in layer, patched:
        change(model, monkeypatch)
    assert_parity(layer, patched, *args, tolerance=0)
    assert not torch.allclose(patched(*args), initial, atol=1e-3)
    assert len(fused_calls) == 1


@pytest.mark.parametrize("name", CHANGES)
def test_state_change_recompiles(cpp, monkeypatch, name):
    needs_introspection = ("method on instance", "default", "keyword default", "reloaded code")
    if name in needs_introspection and not COMPILER_TRACES_INTROSPECTION:
        pytest.skip("this version of torch.compile cannot trace the guard")
    if name == "configuration class" and torch.__version__ < "2.13":
        pytest.skip("this version of torch.compile misses the change in an unpatched layer too")
    torch.compiler.reset()
    (read_scale, change), args = CHANGES[name], get_convolution_inputs()
    (layer, patched), graphs = create_pair(Scaled(read_scale)), []
    compiled = torch.compile(patched, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_parity(layer, compiled, *args)
    assert "ops.stkernels" in graphs[0]
    for model in layer, patched:
        change(model, monkeypatch)
    assert_parity(layer, compiled, *args)


def test_closure_change_runs_the_layers_own_code_until_reverted(fused_calls):
    (get_scale, set_scale), args = create_scale_accessors(), get_convolution_inputs()
    layer, patched = create_pair(Scaled(lambda _: get_scale()))
    set_scale(2.0)
    assert_parity(layer, patched, *args, tolerance=0)
    set_scale(1.0)
    assert_parity(layer, patched, *args)
    assert len(fused_calls) == 1


def test_unread_attributes_and_frozen_weights_stay_fused(fused_calls):
    layer, patched = create_pair(Scaled(lambda _: 1))
    for model in layer, patched:
        model.scale, model.history = 2.0, []
        model.bias_pool.requires_grad_(False)
    assert_parity(layer, patched, *get_convolution_inputs())
    assert len(fused_calls) == 1


def test_training_flag_of_a_child_may_differ_from_its_parents(fused_calls):
    def forward(self, x, state, embeddings):
        out = stand_ins.Cell.forward(self, x, state, embeddings)
        return out if self.gate.training == self.training else 2 * out

    layer, patched = create_pair(create_subclass(stand_ins.Cell, forward=forward)(8, 8, 2, 3))
    for model in layer, patched:
        model.gate.eval()
    assert_parity(layer, patched, *foreign.STAND_INS["agcrn_cell"](SMALL)[1])
    assert "agcrn_scan" not in fused_calls


def test_weights_edges_and_variable_settings_are_read_at_each_call(fused_calls):
    (layer, patched), (x, edges) = create_pair(foreign.pyg().GATConv(5, 3)), create_graph_inputs()
    assert_parity(layer, patched, x, edges)
    edges.numpy()[1, :4] = 5
    for model in layer, patched:
        model.lin.weight.data.mul_(2)
        model.negative_slope, model.dropout = 0.5, 1
    assert_parity(layer.eval(), patched.eval(), x, edges)
    assert not patched.train()(x, edges).any()
    assert len(fused_calls) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: setattr(layer.lin, "bias", nn.Parameter(torch.ones(3))),
        lambda layer, _: setattr(layer.lin, "forward", lambda x: 2 * x @ layer.lin.weight.T),
        lambda layer, _: setattr(layer, "aggr_module", foreign.pyg().aggr.MeanAggregation()),
        assign("flow", "target_to_source"),
        assign("add_self_loops", False),
        lambda _, patch: patch.setattr(foreign.pyg().GATConv, "message", lambda _, x_j, alpha: x_j),
        lambda _, patch: patch.setattr(foreign.pyg().conv.gat_conv, "softmax", lambda s, *_: s),
    ],
)
def test_pyg_change_runs_the_layers_own_code(fused_calls, monkeypatch, change):
    layer, patched = create_pair(foreign.pyg().GATConv(5, 3))
    for model in layer, patched:
        change(model, monkeypatch)
    assert_parity(layer, patched, *create_graph_inputs(), tolerance=0)
    assert not fused_calls


def test_setting_that_only_the_adapter_reads_is_guarded(fused_calls):
    layer, args = foreign.STAND_INS["tsl_gat"](SMALL)
    layer, patched = create_pair(layer)
    patched.add_self_loops = False  # this layer's own code always adds them
    assert_parity(layer, patched, *args, tolerance=0)
    assert not fused_calls


def test_replaced_submodules_are_called(fused_calls):
    layer, args = create_encoder()
    layer, patched = create_pair(layer)
    cell = create_subclass(stand_ins.Cell, forward=lambda _, x, state, e: x + state)(8, 8, 2, 3)
    layer.dcrnn_cells[1] = patched.dcrnn_cells[1] = cell
    assert_parity(layer, patched, *args)
    assert fused_calls == ["agcrn_scan"] * SMALL.steps  # of the first cell


@pytest.mark.parametrize("is_before_patch", [False, True])
@pytest.mark.parametrize(
    ("path", "op"), [("", "agcrn_scan"), ("dcrnn_cells.0.gate", "adaptive_graph_conv")]
)
def test_module_hooks_run(fused_calls, path, op, is_before_patch):
    layer, args = create_encoder()
    patched, calls = copy.deepcopy(layer), []
    if not is_before_patch:
        accelerate(patched)
    for model in layer, patched:
        model.get_submodule(path).register_forward_pre_hook(
            lambda _, args: calls.append(1) or (2 * args[0], *args[1:])
        )
    if is_before_patch:
        accelerate(patched)
        assert not calls
    assert_parity(layer, patched, *args)
    assert len(calls) == 2 * (SMALL.steps if path else 1)
    assert fused_calls[0] == op


def test_pyg_hooks_and_global_hooks_run(cpp):
    (_, patched), calls = create_pair(foreign.pyg().GATConv(5, 3)), []
    with patched.register_message_forward_hook(lambda *_: calls.append("message")):
        patched(*create_graph_inputs())
    with nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(m)):
        patched(*create_graph_inputs())
    assert calls[:2] == ["message", patched.lin]


@pytest.mark.parametrize("is_before_patch", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrizations.weight_norm(layer, "weights_pool"),
        lambda layer: parametrize.register_parametrization(layer, "weights_pool", nn.Tanh()),
        lambda layer: prune.l1_unstructured(layer, "weights_pool", 0.5),
    ],
)
def test_parametrizations_run(fused_calls, change, is_before_patch):
    layer, args = create_encoder()
    patched = copy.deepcopy(layer)
    for model in layer, patched if is_before_patch else accelerate(patched):
        change(model.dcrnn_cells[0].gate)
    if is_before_patch:
        assert not get_report(patched).left
    assert_parity(layer, patched, *args)
    assert fused_calls[:2] == ["adaptive_graph_conv"] * 2
    if parametrize.is_parametrized(gate := patched.dcrnn_cells[0].gate):
        parametrize.remove_parametrizations(gate, "weights_pool")
        fused_calls.clear()
        torch.testing.assert_close(patched(*args), layer(*args))
        assert fused_calls == ["agcrn_scan"]
    assert "stkernels" not in str(vars(restore(patched).dcrnn_cells[0].gate).keys())


def test_stateful_parametrization_is_evaluated_as_often_as_before(cpp):
    layer, patched = create_pair(foreign.pyg().GATConv(5, 3))  # its own code reads bias twice
    args, results = create_graph_inputs(), []
    for model in layer, patched:
        model.bias.data.fill_(1)
        parametrize.register_parametrization(model, "bias", nn.Dropout(0.5))
        torch.manual_seed(0)
        results.append((model(*args), torch.get_rng_state()))
    torch.testing.assert_close(*results)
