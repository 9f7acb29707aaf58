"""Every tool's format of a table gives the same dataset. Ambiguous input raises an error."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import cmlp_dgl
from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from runtime import InputError
from tests.support import FAST_SETTINGS, has_same_weights, write_csv

RNG = np.random.default_rng(0)
NODES = pd.DataFrame(
    {"user": RNG.permutation(80), "y": list("ab") * 40, "x": RNG.normal(size=80).round(2)}
)
EDGES = pd.DataFrame(RNG.integers(2, 80, size=(200, 2)), columns=["source", "target"])


def load_tables(nodes=NODES, edges=EDGES, label="y", settings=None, **options):
    return sources.load_dataset(Tables(nodes, edges, label, **options), Config(**settings or {}))


def write_text(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def write_edge_list(line_format, header=""):
    """`line_format` receives the source and target, the row index `i` and a weight `w`."""
    lines = (
        line_format.format(source, target, i=i, w=i % 3 + 1) + "\n"
        for i, (source, target) in enumerate(EDGES.to_numpy())
    )
    return write_text(header + "".join(lines), "e.txt")


def write_spark_directory():
    Path("n.parquet").mkdir()
    Path("n.parquet/_SUCCESS").touch()
    for index in range(2):
        NODES[40 * index :][:40].to_parquet(f"n.parquet/part-0000{index}.snappy.parquet")
    return "n.parquet"


NODE_TABLE_FACTORIES = {
    "pandas index": lambda: write_text(NODES.to_csv()),
    "index read back": lambda: write_text(NODES.to_csv(index_label="Unnamed: 0")),
    "spark index": lambda: write_text(NODES.to_csv(index_label="_c0")),
    "r row names": lambda: write_text(NODES.to_csv(index_label=False, sep=" ")),
    "parquet index": lambda: NODES.to_parquet("n.parquet.gzip", index=True) or "n.parquet.gzip",
    "float ids": lambda: write_text(NODES.astype({"user": float}).to_csv(index=False)),
    "trailing separators": lambda: write_text(
        "user,y,x\n" + NODES.assign(empty="").to_csv(index=False, header=False)
    ),
    "neo4j": lambda: write_text(
        NODES[["x", "y", "user"]].to_csv(index=False, header=["x", "y", "u:ID(U)"])
    ),
    "gremlin": lambda: write_text(
        NODES[["x", "y", "user"]].to_csv(index=False, header=["x", "y", "~id"])
    ),
    "sqlcmd": lambda: write_text(
        NODES.to_csv(index=False).replace("\n", "\n----,-,-\n", 1) + "\n(80 rows affected)\n"
    ),
    "psql": lambda: write_text(
        NODES.to_csv(index=False, sep="|").replace("\n", "\n----+-+-\n", 1) + "(80 rows)\n"
    ),
    "json array": lambda: write_text(NODES.to_json(orient="records", indent=1), "n.json"),
    "spark directory": write_spark_directory,
    "lazy polars": lambda: pl.from_pandas(NODES).lazy(),
}


@pytest.mark.parametrize("variant", NODE_TABLE_FACTORIES)
def test_node_table_format_does_not_change_dataset(variant):
    assert (
        load_tables(NODE_TABLE_FACTORIES[variant]()).compute_fingerprint()
        == load_tables().compute_fingerprint()
    )


def test_row_index_is_the_id_column_if_there_is_no_other():
    dataset = load_tables(write_text(NODES[["x", "y"]].to_csv()))
    assert dataset.edges.T.tolist() == EDGES.to_numpy().tolist()
    assert dataset.preprocessor.column_names == ["x"]


@pytest.mark.parametrize(
    ("header", "line_format", "options"),
    [
        ("source,target\n", "{}.0,{}.0", {}),
        ("", "{:.18e} {:.18e}", {}),
        (",a,b\n", "{i},{},{}", {}),
        ("", "{i},{},{}", {}),
        ("", "{} cites {}", {}),
        ("", "{} {} {w}", {}),
        ("", "{} {} {{}}", {}),
        ("0,1\n", "{},{}", {"source": "0"}),
        ("source,from,to\n", "{w},{},{}", {}),
        (":END_ID(U),since:int,:START_ID(U),:TYPE\n", "{1},{w},{0},KNOWS", {}),
        ("~id,~from,~to,~label\n", "{w},{},{},knows", {}),
        ("Source,Target,Type,Id,Label\n", "{},{},Directed,{w},", {}),
        ("source,target,payer\n", "{w},{1},{0}", {"source": "payer"}),
        ("b,a\n", "{1},{0}", {"source": "a"}),
        ("", "{1},{0}", {"source": "column 2"}),
    ],
)
def test_edge_table_format_does_not_change_edges(header, line_format, options):
    assert (
        load_tables(edges=write_edge_list(line_format, header), **options).edges.tolist()
        == load_tables().edges.tolist()
    )


def test_networkx_weights_are_parsed_and_duplicate_edges_sum_in_both_directions():
    dataset = load_tables(edges=write_edge_list("{} {} {{'weight': {w}, 'a': 'b, c'}}"))
    assert dataset.edge_weights.tolist() == [i % 3 + 1 for i in range(200)]
    first_id, second_id, third_id = NODES.user[:3]
    edge_rows = [(first_id, second_id, 1), (second_id, first_id, 2), (first_id, third_id, 1)]
    edges = pd.DataFrame(edge_rows, columns=["u", "v", "weight"])
    adjacency = load_tables(edges=edges).build_graph(np.ones(80, bool)).adjacency
    assert adjacency[0, 1] == adjacency[1, 0] == 3 * adjacency[0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(",".join(map(str, row)) for row in np.eye(80, dtype=int)), "adjacency matrix"),
        ("5 6 7 8\n6 7\n7 8\n8 9\n", "adjacency list"),
        ("5,6\n6,7\n7,8,9\n8,9\n", "adjacency list"),
        ("5 9\n6 7 2\n7 8 1\n8 9 1\n", "one edge on each line"),
        ("5,6,7\n8,9,10\n11,12,13\n", "source='column 1' target='column 2'"),
        ("0,1\n5,6\n7,9\n", "header that pandas writes"),
    ],
    ids=lambda value: value[:12],
)
def test_ragged_or_ambiguous_edge_list_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        load_tables(edges=write_text(text))


def test_headerless_node_table_requires_positional_column_names():
    nodes = write_text(NODES.to_csv(index=False, header=False, sep="\t"))
    for label in ("y", "a"):
        with pytest.raises(InputError, match=r"no header.*'column 3'"):
            load_tables(nodes, label=label)
    assert np.array_equal(load_tables(nodes, label="column 2").features, load_tables().features)


def test_non_utf8_file_requires_explicit_encoding():
    text = NODES.assign(y=["é", "ü"] * 40).to_csv(index=False)
    for encoding in ("cp1252", "utf-16-le"):
        with pytest.raises(InputError, match="as in encoding='cp1252'"):
            load_tables(write_text(text, encoding=encoding))
        assert load_tables("t.csv", write_edge_list("{},{}"), encoding=encoding).classes == [
            "é",
            "ü",
        ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_byte_order_mark_decides_the_encoding(encoding):
    nodes = write_text(NODES.assign(y=["é", "ü"] * 40).to_csv(index=False), encoding=encoding)
    assert load_tables(nodes).classes == load_tables(nodes, encoding="cp1252").classes == ["é", "ü"]


@pytest.mark.parametrize(
    "dialect",
    [
        {"sep": ";"},
        {"sep": "\t"},
        {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_NONNUMERIC},
    ],
)
def test_cells_with_quotes_commas_and_line_breaks_round_trip(dialect):
    nodes = NODES.assign(text=[f'{i % 9} Main St, "Apt" {i % 4}\nTown, IL' for i in range(80)])
    dataset = load_tables(write_text(nodes.to_csv(index=False, **dialect)))
    assert dataset.compute_fingerprint() == load_tables(nodes).compute_fingerprint()


@pytest.mark.parametrize("separator", [";", ",", "\t"])
def test_points_that_group_thousands_are_not_read_as_decimal_points(separator):
    def write_grouped_counts(counts):
        nodes = NODES.assign(count=[f"{count:,}".replace(",", ".") for count in counts])
        return write_text(nodes.to_csv(index=False, sep=separator, decimal=","))

    counts = np.arange(80) ** 4
    expected = load_tables(NODES.assign(count=counts)).features
    assert np.array_equal(load_tables(write_grouped_counts(counts)).features, expected)
    with pytest.raises(InputError, match="may mark decimals or thousands"):
        load_tables(write_grouped_counts(counts % 10**6))


@pytest.mark.parametrize("separator", [",", "\u202f", "'"])
def test_thousands_separators_in_ids_do_not_change_dataset(separator):
    def group_digits(number):
        return f"{number:,}".replace(",", separator)

    nodes = NODES.assign(user=NODES.user * 250, store_id=NODES.user % 7 * 500)
    edges = EDGES * 250
    expected = load_tables(nodes, edges).compute_fingerprint()
    grouped_nodes = nodes.assign(user=nodes.user.map(group_digits))
    assert load_tables(grouped_nodes, edges).compute_fingerprint() == expected
    assert load_tables(nodes, edges.map(group_digits)).compute_fingerprint() == expected
    dataset = load_tables(nodes.assign(store_id=nodes.store_id.map(group_digits)), edges)
    assert dataset.preprocessor.kind_by_column["store_id"] == "category"


@pytest.mark.parametrize(
    ("first_ids", "expected"),
    [
        (["50,000", "10,200"], ["50,000", "10,200"]),
        (["100,0", "100,15"], ["100,0", "100,15"]),
        (["100.0", "101.0"], ["100", "101"]),
    ],
)
def test_get_id_columns_keeps_every_id_but_float_formatted_integers(first_ids, expected):
    ids = [*first_ids, *map(str, range(2, 80))]
    columns = load_tables(NODES.assign(user=ids)).get_id_columns("row", [])
    assert columns["id"].to_pylist() == expected + ids[2:]


def test_label_with_ambiguous_comma_stays_text():
    nodes = write_text(NODES.assign(y=["0,000", "1,000"] * 40).to_csv(index=False, sep=";"))
    assert load_tables(nodes).classes == ["0,000", "1,000"]


def test_link_values_that_a_spreadsheet_rounded_are_an_error():
    nodes = NODES.assign(card=["4.11111E+15", "5.5E+15"] * 40)
    with pytest.raises(InputError, match=r"'card': the id '4.11111E\+15' has lost"):
        load_tables(nodes, link_by="card")


def test_thousands_points_in_ids_of_one_table_are_an_error():
    edges = (EDGES * 30).map(lambda number: f"{number:,}".replace(",", "."))
    with pytest.raises(InputError, match="another format"):
        load_tables(NODES.assign(user=NODES.user * 30), edges)


@pytest.mark.parametrize("marker", ["\\\\N", "#NV", "."])
def test_missing_value_marker_gives_the_same_dataset_as_an_empty_cell(marker):
    nodes = NODES.assign(
        y=np.resize([1, 2, None], 80), paid=np.resize([True, None, False, True], 80)
    )
    dataset, expected = (
        load_tables(write_text(nodes.to_csv(index=False, na_rep=text))) for text in (marker, "")
    )
    assert dataset.compute_fingerprint() == expected.compute_fingerprint()


def test_integer_lists_are_no_evidence_of_decimal_commas():
    nodes = NODES.assign(tags=["3,14", "7"] * 40, price=["1.234", "5.678"] * 40)
    dataset = load_tables(write_text(nodes.to_csv(index=False)))
    assert dataset.compute_fingerprint() == load_tables(nodes).compute_fingerprint()


def test_column_of_missing_value_markers_is_reported_with_one():
    with pytest.raises(InputError, match=r"x: only missing values, such as '\?'"):
        load_tables(NODES.assign(x="?"))


def test_period_among_text_labels_is_a_class():
    assert load_tables(NODES.assign(y=[".", "NN"] * 40)).classes == [".", "NN"]


@pytest.mark.parametrize("last_row", ["Total,80,", "Ergebnis,,{:.2f}"])
def test_row_of_totals_is_an_error_in_any_language(last_row):
    nodes = NODES.assign(x=NODES.x.abs())
    text = nodes.to_csv(index=False) + last_row.format(nodes.x.sum())
    with pytest.raises(InputError, match="data row 81 is a row of totals"):
        load_tables(write_text(text))


def test_csv_dataset_uses_separator_from_meta_yaml():
    NODES.rename(columns={"user": "node_id", "y": "label"}).to_csv("n.csv", sep=":", index=False)
    EDGES.to_csv("e.csv", sep=":", index=False, header=["src_id", "dst_id"])
    file_entries = "node_data:\n- file_name: n.csv\nedge_data:\n- file_name: e.csv\n"
    Path("meta.yaml").write_text(f"separator: ':'\n{file_entries}")
    assert (
        sources.load_dataset(".", Config()).compute_fingerprint()
        == load_tables().compute_fingerprint()
    )


@pytest.mark.parametrize(
    ("name", "make_cell", "expected"),
    [
        ("flag", lambda i: "FNT"[i % 3], "category"),
        ("flag", lambda i: "YN"[i % 3 > 0], "boolean"),
        ("flag", lambda i: ["WAHR", "FALSCH"][i % 3 > 0], "boolean"),
        ("app", lambda i: f"{i % 5 + 1}.{i % 2 + 1}.{10 + i % 3}", "category"),
        ("seen", lambda i: 1_697_720_952_910 + i**5, "date"),
        ("created", lambda i: 1_697_720_952 + i**3, "date"),
        ("rank", lambda i: i * 37 % 80, "number"),
        ("city_id", lambda i: f"{i % 9}.0", "category"),
        ("rgb", lambda i: [i, 3 * i % 50, 200 - i], "vector"),
        ("tag_ids", lambda i: f"{i % 9},{i % 5 + 20}", "tokens"),
        ("words", lambda i: ",".join(str(100 + i * j % 31) for j in range(i % 4 + 1)), "tokens"),
        ("genre", lambda i: "rock, pop" if i < 3 else ["rock", "pop", "jazz"][i % 3], "tokens"),
        ("authors", lambda i: "; ".join(f"Li{j} K." for j in range(i % 43 + 2)) + ";", "tokens"),
        ("tier", lambda i: ["gold", "", "silver"][i % 3].ljust(80), "category"),
    ],
)
def test_column_kind_is_the_same_for_frame_and_csv(name, make_cell, expected):
    nodes = NODES.assign(**{name: list(map(make_cell, range(80)))}, y=list("aabbaba" * 12)[:80])
    for source in (nodes, write_text(nodes.to_csv(index=False))):
        assert load_tables(source).preprocessor.kind_by_column[name] == expected


def make_random_records(rng):
    days = [
        np.datetime64("2021-01-01") + np.timedelta64(rng.randrange(900), "D") for _ in range(90)
    ]
    return [
        {
            "id": i,
            "amount": None if rng.random() < 0.1 else round(rng.gauss(i % 3, 2), 2),
            "day": day.item(),
            "paid": rng.random() < 0.4,
            "city": rng.choice(["Köln", "New York", "Oslo, NO", None]),
            "tags": sorted(rng.sample(["hip hop", "jazz", "rock", "it's"], rng.randint(1, 3))),
            "y": "abc"[i % 3],
        }
        for i, day in enumerate(days)
    ]


def convert_to_random_format(records, rng):
    """Return `records` as a random type of file or frame, with a random format for each column."""
    names = rng.sample(list(records[0]), len(records[0]))
    records = [{name: record[name] for name in names} for record in records]
    container = rng.choice(["csv"] * 5 + ["parquet", "jsonl", "pandas", "polars"])
    if container == "jsonl":
        return write_text(
            "\n".join(json.dumps(record, default=str) for record in records), "t.jsonl"
        )
    if container == "parquet":
        return pd.DataFrame(records).to_parquet("t.parquet") or "t.parquet"
    if container != "csv":
        return {"pandas": pd.DataFrame, "polars": pl.DataFrame}[container](records)
    separator = rng.choice(",;\t|")
    missing_marker = rng.choice(["", "NA", "null"])
    date_format = rng.choice(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%Y%m%d"])
    formatters = {
        "id": rng.choice([str, float]),
        "amount": rng.choice([str, "${}".format, lambda x: str(x).replace(".", ",")]),
        "day": lambda day: day.strftime(date_format),
        "paid": rng.choice([str, lambda x: "NY"[x], lambda x: str(x).upper()]),
        "city": rng.choice([str, str.upper, " {} ".format]),
        "tags": rng.choice([str, json.dumps, ";".join, "|".join, lambda x: f"[{', '.join(x)}]"]),
        "y": str,
    }
    rows = [
        [
            missing_marker if record[name] is None else formatters[name](record[name])
            for name in names
        ]
        for record in records
    ]
    rows = [list(map(rng.choice([str, str.upper]), names)), *rows]
    if rng.random() < 0.3:
        rows = [[i - 1 if i else "", *row] for i, row in enumerate(rows)]
    rows = [["Export"], []] * (rng.random() < 0.3) + rows + [[""] * len(rows[0])] * rng.randrange(3)
    return write_csv("t.csv", rows, delimiter=separator, lineterminator=rng.choice(["\n", "\r\n"]))


@pytest.mark.parametrize("seed", range(3))
def test_random_formats_of_one_table_give_the_same_dataset_and_weights(seed):
    rng = random.Random(seed)
    records = make_random_records(rng)
    reference_frame = pd.DataFrame(records)
    for _ in range(25):
        source = convert_to_random_format(records, rng)
        assert (
            load_tables(source).compute_fingerprint()
            == load_tables(reference_frame).compute_fingerprint()
        )
    assert has_same_weights(
        *(
            cmlp_dgl.fit(Tables(nodes, EDGES, "y"), **FAST_SETTINGS)
            for nodes in (source, reference_frame)
        )
    )
