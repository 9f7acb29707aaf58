"""Saving, loading and validating model files."""

import os
import threading
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from runtime import ModelFileError, Predictor, atomic
from runtime.modelfile import container
from runtime.modelfile.migrations import MODEL_FORMAT
from runtime.modelfile.model import ModelFile
from tests.support import make_random_model

MODEL_PATH = Path("model.safetensors")


def test_save_keeps_tensors_and_respects_umask():
    model = make_random_model()
    model.tensors["output.weight"] = np.asfortranarray(model.tensors["output.weight"])
    model.save(MODEL_PATH)
    for tensors in (ModelFile.load(MODEL_PATH).tensors, safetensors.numpy.load_file(MODEL_PATH)):
        assert all(np.array_equal(tensors[name], tensor) for name, tensor in model.tensors.items())
    umask = os.umask(0)
    os.umask(umask)
    assert MODEL_PATH.stat().st_mode & 0o777 == 0o666 & ~umask


def test_load_rejects_altered_truncated_and_extended_files():
    make_random_model(3, 4).save(MODEL_PATH)
    original = MODEL_PATH.read_bytes()
    flipped = [
        original[:i] + bytes([original[i] ^ 1]) + original[i + 1 :] for i in range(len(original))
    ]
    for content in [*flipped, *(original[:i] for i in range(0, len(original), 7)), original + b" "]:
        MODEL_PATH.write_bytes(content)
        with pytest.raises(ModelFileError):
            Predictor(MODEL_PATH)


def test_load_errors_distinguish_missing_foreign_and_newer_files():
    with pytest.raises(ModelFileError, match="No such file"):
        Predictor(MODEL_PATH)
    safetensors.numpy.save_file({"w": np.ones(3)}, MODEL_PATH)
    with pytest.raises(ModelFileError, match="not a cmlp model file"):
        Predictor(MODEL_PATH)
    MODEL_PATH.write_bytes((2**40).to_bytes(8, "little") + b"{")
    with pytest.raises(ModelFileError, match=r"not a cmlp model file.*safetensors.*ONNX"):
        Predictor(MODEL_PATH)
    container.write_file(
        MODEL_PATH, replace(MODEL_FORMAT, version=99), make_random_model().tensors, {}
    )
    with pytest.raises(ModelFileError, match=r"format 99.*upgrade"):
        Predictor(MODEL_PATH)


def test_save_rejects_inconsistent_or_non_finite_network():
    model = make_random_model()
    with pytest.raises(ModelFileError, match="do not form a network"):
        replace(model, classes=["a", "b"]).save(MODEL_PATH)
    model.tensors["output.bias"][0] = np.nan
    with pytest.raises(ModelFileError, match="NaN"):
        model.save(MODEL_PATH)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "change", [{"spelling": 1}, {"spread": 1e308}, {"kind": "image"}, {"x": 0}]
)
def test_load_rejects_malformed_column_with_valid_checksum(tables, change):
    tensors, description = container.read_file(tables.model, MODEL_FORMAT)
    del description["sha256"]
    description["preparation"]["columns"][0] |= change
    container.write_file(MODEL_PATH, MODEL_FORMAT, tensors, description)
    with pytest.raises(ModelFileError, match="not a valid model file"):
        Predictor(MODEL_PATH)


@pytest.mark.parametrize(
    "change", [{"head": {"temperature": 2}}, {"layers": [{"width": 16, "activation": "gelu"}]}]
)
def test_load_rejects_unknown_key(change):
    tensors, description = container.read_file(make_random_model().to_bytes(), MODEL_FORMAT)
    del description["sha256"]
    container.write_file(MODEL_PATH, MODEL_FORMAT, tensors, description | change)
    with pytest.raises(ModelFileError, match="expected keys among"):
        ModelFile.load(MODEL_PATH)


def test_failed_write_keeps_old_file():
    MODEL_PATH.write_bytes(b"old")
    with pytest.raises(OSError, match="full"), atomic.replace_file(MODEL_PATH) as temporary_path:
        temporary_path.write_bytes(b"half")
        raise OSError("full")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"old"]


def test_load_during_save_reads_complete_model():
    models = [make_random_model(200, 64, class_count) for class_count in (2, 3)]
    models[0].save(MODEL_PATH)
    writer = threading.Thread(target=lambda: [model.save(MODEL_PATH) for model in models * 30])
    writer.start()
    while writer.is_alive():
        assert len(Predictor(MODEL_PATH, "cpu").classes) in (2, 3)


def test_extra_tensors_round_trip_and_do_not_change_predictions():
    model = make_random_model()
    x = np.ones((2, 12))
    replace(model, extra_tensors={"counts": np.arange(5, dtype=np.int8)}).save(MODEL_PATH)
    assert ModelFile.load(MODEL_PATH).extra_tensors["counts"].tolist() == [0, 1, 2, 3, 4]
    assert np.array_equal(Predictor(MODEL_PATH).predict_proba(x), Predictor(model).predict_proba(x))


def test_load_holds_one_copy_of_the_file():
    replace(make_random_model(), extra_tensors={"sums": np.ones(2**20)}).save(MODEL_PATH)
    tracemalloc.start()
    try:
        ModelFile.load(MODEL_PATH)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.2 * MODEL_PATH.stat().st_size


def test_read_file_returns_aligned_writable_tensors_of_every_dtype_and_shape():
    expected_tensors = {
        f"{dtype} {shape}": np.arange(np.prod(shape)).astype(dtype).reshape(shape)
        for dtype in "? i1 u1 i2 u2 f2 i4 u4 f4 i8 u8 f8".split()
        for shape in ((), (0, 2), (3,), (3, 5))
    }
    container.write_file(MODEL_PATH, MODEL_FORMAT, expected_tensors, {})
    tensors, _ = container.read_file(MODEL_PATH, MODEL_FORMAT)
    assert tensors.keys() == expected_tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor, expected_tensors[name], strict=True)
        assert tensor.flags.aligned and tensor.flags.writeable


def test_read_file_rejects_overlapping_tensors(monkeypatch):
    save = safetensors.numpy.save
    monkeypatch.setattr(
        safetensors.numpy,
        "save",
        lambda *args, **kwargs: save(*args, **kwargs).replace(b"[4,8]", b"[0,4]"),
    )
    container.write_file(MODEL_PATH, MODEL_FORMAT, dict.fromkeys("ab", np.ones(1, "f")), {})
    with pytest.raises(ModelFileError, match="starts at byte 0, expected 4"):
        container.read_file(MODEL_PATH, MODEL_FORMAT)
