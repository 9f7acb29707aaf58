"""The inference cost of links: single-row latency, file size and load time.

MODEL is a model file with links, trained on the arrays of DATASET. The baseline is DGL's GraphSAGE,
with its graph in memory.
"""

import cmlp_dgl  # before dgl, which it makes importable

# isort: split
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import dgl
import numpy as np
import torch
from dgl.nn import SAGEConv

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.sources import load_dataset
from runtime import Predictor
from runtime.modelfile.links import LinkModel
from runtime.modelfile.model import ModelFile

from .common import (
    format_duration,
    measure_interleaved,
    measure_seconds,
    print_header,
    print_row,
    run_python,
)

_LARGE_NODE_COUNT = 2_400_000
_Request = tuple[np.ndarray, list[list[int]]]  # one row of features, and its links


@torch.no_grad()
def _measure_graph_sage(dataset: Dataset, nodes: list[int]) -> float:
    """Return the seconds per node of 3 layers of width 256, with fanouts of 15, 10 and 5."""
    graph = dgl.graph(dataset.build_graph(np.ones(len(dataset.labels), bool)).adjacency.nonzero())
    features = torch.from_numpy(dataset.features)
    input_widths = (features.shape[1], 256, 256)
    output_widths = (256, 256, len(dataset.classes))
    layers = list(map(SAGEConv, input_widths, output_widths, ["mean"] * 3))
    sampler = dgl.dataloading.NeighborSampler([5, 10, 15])

    def predict_node(node: int) -> None:
        input_nodes, _, blocks = sampler.sample_blocks(graph, torch.tensor([node]))
        hidden = features[input_nodes]
        for layer, block in zip(layers, blocks, strict=True):
            hidden = layer(block, hidden).relu()

    return measure_seconds(lambda: list(map(predict_node, nodes))) / len(nodes)


def _predict_without_links(predictor: Predictor, requests: list[_Request]) -> None:
    for features, _ in requests:
        predictor.predict_proba(features)


def _predict_with_links(predictor: Predictor, requests: list[_Request]) -> None:
    for features, links in requests:
        predictor.predict_proba(features, links)


def _print_latencies(model: ModelFile, dataset: Dataset) -> None:
    rng = np.random.default_rng(0)
    node_count = len(dataset.labels)
    nodes = rng.integers(node_count, size=40).tolist()
    requests = [
        (dataset.features[node : node + 1], [rng.integers(node_count, size=10).tolist()])
        for node in nodes
    ]
    baseline_seconds = _measure_graph_sage(dataset, nodes)
    print_header("backend", "one row", "with 10 links", "sampled GraphSAGE")
    for backend in ("numba", "numpy"):
        predictor = Predictor(model, "cpu", backend=backend)
        total_seconds = measure_interleaved(
            partial(_predict_without_links, predictor, requests),
            partial(_predict_with_links, predictor, requests),
            budget_seconds=0.3,
        )
        base_seconds, linked_seconds = (seconds / len(requests) for seconds in total_seconds)
        print_row(
            backend,
            format_duration(base_seconds),
            format_duration(linked_seconds),
            f"{format_duration(baseline_seconds)}, {baseline_seconds / linked_seconds:.0f}×",
        )


def _resize_with_string_ids(model: ModelFile, id_count: int) -> ModelFile:
    """Return `model` with `id_count` string ids, which repeat the original vectors and sums."""
    links = model.links
    tensors = links.tensors | {
        "ids.0": LinkModel.encode_ids([f"n{i}" for i in range(id_count)]),
        "rows.0": np.arange(id_count, dtype=np.int32),
    }
    for name in ("vectors", "state.sums", "state.targets"):
        tensors[name] = np.resize(tensors[name], (id_count, tensors[name].shape[1]))
    spaces = [replace(links.spaces[0], id_count=id_count, has_index_ids=False)]
    return replace(model, links=replace(links, spaces=spaces, tensors=tensors))


def _print_file_costs(model: ModelFile, model_path: Path) -> None:
    print_header("nodes", "bytes per node, excluding its id", "startup time, NumPy backend")
    base_bytes = len(replace(model, links=None).to_bytes())
    with tempfile.TemporaryDirectory() as directory:
        large_path = Path(directory, "large.safetensors")
        _resize_with_string_ids(model, _LARGE_NODE_COUNT).save(large_path)
        for path in (model_path, large_path):
            links = ModelFile.load(path).links
            code = f"from runtime import Predictor; Predictor({str(path)!r}, backend='numpy')"
            seconds = min(run_python("-c", code).seconds for _ in range(3))
            link_bytes = path.stat().st_size - base_bytes - len(links.tensors.get("ids.0", ()))
            id_count = links.spaces[0].id_count
            print_row(f"{id_count:,}", f"{link_bytes / id_count:.0f}", format_duration(seconds))


@click.command(help=__doc__)
@click.argument("model_path", metavar="MODEL", type=click.Path(exists=True, path_type=Path))
@click.argument("dataset_name", metavar="DATASET")
def main(model_path: Path, dataset_name: str) -> None:
    model = ModelFile.load(model_path)
    _print_latencies(model, load_dataset(dataset_name, cmlp_dgl.Config()))
    _print_file_costs(model, model_path)


if __name__ == "__main__":
    main()
