"""`Predictor` on arrays: input layouts, errors, concurrency, devices and precisions."""

import multiprocessing
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import DeviceError, InputError, Predictor
from runtime.modelfile.head import Head
from runtime.sparse import SparseRows
from tests.support import compute_reference_outputs, make_random_model, run_python


@pytest.fixture(params=["numpy", "numba"], scope="module")
def backend(request):
    return request.param


def make_random_features(row_count, feature_count, density=1.0, seed=0):
    rng = np.random.default_rng(seed)
    shape = (row_count, feature_count)
    return (rng.normal(size=shape) * (rng.random(shape) < density)).astype(np.float32)


@settings(max_examples=70)
@given(
    feature_count=st.sampled_from([1, 7, 300, 1500]),
    width=st.sampled_from([8, 64, 200]),
    depth=st.integers(1, 3),
    row_count=st.sampled_from([1, 2, 7, 65, 700]),
    class_count=st.sampled_from([2, 40]),
    density=st.sampled_from([0, 0.01, 0.3, 1]),
    shift=st.sampled_from([0, 1, 100]),
    extended=st.booleans(),
)
def test_outputs_match_reference_for_every_layout_row_order_and_batch_size(
    backend, feature_count, width, depth, row_count, density, shift, extended, class_count
):
    model = make_random_model(
        feature_count, width, class_count, depth=depth, shift=shift, extended=extended
    )
    predictor = Predictor(model, "cpu", backend=backend)
    x = make_random_features(row_count, feature_count, density)
    embeddings, expected = compute_reference_outputs(model, x)
    layouts = [
        x,
        x.astype("d"),
        np.asfortranarray(x),
        sp.csr_matrix(x),
        sp.coo_array(x.astype("d")),
    ]
    layouts += [SparseRows.from_dense(x), torch.from_numpy(x), torch.from_numpy(x).to_sparse()]
    for layout in layouts:
        np.testing.assert_allclose(predictor.predict_proba(layout), expected, atol=2e-5)
    np.testing.assert_allclose(predictor.predict_proba(x[::-1])[::-1], expected, atol=2e-5)
    np.testing.assert_allclose(predictor.predict_proba(x[0]), expected[:1], atol=2e-5)
    np.testing.assert_allclose(predictor.embed(x), embeddings, atol=2e-4)
    assert predictor.predict(x).tolist() == [model.classes[i] for i in expected.argmax(1)]


def test_predict_proba_keeps_precision_for_large_feature_mean(backend):
    model = make_random_model(shift=1e9)
    x = model.tensors["input.shift"] + make_random_features(5, 12)
    np.testing.assert_allclose(
        Predictor(model, backend=backend).predict_proba(x),
        compute_reference_outputs(model, x)[1],
        atol=1e-5,
    )


def test_empty_batch_returns_empty_arrays(backend):
    predictor = Predictor(make_random_model(), backend=backend)
    assert predictor.predict([]).shape == (0,)
    assert predictor.predict_proba(sp.csr_matrix((0, 12))).shape == (0, 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize(
    ("value", "reason"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e30, "too large")]
)
def test_invalid_feature_value_error_names_first_row(backend, layout, value, reason):
    x = make_random_features(30_000, 300, 0.02)
    x[[20_011, 29_000], 5] = value
    with pytest.raises(InputError, match=f"row 20011: feature 5 is {reason}"):
        Predictor(make_random_model(300, 64), backend=backend).predict(layout(x))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((2, 11)), "expects 12 features per row, got 11"),
        (sp.csr_matrix((2, 13)), "got 13"),
        (np.ones((2, 2, 12)), r"shape \(2, 2, 12\)"),
        ([["a"] * 12], "real numbers"),
        ([[1] * 12, [1]], "12 numbers"),
        ([{"a": 1}], "trained on arrays"),
    ],
)
def test_predict_rejects_wrong_shape_or_type(x, message):
    with pytest.raises(InputError, match=message):
        Predictor(make_random_model()).predict(x)


def test_predict_does_not_allocate_hidden_layer_for_entire_batch(backend):
    predictor = Predictor(make_random_model(8, 1024), "cpu", backend=backend)
    x = make_random_features(50_000, 8)
    tracemalloc.start()
    predictor.predict(x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50_000 * 1024 * 4 / 4


def test_predict_proba_is_thread_safe_and_fork_safe(backend):
    predictor = Predictor(make_random_model(64, 256), "cpu", backend=backend)
    x = make_random_features(4000, 64)
    expected = predictor.predict_proba(x)

    def check_probabilities(row_count):
        np.testing.assert_allclose(
            predictor.predict_proba(x[:row_count]), expected[:row_count], atol=1e-6
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_probabilities, [1, 4000, 17, 300] * 30))
    child = multiprocessing.get_context("fork").Process(target=check_probabilities, args=(4000,))
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_gpu_cuda_raises_and_auto_imports_no_optional_dependency(trained):
    with pytest.raises(DeviceError, match="0 CUDA devices"):
        Predictor(trained.model, "cuda")
    script = f"""
import sys
from runtime import Predictor
Predictor({str(trained.model)!r}, backend="numpy").predict([0] * 24)
print(sorted({{"torch", "dgl", "scipy", "numba", "cmlp_dgl"}} & set(sys.modules)))"""
    assert run_python("-c", script).strip() == "[]"


def test_predictor_rejects_unknown_device_and_fp16_on_cpu():
    with pytest.raises(DeviceError, match="unknown device"):
        Predictor(make_random_model(), "gpu")
    with pytest.raises(DeviceError, match="precision"):
        Predictor(make_random_model(), "cpu", precision="fp16")


def test_decision_threshold_changes_labels_but_not_probabilities():
    model = make_random_model(classes=2)
    x = make_random_features(500, 12)
    probabilities = Predictor(model).predict_proba(x)
    threshold = float(np.sort(probabilities[:, 0])[99:101].mean())
    thresholded = Predictor(replace(model, head=Head.from_threshold(threshold, positive_index=0)))
    assert np.array_equal(thresholded.predict_proba(x), probabilities)
    assert thresholded.head.threshold == pytest.approx(threshold)
    assert np.array_equal(thresholded.predict(x) == "c0", probabilities[:, 0] > threshold)
    assert np.array_equal(
        thresholded.head.decide(probabilities) == 0, probabilities[:, 0] > threshold
    )


@pytest.mark.parametrize("sizes", [(100, 130), (64, 64), (12, 256)])
def test_int8_approximates_fp32_and_rows_are_independent(sizes):
    model = make_random_model(*sizes, depth=2, extended=True)
    x = make_random_features(1001, sizes[0]) + model.tensors["input.shift"]
    fp32_probabilities = Predictor(model, precision="fp32").predict_proba(x)
    int8_probabilities = Predictor(model, precision="int8").predict_proba(x)
    assert 0 < np.abs(fp32_probabilities - int8_probabilities).max() < 0.1
    assert np.mean(fp32_probabilities.argmax(1) == int8_probabilities.argmax(1)) > 0.995
    labels = Predictor(model, precision="int8").predict(x)
    assert labels.tolist() == [model.classes[i] for i in int8_probabilities.argmax(1)]
    single_row_probabilities = Predictor(model, precision="int8").predict_proba(x[1000])
    np.testing.assert_allclose(single_row_probabilities, int8_probabilities[-1:], atol=2e-3)
