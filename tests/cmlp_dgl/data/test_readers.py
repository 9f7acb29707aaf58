"""Reading datasets from .npz files, DGL graphs, OGB directories and Planetoid files."""

import collections
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import dgl
import numpy as np
import pytest
import scipy.sparse as sp
import torch

from cmlp_dgl import Config
from cmlp_dgl.data import sources
from cmlp_dgl.data.splits import SPLIT_NAMES, TEST, TRAIN, VAL
from cmlp_dgl.inference.split_metrics import compute_split_metrics
from runtime import InputError, Predictor, limits
from tests.support import make_small_graph, run_python, save_arrays


def load_dataset(source, **settings):
    return sources.load_dataset(source, Config(**settings), "data")


def write_ogb_directory(directory, arrays):
    matrix_by_name = {
        "raw/edge": arrays["edge_index"].T,
        "raw/node-feat": arrays["x"],
        "raw/node-label": arrays["y"],
        "raw/num-node-list": [len(arrays["y"])],
        "raw/num-edge-list": [arrays["edge_index"].shape[1]],
        "split/time/train": np.flatnonzero(arrays["train_mask"]),
        "split/time/valid": np.flatnonzero(arrays["val_mask"]),
        "split/time/test": np.flatnonzero(arrays["test_mask"]),
    }
    for name, matrix in matrix_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(directory / f"{name}.csv.gz", matrix, "%.9g", ",")


def test_dgl_file_and_ogb_directory_load_same_dataset_as_npz():
    arrays = make_small_graph()
    expected = load_dataset(save_arrays("g.npz", arrays)).compute_fingerprint()
    graph = dgl.graph(tuple(arrays["edge_index"]), num_nodes=300)
    dgl_keys = {"x": "feat", "y": "label"}
    for key in arrays.keys() - {"edge_index"}:
        graph.ndata[dgl_keys.get(key, key)] = torch.tensor(arrays[key])
    dgl.save_graphs("g.bin", graph)
    assert load_dataset("g.bin").compute_fingerprint() == expected
    write_ogb_directory(Path("ogb"), arrays)
    assert np.array_equal(load_dataset("ogb").edges, arrays["edge_index"])
    assert load_dataset("ogb").compute_fingerprint() | {"edges": expected["edges"]} == expected


def test_named_ogb_dataset_is_scored_without_writing_to_data_directory(trained):
    write_ogb_directory(Path("data/ogbn_arxiv"), make_small_graph())
    initial_paths = sorted(Path("data").rglob("*"))
    predictor = Predictor(trained.model)
    is_correct = predictor.predict(trained.x) == trained.y
    for _ in range(2):
        accuracy = compute_split_metrics(predictor, load_dataset("ogbn-arxiv"))["test"]["accuracy"]
        assert accuracy == pytest.approx(is_correct[trained.test_mask].mean())
    assert sorted(Path("data").rglob("*")) == initial_paths


def test_importing_dgl_and_ogb_opens_no_socket_and_prints_nothing():
    code = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(1))
