"""Loading and running a text model, and the encoder of its column."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pytest

from runtime import CmlpError, InputError
from runtime.encoders import columnar
from runtime.encoders.embedding import EmbeddingEncoder, TextModelSpec
from runtime.encoders.preprocessor import Preprocessor
from runtime.text import files, loading
from runtime.text.loading import DEFAULT_SPEC, load_named_model, load_recorded_model
from tests.support import run_python
from tests.text_models import (
    MAX_TOKEN_COUNT,
    compute_token_outputs,
    make_token_vectors,
    write_text_model,
)

pytest.importorskip("onnxruntime")

REVISION = "ab" * 20
WORDS = ["cata", "dogb", "catc"]
TEXT = " ".join(WORDS)


def normalize(vector):
    return vector / np.linalg.norm(vector)


def make_module_files(pooling, *other_types):
    types = ["Pooling", *other_types]
    modules = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in types]
    return {"modules.json": modules, "Pooling/config.json": pooling}


def embed_text(text=TEXT, **options):
    return load_named_model(write_text_model("model", **options)).compute_embeddings([text])[0]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub cache, and a mock in place of the download, which fills it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    snapshot = tmp_path / "hub/models--team--tiny/snapshots" / REVISION
    download = Mock(side_effect=lambda *_, **__: str(write_text_model(snapshot)))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return download


def test_model_without_modules_uses_normalized_mean():
    assert embed_text() == pytest.approx(normalize(compute_token_outputs(WORDS).mean(0)), abs=1e-6)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "max"}, lambda x: x.max(0)),
        ({"pooling_mode": ["lasttoken"]}, lambda x: x[-1]),
    ],
)
def test_model_uses_its_pooling_and_is_not_normalized_without_that_module(pooling, pool):
    expected = pool(compute_token_outputs(WORDS))
    assert embed_text(files=make_module_files(pooling)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("include_prompt", "start"), [(True, 0), (False, 2)])
def test_model_uses_its_default_prompt_and_lower_case(include_prompt, start):
    model_files = make_module_files({"include_prompt": include_prompt}, "Normalize") | {
        "config_sentence_transformers.json": {
            "prompts": {"a": "query ", "b": "dogj "},
            "default_prompt_name": "a",
        },
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    expected = normalize(compute_token_outputs(["query", *WORDS])[start:].mean(0))
    assert embed_text(TEXT.upper(), files=model_files) == pytest.approx(expected, abs=1e-6)


def test_pooled_output_of_the_graph_replaces_the_modules():
    embedding = embed_text("cata", files=make_module_files({}, "Dense"), is_pooled=True)
    assert embedding == pytest.approx(make_token_vectors()[[1, 4, 2]].min(0))


def test_long_text_is_truncated_to_the_maximum_length():
    words = ["cata"] * (MAX_TOKEN_COUNT - 2)
    expected = normalize(compute_token_outputs(words).mean(0))
    assert embed_text(" ".join(words) + " doga" * 1000) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_embedding_does_not_depend_on_the_batch(is_quantized):
    model = load_named_model(write_text_model("model", is_quantized=is_quantized))
    texts = ["cata", "dogb", TEXT, "catd", "dogc dogd"]
    expected = [model.compute_embeddings([text])[0] for text in texts]
    np.testing.assert_allclose(model.compute_embeddings(texts), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change_model", "message"),
    [
        (lambda: os.remove("model/onnx/model.onnx"), "has no onnx/model.onnx .*optimum-cli"),
        (lambda: os.remove("model/tokenizer.json"), "has no tokenizer.json"),
        (lambda: Path("model/onnx/model.onnx").write_text("version 1"), "cannot be used"),
        (lambda: Path("model/tokenizer.json").write_text("{"), "cannot be used"),
        (lambda: shutil.rmtree("model"), "neither a directory nor a name"),
    ],
)
def test_broken_model_raises_input_error(change_model, message):
    write_text_model("model")
    change_model()
    with pytest.raises(InputError, match=message):
        load_named_model("./model")


@pytest.mark.parametrize(
    ("model_files", "message"),
    [
        (make_module_files({}, "Dense"), "Dense module"),
        (make_module_files({"pooling_mode": ["mean", "max"]}), "pooling mode is mean and max"),
    ],
)
def test_unsupported_module_raises_input_error(model_files, message):
    with pytest.raises(InputError, match=message):
        embed_text(files=model_files)


def test_recorded_model_loads_from_the_hub_cache_without_a_download(hub):
    spec = load_named_model("team/tiny").spec
    assert spec.reference == f"team/tiny@{REVISION}"
    assert load_recorded_model(spec, None).spec == spec
    assert hub.call_count == 1


def test_recorded_model_is_downloaded_only_if_the_caller_names_it(hub):
    spec = load_named_model(write_text_model("team/tiny")).spec
    spec = replace(spec, name="team/tiny", revision=REVISION)
    with pytest.raises(InputError, match="download it with text_model='team/tiny'"):
        load_recorded_model(spec, None)  # a directory of that name exists, and is not opened
    assert not hub.called
    shutil.rmtree("team")
    assert load_recorded_model(spec, "team/tiny").spec == spec
    assert hub.call_args.kwargs["revision"] == REVISION


def test_failed_download_raises_input_error(hub):
    hub.side_effect = ConnectionError("no route")
    with pytest.raises(InputError, match=r"cannot be downloaded .*\(no route\)"):
        load_named_model("team/tiny")


def test_recorded_model_rejects_other_weights_even_if_it_is_loaded():
    model = load_named_model(write_text_model("model"))
    with pytest.raises(InputError, match="is not the text model of training"):
        load_recorded_model(model.spec, write_text_model("other", seed=1))


@pytest.mark.parametrize(
    "changes",
    [{"name": "../../x"}, {"revision": "main"}, {"max_tokens": 10**9}, {"pooling": 1}, {"x": 1}],
)
def test_spec_rejects_invalid_stored_field(changes):
    with pytest.raises(ValueError, match="the text model"):
        TextModelSpec.from_dict(DEFAULT_SPEC.to_dict() | changes)


@pytest.mark.parametrize(("version", "message"), [(14, r"\[text\]"), (15, "use Python 3.14")])
def test_missing_onnxruntime_raises_error_with_advice(monkeypatch, version, message):
    monkeypatch.setattr(loading, "find_spec", lambda name: name != "onnxruntime")
    monkeypatch.setattr(loading, "sys", Mock(sys, version_info=(3, version)))
    with pytest.raises(CmlpError, match=f"need onnxruntime: .*{message}"):
        load_named_model(None)


def test_encoder_gives_equal_features_on_every_path_and_deduplicates_texts():
    model = load_named_model(write_text_model("model"))
    embed_texts = Mock(side_effect=model.embed_texts)
    preprocessor = Preprocessor([EmbeddingEncoder("title", model.spec, embed_texts)])
    cells = [TEXT, None, "", " N/A ", f" {TEXT}\r\n", "doga\r\ndogb", "doga\ndogb", "cata " * 10**5]
    features = preprocessor.transform([cells])
    assert list(map(len, embed_texts.call_args.args[0])) == [len(TEXT), 9, 32 * MAX_TOKEN_COUNT]
    assert np.linalg.norm(features, axis=1) == pytest.approx([1, 0, 0, 0, 1, 1, 1, 1])
    assert (columnar.transform(preprocessor, [pa.array(cells)]) == features).all()
    for cell, expected in zip(cells, features, strict=True):
        assert (preprocessor.transform_record({"title": cell}) == expected).all()
    assert preprocessor.transform([["cata \ud800", 3.5, float("nan")]]).any(1).tolist() == [1, 1, 0]
    assert preprocessor.transform([[]]).shape == (0, model.spec.dimension)


FORK_PROGRAM = """
import faulthandler, os, sys, threading
from runtime.text.loading import load_named_model

