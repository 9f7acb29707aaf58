"""Loading a node table and an edge table as a `Dataset`, and the errors for invalid ones."""

import gzip
import json
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cli.errors import format_flag
from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from cmlp_dgl.data.splits import TRAIN
from runtime import InputError, Predictor
from tests.support import make_page_records, write_csv

RECORDS, EDGES = make_page_records()


def load_tables(nodes=RECORDS, edges=EDGES, label="page_type", **options):
    nodes = write_csv("pages.csv", nodes) if isinstance(nodes, list) else nodes
    edges = (
        write_csv("links.csv", [("source", "target"), *edges]) if isinstance(edges, list) else edges
    )
    return sources.load_dataset(Tables(nodes, edges, label, **options), Config())


def replace_column(column, make_cell):
    """Return `RECORDS` with `column` set to `make_cell(row index, record)`."""
    return [record | {column: make_cell(i, record)} for i, record in enumerate(RECORDS)]


def get_column_kinds(dataset):
    return dataset.preprocessor.kind_by_column


def test_column_kinds_are_inferred_and_identifiers_are_excluded():
    records = [
        record
        | {"uuid": uuid.UUID(int=i**17), "account": 10**18 + i**5, "row": i, "zip": f"0{i % 4}123"}
        for i, record in enumerate(RECORDS)
    ]
    assert get_column_kinds(load_tables(records, columns={"RATING": "ignore"})) == {
        "page_name": "text",
        "verified": "boolean",
        "created": "date",
        "country": "category",
        "tags": "tokens",
        "vector": "vector",
        "zip": "category",
    }


def test_training_and_serving_compute_the_same_features(tables):
    preprocessor = Predictor(tables.model).preparation
    served_features = preprocessor.transform(preprocessor.cells(RECORDS)).toarray()
    assert np.array_equal(load_tables().features.toarray(), served_features)


def test_new_node_rows_do_not_affect_the_preprocessor():
    expected = load_tables()
    outliers = {"rating": 1e6, "country": "ZZ", "page_name": "zebra zebra"}
    records = [
        record | outliers if is_new else record
        for record, is_new in zip(RECORDS, expected.split.new_node_mask, strict=True)
    ]
    assert load_tables(records).preprocessor.to_dict() == expected.preprocessor.to_dict()


def format_day_first(_, record):
    return "/".join(reversed(record["created"].split("-")))


def make_csv_factory(edit_text):
    """Return a function that writes `RECORDS` as CSV text transformed by `edit_text`."""

    def write_file():
        text = Path(write_csv("pages.csv", RECORDS)).read_text()
        Path("pages.csv").write_bytes(edit_text(text).encode())
        return "pages.csv"

    return write_file


def write_bytes(name, content):
    Path(name).write_bytes(content)
    return name


NODE_TABLE_FACTORIES = {
    "bom and crlf": make_csv_factory(lambda text: "\ufeff" + text.replace("\n", "\r\n")),
    "inner bom": make_csv_factory(lambda text: text.replace("\n010,", '\n\ufeff"010",')),
    "copied rows": lambda: RECORDS + RECORDS[-20:],
    "title": make_csv_factory(lambda text: "Pages, as exported\n\n" + text),
    "padded title": make_csv_factory(lambda text: "Exported,2024-01-01,,,,,,,\n,,,,,,,,\n" + text),
    "empty rows": make_csv_factory(lambda text: text.replace("\n01", "\n\n,,,,,,,,\n  \n01")),
    "header case": make_csv_factory(lambda text: text.replace("id,page_name", " ID ,Page_Name", 1)),
    "spaces": lambda: [
        {name: cell if cell is None else f" {cell} " for name, cell in record.items()}
        for record in RECORDS
    ],
    "decimal commas": lambda: write_csv(
        "pages.csv",
        replace_column("rating", lambda _, record: str(record["rating"]).replace(".", ",")),
        delimiter=";",
    ),
    "label case": lambda: replace_column(
        "page_type", lambda i, record: record["page_type"].upper() if i < 9 else record["page_type"]
    ),
    "column order": lambda: [dict(reversed(record.items())) for record in RECORDS],
    "day first": lambda: replace_column("created", format_day_first),
    "tsv.gz": lambda: write_bytes(
        "pages.tsv.gz", gzip.compress(Path(write_csv("t", RECORDS, delimiter="\t")).read_bytes())
    ),
    "jsonl": lambda: write_bytes("pages.jsonl", "\n".join(map(json.dumps, RECORDS)).encode()),
    "parquet": lambda: write_bytes("pages.parquet", pd.DataFrame(RECORDS).to_parquet()),
    "frame": lambda: pd.DataFrame(RECORDS).astype({"country": "category"}).set_index("id"),
}


