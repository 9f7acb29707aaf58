"""The fused kernel against NumPy: on a GPU if there is one, and else in Triton's interpreter."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

from runtime import InputError
from runtime.engines.cpu import CpuEngine
from runtime.engines.gpu import engine as gpu_engine
from runtime.engines.gpu import transfer
from runtime.engines.gpu.engine import GpuEngine
from runtime.engines.gpu.torch_engine import TorchEngine
from runtime.engines.network import fold_model
from runtime.modelfile.head import Head
from tests.runtime.engines.test_linked import make_linked_model
from tests.support import (
    ROOT,
    compute_reference_logits,
    compute_reference_outputs,
    make_random_model,
    run_python,
)

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif("tests.fake_cuda" in sys.modules, reason="needs no fake device"),
    pytest.mark.filterwarnings("error:using torch operations"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # the interpreter's NumPy
]
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SHAPES = [
    {"features": 1, "width": 3, "classes": 2},
    {"features": 131, "width": 256, "classes": 40, "extended": True},
    {"features": 12, "width": 130, "classes": 17, "depth": 2, "shift": 1e6, "extended": True},
    {"features": 70, "width": 20, "classes": 172, "depth": 4},
]


def sample_rows(model, row_count):
    noise = np.random.default_rng(row_count).normal(size=(row_count, model.widths[0]))
    return noise / model.tensors["input.scale"] + model.tensors["input.shift"]


def create_engine(model, precision="fp32"):
    return GpuEngine(*fold_model(model), DEVICE, precision)


@pytest.fixture
def without_torch_path(monkeypatch):
    monkeypatch.setattr(TorchEngine, "run", None)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("max_small_batch_rows", [0, 4096])
def test_kernel_equals_reference(shape, max_small_batch_rows, monkeypatch, without_torch_path):
    monkeypatch.setattr(gpu_engine, "_MAX_SMALL_BATCH_ROWS", max_small_batch_rows)
    model = make_random_model(**shape)
    engine = create_engine(model)
    for row_count in (1, 17, 259 if max_small_batch_rows == 0 else 33):
        x = sample_rows(model, row_count)
        expected = compute_reference_outputs(model, x)[1]
        np.testing.assert_allclose(engine.run(x, "probabilities"), expected, atol=2e-5)
    np.testing.assert_allclose(
        engine.run(x, "logits"), compute_reference_logits(model, x)[1], atol=1e-4
    )


@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2), ("bf16", 0.1)]
)
@pytest.mark.parametrize(
    ("shape", "is_extended"),
    [
        ((128, 768, 40, 2), True),
        ((1433, 256, 7, 1), False),
        # ptxas 12.8 miscompiles these, unless their outputs are padded.
        ((1433, 128, 7, 1), True),
        ((64, 256, 3, 1), True),
        ((37, 256, 20, 2), True),
    ],
)
def test_large_batch_equals_reference(shape, is_extended, precision, tolerance, without_torch_path):
    model = make_random_model(*shape, extended=is_extended)
    x = sample_rows(model, 70_001).astype(np.float32)
    expected = compute_reference_outputs(model, x)[1]
    engine = create_engine(model, precision)
    for rows in (x, torch.tensor(x, device=DEVICE)):
        actual = torch.as_tensor(engine.run(rows, "probabilities")).cpu()
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_kernel_computes_the_input_of_the_link_network(without_torch_path):
    model = make_linked_model(class_count=3, depth=2, uses_row_features=True)
    x = np.random.default_rng(0).normal(size=(20, model.widths[0])).astype(np.float32)
    expected = CpuEngine(*fold_model(model)).run(x, "linking")
    assert expected.shape[1] > len(model.classes)
    np.testing.assert_allclose(create_engine(model).run(x, "linking"), expected, atol=1e-4)


@pytest.mark.parametrize("output", ["labels", "probabilities"])
def test_kernel_takes_any_layout(output, monkeypatch, without_torch_path):
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 4 * 13 * 10)
    monkeypatch.setattr(gpu_engine, "_CONVERTED_BLOCK_FLOATS", 13 * 10)
    model = make_random_model(features=13)
    engine = create_engine(model)
    x = sample_rows(model, 35).astype(np.float32)
    x.flags.writeable = False
    tensor = torch.tensor(x, device=DEVICE)
    expected = compute_reference_outputs(model, x)[1]
    expected = expected.argmax(1) if output == "labels" else expected
    unaligned = torch.cat([tensor[:1], tensor])[1:]
    arrays = (x, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f8"))
    for rows in (*arrays, tensor, tensor.double(), tensor.T.contiguous().T, unaligned):
        result = engine.run(rows, output)
        assert type(result) is type(rows)
        np.testing.assert_allclose(torch.as_tensor(result).cpu(), expected, atol=1e-5)


def test_kernel_applies_each_head(without_torch_path):
    model = make_random_model(classes=5)
    x = sample_rows(model, 40)
    logits = compute_reference_logits(model, x)[1]
    multilabel = replace(model, head=Head(kind="sigmoid"))
    actual = create_engine(multilabel).run(x, "probabilities")
    np.testing.assert_allclose(actual, expit(logits), atol=1e-5)

    offsets = [0.0, 3.0, 0.0, -3.0, 0.0]
    labels = create_engine(replace(model, head=Head(offsets=offsets))).run(x, "labels")
    assert (labels == (logits + offsets).argmax(1)).all()
    assert (labels != logits.argmax(1)).any()


def test_empty_batch_gives_empty_result():
    engine = create_engine(make_random_model())
    for x in (np.zeros((0, 12)), torch.zeros((0, 12), device=DEVICE)):
        assert engine.run(x, "probabilities").shape == (0, 3)
        assert engine.run(x, "labels").shape == (0,)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("depth", [1, 2])
def test_invalid_row_is_named_and_leaves_no_state(precision, depth):
    model = make_random_model(depth=depth)
    model.tensors["input.scale"][5] = 0  # a feature that the network ignores
    engine = create_engine(model, precision)
    x = np.ones((20, 12), np.float32)
    x[3, 0] = 1e7  # overflows the kernel, and is valid
    cases = [(np.nan, 5, "NaN"), (-np.inf, 2, "infinite"), (np.inf, 5, "infinite")]
    for value, feature, problem in [*cases, (1e30, 2, "too large")]:
        invalid = x.copy()
        invalid[18, feature] = value
        for rows, output in ((invalid, "labels"), (torch.tensor(invalid).to(DEVICE), "logits")):
            with pytest.raises(InputError, match=f"row 18: feature {feature} is {problem}"):
                engine.run(rows, output)
    assert np.isfinite(engine.run(x, "probabilities")).all()


def test_features_of_any_unit_stay_in_the_kernel(without_torch_path):
    model = make_random_model(shift=0)
    units = np.logspace(-8, 8, 12)
    model.tensors["input.scale"] = 1 / units
    x = sample_rows(model, 30)
    actual = create_engine(model).run(x, "probabilities")
    np.testing.assert_allclose(actual, compute_reference_outputs(model, x)[1], atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rows_that_overflow_are_recomputed(precision):
    model = make_random_model(depth=2)
    x = sample_rows(model, 30)
    x[::3, 4] = np.logspace(3, 12, 10)
    expected = compute_reference_outputs(model, x)[1]
    engine = create_engine(model, precision)
    tolerance = 1e-5 if precision == "fp32" else 5e-3
    np.testing.assert_allclose(engine.run(x, "probabilities"), expected, atol=tolerance)
    labels = engine.run(torch.tensor(x, device=DEVICE), "labels")
    assert (labels.cpu().numpy() == expected.argmax(1)).all()


@pytest.mark.parametrize("failure", ["no compiler", "wrong result"])
def test_failed_kernel_falls_back_to_torch_with_a_warning(failure, monkeypatch):
    def launch(self, x, output, invalid_flag):
        if failure == "no compiler":
            raise RuntimeError("Failed to find C compiler")
        return x.new_zeros((len(x), 3))

    monkeypatch.setattr("runtime.engines.gpu.launcher.Launcher.launch", launch)
    model = make_random_model()
    x = sample_rows(model, 5)
    with pytest.warns(RuntimeWarning, match="fused GPU kernel failed"):
        actual = create_engine(model).run(x, "probabilities")
    np.testing.assert_allclose(actual, compute_reference_outputs(model, x)[1], atol=1e-5)


def test_unsupported_shape_uses_torch():
    model = make_random_model(classes=300)
    x = sample_rows(model, 5)
    actual = create_engine(model).run(x, "probabilities")
    np.testing.assert_allclose(actual, compute_reference_outputs(model, x)[1], atol=1e-5)


# The limits of an A100, an RTX 3090 and an H100, from the CUDA programming guide.
@pytest.mark.parametrize(("architecture", "max_shared_kib"), [(80, 163), (86, 99), (90, 227)])
def test_kernel_compiles_within_shared_memory_limit(architecture, max_shared_kib, tmp_path):
    code = f"""
import torch
from triton.backends.compiler import GPUTarget
from runtime.engines.gpu import launcher, packing
from runtime.engines.network import fold_model
from tests.support import make_random_model

folded = fold_model(make_random_model(128, 768, 40, depth=2, extended=True))
for is_small_batch in (False, True):
    shape = packing.get_shape(
        *folded, torch.float32, for_links=False, is_small_batch=is_small_batch
    )
    weights = packing.pack_weights(*folded, shape, torch.float32)
    tile = launcher.select_tile(shape, is_small_batch=is_small_batch)
    target = GPUTarget("cuda", {architecture}, 32)
    compiled, _ = launcher.compile_kernel(weights, shape, tile, target, {max_shared_kib} * 1024)
    print(compiled.metadata.shared, "mma" in compiled.asm["ptx"])"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    lines = run_python("-c", code, cwd=ROOT, env=environment).splitlines()
    assert len(lines) == 2
    for shared_bytes, uses_tensor_cores in map(str.split, lines):
        assert 0 < int(shared_bytes) <= max_shared_kib * 1024
        assert uses_tensor_cores == "True"
