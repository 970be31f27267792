"""The plane formats, and the Triton kernels that read and write them."""

import pytest
import torch

from stkernels import backends
from stkernels.kernels import epilogues
from stkernels.kernels.planes import ONE_PLANE, TWO_PLANES, decode_values, encode_values
from stkernels.kernels.reference import ReferenceKernels
from stkernels.parity import TOLERANCE, Case, Sizes, differentiate, make_case, relative_error

from .test_ops import assert_parity

pytestmark = pytest.mark.usefixtures("planes")
ERROR_LIMITS = {TWO_PLANES: TOLERANCE / 2, ONE_PLANE: 2**-8}
each_format = pytest.mark.parametrize("dtype", ERROR_LIMITS, ids=["two", "one"])


def make_planes(dtype, device, *shape):
    """Return random planes, and the values that they encode in float64."""
    stored = encode_values(torch.randn(shape, device=device), dtype)
    return stored, decode_values(stored).double()


@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e37])
def test_two_planes_keep_16_bits_at_any_magnitude(magnitude):
    values = magnitude * (torch.rand(64, 32) + 1)
    decoded = decode_values(encode_values(values, TWO_PLANES))
    torch.testing.assert_close(decoded, values, rtol=2**-16, atol=0)


@each_format
def test_copy_converts_between_formats_and_strides(triton, dtype):
    kernels, source = triton.kernels, torch.randn(3, 32, 5, device=triton.device).mT
    source[1, 2, 3] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # a GPU's NaN
    stored, out = kernels.empty(3, 5, 48, dtype=dtype), kernels.empty(5, 3, 32).transpose(0, 1)
    kernels.copy(stored[..., 16:], source, 1.0)
    kernels.add(stored[..., 16:], source, 2.0)
    kernels.copy(out, stored[..., 16:], 1.0)
    assert decode_values(stored)[..., :16].isnan().all()
    torch.testing.assert_close(
        out, 3 * source, rtol=2 * ERROR_LIMITS[dtype], atol=0, equal_nan=True
    )


@each_format
@pytest.mark.parametrize(
    ("row_count", "k_shapes"),
    [
        pytest.param(70, [(2, 48)], id="one-term"),
        pytest.param(20, [(2, 32), (1, 32)], id="chained"),
        pytest.param(20, [(1, 16), (2, 48)], id="separate"),
        pytest.param(5, [(3, 368)], id="split-k"),
    ],
)
def test_gemm_of_planes_matches_einsum(triton, dtype, row_count, k_shapes):
    terms, expected = [], 0
    for outer_k, inner_k in k_shapes:
        lhs = make_planes(dtype, triton.device, outer_k, row_count, inner_k)
        rhs = make_planes(dtype, triton.device, outer_k, inner_k, 80)
        terms.append((lhs[0], rhs[0]))
        expected += torch.einsum("kmc,kcn->mn", lhs[1], rhs[1])
    out = triton.kernels.empty(row_count, 80, dtype=dtype)
    triton.kernels.contract("kmc,kcn->mn", terms, out)
    assert relative_error(decode_values(out), expected) <= ERROR_LIMITS[dtype]


@each_format
@pytest.mark.parametrize("is_transposed", [False, True])
def test_gemm_reads_a_padded_lhs(triton, dtype, is_transposed):
    lhs, lhs_values = (t[:, :37] for t in make_planes(dtype, triton.device, 37, 48))
    rhs, rhs_values = make_planes(dtype, triton.device, 48, 32)
    rhs[37:].fill_(torch.nan if dtype is ONE_PLANE else -1)
    lhs, lhs_values = (lhs.T, lhs_values.T) if is_transposed else (lhs, lhs_values)
    out = triton.kernels.empty(37, 32)
    triton.kernels.contract("mk,kn->mn", [(lhs, rhs[:37])], out, is_lhs_padded=True)
    assert relative_error(out, lhs_values @ rhs_values[:37]) <= TOLERANCE / 2


def test_float32_operand_keeps_infinity_and_nan(triton):
    lhs, (rhs, rhs_values) = torch.randn(3, 16), make_planes(TWO_PLANES, triton.device, 16, 16)
    lhs[0, 1], lhs[1, 2] = torch.inf, torch.nan
    lhs, out = lhs.to(triton.device), triton.kernels.empty(3, 16)
    triton.kernels.contract("mk,kn->mn", [(lhs, rhs)], out)
    torch.testing.assert_close(
        out.double(), lhs.double() @ rhs_values, rtol=0, atol=1e-4, equal_nan=True
    )


@each_format
@pytest.mark.parametrize("epilogue", epilogues.GPU_NAMES, ids=epilogues.GPU_NAMES.values())
def test_epilogue_reads_and_writes_planes(triton, dtype, epilogue):
    device = triton.device
    pairs = [make_planes(dtype, device, *shape) for shape in [(19, 16), (16, 2, 32)]]
    pairs += [make_planes(dtype, device, 19, 2, 32) for _ in epilogue._fields]
    for kernels, (lhs, rhs, *operands) in zip(
        (triton.kernels, ReferenceKernels(device)), zip(*pairs, strict=True), strict=True
    ):
        if epilogue is epilogues.Gates:  # one gated state serves both gates
            operands[2] = operands[2][:, :1]
        kernels.contract("mk,kpn->mpn", [(lhs, rhs)], epilogue(*operands), scale=0.25)
    for actual, expected in pairs:
        assert relative_error(decode_values(actual), expected) <= ERROR_LIMITS[dtype]