@pytest.mark.parametrize("variant", NODE_TABLE_FACTORIES)
def test_node_table_variant_does_not_change_dataset(variant):
    expected = load_tables()
    dataset = load_tables(NODE_TABLE_FACTORIES[variant]())
    assert dataset.compute_fingerprint() == expected.compute_fingerprint()
    assert list(get_column_kinds(dataset).values()) == list(get_column_kinds(expected).values())


@pytest.mark.parametrize(
    ("header", "line_format"),
    [
        ("", "{},{}\n"),
        ("\ufeff", "{};{}\r\n"),
        ("# A graph, of pages\n# From\tTo\n", "{}\t{}\n"),
        ("#source,target\n", "{},{}\n#a note\n#b,c\n"),
        ("% comment\n", " {}   {} \n"),
        ("Links\n\na,b\n", "{}, {}\n\n"),
        ("kind,Target,Source\n", "cites,{1},{0}\n"),
    ],
)
def test_edge_list_variant_keeps_every_edge(header, line_format):
    text = header + "".join(line_format.format(*edge) for edge in EDGES)
    dataset = load_tables(edges=write_bytes("links.txt", text.encode()))
    assert dataset.edges.T.tolist() == [[int(source), int(target)] for source, target in EDGES]


def test_copied_rows_keep_a_detected_id_column(caplog):
    records = [{"page_id": record["id"]} | record for record in RECORDS]
    nodes = pd.DataFrame(records + records[-20:]).drop(columns="id")
    assert load_tables(nodes, None).ids.to_pylist() == [record["id"] for record in RECORDS]
    assert "skipped 20 rows" in caplog.text


def test_repeated_header_after_a_byte_order_mark_is_rejected():
    with pytest.raises(InputError, match="data row 151 repeats the header"):
        load_tables(make_csv_factory(lambda text: f"{text}\ufeff{text}")())


def test_ids_are_compared_as_text_and_classes_keep_their_values():
    ids = ["007", "7", "7.0", "9007199254740993001", "9007199254740993002", "#tag", "NA"]
    records = replace_column("id", lambda i, record: ids[i] if i < 7 else f"n{i}")
    records = [record | {"page_type": [10, -1, ""][i % 3]} for i, record in enumerate(records)]
    dataset = load_tables(records, write_csv("e.csv", [("#tag", "NA"), ("7", "007"), ids[3:5]]))
    assert dataset.ids[:7].to_pylist() == ids
    assert dataset.edges.T.tolist() == [[5, 6], [1, 0], [3, 4]]
    assert dataset.classes == [-1, 10] and dataset.labels[:3].tolist() == [1, 0, -1]


def test_split_and_weight_columns_are_detected():
    edges = write_csv("e.csv", [("src", "dst", "Weight"), ("000", "001", "2,5")], delimiter=";")
    dataset = load_tables(
        replace_column("set", lambda i, _: ["Train", "valid", "test", ""][i % 4]), edges
    )
    assert dataset.split.get_nodes(TRAIN).tolist() == list(range(0, 150, 4))
    assert dataset.edge_weights.tolist() == [2.5] and "set" not in get_column_kinds(dataset)


def test_copy_of_label_is_reported_and_excluded(caplog):
    records = replace_column("code", lambda i, _: "xyz"[i % 3])
    assert "code" not in get_column_kinds(load_tables(records))
    assert "'code' is a copy of the label" in caplog.text
    assert "code" in get_column_kinds(load_tables(records, columns={"code": "category"}))
    load_tables(
        replace_column("note", lambda i, record: f"filed under {record['page_type']} as n{i}")
    )
    assert "'note' alone predicts the label" in caplog.text


