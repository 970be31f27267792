"""The primitives, against einsum and the epilogues' definitions in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stkernels.kernels import epilogues
from stkernels.kernels.reference import ReferenceKernels
from stkernels.parity import TOLERANCE, relative_error

EQUATION = "gmnkl,gklpq->gmnpq"


def strided(shape, order, padding, device, dtype=None):
    """Random values whose axes lie in memory in `order`, with NaN in the gaps between them."""
    padded = torch.full(
        [shape[axis] + padding for axis in order], torch.nan, dtype=dtype, device=device
    )
    view = padded[tuple(slice(padding, None) for _ in order)]
    return view.copy_(torch.randn(view.shape)).permute([order.index(i) for i in range(len(order))])


def check_product(backend, sizes, second_depth=None, orders=None, padding=0, tolerance=TOLERANCE):
    g, m, n, k, l, p, q = sizes  # noqa: E741
    natural = list(range(5))
    left_order, right_order = orders or (natural, natural)
    terms = [
        (
            strided((g, m, n, *depth), left_order, padding, backend.device),
            strided((g, *depth, p, q), right_order, padding, backend.device),
        )
        for depth in [(k, l)] + ([second_depth] if second_depth else [])
    ]
    out = strided((g, m, n, p, q), natural, padding, backend.device)
    products = sum(torch.einsum(EQUATION, left.double(), right.double()) for left, right in terms)
    expected, gaps = 2 * products - out.double(), out._base.isnan()
    backend.kernels.contract(EQUATION, terms, out, scale=2, addend=out, addend_scale=-1)
    assert relative_error(out, expected) <= tolerance
    assert torch.equal(out._base.isnan(), gaps)
    return relative_error(out, expected)


outer, order = st.integers(1, 3), st.permutations(range(5))
inner = st.one_of(st.integers(1, 70), st.sampled_from([64, 105, 193, 317, 320, 321, 500]))


@settings(max_examples=150)
@given(
    sizes=st.tuples(outer, outer, inner, outer, inner, outer, inner).filter(
        lambda s: s[2] * s[6] > 8 and s[2] * s[4] * s[6] < 3e6
    ),
    second_depth=st.none() | st.tuples(st.integers(0, 2), st.integers(0, 70)),
    orders=st.none() | st.tuples(order, order),
    padding=st.integers(0, 1),
)
def test_cpp_product_of_any_shape_and_strides(every_cpp, sizes, second_depth, orders, padding):
    check_product(every_cpp, sizes, second_depth, orders, padding)


TRANSPOSED = ([0, 1, 3, 4, 2], [0, 1, 3, 4, 2])
ALONG_DEPTH = ([0, 1, 2, 3, 4], [0, 3, 4, 1, 2])
# By the Triton tile that it gets when the result fills the GPU.
GEMM_CASES = {
    "16x16": ((2, 2, 5, 2, 3, 2, 7), (1, 20), None, 1),
    "16x32": ((1, 1, 14, 1, 33, 2, 32), None, TRANSPOSED, 1),
    "16x128": ((1, 1, 1, 2, 16, 1, 70), None, None, 1),
    "32x16": ((1, 1, 70, 1, 1, 1, 1), None, None, 0),
    "32x32": ((1, 2, 33, 1, 17, 1, 30), (0, 3), None, 1),
    "32x64": ((2, 1, 65, 2, 18, 1, 61), (1, 2), TRANSPOSED, 1),
    "32x128": ((1, 1, 101, 1, 70, 1, 203), None, None, 0),
    "32x32-split": ((1, 1, 20, 5, 127, 1, 19), (2, 70), TRANSPOSED, 1),
    "16x16-whole-k-block": ((1, 1, 9, 3, 105, 1, 9), None, None, 1),
    "16x16-no-k": ((1, 1, 9, 1, 0, 1, 9), None, None, 0),
}


@pytest.mark.parametrize("case", GEMM_CASES)
def test_gemm_matches_einsum(every_build, case):
    check_product(every_build, *GEMM_CASES[case])


@pytest.mark.parametrize("case", GEMM_CASES)
def test_gemm_matches_einsum_in_each_tile(triton, monkeypatch, case):
    from stkernels.kernels import triton as module

    tilings, choose_tiling = [], module.choose_tiling

    def choose_for_one_multiprocessor(layout, dtypes, precision, architecture):
        architecture = architecture._replace(multiprocessor_count=1)
        tilings.append(choose_tiling(layout, dtypes, precision, architecture))
        return tilings[-1]

    monkeypatch.setattr(module, "choose_tiling", choose_for_one_multiprocessor)
    check_product(triton, *GEMM_CASES[case])
    (tiling,) = tilings
    assert f"{tiling.block_m}x{tiling.block_n}" == case.partition("-")[0]
    assert (tiling.split_count > 1) == case.endswith("split")


@pytest.mark.parametrize(
    ("sizes", "orders", "padding"),
    [
        pytest.param((2, 2, 13, 2, 1100, 1, 11), ALONG_DEPTH, 1, id="dots"),
        pytest.param((1, 1, 5, 1, 131, 1, 401), ALONG_DEPTH, 0, id="wide-dots"),
        pytest.param((1, 1, 50, 1, 70, 45, 7), None, 1, id="gathered-runs"),
        pytest.param((2, 1, 9, 1, 17, 11, 19), None, 0, id="spanned-runs"),
        pytest.param((3, 1, 2, 2, 40, 1, 381), None, 0, id="two-rows"),
        pytest.param((1, 1, 1000, 1, 40, 1, 210), None, 0, id="kept-panels"),
        pytest.param((1, 1, 13, 1, 10, 1, 30_001), None, 0, id="parts-of-columns"),
    ],
)
def test_each_cpp_path(every_cpp, sizes, orders, padding):
    check_product(every_cpp, sizes, None, orders, padding)


def test_wide_offsets(triton, monkeypatch):
    from stkernels.kernels import triton as module

    narrow = module.choose_tiling
    monkeypatch.setattr(
        module, "choose_tiling", lambda *a: narrow(*a)._replace(has_wide_offsets=True)
    )
    check_product(triton, (2, 1, 20, 2, 18, 1, 20))


def test_offsets_beyond_32_bits(backend):
    # Untouched pages cost nothing, so on a CPU this needs address space and not memory.
    stride = 2**30 + 16
    try:
        memory = torch.empty(2 * stride + 16, device=backend.device)
    except RuntimeError:
        pytest.skip("8 GiB cannot be allocated")
    rows = memory.as_strided((3, 8), (stride, 1)).copy_(torch.randn(3, 8))
    out = memory.as_strided((3, 8), (stride, 1), 8)
    weight = torch.randn(8, 8, device=backend.device)
    backend.kernels.contract("mk,kn->mn", [(rows, weight)], out)
    assert relative_error(out, rows.double() @ weight.double()) <= TOLERANCE


def test_tf32_follows_the_setting_and_rounds(triton, tf32):
    # Rounded operands give 3e-4, and truncated ones 8e-4.
    assert check_product(triton, (1, 1, 33, 1, 64, 1, 33), tolerance=4e-4) > 1e-4
    all_bits = torch.full((17, 17), 0x7FFFFFFF, dtype=torch.int32, device=triton.device)
    nan, out = all_bits.view(torch.float32), torch.zeros(17, 17, device=triton.device)
    triton.kernels.contract("mk,kn->mn", [(nan, torch.ones_like(out))], out)
    assert out.isnan().all()


@pytest.mark.parametrize("sizes", [(10, 64, 33), (33, 10, 33), (33, 64, 10)])
def test_thin_products_are_not_rounded(triton, tf32, sizes):
    rows, depth, cols = sizes
    check_product(triton, (1, 1, rows, 1, depth, 1, cols))


@pytest.mark.parametrize("epilogue", epilogues.NAMES, ids=epilogues.NAMES.values())
@pytest.mark.parametrize(("rows", "cols"), [(5, 21), (35, 67)])
def test_epilogue(every_build, epilogue, rows, cols):
    device = every_build.device
    left, right = torch.randn(rows, 9, device=device), torch.randn(9, 2, cols, device=device)
    operands = [torch.rand(rows, 2, cols, device=device) for _ in epilogue._fields]
    expected = [operand.double() for operand in operands]
    epilogue(*expected).apply(torch.einsum("mk,kpn->mpn", left.double(), right.double()))
    if epilogue is epilogues.Gates:  # one gated state serves both gates
        operands[2], expected[2] = operands[2][:, :1], expected[2][:, :1]
    every_build.kernels.contract("mk,kpn->mpn", [(left, right)], epilogue(*operands))
    assert max(map(relative_error, operands, expected)) <= TOLERANCE


def test_activations_are_accurate_everywhere(every_build):
    magnitudes = torch.cat([torch.logspace(-20, 1.9, 300), torch.tensor([0, 100, 1e30, torch.inf])])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan])])[None].to(every_build.device)
    empty, zero = [(x.new_zeros(1, 0), x.new_zeros(0, x.shape[1]))], torch.zeros_like(x)
    tanh, sigmoid, unused = (torch.empty_like(x) for _ in range(3))
    contract = every_build.kernels.contract
    contract("mk,kn->mn", empty, epilogues.Update(zero, zero, tanh, unused), addend=x)
    contract("mk,kn->mn", empty, epilogues.Gates(zero, sigmoid, unused), addend=x)
    for actual, expected, rtol in (
        (tanh, x.double().tanh(), 2e-6),
        (sigmoid, x.double().sigmoid(), 1e-5),
    ):
        torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("rows", "nodes", "scale"), [(1, 1, 1), (7, 300, 1), (26, 17, 1), (5, 40, 32)]
)
def test_adjacency(every_build, rows, nodes, scale, backward):
    receivers, senders = (
        (torch.randn(shape) * 4).round().to(every_build.device) / 4 * scale
        for shape in ((rows, 3), (3, nodes))
    )
    grad = torch.randn(rows, nodes, device=every_build.device) if backward else None
    out, expected = (
        every_build.kernels.empty(rows, nodes),
        receivers.new_empty(rows, nodes).double(),
    )
    every_build.kernels.adjacency(receivers, senders, grad, out)
    exact = [None if tensor is None else tensor.double() for tensor in (receivers, senders, grad)]
    ReferenceKernels(every_build.device).adjacency(*exact, expected)
    torch.testing.assert_close(out.double(), expected, rtol=TOLERANCE, atol=1e-7)


def test_sizes_that_disagree_never_reach_a_kernel(cpp):
    left, right = torch.ones(2, 3), torch.ones(3, 4)
    for terms, out in ([(left, right[:2])], torch.ones(2, 4)), ([(left, right)], torch.ones(2, 3)):
        with pytest.raises(ValueError, match="tensor"):
            cpp.kernels.contract("mk,kn->mn", terms, out)
    with pytest.raises(ValueError, match="contiguous"):
        cpp.kernels.contract("mk,kn->mn", [(left, right)], torch.ones(4, 2).T)
