"""What `accelerate` and `restore` do to a model, and how a patched model is copied and loaded."""

import copy
import inspect
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import foreign, stand_ins
from stkernels import accelerate, backends, restore
from stkernels.dropin.adapters import agcrn
from stkernels.models import AGCRN

from .helpers import (
    FACTORIES,
    SMALL,
    create_encoder,
    create_graph_inputs,
    create_pair,
    every_family,
    get_report,
)

# {family: (layer, arguments, result)}, written by `torch.save` with version 0.1.0.
PICKLED_LAYERS = Path(__file__).parent / "fixtures" / "accelerated_0.1.0.pt"


def serialize(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def deserialize(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@every_family
def test_patch_preserves_the_layer_and_restore_reverts_it(fused_calls, family):
    layer, args = FACTORIES[family](SMALL)
    cls, signature, text = type(layer), inspect.signature(layer.forward), repr(layer)
    weights, attributes = list(layer.parameters()), set(vars(layer))
    state = copy.deepcopy(layer.state_dict())
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    assert get_report(layer) == get_report(layer)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert type(layer).__bases__ == (cls,)
    assert (inspect.signature(layer.forward), repr(layer)) == (signature, text)
    assert all(a is b and a.grad is None for a, b in zip(layer.parameters(), weights, strict=True))
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)

    expected = layer(*args)
    for module_copy in copy.deepcopy(layer), deserialize(serialize(layer)):
        torch.testing.assert_close(module_copy(*args), expected, rtol=0, atol=0)
    assert len(fused_calls) == 3
    restore(layer)(*args)
    assert (type(layer), set(vars(layer)), len(fused_calls)) == (cls, attributes, 3)


def test_layers_pickled_by_version_0_1_0_load_patched(fused_calls):
    content = PICKLED_LAYERS.read_bytes()
    assert b"stkernels.dropin.takeover\n_new" in content
    for layer, args, expected in deserialize(content).values():
        torch.testing.assert_close(layer(*args), expected)
    assert len(fused_calls) == 9


def test_unpickled_layer_is_verified_against_the_current_source(monkeypatch):
    content = serialize(create_pair(stand_ins.Convolution(4, 4))[1])
    monkeypatch.setattr(stand_ins.Convolution, "adjacency", lambda _, e: (e @ e.T).softmax(1))
    assert type(deserialize(content)) is stand_ins.Convolution


def test_layer_in_a_reference_cycle_can_be_unpickled(cpp):
    layer, patched = create_pair(stand_ins.Cell(8, 8, 2, 3))
    patched.gate.owners = [patched]
    args = foreign.STAND_INS["agcrn_cell"](SMALL)[1]
    torch.testing.assert_close(deserialize(serialize(patched.gate)).owners[0](*args), layer(*args))


def test_new_instance_of_a_patched_class_runs_its_own_code(fused_calls):
    _, patched = create_pair(foreign.pyg().GATConv(5, 3))
    layer = copy.deepcopy(type(patched)(5, 2))
    assert layer(*create_graph_inputs()).shape == (6, 2)
    assert not fused_calls
    patched(*create_graph_inputs())
    assert len(fused_calls) == 1


def test_accelerate_before_initialization_and_in_any_mode():
    with torch.device("meta"):
        layer = create_encoder()[0]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert not get_report(layer).left
    assert "call the model once" in get_report(foreign.pyg().GATConv(-1, 3)).left[0].reason
    assert "bipartite" in get_report(foreign.pyg().GATConv((2, 2), 3)).left[0].reason


def test_concurrent_accelerate_calls_never_change_the_backend(monkeypatch):
    barrier, run = threading.Barrier(3, timeout=60), agcrn.ConvolutionAdapter.run
    has_waited = threading.local()

    def wait_and_run(self, layer, x, embeddings):
        if not vars(has_waited):
            has_waited.value = True
            barrier.wait()  # both threads are now verifying
            barrier.wait()
        return run(self, layer, x, embeddings)

    def get_backend():
        return backends.choose("op", torch.device("cpu"), torch.float32)

    monkeypatch.setattr(agcrn.ConvolutionAdapter, "run", wait_and_run)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(get_report, stand_ins.Convolution(4, 4)) for _ in range(2)]
        barrier.wait()
        backend_during_verification = get_backend()
        barrier.wait()
    assert [len(future.result().changed) for future in futures] == [1, 1]
    assert (backend_during_verification, get_backend()) == ("cpp", "cpp")


def test_printed_report(capsys):
    accelerate(nn.Sequential(AGCRN(3), foreign.pyg().GATv2Conv(2, 2), nn.Linear(2, 2)))
    accelerate(nn.ModuleDict({"encoder": create_encoder()[0]}))
    assert capsys.readouterr().out.splitlines() == [
        "stkernels: found no layer that it knows",
        "stkernels: accelerated encoder (AGCRN encoder)",
    ]
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        accelerate(AGCRN)