import cmlp_dgl, dgl
from cmlp_dgl.data.readers import ogb
assert ogb.get_download_url("ogbn-arxiv").startswith("https://")"""
    assert run_python("-c", code) == ""


def test_npz_with_gnn_benchmark_keys_is_loaded():
    arrays = make_small_graph()
    features = sp.random(300, 50, 0.1, "csr", random_state=0)
    adjacency = sp.csr_matrix((np.ones(1200), tuple(arrays["edge_index"])), (300, 300))
    csr_arrays = {
        f"{prefix}_{attribute}": getattr(matrix, attribute)
        for prefix, matrix in (("attr", features), ("adj", adjacency))
        for attribute in ("data", "indices", "indptr", "shape")
    }
    path = save_arrays("g.npz", csr_arrays | {"labels": arrays["y"], "names": np.array([{}])})
    dataset = load_dataset(path)
    assert (dataset.features != features).nnz == 0
    assert dataset.edges.shape == (2, adjacency.nnz)
    assert dataset.split.holdout_fraction == 0.2
    train_mask = load_dataset(path, split_by="class").split.assignments == TRAIN
    assert np.bincount(arrays["y"][train_mask]).tolist() == [60] * 3


def test_npz_with_stacked_masks_selects_split_by_seed():
    arrays = make_small_graph()
    masks = {
        f"{name}_masks": np.stack([arrays[f"{name}_mask"], arrays[f"{name}_mask"][::-1]])
        for name in ("train", "val")
    }
    graph_arrays = {
        "node_features": arrays["x"],
        "node_labels": arrays["y"],
        "edges": arrays["edge_index"].T,
    }
    path = save_arrays("g.npz", graph_arrays | masks)
    val_mask = load_dataset(path, seed=3).split.assignments == VAL
    assert np.array_equal(val_mask, masks["val_masks"][1])
    assert load_dataset(path).split.holdout_fraction == 0.2


def write_planetoid_files():
    x = sp.identity(9, "f", "csr")
    y = np.eye(2)[np.arange(9) % 2]
    content_by_suffix = {
        "y": y[:2],
        "allx": x[:6],
        "ally": y[:6],
        "tx": x[6:],
        "ty": y[6:],
        "graph": collections.defaultdict(list, {0: [1, 9], 9: [0]}),
    }
    Path("data/planetoid").mkdir(parents=True)
    for suffix, content in content_by_suffix.items():
        Path(f"data/planetoid/ind.cora.{suffix}").write_bytes(pickle.dumps(content, 4))
    Path("data/planetoid/ind.cora.test.index").write_text("9\n6\n7\n")


def test_planetoid_reorders_test_rows_and_leaves_skipped_indices_unlabeled():
    write_planetoid_files()
    dataset = load_dataset("cora")
    assert dataset.labels.tolist() == [0, 1, 0, 1, 0, 1, 1, 0, -1, 0]
    assert dataset.features[9].indices.tolist() == [6]
    assert dataset.split.get_nodes(TEST).tolist() == [6, 7, 9]
    assert dataset.split.holdout_fraction == 0


class MkdirOnUnpickle:
    """Unpickling an instance creates the directory "executed"."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_pickles_in_planetoid_and_npz_files_execute_no_code():
    write_planetoid_files()
    Path("data/planetoid/ind.cora.graph").write_bytes(pickle.dumps(MkdirOnUnpickle()))
    with pytest.raises(InputError, match="not allowed"):
        load_dataset("cora")
    path = save_arrays("g.npz", make_small_graph() | {"x": np.array([MkdirOnUnpickle()])})
    with pytest.raises(InputError, match="cannot read"):
        load_dataset(path)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (
            {"edge_index": np.array([[0, 1], [300, -1]])},
            "2 edges have a node index outside 0 to 299",
        ),
        ({"edge_index": np.array([[0.5], [1]])}, "expected integer node indices"),
        ({"x": np.where(np.arange(300) == 17, np.nan, 1)}, "node 17 contain NaN"),
        ({"x": np.ones((299, 2))}, "299 feature rows, 300 labels"),
        ({"x": np.ones((300, 2))}, "the same features"),
        ({"edge_index": np.array([[1, 2], [300, 5]])}, "from 1 to 300.*subtract 1"),
        ({"edge_weight": np.ones((1200, 3))}, "edge features under another name"),
        ({"train_idx": np.arange(5)}, "keep one"),
        ({"train_fold_a": np.arange(5)}, "appears to define a split"),
        ({"y": np.zeros(300)}, "only one class"),
        ({"y": np.linspace(0, 1, 300)}, "a quantity"),
        ({"y": np.full((300, 3), 2)}, "one label per node"),
        ({"val_mask": np.ones(300, bool)}, "also in another mask"),
        ({"edge_weight": -np.ones(1200)}, "edge 0 has weight -1"),
    ],
)
def test_invalid_array_raises_specific_error(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_dataset(save_arrays("g.npz", make_small_graph() | overrides))


@pytest.mark.parametrize("file_name", ["g.npz", "g.bin", "g.txt"])
def test_malformed_file_raises_error_with_file_name(file_name):
    Path(file_name).write_bytes(b"junk" * 50)
    with pytest.raises(InputError, match=file_name):
        load_dataset(file_name)


def test_npz_over_unpacked_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        load_dataset(save_arrays("g.npz", make_small_graph()))


@pytest.mark.parametrize(
    "keys",
    [
        ("train_idx", "valid_idx", "test_idx"),
        ("idx_train", "idx_val", "idx_test"),
        ("trainNodes", "devNodes", "testNodes"),
        ("train", "validation", "test"),
    ],
)
def test_index_arrays_and_split_names_give_same_split_as_masks(keys):
    arrays = make_small_graph()
    expected = load_dataset(save_arrays("masks.npz", arrays)).split.assignments
    index_arrays = {
        key: np.flatnonzero(arrays.pop(f"{split_name}_mask"))
        for key, split_name in zip(keys, SPLIT_NAMES[1:], strict=True)
    }
    path = save_arrays("indices.npz", arrays | index_arrays)
    assert np.array_equal(load_dataset(path).split.assignments, expected)
    path = save_arrays("names.npz", arrays | {"split": np.array(SPLIT_NAMES)[expected]})
    assert np.array_equal(load_dataset(path).split.assignments, expected)


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
def test_ogb_split_dict_overrides_csv_files_and_executes_no_code(to_array):
    write_ogb_directory(Path("ogb"), make_small_graph())
    nodes_by_split = {"train": range(30), "valid": range(30, 50), "test": range(50, 60)}
    split_dict = {name: to_array(list(nodes)) for name, nodes in nodes_by_split.items()}
    torch.save(split_dict, "ogb/split/time/split_dict.pt")
    assert np.bincount(load_dataset("ogb").split.assignments).tolist() == [240, 30, 20, 10]
    torch.save({"train": MkdirOnUnpickle()}, "ogb/split/time/split_dict.pt")
    with pytest.raises(InputError, match="split_dict"):
        load_dataset("ogb")
    assert not Path("executed").exists()


def test_load_dataset_accepts_any_sparse_format_pyg_data_and_graph_lists():
    tensors = {key: torch.tensor(array) for key, array in make_small_graph().items()}
    graph = dgl.graph(tuple(tensors["edge_index"]), num_nodes=300)
    graph.ndata.update(
        {"feat": tensors["x"], "label": tensors["y"], "train_mask": tensors["train_mask"]}
    )
    expected = load_dataset(graph)
    pyg_keys = ("x", "y", "edge_index", "train_mask")
    pyg_data = SimpleNamespace(**{key: tensors[key] for key in pyg_keys})
    assert load_dataset(pyg_data).compute_fingerprint() == expected.compute_fingerprint()
    for sparse_format in ("csr", "csc"):
        edges = load_dataset(graph.formats(sparse_format)).edges
        assert sorted(edges.T.tolist()) == sorted(expected.edges.T.tolist())
    batched_edges = load_dataset([graph, pyg_data]).edges
    assert np.array_equal(batched_edges, np.hstack([expected.edges, expected.edges + 300]))
    graph.edata["weight"] = torch.rand(1200, 18)
    with pytest.raises(InputError, match="edge features under another name"):
        load_dataset(graph)