SCAN = Sizes(batch=2, nodes=3, channels=1, features=16, steps=2)


@pytest.mark.parametrize(
    ("sizes", "has_state"),
    [
        (SCAN, False),
        (SCAN._replace(channels=16, order=3, layers=1), True),
        (SCAN._replace(order=1, layers=1), True),
    ],
)
@pytest.mark.parametrize("is_bf16", [False, True])
def test_scan_on_planes_meets_the_contract(triton, sizes, has_state, is_bf16):
    case = make_case("agcrn_scan", sizes, optional=has_state)
    function = torch.autocast(triton.device.type, torch.bfloat16, is_bf16)(case.function)
    assert_parity(Case(function, case.inputs), triton)


@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
def test_graph_conv_on_planes_meets_the_contract_at_any_magnitude(triton, magnitude):
    case = make_case("adaptive_graph_conv", Sizes(2, 5, 16, 16), optional=False)
    x, embeddings, weight_pool = case.inputs
    assert_parity(Case(case.function, [x * magnitude, embeddings, weight_pool / magnitude]), triton)


@pytest.mark.parametrize(
    "op", ["node_matmul", "node_adaptive_linear", "adaptive_propagate", "adaptive_graph_conv"]
)
def test_bf16_input_is_read_without_a_float32_copy(triton, op):
    case, saved_dtypes = make_case(op, Sizes(2, 5, 32, 16)), []
    function = torch.autocast(triton.device.type, torch.bfloat16)(case.function)

    def run_on_bf16(x, *parameters):
        return function(x if x.dtype is torch.float64 else x.bfloat16(), *parameters)

    case = Case(run_on_bf16, case.inputs)
    assert_parity(case, triton)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved_dtypes.append(t.dtype), lambda t: t
    ):
        out = case.function(*(tensor.to(triton.device).requires_grad_() for tensor in case.inputs))
    assert (saved_dtypes[0], out.dtype) == (torch.bfloat16, torch.bfloat16)


def test_rounding_does_not_accumulate_in_a_state_that_lasts_720_steps(triton, monkeypatch):
    if triton.device.type == "cpu":  # the same storage formats, without the interpreter's cost
        monkeypatch.setattr(type(triton.kernels), "validate_kernel", lambda *arguments: False)
    case = make_case("agcrn_scan", SCAN._replace(steps=720, layers=1))
    _, embeddings, _, gate_bias_pool, *_ = case.inputs
    embeddings[:, 0], gate_bias_pool[0, 16:] = 1, 6  # keeps about 99.7% of the state at each step
    assert_parity(case, triton)


@pytest.mark.parametrize(
    ("setting", "allows_tf32", "has_planes"),
    [(None, False, False), (None, True, True), ("0", True, False), ("1", False, True)],
)
def test_planes_follow_tf32_unless_set(
    triton, monkeypatch, request, setting, allows_tf32, has_planes
):
    monkeypatch.setattr(backends, "PLANES_SETTING", setting)
    if allows_tf32:
        request.getfixturevalue("tf32")
    case, dtypes = make_case("agcrn_scan", SCAN._replace(layers=1, steps=1)), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: dtypes.add(t.dtype), lambda t: t):
        case.function(*(tensor.to(triton.device).requires_grad_() for tensor in case.inputs))
    assert (TWO_PLANES in dtypes) == has_planes


@pytest.mark.parametrize("op", ["adaptive_propagate", "pyramid_gru"])
def test_default_float32_meets_the_contract_on_input_with_a_large_mean(triton, monkeypatch, op):
    monkeypatch.setattr(backends, "PLANES_SETTING", None)
    case = make_case(op, Sizes(16, 8, 16, 16, layers=1), optional=op == "pyramid_gru")
    case.inputs[0] += 10
    assert_parity(case, triton)


def test_mask_attention_on_planes_meets_the_contract(triton):
    assert_parity(make_case("gat_aggregate", Sizes(1, 37, 20, heads=2)), triton)


@pytest.mark.parametrize("op", ["agcrn_scan", "adaptive_graph_conv"])
def test_fakes_have_the_dtypes_of_saved_planes(triton, op):
    torch.compiler.reset()
    case = make_case(op, SCAN._replace(channels=16, layers=1, steps=1))
    inputs = [tensor.to(triton.device) for tensor in case.inputs]
    compiled = torch.compile(case.function, fullgraph=True, backend="aot_eager")
    with torch._subclasses.CrossRefFakeMode(
        lambda op: "stkernels" not in str(op), check_strides=False
    ):
        expected = differentiate(case.function, inputs)
    assert all(map(torch.equal, differentiate(compiled, inputs), expected))
