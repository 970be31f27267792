"""The native code on any strides and threads, in bf16, and over many steps.

`make sanitize` runs these under AddressSanitizer and UBSan.
"""

import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stkernels import backends, ops, use_backend
from stkernels.parity import Case, Sizes, differentiate, make_case, relative_error

from .test_at_home import MODELS, build
from .test_kernels import EQUATION, inner, order, outer, strided
from .test_ops import any_sizes, assert_parity, every_op

CPU = torch.device("cpu")


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def relaid(tensor, seed):
    """The same values, with their axes in another order in memory, and NaN between them."""
    generator = torch.Generator().manual_seed(seed)
    axes = torch.randperm(tensor.dim(), generator=generator).tolist()
    return strided(tensor.shape, axes, seed % 2, CPU).copy_(tensor)


@every_op
@settings(max_examples=8)
@given(any_sizes, st.booleans(), st.integers(0, 999), st.sampled_from([1, 2, 7]))
def test_any_shape_strides_and_threads(every_cpp, op, sizes, optional, seed, count):
    case = make_case(op, sizes, optional=optional)
    inputs = [relaid(tensor, seed + index) for index, tensor in enumerate(case.inputs)]
    with threads(count):
        assert_parity(Case(case.function, inputs), every_cpp)


@settings(max_examples=15)
@given(st.integers(12, 300), st.integers(1, 40), st.integers(0, 4), st.integers(0, 99))
def test_information_on_any_strides_and_threads(every_cpp, samples, candidates, conditions, seed):
    values = (torch.randn(samples, candidates + 5).cumsum(1) * 4096).round() / 4096
    parts = values[:, 5:], values[:, 4], values[:, :conditions]
    with use_backend("reference"):
        expected = ops.conditional_mutual_information(*(part.double() for part in parts))
    with threads([1, 2, 7][seed % 3]):
        actual = ops.conditional_mutual_information(*(relaid(part, seed) for part in parts))
    torch.testing.assert_close(actual.double(), expected, rtol=2e-7, atol=1e-8)


@every_op
@pytest.mark.parametrize("count", [1, 2, 7])
def test_two_python_threads(cpp, op, count):
    cases = [make_case(op, Sizes(32, 40, 8, 64), seed=seed) for seed in range(4)]
    expected = [differentiate(*case) for case in cases]
    with threads(count), ThreadPoolExecutor(2, None, torch.set_num_threads, [count]) as pool:
        actual = list(pool.map(lambda case: differentiate(*case), cases))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", ["node_adaptive_linear", "adaptive_graph_conv", "agcrn_scan"])
@pytest.mark.parametrize("nodes", [24, 61, 150])
def test_weights_in_chunks(cpp, monkeypatch, op, nodes):
    monkeypatch.setattr(type(cpp.kernels), "cached_floats", 0)
    case = make_case(op, Sizes(nodes=nodes))
    assert_parity(case, cpp)
    with threads(1):
        expected = differentiate(*case)
    with threads(7):
        for _ in range(4):  # the later ones are replayed
            assert all(map(torch.equal, differentiate(*case), expected))


@pytest.fixture
def bf16_kernels(cpp):
    kernels = backends.load_kernels("cpp+bf16", CPU)
    if not kernels.bf16:
        pytest.skip("this processor has no fast bf16 products")
    return kernels


@settings(max_examples=120)
@given(
    st.tuples(outer, outer, inner, outer, inner, outer, inner).filter(
        lambda s: s[2] >= 12 and s[4] >= 16 and s[4] * s[6] > 1024 and s[2] * s[4] * s[6] < 3e6
    ),
    st.tuples(st.integers(0, 2), st.integers(0, 70)),
    st.just((range(5), range(5))) | st.tuples(order, order),
    st.integers(0, 1),
)
def test_a_bf16_product_is_exact_on_the_rounded_operands(bf16_kernels, sizes, more, orders, gap):
    g, m, n, *depth, p, q = sizes
    terms = [
        (strided((g, m, n, *k), orders[0], gap, CPU), strided((g, *k, p, q), orders[1], gap, CPU))
        for k in (depth, more)
    ]
    out = torch.full((g, m, n, p, q), torch.nan)
    bf16_kernels.contract(EQUATION, terms, out)
    rounded = [[side.bfloat16().double() for side in term] for term in terms]
    assert relative_error(out, sum(torch.einsum(EQUATION, *term) for term in rounded)) < 2e-6