faulthandler.dump_traceback_later(120, exit=True)
model = load_named_model("model")
texts = ["cata " * count for count in range(1, 12)]
expected = model.compute_embeddings(texts)
stop = threading.Event()

def embed_until_stopped():
    while not stop.wait(0.0001):
        model.compute_embeddings(texts)

threading.Thread(target=embed_until_stopped).start()
for _ in range(5):
    if not (process_id := os.fork()):
        os._exit(bool((model.compute_embeddings(texts) != expected).any()))
    print(os.waitpid(process_id, 0)[1])
stop.set()
print("torch" in sys.modules)
"""


def test_model_runs_without_torch_in_a_process_forked_while_threads_embed():
    write_text_model("model")
    output = run_python("-c", FORK_PROGRAM, env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert output.split() == [*"00000", "False"]


def test_default_model_matches_sentence_transformers():
    if not files.find_cached_files(DEFAULT_SPEC):
        try:
            huggingface_hub.model_info(DEFAULT_SPEC.name, timeout=5)
        except Exception as error:
            pytest.skip(f"the Hugging Face hub is unreachable: {type(error).__name__}")
    model = load_named_model(None)
    assert model.spec == DEFAULT_SPEC
    assert load_recorded_model(DEFAULT_SPEC, None) is model
    texts = ["Café société 北京 🙂", "Graph neural networks learn from edges. " * 60]
    # The first components from sentence-transformers 6.4. The second text has over 256 tokens.
    expected = [
        [0.036814, 0.006746, 0.030619, -0.008452],
        [-0.104021, -0.030139, 0.010045, 0.023387],
    ]
    np.testing.assert_allclose(model.compute_embeddings(texts)[:, :4], expected, atol=1e-5)
