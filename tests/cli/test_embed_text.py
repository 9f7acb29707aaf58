"""`--embed-text`, from training to each way of serving, with a tiny text model."""

import asyncio
import json
import pickle
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import cmlp_dgl
from cmlp_dgl import Config, Tables
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.tables import text_embeddings
from runtime import InputError, Predictor
from runtime.serve import create_app
from runtime.state.row_keys import compute_feature_keys
from runtime.text.loading import load_named_model
from runtime.text.model import TextModel
from tests.runtime.serve.test_app import call_app
from tests.support import FAST_FLAGS, run_cli, run_cli_json, run_onnx
from tests.text_models import TOPIC_WORDS, write_text_model

pytest.importorskip("onnxruntime")

# Their words are not in the training table, so only the text model knows their topics.
NEW_RECORDS = [{"title": "cath cati catj", "size": 0.0}, {"title": "dogh dogi dogj", "size": 0.0}]


def make_nodes(row_count=240):
    rng = np.random.default_rng(0)
    topics = np.arange(row_count) % 2
    titles = [" ".join(rng.choice(TOPIC_WORDS[topic][:7], 4)) for topic in topics]
    return pd.DataFrame(
        {
            "id": range(row_count),
            "title": [None, *titles[1:]],
            "size": rng.normal(size=row_count).round(3),
            "topic": np.array(["cat", "dog"])[topics],
        }
    )


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    directory = tmp_path_factory.mktemp("embedded")
    text_model = write_text_model(directory / "private-directory/tiny")
    nodes = directory / "nodes.csv"
    edges = directory / "edges.csv"
    make_nodes().to_csv(nodes, index=False)
    pd.DataFrame({"source": range(238), "target": range(2, 240)}).to_csv(edges, index=False)
    config = directory / "settings.toml"
    config.write_text(f"embed_text = ['Title']\ntext_model = '{text_model}'\nrefit = false")
    tables = ["--nodes", nodes, "--edges", edges, "--label", "topic"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_cli("train", *tables, "--config", config, "--out", "run", *FAST_FLAGS)
    run = cmlp_dgl.Run(directory / "run")
    model = run.export(directory / "model.safetensors", links=True)
    return SimpleNamespace(run=run, model=model, nodes=nodes, edges=edges, text_model=text_model)


@pytest.fixture
def embedded_texts(monkeypatch, tmp_path):
    """The texts that a text model computes from now on, with an empty disk cache."""
    monkeypatch.setenv("CMLP_CACHE_DIR", str(tmp_path / "cache"))
    texts = []
    compute_embeddings = TextModel.compute_embeddings

    def record_texts(model, batch):
        texts.extend(text for text in batch if not text.startswith("a "))  # not the model's probes
        return compute_embeddings(model, batch)

    monkeypatch.setattr(TextModel, "compute_embeddings", record_texts)
    return texts


def load_nodes(embedded, nodes=None, seed=0, **options):
    options = {"embed_text": "title", "text_model": embedded.text_model} | options
    nodes = make_nodes() if nodes is None else nodes
    return load_dataset(Tables(nodes, label="topic", **options), Config(seed=seed))


def test_predictor_classifies_and_explains_out_of_vocabulary_words(embedded):
    predictor = Predictor(embedded.model, backend="numpy", text_model=embedded.text_model)
    assert predictor.predict(NEW_RECORDS).tolist() == ["cat", "dog"]
    for explanation in predictor.explain_predictions(NEW_RECORDS, top_k=None):
        names = [name for name, _ in explanation.contributions]
        assert names[0] == "title" and "title" not in names[1:]


def test_predictions_are_equal_for_records_frames_pickles_and_onnx(embedded):
    predictor = Predictor(embedded.model, backend="numpy", text_model=embedded.text_model)
    frame = make_nodes()
    records = frame.to_dict("records")
    expected = predictor.predict_proba(frame)
    preparation = predictor.preparation
    features = preparation.transform(preparation.cells(records)).toarray().astype(np.float32)
    for actual in (
        pickle.loads(pickle.dumps(predictor)).predict_proba(records),
        np.concatenate([predictor.predict_proba(record) for record in records]),
        run_onnx(embedded.run.export("model.onnx"), features),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_drift_reports_only_a_changed_text_column(embedded):
    predictor = Predictor(embedded.model, backend="numpy", text_model=embedded.text_model)
    assert not predictor.drift(make_nodes())
    (drift,) = predictor.drift(make_nodes()[::2])
    assert drift.column == "title" and "distributed differently" in drift.problem


def test_model_file_records_the_text_model_without_its_path(embedded):
    info = run_cli_json("info", embedded.model)
    assert info["columns"]["title"] == "text and embedding"
    assert info["text_model"] == load_named_model(embedded.text_model).spec.to_dict()
    assert b"private-directory" not in embedded.model.read_bytes()
    assert "private-directory" not in embedded.run.report("report.html").read_text("utf-8")


def test_commands_need_the_text_model_of_training(embedded):
    command = ["predict", embedded.model, embedded.nodes, "--explain", 1]
    assert "pass its directory as --text-model" in run_cli(*command, expect_failure=True).stderr
    other_model = write_text_model("other", seed=1)
    result = run_cli(*command, "--text-model", other_model, expect_failure=True)
    assert "is not the text model of training" in result.stderr
    copy = shutil.copytree(embedded.text_model, "copy")
    assert len(run_cli(*command, "--text-model", copy).stdout.splitlines()) == 241


def test_evaluate_excludes_trained_and_updated_rows(embedded):
    option = ["--text-model", embedded.text_model]
    count = run_cli_json("evaluate", embedded.model, embedded.nodes, *option)["trained_rows"]
    assert 160 < count < 220
    rows = pd.concat([make_nodes(), pd.DataFrame(NEW_RECORDS).assign(id=[300, 301], topic="cat")])
    rows[-2:].to_csv("new.csv", index=False)
    rows.to_csv("all.csv", index=False)
    run_cli("update", embedded.model, "--nodes", "new.csv", "-o", "next.safetensors", *option)
    result = run_cli_json("evaluate", "next.safetensors", "all.csv", *option)
    assert result["trained_rows"] == count + 2


def test_server_embeds_the_rows_of_a_request(embedded):
    app = create_app(embedded.model, backend="numpy", text_model=embedded.text_model)
    response = asyncio.run(call_app(app, body={"rows": NEW_RECORDS}))
    assert response.content["labels"] == ["cat", "dog"]
    assert "text and embedding" in json.dumps(asyncio.run(call_app(app, "/openapi.json")).content)


def test_distinct_texts_are_embedded_once_across_seeds_and_columns(embedded, embedded_texts):
    nodes = make_nodes()
    nodes["title, short"] = nodes["title"].str[:9]
    for seed in (0, 1):
        load_nodes(embedded, nodes, seed, embed_text="title, short,title")
    assert sorted(embedded_texts) == sorted({*nodes["title"][1:], *nodes["title, short"][1:]})
    (path,) = Path("cache/embeddings").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert b"cata" not in path.read_bytes()


def test_interrupted_embedding_keeps_its_finished_chunks(embedded, embedded_texts, monkeypatch):
    model = load_named_model(embedded.text_model)
    monkeypatch.setattr(text_embeddings, "_CHUNK_CHARACTER_COUNT", 0)
    record_texts = TextModel.compute_embeddings

    def interrupt_third_chunk(model, batch):
        if len(embedded_texts) == 2:
            raise KeyboardInterrupt
        return record_texts(model, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TextModel, "compute_embeddings", interrupt_third_chunk)
        text_embeddings.embed_with_cache(model, TOPIC_WORDS[0])
    text_embeddings.embed_with_cache(model, TOPIC_WORDS[0])
    assert embedded_texts == TOPIC_WORDS[0]


def test_concurrent_runs_use_one_cache(embedded, embedded_texts, caplog):
    model = load_named_model(embedded.text_model)
    batches = [TOPIC_WORDS[0][start:] for start in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(text_embeddings.embed_with_cache, [model] * 4, batches))
    for batch, embeddings in zip(batches, results, strict=True):
        np.testing.assert_allclose(embeddings, model.compute_embeddings(batch), atol=1e-6)
    assert "Cannot use" not in caplog.text


def test_corrupt_cache_gives_a_warning_and_the_same_features(embedded, embedded_texts, caplog):
    expected = load_nodes(embedded).features
    (path,) = Path("cache/embeddings").iterdir()
    path.write_bytes(b"corrupt" * 100)
    assert not (load_nodes(embedded).features != expected).nnz
    assert caplog.text.count("Cannot use the embedding cache") == 1


def test_row_keys_and_fingerprint_ignore_the_rounding_of_embeddings(embedded):
    dataset = load_nodes(embedded)
    features = dataset.features.copy()
    features.data[(features.indices >= 2) & (features.indices < 34)] += 1e-4
    assert (
        replace(dataset, features=features).compute_fingerprint() == dataset.compute_fingerprint()
    )


def test_ignored_column_keeps_only_its_embedding_which_identifies_rows(embedded):
    nodes = make_nodes().drop(columns="size")
    dataset = load_nodes(embedded, nodes, columns={"title": "ignore"})
    assert dataset.preprocessor.kind_by_column == {"title": "embedding"}
    assert len(set(compute_feature_keys(dataset.preprocessor, dataset.features))) > 150


def test_embedding_does_not_change_the_split(embedded):
    nodes = make_nodes().drop(columns="size")
    expected = load_nodes(embedded, nodes, embed_text=(), text_model=None).split
    assert (load_nodes(embedded, nodes).split.assignments == expected.assignments).all()


def test_copy_of_the_label_is_not_embedded(embedded):
    nodes = make_nodes().assign(copy=lambda frame: frame["topic"] + "a")
    assert not load_nodes(embedded, nodes, embed_text="copy").preprocessor.text_model


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("topic", "is the label column"),
        ("size", "has values of kind number"),
        ("empty", "has only missing values"),
        ("tags", "has lists"),
        ("body", "missing column 'body'"),
        ((), "text_model requires embed_text"),
    ],
)
def test_invalid_column_raises_input_error(embedded, column, message):
    nodes = make_nodes().assign(empty="", tags=[["a"], ["b"], ["c"]] * 80)
    with pytest.raises(InputError, match=message):
        load_nodes(embedded, nodes, embed_text=column)


def test_dataset_without_a_table_rejects_embed_text():
    with pytest.raises(InputError, match="applies to the columns of a node table"):
        load_dataset("demo", Config(embed_text="title"))
