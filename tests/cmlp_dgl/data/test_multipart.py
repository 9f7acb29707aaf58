"""Tables that consist of several files or frames, column projection, and repeated flags."""

import json
import tracemalloc
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp

from cli import training
from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from cmlp_dgl.data.readers import array_blocks
from cmlp_dgl.data.tables import json_file, parquet
from cmlp_dgl.data.tables.reading import open_table
from runtime import InputError
from tests.support import run_cli

NODES = pd.DataFrame({"id": range(60), "x": [i * 7 % 60 / 8 for i in range(60)], "y": [0, 1] * 30})


def write_files(files):
    """Write text, or a dict of columns as Parquet, to each path under the directory `t`."""
    for name, content in files.items():
        path = Path("t", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            pq.write_table(pa.table(content), path)
    return "t"


def read_columns(source, **options):
    table = open_table(source, **options)
    columns = [column.to_pylist() for column in table.read_columns()]
    return dict(zip(table.column_names, columns, strict=True))


def format_commit(*actions):
    return "\n".join(json.dumps({action_type: fields}) for action_type, fields in actions)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"k=007/0": {"a": [1]}, "k=7/0": {"a": [2]}}, {"a": [1, 2], "k": ["007", "7"]}),
        (
            {"k=3/0": {"a": [1]}, "k=__HIVE_DEFAULT_PARTITION__/0": {"a": [2]}},
            {"a": [1, 2], "k": [3, None]},
        ),
        ({"0": {"a": [1]}, "1": {"b": ["x"], "A": [2]}}, {"a": [1, 2], "b": [None, "x"]}),
        (
            {"0": {"a": [1], "b": [None]}, "1": {"a": [2.5], "b": ["x"]}},
            {"a": [1, 2.5], "b": [None, "x"]},
        ),
        ({"0": {"a": [1]}, "1": {"a": ["x"]}}, {"a": ["1", "x"]}),
        ({"part-0": "a,b\n1,2\n", "part-1": "\n"}, {"a": ["1"], "b": ["2"]}),
        (
            {"0": {"a": pa.array([1], pa.timestamp("ns"))}, "1": {"a": [datetime(9999, 1, 1)]}},
            {"a": [datetime(1970, 1, 1), datetime(9999, 1, 1)]},
        ),
        (
            {
                "_k=a%20b/0.csv": "a,b\n1,2\n",
                "_k=c/0.csv": "b,a\n4,3\n",
                "1.csv": "",
                "_SUCCESS": "x",
            },
            {"a": ["1", "3"], "b": ["2", "4"], "_k": ["a b", "c"]},
        ),
        ({"0.json": '{"a": 1}', "1.json": '{"a": 2, "b": 3}'}, {"a": [1, 2], "b": [None, 3]}),
    ],
)
def test_open_table_reads_every_file_and_column(files, expected):
    assert read_columns(write_files(files)) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0.csv": "a,b\n1,2\n", "1.csv": "a,c\n1,2\n"}, "only one has the column 'b'"),
        ({"0.csv": "a,b\n1,2\n", "1.parquet": {"a": [1]}}, "different formats"),
        ({"data/0.parquet": {"a": [1]}, "metadata/v1.metadata.json": "{}"}, "Iceberg"),
        ({"0.parquet": {"a": [1]}, ".hoodie/hoodie.properties": "x"}, "Hudi"),
        ({"0.parquet": {"a": [1]}, "_temporary/0/task/1.parquet": {"a": [2]}}, "unfinished"),
        ({f"_delta_log/{1:020}.json": "{}"}, "lacks version 0"),
        ({f"_delta_log/{0:020}.json": "{"}, "malformed"),
        (
            {
                f"_delta_log/{0:020}.json": format_commit(
                    ("add", {"path": "0", "deletionVector": {"a": 1}})
                )
            },
            "deletion vectors",
        ),
    ],
)
def test_open_table_rejects_directory_whose_current_rows_are_unknown(files, message):
    with pytest.raises(InputError, match=message):
        read_columns(write_files(files))


