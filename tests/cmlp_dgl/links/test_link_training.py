"""End-to-end training and serving with shared values, entities, edge types and timestamps."""

import io

import dgl
import numpy as np
import pandas as pd
import pytest
import torch

import cmlp_dgl
from cmlp_dgl import Config, Tables
from cmlp_dgl.data.relations import EntitySet
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.splits import TEST
from runtime import InputError, Predictor
from runtime.modelfile.model import ModelFile
from tests.support import make_numeric_table, run_cli, run_cli_json, save_arrays

SETTINGS = {"epochs": 10, "width": 16, "depth": 1, "bins": 0}
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()]


def make_orders(row_count=2400, seed=0):
    """`device` predicts the label. `ip` is noise with the same id format, and half is one value."""
    rng = np.random.default_rng(seed)
    devices = rng.integers(200, size=row_count)
    labels = np.where(rng.random(row_count) < 0.9, devices % 2, rng.integers(2, size=row_count))
    amounts = (rng.normal(size=row_count) + 0.5 * labels).round(3)
    addresses = np.where(rng.random(row_count) < 0.5, 0, rng.integers(200, size=row_count))
    timestamps = np.datetime64("2024-01-01T00:00") + np.timedelta64(37, "m") * np.arange(row_count)
    return pd.DataFrame(
        {
            "amount": amounts,
            "device": np.char.add("v", devices.astype(str)),
            "ip": np.char.add("v", addresses.astype(str)),
            "created": timestamps,
            "label": labels,
        }
    )


def test_link_by_trains_and_predicts_without_edges_or_ids():
    make_orders().to_csv("orders.csv", index=False)
    metrics = run_cli_json(
        "train", "--nodes", "orders.csv", "--label", "label", "--link-by", "ip,device", *FLAGS
    )
    assert metrics["linked_node_accuracy"] > 0.88
    assert metrics["predictions_accuracy"] > 0.88
    assert metrics["new_node_accuracy"] < 0.7

    run_cli("export", "--links")
    predictor = Predictor("model.safetensors")
    new_orders = make_orders(500, seed=1)
    new_orders.loc[:9, "device"] = None
    new_orders.to_csv("new.csv", index=False)
    output = pd.read_csv(io.StringIO(run_cli("predict", "model.safetensors", "new.csv").stdout))
    assert np.array_equal(output.label, predictor.predict(new_orders))
    assert np.mean(output.label == new_orders.label) > 0.9
    assert predictor.predict(new_orders.to_dict("records")[20]) == output.label[20]

    assert "device" not in [drift.column for drift in predictor.drift(new_orders)]
    for unknown_devices in (new_orders.device.str.upper(), None):
        assert predictor.drift(new_orders.assign(device=unknown_devices))[0].column == "device"
    with pytest.raises(InputError, match="missing column 'device'"):
        predictor.predict(new_orders.drop(columns="device"))
    new_orders.assign(device=new_orders.device.str.upper()).to_csv("new.csv", index=False)
    result = run_cli("predict", "model.safetensors", "new.csv", expect_failure=True)
    assert "device ids are known to the model" in result.stderr