@settings(max_examples=200)
@given(
    st.tuples(outer, outer, inner, outer, inner, outer, inner).filter(
        lambda s: s[2] * s[4] * s[6] < 3e6
    ),
    st.tuples(*[st.sampled_from([torch.bfloat16, torch.float32])] * 3),
    st.just((range(5), range(5))) | st.just((range(5), (0, 3, 4, 1, 2))) | st.tuples(order, order),
    st.integers(0, 1),
)
def test_operands_and_results_that_are_bf16_in_memory(bf16_kernels, sizes, dtypes, orders, gap):
    g, m, n, *depth, p, q = sizes
    shapes = (g, m, n, *depth), (g, *depth, p, q), (g, m, n, p, q)
    left, right, out = (
        strided(shape, axes, gap, CPU, dtype).mul_(2).round_()  # whose sums are exact
        for shape, axes, dtype in zip(shapes, (*orders, range(5)), dtypes, strict=True)
    )
    gaps = out._base.isnan()
    bf16_kernels.contract(EQUATION, [(left, right)], out)
    assert torch.equal(out, torch.einsum(EQUATION, left.float(), right.float()).to(out.dtype))
    assert torch.equal(out._base.isnan(), gaps)


def test_a_bf16_addend_never_reaches_a_kernel(bf16_kernels):
    x = torch.ones(2, 2)
    with pytest.raises(TypeError, match="bf16"):
        bf16_kernels.contract("mk,kn->mn", [(x, x)], x.clone(), addend=x.bfloat16())


@every_op
@settings(max_examples=10)
@given(any_sizes.map(lambda sizes: sizes._replace(batch=sizes.batch + 12)), st.booleans())
def test_bf16_is_as_accurate_as_autocast(bf16_kernels, monkeypatch, op, sizes, optional):
    monkeypatch.setattr(type(bf16_kernels), "cached_floats", 0)  # so the weights are bf16 too
    case = make_case(op, sizes, optional=optional)
    in_bf16 = torch.autocast("cpu", torch.bfloat16)(case.function)
    with use_backend("reference"):
        exact = differentiate(case.function, [tensor.double() for tensor in case.inputs])
        pytorch = differentiate(in_bf16, case.inputs)
    with threads(1):
        ours = differentiate(in_bf16, case.inputs)
    for own, theirs, expected in zip(ours, pytorch, exact, strict=True):
        limit = max(2 * torch.finfo(torch.bfloat16).eps, 2 * relative_error(theirs, expected))
        assert relative_error(own, expected) <= limit
    with threads(7):
        assert all(map(torch.equal, differentiate(in_bf16, case.inputs), ours))


@pytest.fixture
def allocated_bytes():
    """By malloc's count. Resident memory also moves with fragments and with huge pages."""
    if "asan" in os.environ.get("LD_PRELOAD", "") or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("it reads glibc's count")

    class Counts(ctypes.Structure):
        _fields_ = (("at", ctypes.c_size_t * 10),)

    mallinfo, mapped, in_heaps = ctypes.CDLL(None).mallinfo2, 4, 7
    mallinfo.restype = Counts
    return lambda: (counts := mallinfo().at)[mapped] + counts[in_heaps]


@pytest.mark.parametrize("name", MODELS)
def test_a_thousand_steps_leak_nothing(cpp, allocated_bytes, name):
    model, batch = build(name)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def usage_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(*batch).square().mean().backward()
            optimizer.step()
        gc.collect()
        return len(gc.get_objects()), allocated_bytes()

    (objects, allocated), (later_objects, later_allocated) = usage_after(50), usage_after(1000)
    assert later_objects - objects < 100
    assert later_allocated - allocated < 1 << 18
    kept = torch.empty(1 << 18)
    assert allocated_bytes() - later_allocated > kept.nbytes // 2  # so a tensor would have shown