@pytest.mark.parametrize(
    ("column", "make_cell", "message"),
    [
        (
            "id",
            lambda i, record: "003" if i == 9 else record["id"],
            "1 duplicate ids.*data rows 4 and 10",
        ),
        (
            "rating",
            lambda i, record: "high" if i == 9 else 0.5 * i,
            "data row 10.*'high'.*columns=",
        ),
        ("created", lambda i, record: f"0{1 + i % 5}/07/2024", "day or the month.*date-dmy"),
        (
            "vector",
            lambda i, record: record["vector"][: 3 if i == 9 else 4],
            "data row 10.*3 numbers",
        ),
        ("page_type", lambda i, record: "a", "only one class"),
        ("page_type", lambda i, record: i / 7, "a quantity"),
        ("page_type", lambda i, record: 1000 + 7 * i, "a quantity"),
        ("page_type", lambda i, record: ["a", "b", "a;b"][i % 3], "data row 3.*several labels"),
        ("split", lambda i, record: "trian", "'trian' is not train"),
    ],
)
def test_invalid_column_raises_input_error(column, make_cell, message):
    with pytest.raises(InputError, match=message):
        load_tables(replace_column(column, make_cell))


def test_unparsable_cell_error_has_row_index_and_renders_flags():
    with pytest.raises(InputError) as error:
        load_tables(replace_column("rating", lambda i, _: "high" if i == 9 else 0.5 * i))
    assert error.value.row == 9
    assert error.value.render_message(format_flag).endswith("--column NAME=KIND")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"id,page_type\n", "has no rows"),
        (b"id,kind\n1,a\n", "missing column 'page_type'"),
        (b"id,x,page_type\n1,2,a\n2,3,b\n3,4\n4,5,a\n", "3 columns, got 2"),
        (b'id,page_type,x\n1,a,"open\n2,b,y\n3,a,z\n', "line 2: a quote"),
        (b"id,x,X,page_type\n1,2,3,a\n", "2 columns are named 'x'"),
        ("id,x,page_type\n1,é,a\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_malformed_file_raises_input_error(content, message):
    with pytest.raises(InputError, match=message):
        load_tables(write_bytes("pages.csv", content))


@pytest.mark.parametrize(
    ("name", "content"), [("pages.jsonl", b""), ("pages.json", b" \n"), ("pages.json", b"[]")]
)
def test_blank_json_file_is_reported_as_empty(name, content):
    with pytest.raises(InputError, match=f"{name} is empty"):
        load_tables(write_bytes(name, content))


def test_dgl_csv_dataset_directory_loads_without_writing_a_cache():
    rows = [
        {"node_id": i, "label": i % 2, "train_mask": i < 20, "val_mask": i >= 20, "feat": f"{i},0"}
        for i in range(30)
    ]
    write_csv("nodes.csv", rows)
    write_csv("edges.csv", [("src_id", "dst_id"), (3, 4)])
    Path("meta.yaml").write_text(
        "dataset_name: x\nnode_data:\n- file_name: nodes.csv\nedge_data:\n- file_name: edges.csv\n"
    )
    dataset = sources.load_dataset(".", Config())
    assert dataset.features[7].tolist() == [7, 0] and len(dataset.split.get_nodes(TRAIN)) == 20
    assert len(list(Path().iterdir())) == 3


def test_integer_column_is_categorical_only_if_labels_depend_on_its_values():
    rng = np.random.default_rng(0)
    app, size = rng.integers(60, size=(2, 3000))
    positive_probability = np.where(rng.random(60) < 0.2, 0.6, 0.05)[app] + 0.3 * (size / 60) ** 2
    table = pd.DataFrame(
        {"id": range(3000), "app": app, "size": size, "noise": rng.poisson(9, 3000)}
    )
    table["page_type"] = rng.random(3000) < positive_probability
    assert get_column_kinds(load_tables(table, [(0, 1)])) == {
        "app": "number and code",
        "size": "number",
        "noise": "number",
    }
    assert (
        get_column_kinds(load_tables(table, [(0, 1)], columns={"app": "number"}))["app"] == "number"
    )