def test_shared_entity_edges_are_linear_in_rows_and_skip_hubs():
    groups = np.concatenate([np.zeros(5000, int), 1 + np.arange(5000) // 100, [99, 99, 98]])
    entities = EntitySet(
        name="ip", edges=np.stack([np.arange(len(groups)), groups]), entity_count=100
    )
    edges = entities.build_shared_entity_edges(np.ones(len(groups), bool))
    assert edges.shape[1] == 3 * 5002
    assert (groups[edges[0]] == groups[edges[1]]).all()
    assert groups[edges].min() == 1


def test_rows_and_edges_after_time_cutoff_do_not_affect_training():
    rng = np.random.default_rng(0)
    nodes = make_orders().assign(id=np.arange(2400))
    edges = pd.DataFrame(rng.integers(2400, size=(3000, 2)), columns=["source", "target"])
    edges["created"] = nodes.created[edges.max(axis=1)].to_numpy()
    first_val_id = 1440
    first_test_id = 1920

    def make_tables(nodes, edges):
        return Tables(
            nodes, edges, "label", link_by="device", time="created", columns={"ip": "ignore"}
        )

    def perturb_tables(first_id):
        """Change the rows from `first_id` on, and add edges with that row's timestamp."""
        changed_nodes = nodes.copy()
        is_late = nodes.id >= first_id
        columns = ["amount", "device"]
        changed_nodes.loc[is_late, columns] = make_orders(seed=5).loc[is_late, columns]
        changed_nodes.loc[is_late, "label"] = 1 - changed_nodes.label[is_late]
        late_edges = pd.DataFrame(rng.integers(1000, size=(500, 2)), columns=["source", "target"])
        late_edges["created"] = nodes.created[first_id]
        return make_tables(changed_nodes, pd.concat([edges, late_edges]))

    def train_and_load(tables):
        model = ModelFile.load(cmlp_dgl.fit(tables, refit=False, **SETTINGS).export(links=True))
        return model.tensors | model.links.tensors, model.preprocessor.to_dict()

    dataset = load_dataset(make_tables(nodes, edges), Config())
    assert np.array_equal(dataset.split.new_node_mask, nodes.id >= first_val_id)
    assert np.array_equal(dataset.split.assignments == TEST, nodes.id >= first_test_id)

    expected_tensors, expected_preprocessor = train_and_load(make_tables(nodes, edges))
    tensors, preprocessor = train_and_load(perturb_tables(first_test_id))
    assert preprocessor == expected_preprocessor
    assert all(np.array_equal(tensors[name], expected_tensors[name]) for name in expected_tensors)

    # Validation rows affect selection and calibration, but not the graph behind the vectors.
    changed_dataset = load_dataset(perturb_tables(first_val_id), Config())
    expected_adjacency = dataset.build_graph(~dataset.split.new_node_mask).adjacency
    adjacency = changed_dataset.build_graph(~changed_dataset.split.new_node_mask).adjacency
    assert (adjacency != expected_adjacency).nnz == 0
    assert (dataset.features[:first_val_id] == changed_dataset.features[:first_val_id]).all()


def make_ratings():
    """Return films and ratings. User and film ids both start at 1. Each user rates one genre."""
    rng = np.random.default_rng(0)
    films = pd.DataFrame({"movieId": np.arange(1, 601), "genre": rng.integers(3, size=600)})
    films["length"] = (rng.normal(size=600) + 0.3 * films.genre).round(2)
    film_indices = rng.integers(600, size=4000)
    user_ids = 1 + 3 * rng.integers(30, size=4000) + films.genre[film_indices].to_numpy()
    ratings = pd.DataFrame(
        {"userId": user_ids, "movieId": film_indices + 1, "rating": rng.integers(1, 6, 4000)}
    )
    return films, ratings


@pytest.mark.parametrize("endpoints", [{}, {"source": "userId", "target": "movieId"}])
def test_entity_ids_that_overlap_node_ids_require_entity_argument(endpoints):
    films, ratings = make_ratings()
    with pytest.raises(InputError, match=r"entity='userId'.*entity='none'"):
        load_dataset(Tables(films, ratings, "genre", **endpoints), Config())
    dataset = load_dataset(Tables(films, ratings, "genre", entity="none", **endpoints), Config())
    assert dataset.edges.size

    prefixed_ratings = ratings.assign(userId="u" + ratings.userId.astype(str))
    dataset = load_dataset(Tables(films, prefixed_ratings, "genre", **endpoints), Config())
    assert dataset.entities[0].entity_count == 90


@pytest.mark.parametrize("id_column", ["id", "node_id"])
def test_overlapping_entity_ids_are_detected_with_generic_id_column(id_column):
    films, ratings = (table.rename(columns={"movieId": id_column}) for table in make_ratings())
    with pytest.raises(InputError, match="entity='userId'"):
        load_dataset(Tables(films, ratings[[id_column, "userId"]], "genre"), Config())


@pytest.mark.parametrize(
    "column_names", [("movieId", "similar_id"), ("id_1", "id_2"), ("citing", "cited"), ("p", "q")]
)
def test_edges_between_integer_node_ids_need_no_entity_argument(column_names):
    films, ratings = make_ratings()
    edges = ratings[["movieId", "userId"]].set_axis(column_names, axis=1)
    assert load_dataset(Tables(films, edges, "genre"), Config()).edges.shape == (2, 4000)


def test_entity_links_give_same_accuracy_in_cli_and_predictor():
    films, ratings = make_ratings()
    is_old = ratings.movieId <= 500
    run = cmlp_dgl.fit(Tables(films[:500], ratings[is_old], "genre", entity="userId"), **SETTINGS)
    new_films = films[500:]
    new_films.to_csv("new.csv", index=False)
    ratings[~is_old].to_csv("ratings.csv", index=False)
    result = run_cli_json("evaluate", run.export(links=True), "new.csv", "--edges", "ratings.csv")
    links = [ratings.userId[ratings.movieId == film_id] for film_id in new_films.movieId]
    predicted_labels = Predictor("model.safetensors").predict(new_films, links=links)
    assert result["labelled"]["accuracy"] == np.mean(predicted_labels == new_films.genre) > 0.9
    ratings[~is_old].set_axis(["viewer", "film", "stars"], axis=1).to_csv("other.csv", index=False)
    flags = ("--edges", "other.csv", "--source", "film", "--target", "viewer")
    renamed_result = run_cli_json("evaluate", "model.safetensors", "new.csv", *flags)
    assert renamed_result["labelled"] == result["labelled"]


def make_signed_graph(node_count=1500):
    """Friends share a label and rivals do not, so an edge is informative only with its type."""
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame(
        {
            "id": range(node_count),
            "x": rng.normal(size=node_count).round(3),
            "label": rng.integers(2, size=node_count),
        }
    )
    edges = pd.DataFrame(
        rng.integers(node_count, size=(4 * node_count, 2)), columns=["source", "target"]
    )
    is_same_class = nodes.label[edges.source].to_numpy() == nodes.label[edges.target].to_numpy()
    return nodes, edges.assign(type=np.where(is_same_class, "friend", "rival"))


@pytest.mark.parametrize("has_file_per_type", [False, True])
def test_edge_types_get_separate_weights(has_file_per_type):
    nodes, edges = make_signed_graph()
    is_old = edges[["source", "target"]].max(axis=1) < 1300

    def write_edge_files(edges, prefix):
        """Return the flags that name the written files."""
        table_by_name = {"all": edges}
        if has_file_per_type:
            table_by_name = {
                edge_type: table.drop(columns="type") for edge_type, table in edges.groupby("type")
            }
        for name, table in table_by_name.items():
            table.to_csv(f"{prefix}{name}.csv", index=False)
        return [f"--edges={prefix}{name}.csv" for name in table_by_name]

    nodes[:1300].to_csv("old.csv", index=False)
    nodes[1300:].to_csv("new.csv", index=False)
    edge_flags = write_edge_files(edges[is_old], "")
    metrics = run_cli_json("train", "--nodes", "old.csv", "--label", "label", *edge_flags, *FLAGS)
    assert metrics["predictions_accuracy"] > 0.85

    run_cli("export", "--links")
    edge_flags = write_edge_files(edges[~is_old], "new_")
    evaluation = run_cli_json("evaluate", "model.safetensors", "new.csv", *edge_flags)
    assert evaluation["labelled"]["accuracy"] > 0.85
    class_1_ids = nodes.id[:1300][nodes.label == 1][:20]
    links = [{"friend": class_1_ids}, {"rival": class_1_ids}]
    assert Predictor("model.safetensors").predict([{"x": 0}] * 2, links=links).tolist() == [1, 0]

    new_edges = edges[~is_old]
    for invalid_edges in (new_edges.replace("rival", "foe"), new_edges.drop(columns="type")):
        invalid_edges.to_csv("e.csv", index=False)
        result = run_cli(
            "predict", "model.safetensors", "new.csv", "--edges", "e.csv", expect_failure=True
        )
        assert "edge types 'friend', 'rival', which" in result.stderr


def test_edge_directions_get_separate_weights():
    """Class c links to class c + 1, so incoming and outgoing edges imply different labels."""
    arrays = make_numeric_table(1500, [1 / 3] * 3, signal=0.1)[0]
    rng = np.random.default_rng(0)
    labels = arrays["y"]
    sources = rng.integers(1500, size=3000)
    targets = [rng.choice(np.flatnonzero(labels == (label + 1) % 3)) for label in labels[sources]]
    arrays["edge_index"] = np.stack([sources, targets])
    predictor = Predictor(cmlp_dgl.fit(save_arrays("g.npz", arrays), **SETTINGS).export(links=True))
    class_1_nodes = np.flatnonzero(labels == 1)[:6]
    links = [{"node:out": class_1_nodes}, {"node:in": class_1_nodes}]
    assert predictor.predict(np.zeros((2, 12)), links=links).tolist() == [0, 2]


def test_random_links_do_not_reduce_accuracy():
    arrays, new_features, new_labels = make_numeric_table(1500, [0.5, 0.5])
    rng = np.random.default_rng(0)
    arrays["edge_index"] = rng.integers(1500, size=(2, 7000))
    predictor = Predictor(cmlp_dgl.fit(save_arrays("g.npz", arrays), **SETTINGS).export(links=True))
    links = rng.integers(1500, size=(len(new_features), 8))
    linked_accuracy = np.mean(predictor.predict(new_features, links=links) == new_labels)
    assert linked_accuracy > np.mean(predictor.predict(new_features) == new_labels) - 0.005


def test_heterograph_with_one_labeled_node_type_trains_and_serves_links():
    films, ratings = make_ratings()
    user_ids = torch.tensor(ratings.userId)
    film_ids = torch.tensor(ratings.movieId - 1)
    graph = dgl.heterograph(
        {
            ("user", "rated", "film"): (user_ids, film_ids),
            ("film", "rated by", "user"): (film_ids, user_ids),
            ("film", "like", "film"): (film_ids[:300], film_ids[300:600]),
            ("user", "follows", "user"): (user_ids[:9], user_ids[9:18]),
        }
    )
    with pytest.raises(InputError, match="one node type with a 'label'"):
        cmlp_dgl.fit(graph)
    graph.nodes["film"].data.update(
        feat=torch.tensor(films[["length"]].to_numpy()), label=torch.tensor(films.genre)
    )
    run = cmlp_dgl.fit(graph, **SETTINGS)
    assert run.metrics["linked_node_accuracy"] > 0.9
    assert run.metrics["predictions_accuracy"] > 0.9
    predictor = Predictor(run.export(links=True))
    links = [{"user": [1, 4, 7]}, {"user": [3, 6], "node": [0]}]
    assert predictor.predict(np.zeros((2, 1)), links=links).tolist() == [0, 2]
