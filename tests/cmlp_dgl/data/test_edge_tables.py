"""Comment lines, endpoint detection, and edges to ids outside the node table."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from runtime import InputError

IDS = ["#tag", "## x", *(f"n{index}" for index in range(38))]
NODES = pd.DataFrame({"id": IDS, "x": np.arange(40) * 7 % 40 / 8, "y": ["a", "b"] * 20})


def write_text(text, name="e.csv"):
    Path(name).write_text(text)
    return name


def load_tables(edges=None, nodes=NODES, label="y", drop_dangling=None, **options):
    spec = Tables(nodes, edges, label, **options)
    return sources.load_dataset(spec, Config(drop_dangling=drop_dangling))


def get_edge_ids(dataset):
    return [[IDS[node] for node in edge] for edge in dataset.edges.T]


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(
    "comment_block",
    ["# Generated.\n#\n\n", "#by us, today, from x, y\n", "# id,x,y\n", "% note\n" * 300],
    ids=["prose", "wide", "header", "long"],
)
def test_node_table_skips_comments_and_keeps_ids_with_comment_marker(comment_block, has_header):
    text = comment_block + NODES.to_csv(index=False, header=has_header) + "# end of file\n"
    label = "y" if has_header else "column 3"
    id_column = "id" if has_header else "column 1"
    dataset = load_tables(nodes=write_text(text), label=label, id=id_column)
    assert dataset.ids.to_pylist() == IDS


def test_node_table_keeps_header_that_starts_with_comment_marker():
    nodes = NODES[["x", "id", "y"]].rename(columns={"x": "# of rooms"})
    dataset = load_tables(nodes=write_text("# A note\n" + nodes.to_csv(index=False)))
    assert dataset.preprocessor.column_names == ["# of rooms"]


def test_edge_list_distinguishes_comments_from_ids_with_comment_marker():
    text = "# from,to\n## x,n1\nn1,n2\n#n3,n4\n# n5,n6\n#tag,n7\n#new,n8\n#new,n9\n#a,b\n"
    dataset = load_tables(write_text(text))
    assert get_edge_ids(dataset) == [["## x", "n1"], ["n1", "n2"], ["#tag", "n7"]]
    assert dataset.entities[0].ids.to_pylist() == ["#new"]


def test_edge_table_skips_row_above_its_header():
    dataset = load_tables(write_text("Ends,,Values\ntarget,source,weight\nn1,n2,3\n"))
    assert get_edge_ids(dataset) == [["n2", "n1"]]
    assert dataset.edge_weights.tolist() == [3]


def test_shared_external_ids_become_entities():
    edges = write_text("source,target\nn0,n1\nn2,e1\ne1,n3\nn3,e2\ne3,e4\n")
    dataset = load_tables(edges)
    (external_entities,) = dataset.entities
    assert get_edge_ids(dataset) == [["n0", "n1"]]
    pairs = [
        (IDS[node], external_entities.ids[entity].as_py())
        for node, entity in external_entities.edges.T
    ]
    assert sorted(pairs) == [("n2", "e1"), ("n3", "e1"), ("n3", "e2")]
    dataset_without_dangling = load_tables(edges, drop_dangling=True)
    assert not dataset_without_dangling.entities
    assert dataset_without_dangling.dropped_edge_counts[:6].tolist() == [0, 0, 0, 0, 1, 2]


def test_unshared_external_ids_are_dropped():
    dataset = load_tables(write_text("source,target\nn0,n1\nn2,e1\nn3,e2\n"))
    assert not dataset.entities
    assert dataset.dropped_edge_counts.sum() == 2


@pytest.mark.parametrize(
    ("node_ids", "edges", "message"),
    [
        (IDS, "p1,p2\np3,p4", "no edge is left"),
        (IDS, "n1,n2\nN3,n4", "'N3' and 'n3'"),
        ([f"{index:02}" for index in range(40)], "11,12\n7,13", "'7' and '07'"),
        (range(40), "1,2\n39,40", "from 0, and the other from 1"),
        (range(1, 41), "0,2\n38,39", "from 0, and the other from 1"),
    ],
)
def test_mismatched_ids_are_rejected_and_not_treated_as_external(node_ids, edges, message):
    with pytest.raises(InputError, match=message):
        load_tables(write_text(f"source,target\n{edges}\n"), NODES.assign(id=node_ids))


def get_suggested_options(edges, nodes):
    with pytest.raises(InputError, match=r"as in \w+=") as error:
        load_tables(edges, nodes)
    return dict(re.findall(r"(\w+)='(\w+)'", str(error.value)))


def test_ambiguity_error_suggests_entity_column():
    edges = pd.DataFrame({"season": 2020, "club": ["c1", "c2"] * 20, "member": IDS, "fee": 150})
    assert get_suggested_options(edges, NODES) == {"entity": "club"}
    assert load_tables(edges, entity="club").entities[0].edges.shape == (2, 40)


def test_endpoint_with_external_text_ids_is_detected():
    edges = pd.DataFrame({"year": 2020, "citing": IDS[2:], "cited": ["n1", "e2"] * 19})
    assert {target for _, target in get_edge_ids(load_tables(edges))} == {"n1"}


def test_count_column_is_not_preferred_to_endpoint_with_external_ids():
    nodes = NODES.assign(id=range(40))
    rng = np.random.default_rng(0)
    edges = pd.DataFrame(rng.integers([40, 120, 4], size=(300, 3)), columns=["a", "b", "count"])
    assert get_suggested_options(edges, nodes) == {"source": "a", "target": "b"}
    dataset = load_tables(write_text(edges.to_csv(index=False, header=False)), nodes)
    assert dataset.edges.T.tolist() == edges[edges.b < 40][["a", "b"]].to_numpy().tolist()


def test_inexact_float_ids_are_rejected():
    nodes = NODES.assign(card=[2**60 + 1, None] * 20)
    with pytest.raises(InputError, match="'card' holds ids as floats"):
        load_tables(nodes=nodes, link_by="card")


def test_link_column_named_twice_gives_one_entity_set():
    dataset = load_tables(nodes=NODES.assign(card=list("pqrs") * 10), link_by=["card", "CARD"])
    assert [entity_set.name for entity_set in dataset.entities] == ["card"]


@pytest.mark.parametrize("parameter", ["link_by", "time"])
def test_split_column_is_rejected_in_another_role(parameter):
    nodes = NODES.assign(fold=["train", "train", "test", "test"] * 10)
    with pytest.raises(InputError, match="'fold' is the split column") as error:
        load_tables(nodes=nodes, split="fold", **{parameter: "fold"})
    assert (error.value.parameter, error.value.value) == (parameter, "fold")