def test_open_table_reads_only_live_delta_files():
    files = {f"k={name}/0.parquet": {"a": [index]} for index, name in enumerate("pqrs")}
    file_p, file_q, file_r, _ = (
        {"path": path, "partitionValues": {"k": path[2]}} for path in files
    )
    files[f"_delta_log/{4:020}.checkpoint.parquet"] = {"add": [file_p, file_q]}
    files[f"_delta_log/{5:020}.json"] = format_commit(("add", file_r), ("remove", file_p))
    assert read_columns(write_files(files)) == {"a": [1, 2], "k": ["q", "r"]}
    with pytest.raises(InputError, match="inside the Delta table"):
        open_table("t/k=p")


def test_open_table_keeps_int96_timestamps_outside_nanosecond_range():
    times = [datetime(9999, 12, 31), datetime(1, 1, 1)]
    table = pa.table({"t": times})
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_columns("t.parquet") == {"t": times}


def test_load_dataset_concatenates_node_tables():
    NODES[:40].to_csv("a.csv", index=False)
    NODES[40:][["y", "x", "id"]].to_parquet("b.parquet", index=False)
    expected = sources.load_dataset(Tables(NODES, label="y"), Config())
    dataset = sources.load_dataset(Tables(["a.csv", "b.parquet"], label="y"), Config())
    assert dataset.compute_fingerprint() == expected.compute_fingerprint()
    unlabeled = sources.load_dataset(
        Tables([NODES[:40], NODES[40:][["id", "x"]]], label="y"), Config()
    )
    assert unlabeled.labels.tolist() == [0, 1] * 20 + [-1] * 20
    with pytest.raises(InputError, match="only one has the column 'x'"):
        sources.load_dataset(Tables([NODES, NODES[["id", "y"]]], label="y"), Config())


@pytest.mark.parametrize("header", ["", "source,target\n"])
def test_load_dataset_keeps_first_edge_of_every_file(header):
    edges = write_files({"0.csv": f"{header}5,6\n6,7\n", "1.csv": f"{header}8,9\n"})
    dataset = sources.load_dataset(Tables(NODES, edges, "y"), Config())
    assert dataset.edges.T.tolist() == [[5, 6], [6, 7], [8, 9]]


@pytest.mark.parametrize("source", ["t", ["t/a", "t/b"]])
def test_pandas_index_of_one_file_is_not_a_feature(source):
    Path("t").mkdir()
    NODES[:40].sample(frac=1, random_state=0).to_parquet("t/a")
    NODES[40:].to_parquet("t/b")
    dataset = sources.load_dataset(Tables(source, label="y"), Config())
    assert dataset.preprocessor.column_names == ["x"]


def test_integer_and_float_frames_keep_integer_classes():
    frames = [NODES[:40], NODES[40:].astype(float)]
    assert sources.load_dataset(Tables(frames, label="y"), Config()).classes == [0, 1]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([NODES.assign(id=NODES.id + 2**60), NODES.astype(float)], "'id' is int64"),
        (NODES.assign(id=2 * NODES.id + 2**24).astype("float32"), "lost its last digits"),
    ],
)
def test_ids_that_floats_would_round_are_rejected(nodes, expected):
    with pytest.raises(InputError, match=expected):
        sources.load_dataset(Tables(nodes, label="y"), Config())


def test_count_bytes_skips_unused_parquet_columns():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(60, 100)).tolist()
    NODES.assign(vector=vectors, image=[rng.bytes(9000) for _ in vectors]).to_parquet("t")
    assert 48_000 < parquet.count_bytes(Path("t"), {"x", "vector"}) < 100_000


@pytest.mark.parametrize(
    ("values", "expected"),
    [(["near", "far"], "near,far"), (["near", "none"], "none"), (["none", "far"], "far")],
)
def test_repeated_teachers_flag_accumulates(values, expected):
    arguments = [f"--teachers={value}" for value in values]
    assert training.train.make_context("train", arguments).params["teachers"] == expected


def test_predict_rejects_output_inside_its_input_directory():
    result = run_cli(
        "predict", "m", write_files({"0": {"a": [1]}}), "-o", "t/1.parquet", expect_failure=True
    )
    assert "would become a part of t" in result.stderr


def test_evaluate_rejects_two_sources():
    result = run_cli("evaluate", "m", "a", "--dataset", "b", expect_failure=True)
    assert "got 'a' and 'b'" in result.stderr


