"""`Predictor` on a GPU, real or fake."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from runtime import DeviceError, InputError, Predictor
from runtime.engines import auto_device
from runtime.engines.gpu import transfer
from runtime.engines.gpu.engine import GpuEngine
from runtime.modelfile.regression_head import RegressionHead
from tests.support import compute_reference_outputs, make_random_model

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:using torch operations"),
]
MODEL = make_random_model(width=128)
X = np.random.default_rng(0).normal(size=(5, 12)).astype("f")
EXPECTED = compute_reference_outputs(MODEL, X)[1]


def assert_probabilities(predictor, x=X, expected=EXPECTED):
    actual = torch.as_tensor(predictor.predict_proba(x)).cpu().numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def run_in_threads(function):
    barrier = threading.Barrier(4)
    fake_gpu = sys.modules.get("tests.fake_cuda")

    def run_thread(index):
        with fake_gpu.activate() if fake_gpu else contextlib.nullcontext():
            barrier.wait(60)
            function(index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_thread, range(4)))


def test_auto_uses_gpu_for_cuda_tensors_and_tries_it_for_large_batches(monkeypatch):
    row_counts = []
    run = GpuEngine.run
    monkeypatch.setattr(GpuEngine, "run", lambda *a: row_counts.append(len(a[1])) or run(*a))
    monkeypatch.setattr(auto_device, "_MIN_GPU_MULTIPLY_ADDS", 10**5)
    monkeypatch.setattr(auto_device, "_GPU_STARTUP_SECONDS", 0)
    predictor = Predictor(MODEL)
    assert_probabilities(predictor)
    assert isinstance(predictor.predict(np.tile(X, (100, 1))), np.ndarray)
    assert predictor.predict_proba(torch.tensor(X).cuda()).is_cuda
    assert row_counts == [500, 5]


@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_regression_decodes_a_cuda_tensor_on_its_device(loss):
    model = replace(MODEL, head=RegressionHead(edges=[0.0, 1.0, 3.0, 7.0], loss=loss))
    actual = Predictor(model, "cuda").predict_with_interval(torch.tensor(X).cuda())
    assert all(tensor.is_cuda for tensor in actual)
    expected = Predictor(model, "cpu").predict_with_interval(X)
    np.testing.assert_allclose(torch.stack(actual).cpu().numpy(), expected, atol=1e-3)


def test_unusable_gpu_is_skipped_by_auto_and_an_error_for_cuda(monkeypatch):
    def raise_no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch, "ones", raise_no_kernel)
    monkeypatch.setattr(auto_device, "_MIN_GPU_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(auto_device, "_GPU_STARTUP_SECONDS", 0)
    assert_probabilities(Predictor(MODEL))
    with pytest.raises(DeviceError, match="no kernel image"):
        Predictor(MODEL, "cuda")


@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
def test_predictor_works_after_inference_mode_on_every_gpu(index):
    with torch.inference_mode():
        predictor = Predictor(MODEL, f"cuda:{index}", fast=True)
        assert_probabilities(predictor)
    assert_probabilities(predictor)
    assert_probabilities(predictor, torch.tensor(X).cuda())


def test_threads_create_predictors_concurrently():
    run_in_threads(lambda _: assert_probabilities(Predictor(MODEL, "cuda")))


def test_threads_share_a_predictor_and_get_only_their_own_errors(monkeypatch):
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 4 * 12 * 100)
    predictor = Predictor(MODEL, "cuda")

    def predict_batches(thread_index):
        for row_count in (1, 300, 2, 7, 500, 30, 256, 3):
            rows = np.random.default_rng([thread_index, row_count]).integers(len(X), size=row_count)
            x = torch.tensor(X[rows]).cuda() if thread_index % 2 else X[rows]
            assert_probabilities(predictor, x, EXPECTED[rows])
            if thread_index < 2:
                x[-1, 0] = float("nan")
                with pytest.raises(InputError, match=f"row {row_count - 1}: feature 0 is NaN"):
                    predictor.predict(x)

    run_in_threads(predict_batches)


def test_many_blocks_take_one_stream(monkeypatch):
    streams = []
    use_stream = torch.cuda.stream
    monkeypatch.setattr(torch.cuda, "stream", lambda s: streams.append(s) or use_stream(s))
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 4 * 12 * 50)
    assert_probabilities(Predictor(MODEL, "cuda"), np.tile(X, (60, 1)), np.tile(EXPECTED, (60, 1)))
    assert len(streams) >= 6
    assert all(stream is streams[0] for stream in streams)


def test_unusual_inputs_behave_as_on_the_cpu():
    cpu_predictor = Predictor(MODEL, "cpu")
    gpu_predictor = Predictor(MODEL, "cuda")
    for x in (X[::-1], X[:1][::-1], X[:, ::-1], X > 0, torch.tensor(X > 0).cuda(), X[:0]):
        expected = torch.as_tensor(cpu_predictor.predict_proba(x)).cpu().numpy()
        assert_probabilities(gpu_predictor, x, expected)
    malformed = sp.csr_matrix(X)
    malformed.indices[3] = 12
    cases = [(X * 1j, "real numbers"), (torch.tensor(X * 1j).cuda(), "real numbers")]
    for x, message in [*cases, (malformed, "malformed")]:
        for predictor in (cpu_predictor, gpu_predictor):
            with pytest.raises(InputError, match=message):
                predictor.predict(x)


@pytest.mark.parametrize("backend", ["auto", "numpy"])
def test_autocast_and_tf32_do_not_change_probabilities(backend, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    torch.set_float32_matmul_precision("high")
    torch.set_autocast_enabled("cuda", True)
    predictor = Predictor(MODEL, "cuda", backend=backend)
    assert_probabilities(predictor, np.tile(X, (60, 1)), np.tile(EXPECTED, (60, 1)))
