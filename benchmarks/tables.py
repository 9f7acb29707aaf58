"""The time to score 1M raw rows of 20 mixed columns, against two baselines, and one raw record."""

import compileall
import pickle
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

import cmlp_dgl
from runtime import Predictor

from . import table_peers
from .common import (
    ProcessResult,
    format_duration,
    measure_seconds,
    print_header,
    print_row,
    run_python,
)

_ROW_COUNT = 1_000_000
_SMALL_ROW_COUNT = 10_000
_MEDIUM_ROW_COUNT = 100_000
_TRAIN_ROW_COUNT = 5000
_SETTINGS = {"teachers": "near", "epochs": 3, "depth": 1, "bins": 0, "width": table_peers.WIDTH}
_PEER_NAMES = ["scikit_learn", "polars"]
_MAX_REPEAT_COUNT = 15
_BUDGET_SECONDS = 15  # of one command, after which it is not repeated
TEXT_COLUMNS = ["title", "tags"]


def generate_nodes(row_count: int) -> pa.Table:
    """Return a table with an id, 20 feature columns, and the four-class label "kind"."""
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % 4

    def sample_tokens(prefix: str, vocabulary_size: int) -> pa.Array:
        vocabulary = pa.array([f"{prefix}{i}" for i in range(vocabulary_size + 3)])
        return vocabulary.take(rng.integers(vocabulary_size, size=row_count) + labels)

    row_numbers = pa.array(range(row_count)).cast("string")
    columns = {"id": pc.binary_join_element_wise("n", row_numbers, "")}
    for i in range(9):
        values = (rng.normal(size=row_count) + 0.2 * labels).round(3)
        columns[f"number{i}"] = pa.array(values, mask=rng.random(row_count) < 0.05)
    for i in range(2):
        columns[f"flag{i}"] = pa.array(rng.random(row_count) < 0.3)
    for i in range(2):
        days = rng.integers(15_000, 20_000, row_count, np.int32)
        columns[f"day{i}"] = pa.array(days, pa.date32())
    for category_count in (3, 10, 40, 200, 1000):
        columns[f"group{category_count}"] = sample_tokens("g", category_count)
    words = [sample_tokens("word", 5000) for _ in range(5)]
    tags = [sample_tokens("t", 500) for _ in range(4)]
    columns["title"] = pc.binary_join_element_wise(*words, " ")
    columns["tags"] = pc.binary_join_element_wise(*tags, "|")
    columns["kind"] = pa.array(table_peers.CLASSES).take(labels)
    return pa.table(columns)


def generate_edges(nodes: pa.Table, edge_count: int) -> pa.Table:
    """Return random edges between same-class rows of a `generate_nodes` table."""
    indices_in_class = np.random.default_rng(0).integers(len(nodes) // 4, size=(2, edge_count))
    sources, targets = indices_in_class * 4 + np.arange(edge_count) % 4
    return pa.table({"source": nodes["id"].take(sources), "target": nodes["id"].take(targets)})


def _benchmark_file(title: str, input_path: Path, model_path: Path, peer_names: list[str]) -> None:
    """Print the least times from `input_path` to Parquet, of processes that alternate.

    The peers' pickles are beside the model.
    """
    output_path = model_path.with_name("predictions.parquet")
    commands = {"cmlp": ("cli", "predict", model_path, input_path, "-o", output_path)} | {
        name: ("benchmarks.table_peers", name, model_path.with_name(name), input_path, output_path)
        for name in peer_names
    }
    results: dict[str, list[ProcessResult]] = {name: [] for name in ("cmlp", *_PEER_NAMES)}
    for _ in range(_MAX_REPEAT_COUNT):
        for name, command in commands.items():
            if sum(result.seconds for result in results[name]) < _BUDGET_SECONDS:
                results[name].append(run_python("-m", *command))
    fastest_results = (min(runs, default=None) for runs in results.values())
    cells = (
        f"{format_duration(result.seconds)}, {result.peak_megabytes:.0f} MB" if result else ""
        for result in fastest_results
    )
    print_row(title, *cells)


def _benchmark_table(title: str, nodes: pa.Table, directory: Path) -> None:
    """Print the times to score `nodes` from files, from a data frame, and as single records."""
    train_nodes = nodes[:_TRAIN_ROW_COUNT]
    tables = cmlp_dgl.Tables(train_nodes, generate_edges(train_nodes, 20_000), "kind")
    run = cmlp_dgl.fit(tables, out=directory / title, **_SETTINGS)
    model_path = run.export(directory / "model.safetensors")
    predictor = Predictor(model_path, "cpu")
    estimator = table_peers.fit_scikit_learn(train_nodes.to_pandas(date_as_object=False))
    polars_pipeline = table_peers.convert_to_polars(predictor.model)
    for name, pipeline in zip(_PEER_NAMES, (estimator, polars_pipeline), strict=True):
        (directory / name).write_bytes(pickle.dumps(pipeline))

    pyarrow.parquet.write_table(nodes, directory / "nodes.parquet")
    pyarrow.parquet.write_table(nodes[-_SMALL_ROW_COUNT:], directory / "small.parquet")
    pyarrow.csv.write_csv(nodes, directory / "nodes.csv")
    pyarrow.csv.write_csv(nodes[-_MEDIUM_ROW_COUNT:], directory / "medium.csv")
    for description, file_name, peer_names in (
        ("Parquet", "nodes.parquet", _PEER_NAMES),
        ("CSV", "nodes.csv", ["polars"]),
        (f"CSV of {_MEDIUM_ROW_COUNT:,} rows", "medium.csv", ["polars"]),
        (f"Parquet of {_SMALL_ROW_COUNT:,} rows", "small.parquet", _PEER_NAMES),
    ):
        _benchmark_file(f"{title}, {description}", directory / file_name, model_path, peer_names)

    frame = pl.from_arrow(nodes)
    predict = partial(predictor.predict_proba, frame)
    predict_polars = partial(table_peers.predict_polars, polars_pipeline, frame)
    np.testing.assert_allclose(predict(), predict_polars(), atol=1e-5)
    predict_scikit_learn = partial(
        table_peers.predict_scikit_learn, estimator, nodes.to_pandas(date_as_object=False)
    )
    frame_seconds = [
        min(timeit.repeat(function, number=1, repeat=2))
        for function in (predict, predict_scikit_learn, predict_polars)
    ]
    print_row(f"{title}, from a frame", *map(format_duration, frame_seconds))
    records = nodes[-1000:].to_pylist()
    total_seconds = measure_seconds(lambda: [predictor.predict([record]) for record in records])
    print_row(f"{title}, one record", format_duration(total_seconds / len(records)), "", "")


def main() -> None:
    for package in ("cli", "cmlp_dgl", "runtime"):  # as pip does, and has done for the baselines
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    print_header("columns", "cmlp", "scikit-learn", "Polars and ONNX Runtime")
    with tempfile.TemporaryDirectory() as directory:
        nodes = generate_nodes(_ROW_COUNT)
        _benchmark_table("with text", nodes, Path(directory))
        _benchmark_table("without text", nodes.drop_columns(TEXT_COLUMNS), Path(directory))


if __name__ == "__main__":
    main()
