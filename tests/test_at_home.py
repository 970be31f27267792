"""Every op and model under accumulation, checkpointing, DistributedDataParallel and export."""

import warnings

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from stkernels import accelerate, ops
from stkernels.diagnostics import OPS
from stkernels.graph import Graph
from stkernels.models import AGCRN, GATTransformer, PyramidCausalNet
from stkernels.parity import make_case, relative_error

from .test_ops import TINY, first_result

SIZES = TINY._replace(batch=4, nodes=4)
MODELS = ["agcrn", "gat-transformer", "pyramid", "accelerated"]
everything = pytest.mark.parametrize("name", OPS + MODELS)
every_model = pytest.mark.parametrize("name", MODELS)


class AsModule(nn.Module):
    """An op, with its inputs that have no batch axis as parameters."""

    def __init__(self, case, batched):
        super().__init__()
        self.case, self.weights = case, nn.ParameterList(case.inputs[batched:])

    def forward(self, *inputs):
        return first_result(self.case, [*inputs, *self.weights])


class Foreign(nn.Module):
    def __init__(self):
        from benchmarks.stand_ins import TslEncoder

        super().__init__()
        self.encoder = accelerate(TslEncoder(1, 4, 2, 3, nodes=4), report=None)

    def forward(self, x):
        return self.encoder(x)[0]


def build(name):
    """A module, and a batch of 4 for each of its arguments."""
    torch.manual_seed(0)
    if name in OPS:
        # With a mask, attention can be exported. Without its optional state, a scan has no batch
        # axis but x's.
        case, batched = make_case(name, SIZES, optional=name != "agcrn_scan"), 1
        batched += 2 * (name == "gat_aggregate")
        module = AsModule(case, batched)
        if not module.weights:  # something for DistributedDataParallel to train
            module = Scaled(module)
        return module, case.inputs[:batched]
    graph = Graph.from_dense(torch.eye(4).roll(1, 0))
    model = {
        "agcrn": lambda: AGCRN(4, horizon=2, hidden_dim=4),
        "gat-transformer": lambda: GATTransformer(graph, 3, 2, width=8, dropout=0.0),
        "pyramid": lambda: PyramidCausalNet(graph, 3, 2, channels=4, hidden_size=4),
        "accelerated": Foreign,
    }[name]()
    for weight in model.parameters():  # some start at 0, which would hide others' gradients
        weight.data += 0.1 * torch.randn_like(weight)
    return model, [torch.randn(4, 3, 4, 1)]


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, nn.Parameter(torch.tensor(0.7))

    def forward(self, *inputs):
        return self.inner(*(self.scale * tensor for tensor in inputs))


def gradients(module, batches, call=None):
    module.zero_grad()
    for batch in batches:
        (
            (module if call is None else call)(*batch).float().square().mean() / len(batches)
        ).backward()
    return torch.cat([weight.grad.flatten() for weight in module.parameters()])


def halves(batch):
    return list(zip(*(tensor.chunk(2) for tensor in batch), strict=True))


@everything
def test_accumulation_checkpointing_and_inference_mode(cpp, name):
    module, batch = build(name)
    with torch.inference_mode():
        inferred = module(*batch)
    torch.testing.assert_close(inferred, module(*batch))
    expected = gradients(module, [batch])
    assert relative_error(gradients(module, halves(batch)), expected) < 1e-5
    for reentrant in (False, True):
        leaves = [tensor.clone().requires_grad_() for tensor in batch]
        found = gradients(
            module, [leaves], lambda *x, r=reentrant: checkpoint(module, *x, use_reentrant=r)
        )
        assert relative_error(found, expected) < 1e-6


def test_a_fresh_module_has_no_uninitialised_parameter(monkeypatch):
    allocate, ring = torch.empty, torch.eye(4).roll(1, 0)

    def poisoned(*shape, **options):
        tensor = allocate(*shape, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poisoned)
    for model in AGCRN(4), GATTransformer(ring, 3, 2), PyramidCausalNet(ring, 3, 2):
        assert all(weight.isfinite().all() for weight in model.parameters())


@every_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(cpp, name, dtype):
    module, batch = build(name)
    expected = gradients(module, [batch])
    found = gradients(module, [batch], torch.autocast("cpu", dtype)(module.forward))
    assert relative_error(found, expected) < 10 * torch.finfo(dtype).eps


@every_model
def test_compiles_as_one_graph_at_two_batch_sizes(name):
    torch.compiler.reset()
    module, (x,) = build(name)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for batch in [x], [x[:3]]:
        assert (
            relative_error(gradients(module, [batch], compiled), gradients(module, [batch])) < 1e-5
        )


def _one_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    for name in OPS + MODELS:
        module, batch = build(name)
        shared = nn.parallel.DistributedDataParallel(module)
        for _ in range(2):  # the second step fails if a parameter went unused
            found = gradients(module, [halves(batch)[rank]], shared)
        torch.save(found, folder / f"{name}-{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_give_the_gradients_of_one(tmp_path):
    torch.multiprocessing.spawn(_one_rank, (tmp_path,), nprocs=2)
    for name in OPS + MODELS:
        module, batch = build(name)
        for rank in (0, 1):
            found = torch.load(tmp_path / f"{name}-{rank}.pt")
            assert relative_error(found, gradients(module, [batch])) < 1e-5, name


class Information(nn.Module):
    def forward(self, table):
        return ops.conditional_mutual_information(table[:, 2:], table[:, 1], table[:, :1])


@pytest.mark.parametrize("name", [*OPS, *MODELS, "information"])
def test_export_and_onnx(name, tmp_path):
    module, batch = (Information(), [torch.randn(30, 4)]) if name == "information" else build(name)
    other = [torch.randn_like(tensor) for tensor in batch]
    with torch.no_grad():
        expected = module.eval()(*other)
    program = torch.export.export(module, tuple(batch), strict=False)
    assert not any("stkernels" in str(node.target) for node in program.graph.nodes)
    assert relative_error(program.module()(*other).detach(), expected) < 2e-5

    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, tuple(batch), tmp_path / "model.onnx", dynamo=True, verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), other, strict=True)}
    assert relative_error(torch.from_numpy(session.run(None, feed)[0]), expected) < 2e-5
