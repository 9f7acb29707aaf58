"""The torch operations, on the CPU everywhere and on a GPU where there is one."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from runtime import DeviceError, InputError
from runtime.engines.gpu import torch_engine
from runtime.engines.gpu.engine import GpuEngine
from runtime.engines.gpu.sparse import DeviceCsr
from runtime.engines.network import fold_model
from tests.support import compute_reference_outputs, make_random_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])


def create_engine(model, device, precision="fp32"):
    return GpuEngine(*fold_model(model), device, precision, use_kernel=False)


@pytest.mark.parametrize("shift", [1, 1000])
def test_engine_equals_reference_in_any_number_of_blocks(device, shift, monkeypatch):
    monkeypatch.setattr(torch_engine, "_BLOCK_FLOATS", 16 * 300)
    model = make_random_model(depth=2, shift=shift, extended=True)
    engine = create_engine(model, device)
    for row_count in (1, 5, 600, 1000):
        noise = np.random.default_rng(row_count).normal(size=(row_count, 12))
        x = noise + model.tensors["input.shift"]
        embeddings, expected = compute_reference_outputs(model, x)
        tensor = torch.tensor(x, device=device)
        for layout in (x, sp.csr_matrix(x), tensor, tensor.to_sparse()):
            result = torch.as_tensor(engine.run(layout, "probabilities")).cpu()
            np.testing.assert_allclose(result, expected, atol=1e-5)
        np.testing.assert_allclose(engine.run(x, "embeddings"), embeddings, atol=1e-4)
        assert (engine.run(x, "labels") == expected.argmax(1)).all()
    x[700, 2] = np.nan
    for layout in (x, sp.csr_matrix(x), torch.tensor(x, device=device)):
        with pytest.raises(InputError, match="row 700: feature 2 is NaN"):
            engine.run(layout, "labels")
    with pytest.raises(InputError, match="row 2: feature 2 is NaN"):
        engine.run(x[698:702], "labels")
    assert len(engine.run(x[:3], "labels")) == 3


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_keeps_most_labels(device, precision):
    model = make_random_model(64, 128, extended=True)
    x = np.random.default_rng(0).normal(size=(2000, 64))
    labels = create_engine(model, device, precision).run(x, "labels")
    assert (labels == compute_reference_outputs(model, x)[1].argmax(1)).mean() > 0.98


def test_fp16_overflow_is_recomputed_in_fp32(device):
    model = make_random_model()
    x = np.array([[1.0] * 12, [1e6] * 12])
    actual = create_engine(model, device, "fp16").run(x, "probabilities")
    np.testing.assert_allclose(actual, compute_reference_outputs(model, x)[1], atol=1e-5)


def test_sparse_rows_stay_sparse(device, monkeypatch):
    model = make_random_model(500, extended=True)
    x = sp.random(40, 500, 0.1, "csr", random_state=0)
    expected = compute_reference_outputs(model, x.toarray())[1]
    monkeypatch.setattr(sp.csr_matrix, "toarray", None)
    monkeypatch.setattr(DeviceCsr, "to_dense", None)
    actual = create_engine(model, device).run(x, "probabilities")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_out_of_memory_raises_device_error(device, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch_engine.TorchEngine, "_compute_block", raise_out_of_memory)
    with pytest.raises(DeviceError, match="out of memory"):
        create_engine(make_random_model(), device).run(np.ones((2, 12)), "labels")
