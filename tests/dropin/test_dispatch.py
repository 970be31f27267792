"""Which calls of a patched layer run the fused op, and which run the layer's own code."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks import foreign, stand_ins
from stkernels import backends, ops, use_backend
from stkernels.dropin import patching
from stkernels.dropin.adapters import find_adapter, pygat
from stkernels.dropin.signatures import ArgumentBinder
from stkernels.dropin.tracing import Tracer, get_original_class
from stkernels.nn.gat import EdgeCache
from stkernels.parity import TOLERANCE

from ..test_pytorch import Recorder
from .helpers import (
    FACTORIES,
    SMALL,
    assert_parity,
    create_graph_inputs,
    create_pair,
    create_subclass,
    every_family,
)


@every_family
def test_small_calls_agree_and_float64_runs_the_layers_own_code(family):
    layer, args = FACTORIES[family](SMALL._replace(batch=1, nodes=3))
    layer, patched = create_pair(layer)
    is_declined = family.endswith(("pygat", "pyg_dense_gat"))
    assert_parity(layer, patched, *args, tolerance=0 if is_declined else TOLERANCE)
    if family != "temporal_cell":  # its own identity matrix stays float32
        doubles = (arg.double() if arg.is_floating_point() else arg for arg in args)
        assert_parity(layer.double(), patched.double(), *doubles, tolerance=0)


@every_family
def test_large_call_is_fused_by_default(family):
    layer, args = FACTORIES[family](SMALL._replace(batch=32, nodes=260))
    _, patched = create_pair(layer)
    with Recorder() as recorder:
        patched(*args)
    assert len(recorder.calls) == 1


def test_new_shapes_and_modes_are_fused_without_verification(fused_calls, monkeypatch):
    layer, patched = create_pair(foreign.pyg().GATConv(5, 3))
    monkeypatch.delattr(Tracer, "run_forward")
    for node_count in range(2, 8):
        args = torch.randn(node_count, 5), torch.randint(node_count, (2, 3 * node_count))
        assert_parity(layer, patched.train(node_count % 2 == 0), *args)
    assert len(fused_calls) == 6


@every_family
def test_compiles_as_one_graph(cpp, family):
    torch.compiler.reset()
    (layer, args), graphs = FACTORIES[family](SMALL), []
    layer, patched = create_pair(layer)
    reads_edges = family.endswith(("tsl_gat", "pyg_gat"))  # their own code is compiled

    def record_graph(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(patched, fullgraph=not reads_edges, backend=record_graph)
    assert_parity(layer, compiled, *args)
    assert ("ops.stkernels" in "".join(graphs)) != reads_edges


def test_compiles_once_with_dynamic_shapes(fused_calls):
    torch.compiler.reset()
    (layer, patched), graphs = create_pair(stand_ins.Convolution(8, 8, 2, 3)), []
    compiled = torch.compile(
        patched,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for batch_size, node_count in (4, 11), (5, 12):
        args = torch.randn(batch_size, node_count, 8), torch.randn(node_count, 3)
        assert_parity(layer, compiled, *args)
    assert len(graphs) == 1
    assert "ops.stkernels" in graphs[0].code


@pytest.fixture
def is_fused_on_cuda(monkeypatch):
    """Decides a call on fake CUDA tensors. Their values cannot be read, as during graph capture."""

    def decide(patched, args):
        adapter = find_adapter(patched)
        binder = ArgumentBinder(get_original_class(patched), adapter)
        with monkeypatch.context() as context, FakeTensorMode():
            context.setattr(backends, "choose", lambda *_: "gpu")
            fakes = [torch.empty(arg.shape, dtype=arg.dtype, device="cuda") for arg in args]
            return patching._should_fuse(patched, adapter, binder.bind(tuple(fakes), {}))

    return decide


@every_family
def test_guards_accept_cuda_tensors_without_reading_them(is_fused_on_cuda, family):
    layer, args = FACTORIES[family](SMALL._replace(nodes=460))
    assert is_fused_on_cuda(create_pair(layer)[1], args)


def test_pygat_declines_small_graphs_on_cuda_unless_forced(is_fused_on_cuda):
    _, patched = create_pair(stand_ins.DenseAttention(4, 2))

    def is_fused(node_count):
        shapes = (node_count, 4), (node_count, node_count)
        return is_fused_on_cuda(patched, [torch.empty(shape, device="meta") for shape in shapes])

    assert pygat.MAX_UNFUSED_CUDA_NODE_COUNT == 4096
    assert [is_fused(node_count) for node_count in (307, 4096, 4097)] == [False, False, True]
    with use_backend("cpp"):
        assert is_fused(307)


def test_unsupported_arguments_run_the_layers_own_code(fused_calls):
    layer, patched = create_pair(foreign.pyg().GATConv(5, 3, edge_dim=2))
    x, edges = torch.randn(6, 5), torch.randint(4, (2, 9))
    assert_parity(layer, patched, x, edges, torch.randn(9, 2), tolerance=0)
    assert_parity(layer, patched, (x, x[:4]), edges, tolerance=0)
    assert_parity(layer, patched, x, edges, return_attention_weights=True, tolerance=0)
    with pytest.raises((IndexError, RuntimeError)):
        patched(x, edges + 4)
    with pytest.raises(TypeError, match="edge_index"):
        patched(x)
    with pytest.raises(TypeError, match="multiple values"):
        patched(x, edges, x=x)
    with use_backend("reference"):
        assert_parity(layer, patched, x, edges, tolerance=0)
    assert not fused_calls


def test_shapes_and_dtypes_that_the_op_rejects_run_the_layers_own_code(fused_calls):
    layer, patched = create_pair(stand_ins.DenseAttention(4, 2))
    assert_parity(layer, patched, torch.randn(6, 4), torch.ones(1, 6), tolerance=0)  # broadcasts
    layer, patched = create_pair(stand_ins.Cell(8, 8, 2, 3))
    x, state, embeddings = foreign.STAND_INS["agcrn_cell"](SMALL)[1]
    torch.testing.assert_close(*(m(x, state.half(), embeddings) for m in (patched, layer)))
    assert fused_calls == ["adaptive_graph_conv"] * 2
    assert patched(x[:0], state[:0], embeddings).shape == (0, *state.shape[1:])


@pytest.mark.parametrize("error", [TypeError, ValueError, AttributeError])
@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("stand-in agcrn_convolution", ops, "adaptive_graph_conv"),
        ("stand-in agcrn_cell", ops, "agcrn_scan"),
        ("stand-in tsl_gat", EdgeCache, "prepare"),
    ],
)
def test_errors_in_the_fused_path_reach_the_caller(cpp, monkeypatch, family, owner, name, error):
    def raise_error(*args, **kwargs):
        raise error("injected")

    layer, args = FACTORIES[family](SMALL)
    _, patched = create_pair(layer)
    monkeypatch.setattr(owner, name, raise_error)
    with pytest.raises(error, match="injected"):
        patched(*args)


def test_edit_of_one_call_form_leaves_the_other_forms_fused(fused_calls):
    def forward(self, x, edge_index):
        out = foreign_class.forward(self, x, edge_index)
        return 2 * out if edge_index.numel() == 0 else out

    foreign_class = foreign.pyg().GATConv
    layer, patched = create_pair(create_subclass(foreign_class, forward=forward)(5, 3))
    x, edges = create_graph_inputs()
    assert_parity(layer, patched, x, edges[:, :0], tolerance=0)
    assert_parity(layer, patched, x, edges)
    assert len(fused_calls) == 1


def test_cast_of_the_result_is_not_fused_under_autocast(fused_calls):
    def forward(self, x, embeddings):
        return stand_ins.Convolution.forward(self, x, embeddings).to(x.dtype)

    layer, patched = create_pair(
        create_subclass(stand_ins.Convolution, forward=forward)(8, 8, 2, 3)
    )
    args = foreign.STAND_INS["agcrn_convolution"](SMALL)[1]
    assert_parity(layer, patched, *args)
    with torch.autocast("cpu", torch.bfloat16):
        assert patched(*args).dtype == torch.float32
    assert len(fused_calls) == 1
