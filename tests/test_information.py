"""The information op and the estimates on arrays: exact values, brute force, and other packages."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stkernels import backends, use_backend
from stkernels.graph import causation_entropy, mutual_information, transfer_entropy
from stkernels.kernels.reference import ReferenceKernels
from stkernels.ops import conditional_mutual_information as cmi

from .networks import autoregress
from .test_pytorch import Recorder


def table(samples, columns, grid=4096):
    """Dependent columns on a grid, so that every precision agrees on each distance."""
    return (torch.randn(samples, columns).cumsum(1) * grid).round() / grid


def split(values, conditions):
    return values[..., conditions + 1 :], values[..., conditions], values[..., :conditions]


def assert_like_brute_force(backend, values, conditions, **options):
    actual = cmi(*split(values.to(backend.device), conditions), **options)
    with use_backend("reference"):
        expected = cmi(*split(values.double(), conditions), **options)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2e-7, atol=1e-8)


def test_the_worked_example(information):
    rows = torch.tensor([[0.0, 1, 2], [1, 3, 0], [2, 0, 4], [3, 5, 1], [4, 2, 5], [5, 4, 3]])
    x, y, z = rows.to(information.device).T
    assert cmi(x[:, None], y, z[:, None], k=2).item() == pytest.approx(7 / 3, abs=1e-6)


@pytest.mark.parametrize(
    ("samples", "candidates", "conditions", "k", "theiler", "grid"),
    [
        (70, 19, 0, 5, 0, 4096),
        (70, 3, 0, 1, 4, 4096),
        (300, 2, 1, 4, 3, 4096),
        (33, 260, 7, 8, 0, 4096),
        (90, 5, 2, 40, 1, 4096),
        (60, 4, 2, 3, 0, 1),  # ties, and radii of 0
        (60, 4, 0, 3, 0, 0.3),
        (99, 4, 1, 3, 2, 1),
        (12, 2, 1, 5, 3, 4096),  # a middle sample has just k others
    ],
)
def test_agrees_with_brute_force(information, samples, candidates, conditions, k, theiler, grid):
    values = table(samples, candidates + conditions + 1, grid)
    assert_like_brute_force(information, values, conditions, k=k, theiler=theiler)


@settings(max_examples=60)
@given(
    st.integers(30, 200),
    st.integers(1, 40),
    st.integers(0, 6),
    st.integers(1, 20),
    st.integers(0, 4),
    st.sampled_from([1, 8, 4096]),
)
def test_any_sizes(cpp, samples, candidates, conditions, k, theiler, grid):
    values = table(samples, candidates + conditions + 1, grid)
    assert_like_brute_force(cpp, values, conditions, k=k, theiler=theiler)


def test_any_scales_and_outliers(information):
    values = table(80, 7) * 2.0 ** torch.tensor([-60, 0, 3, -100, 0, 40, 100])
    values[::17] *= 64
    assert_like_brute_force(information, values, 2)


def test_many_samples(information):
    if information.name == "cuda" and information.device.type == "cpu":
        pytest.skip("too slow on the host")
    assert_like_brute_force(information, table(2100, 12), 2)


def test_the_kernels_stand_in_agrees_too(cpp, monkeypatch):
    monkeypatch.setattr(type(cpp.kernels), "information", ReferenceKernels.information)
    for conditions in (0, 2):
        assert_like_brute_force(cpp, table(50, 6), conditions, theiler=2)


@pytest.mark.parametrize("information", ["cuda"], indirect=True)
def test_cuda_kernel_passes_its_self_test(information, monkeypatch):
    from stkernels.kernels.triton import TritonKernels, validation

    monkeypatch.setattr(TritonKernels, "checked_devices", ("cpu", "cuda"))
    monkeypatch.setattr(validation, "errors", {})
    assert_like_brute_force(information, table(20, 3), 1)
    assert list(validation.errors.values()) == [None]


def test_triton_refuses_it_and_a_gpu_without_cuda_warns(triton, monkeypatch):
    inputs = split(table(20, 4).to(triton.device), 1)
    with pytest.raises(RuntimeError, match="none in Triton"):
        cmi(*inputs)
    monkeypatch.setattr(backends, "choose", lambda *arguments: backends._BEST_ON_GPU)
    monkeypatch.setattr(backends, "obstacle", lambda *arguments: "no nvcc")
    with pytest.warns(UserWarning, match="brute force"):
        assert cmi(*inputs).isfinite().all()


def test_leading_axes_strides_threads_and_empty_axes(cpp):
    values = torch.stack([table(400, 24) for _ in range(6)]).view(2, 3, 400, 24)
    expected, threads = cmi(*split(values, 2)), torch.get_num_threads()
    try:
        torch.set_num_threads(7)
        assert torch.equal(cmi(*split(values[1, 2].T.contiguous().T, 2)), expected[1, 2])
    finally:
        torch.set_num_threads(threads)
    for backend in ("cpp", "reference"):
        with use_backend(backend):
            assert cmi(*split(values[:0], 2)).shape == (0, 3, 21)
            assert cmi(*split(values[0, 0, :, :3], 2)).shape == (0,)


def test_a_value_that_is_not_finite_spoils_only_its_estimates(cpp):
    values = table(50, 5)
    clean, values[3, 3] = cmi(*split(values, 1)), torch.inf
    assert cmi(*split(values, 1)).isnan().tolist() == [False, True, False]
    assert torch.equal(cmi(*split(values, 1))[::2], clean[::2])
    values[0, 0] = torch.nan
    assert cmi(*split(values, 1)).isnan().all()


def test_among_pytorchs_features(cpp):
    x, y, z = split(table(50, 5).requires_grad_(), 1)
    with Recorder() as recorder:
        expected = cmi(x, y, z)
    assert not expected.requires_grad
    assert set(torch.library.opcheck(*recorder.calls[0]).values()) == {"SUCCESS"}
    assert torch.equal(torch.compile(cmi, fullgraph=True, backend="aot_eager")(x, y, z), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(cmi(x, y, z), expected)


def test_bad_arguments_are_named():
    x, y, z = split(table(20, 4), 1)
    for call, message in [
        (lambda: cmi(y, y), "x must have shape"),
        (lambda: cmi(x, y[1:]), "y must have shape"),
        (lambda: cmi(x, y, z[None]), "z must have the leading axes"),
        (lambda: cmi(x, y, k=0), "k must be from 1"),
        (lambda: cmi(x, y, k=20), "more than k"),
        (lambda: cmi(x, y, theiler=-1), "theiler must be"),
        (lambda: cmi(torch.ones(1, 1).expand(10**7, 1), torch.ones(1).expand(10**7)), "at most"),
        (lambda: mutual_information(x, x), "y must be one series"),
        (lambda: mutual_information(x, y[1:]), r"y must be \[20\]"),
        (lambda: mutual_information(x / 0, y), "x holds an infinite"),
        (lambda: mutual_information(x, y, estimator="linear"), "knn or gaussian"),
        (lambda: transfer_entropy(x, y, lag=0), "lag must be"),
        (lambda: transfer_entropy(x, y, lag=18), "at least 6 steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.fixture
def noise():
    return np.random.default_rng(0).normal(size=(4, 8000))


@pytest.mark.parametrize(("estimator", "within"), [("knn", 0.02), ("gaussian", 0.015)])
def test_exact_values(noise, estimator, within):
    def near(value):
        return pytest.approx(value, abs=within)

    options, (x, first, second, third) = {"estimator": estimator}, noise
    assert mutual_information(x, 0.6 * x + 0.8 * first, **options) == near(-0.5 * math.log(0.64))
    z = x + first
    y = z + second
    assert mutual_information(x, y, **options) == near(0.202733)
    assert mutual_information(x, y, z, **options) == near(0)
    assert mutual_information(z, y, x, **options) == near(0.346574)
    assert mutual_information(x, first, **options) == near(0)
    assert mutual_information(x, first, x + first + second, **options) == near(0.143841)

    chain = [autoregress(x, 0.5)]
    for own in (first, third):
        chain.append(autoregress(own + 0.6 * np.roll(chain[-1], 1), 0.5))
    assert transfer_entropy(chain[0], chain[1], **options) == near(0.181395)
    assert causation_entropy(chain[1], chain[2], chain[2], **options) == near(0.262695)
    assert causation_entropy(chain[0], chain[2], np.stack(chain[1:], 1), **options) == near(0)


@pytest.mark.parametrize("conditions", [0, 1, 3])
def test_agrees_with_ennemi(conditions):
    ennemi = pytest.importorskip("ennemi")
    x, y, z = (part.numpy() for part in split(torch.randn(600, 9).double().cumsum(1), conditions))
    z = z if conditions else None
    expected = ennemi.estimate_mi(y, x, k=5, cond=z, preprocess=False, max_threads=1)[0]
    floats = (None if part is None else torch.tensor(part).float() for part in (x, y, z))
    np.testing.assert_allclose(cmi(*floats), expected, atol=2e-4)
    expected = ennemi.estimate_mi(y, x, lag=2, k=5, cond=z, cond_lag=2, max_threads=1)[0]
    # ennemi scales each series over the steps that it uses, and so do we.
    np.testing.assert_allclose(causation_entropy(x, y, z, lag=2), expected, atol=2e-4)


def test_agrees_with_scikit_learn():
    selection = pytest.importorskip("sklearn.feature_selection")
    x, y, _ = split(torch.randn(800, 6).double().cumsum(1).numpy() * 1000 + 1e6, 0)
    expected = selection.mutual_info_regression(x, y, n_neighbors=5, random_state=0)
    np.testing.assert_allclose(mutual_information(x, y), expected, atol=2e-4)


def test_ties_neither_make_nor_hide_information():
    x, y, z = np.random.default_rng(0).poisson(2, size=(3, 4000)) + 10**9
    assert abs(mutual_information(x, y)) < 0.02
    assert abs(mutual_information(x, y, z)) < 0.02
    assert abs(transfer_entropy(x, y)) < 0.02
    assert mutual_information(x, y) == mutual_information(x, y) != mutual_information(x, y, seed=1)
    coin = x % 2 == 0
    assert mutual_information(coin, ~coin) == pytest.approx(math.log(2), abs=0.03)


@pytest.mark.parametrize("outlier", [-9999, 1e200])
def test_one_outlier_changes_little(noise, outlier):
    z, x, y = noise[0, :2000].copy(), *(noise[0, :2000] + 0.5 * noise[1:3, :2000])
    clean, z[5] = [mutual_information(z, x), mutual_information(x, y, z)], outlier
    assert [mutual_information(z, x), mutual_information(x, y, z)] == pytest.approx(clean, abs=0.01)


def test_a_theiler_window_removes_what_autocorrelation_adds(noise):
    x, y = (autoregress(part[:2000], 0.995) for part in noise[:2])
    assert mutual_information(x, y) > 0.2 > mutual_information(x, y, theiler=300)


def test_missing_readings_constants_and_tables(noise):
    x, y = noise[0, :500], noise[0, :500] + noise[1, :500]
    gappy = np.where(np.arange(500) % 3, x, np.nan)
    frame = pd.DataFrame({"whole": x, "gaps": gappy, "constant": 0.1, "empty": np.nan})
    found = mutual_information(frame.astype("Float64"), pd.Series(y))
    present = ~np.isnan(gappy)
    expected = [mutual_information(x, y), mutual_information(x[present], y[present]), 0, np.nan]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert mutual_information(x.tolist(), torch.tensor(y), np.ones(500)) == found[0]
