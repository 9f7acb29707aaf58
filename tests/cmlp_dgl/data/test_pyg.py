"""Loading PyG's containers, tested with fakes that have the same attributes."""

from types import SimpleNamespace

import torch

from cmlp_dgl import Config
from cmlp_dgl.data import sources
from cmlp_dgl.data.splits import TRAIN

NODES = torch.arange(30)
GRAPH = {"x": NODES[:, None] / 7, "y": NODES % 2, "edge_index": torch.tensor([[0, 1], [2, 3]])}
MASKS = {"train_mask": NODES < 8, "val_mask": (NODES >= 8) & (NODES < 16), "test_mask": NODES >= 16}


class FakeDataset(list):
    get = len = index_select = None


def test_load_dataset_finds_masks_behind_getattr():
    class Proxy:
        def __getattr__(self, name):
            return getattr(SimpleNamespace(**GRAPH, **MASKS), name)

    assert sources.load_dataset(Proxy(), Config()).split.get_nodes(TRAIN).tolist() == list(range(8))


def test_load_dataset_offsets_node_indices_of_each_graph():
    dataset = sources.load_dataset(FakeDataset([SimpleNamespace(**GRAPH, **MASKS)] * 2), Config())
    assert dataset.edges.tolist() == [[0, 1, 30, 31], [2, 3, 32, 33]]
    assert dataset.split.get_nodes(TRAIN).tolist() == [*range(8), *range(30, 38)]


def test_load_dataset_uses_split_of_ogb_dataset():
    source = FakeDataset([SimpleNamespace(**GRAPH)])
    source.get_idx_split = lambda: {"train": NODES[:8], "valid": NODES[8:16], "test": NODES[16:]}
    assert sources.load_dataset(source, Config()).split.get_nodes(TRAIN).tolist() == list(range(8))


def test_load_dataset_unwraps_edge_index():
    edge_index = SimpleNamespace(as_tensor=lambda: GRAPH["edge_index"])
    dataset = sources.load_dataset(SimpleNamespace(**GRAPH | {"edge_index": edge_index}), Config())
    assert dataset.edges.tolist() == [[0, 1], [2, 3]]