def test_train_uses_every_repeat_of_a_flag():
    NODES[:40].assign(y=[0, 1, 8, 9] * 10).to_csv("a.csv", index=False)
    NODES[40:].to_csv("b.csv", index=False)
    flags = "--nodes a.csv --nodes b.csv --label y --unlabelled 8 --unlabelled 9 --teachers none"
    run_cli("train", *flags.split(), "--epochs", 1, "--bins", 0, "--out", "run")
    assert len(pd.read_parquet("run/split.parquet")) == 60
    assert set(pd.read_parquet("run/predictions.parquet").label) <= {0, 1}
    assert 'unlabelled = "8,9"' in Path("run/config.toml").read_text()


@pytest.mark.parametrize("flag", ["--dataset", "--label", "--source", "--config", "--column"])
def test_train_rejects_conflicting_repeats(flag):
    arguments = ["--nodes", "n.csv", *["--label", "y"] * (flag != "--label")]
    result = run_cli("train", *arguments, flag, "a=text", flag, "a=date", expect_failure=True)
    assert f"{flag} takes one" in result.stderr


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.jsonl", "t.json", "t"])
def test_open_table_projects_columns(name):
    frame = pd.DataFrame({"unused": ["u", "v"], "Kept": ["a", "b"], "other": ["x", "y"]})
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    frame.to_parquet("t", partition_cols=["other"])
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_json("t.json", orient="records")
    assert read_columns(name, columns=["kept", "absent"]) == {"Kept": ["a", "b"]}
    assert open_table(name, columns=["kept"]).source_column_names == list(frame)


def test_open_table_does_not_decode_unused_parquet_columns():
    pq.write_table(pa.table({"unused": ["x" * 500], "kept": [1]}), "t.parquet")
    content = bytearray(Path("t.parquet").read_bytes())
    content[4:24] = b"\xff" * 20
    Path("t.parquet").write_bytes(content)
    assert read_columns("t.parquet", columns=["kept"]) == {"kept": [1]}
    with pytest.raises(InputError, match="cannot read"):
        read_columns("t.parquet")


def test_open_table_applies_column_limit_after_projection():
    record = {"kept": 1} | {f"key {index}": 0 for index in range(20_001)}
    Path("t.jsonl").write_text(json.dumps(record))
    assert read_columns("t.jsonl", columns=["kept"]) == {"kept": [1]}


def test_json_array_is_parsed_across_chunks(monkeypatch):
    monkeypatch.setattr(json_file, "_READ_SIZE", 7)
    Path("t.json").write_text(' [ {"a": "},{"} ,\n{"a": "]", "b": [1, 2]} ]\n')
    assert read_columns("t.json") == {"a": ["},{", "]"], "b": [None, [1, 2]]}


@pytest.mark.parametrize("text", ['[{"a": 1}', '[{"a": 1}, {"a', '[{"a": 1}] [{"a": 2}]', "[1]"])
def test_malformed_json_array_is_rejected(text):
    Path("t.json").write_text(text)
    with pytest.raises(InputError, match="one array of objects"):
        read_columns("t.json")


@pytest.mark.parametrize("layout", ["dense", "column_major", "csr", "csc", "coo"])
def test_read_feature_blocks_yields_every_row_of_an_archive(layout):
    matrix = np.arange(35.0).reshape(7, 5) % 3
    if layout in ("dense", "column_major"):
        np.savez_compressed("x.npz", x=np.asarray(matrix, order="C" if layout == "dense" else "F"))
    else:
        sp.save_npz("x.npz", sp.csr_matrix(matrix).asformat(layout))
    blocks = list(array_blocks.read_feature_blocks(Path("x.npz"), 3, sp.csr_matrix))
    assert [block.shape[0] for block in blocks] == [3, 3, 1]
    assert np.array_equal(sp.vstack(blocks).toarray(), matrix)


def test_read_feature_blocks_holds_one_block_in_memory():
    np.savez_compressed("x.npz", x=np.zeros((4000, 500)))
    tracemalloc.start()
    try:
        row_count = sum(map(len, array_blocks.read_feature_blocks(Path("x.npz"), 100, np.asarray)))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert row_count == 4000
    assert peak_bytes < 4000 * 500 * 8 / 4
