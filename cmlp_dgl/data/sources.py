"""Dispatch a dataset source (a name, a path, a graph object or `Tables`) to its reader."""

import difflib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cmlp_dgl.config import Config
from runtime import InputError
from runtime.atomic import PathLike
from runtime.errors import Argument

from . import catalog, duplicates, numeric_labels, paths
from .array_dataset import build_dataset
from .dataset import Dataset
from .readers import arrays, demo, download, planetoid
from .tables.spec import Tables

# On a dataset without a predefined split, the paper trains and validates on 5% of the nodes each.
_PAPER_TRAIN_FRACTION = 0.05
# What the readers open inside a dataset directory.
_INPUT_PATTERNS = ("*.npy", "*.csv", "meta.yaml", "raw", "split")


def resolve_dataset_name(source: Any) -> str | None:
    """Return the key of `catalog.NAMED_DATASETS` that `source` refers to, or None.

    Uppercase letters and underscores are accepted, unless `source` is also an existing path.
    """
    name = source.lower().replace("_", "-") if isinstance(source, str) else None
    if name in catalog.NAMED_DATASETS and (name == source or not os.path.exists(source)):
        return name
    return None


def load_dataset(source: Any, config: Config, data_dir: PathLike | None = None) -> Dataset:
    """Read, validate and split a dataset.

    Args:
        source: A dataset name, a path, `Tables`, a DGLGraph, a PyG `Data` or `Dataset`, or a list
            of graphs.
        config: The label, split, text and `drop_dangling` settings.
        data_dir: The directory that named datasets are downloaded to.

    Raises:
        InputError: `source` is unsupported, cannot be read or downloaded, or has invalid content.
    """
    numeric_labels.check_task_settings(config)
    if name := resolve_dataset_name(source):
        dataset = _load_named_dataset(name, catalog.get_data_directory(data_dir), config)
    else:
        dataset = duplicates.group_copies(_read_source(source, config))
    if (config.embed_text or config.text_model) and not dataset.preprocessor:
        parameter = "embed_text" if config.embed_text else "text_model"
        raise InputError(
            Argument(parameter),
            f" applies to the columns of a node table, and {dataset.name} has a feature matrix",
            parameter=parameter,
        )
    return dataset


def _read_source(source: Any, config: Config) -> Dataset:
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(source).expanduser(), config)
    if isinstance(source, Tables):
        from .tables import node_table

        return node_table.read_dataset(source, config)
    from .readers import dgl_graph, pyg

    if pyg.is_dataset(source):
        source = pyg.convert_dataset(source)
    graphs = source if isinstance(source, list | tuple) else [source]
    are_graphs = all(hasattr(graph, "ndata") or hasattr(graph, "edge_index") for graph in graphs)
    if not graphs or not are_graphs:
        advice = ". Use dgl.from_networkx first" if hasattr(source, "adjacency") else ""
        raise InputError(
            "expected a DGLGraph, a PyG Data, a list of those, Tables, a dataset name or a path, "
            f"got {type(source).__name__}{advice}",
            parameter="data",
        )
    graphs = [graph if hasattr(graph, "ndata") else pyg.convert_to_dgl(graph) for graph in graphs]
    return dgl_graph.convert_graph(dgl_graph.batch_graphs(graphs), config)


def list_input_paths(source: Any, data_dir: PathLike | None = None) -> list[Path]:
    """Return the files and directories that `load_dataset` reads for `source`."""
    if name := resolve_dataset_name(source):
        family, file_name, _ = catalog.NAMED_DATASETS[name]
        return [catalog.get_data_directory(data_dir) / (file_name if family == "ogb" else family)]
    inputs = source.get_all_tables() if isinstance(source, Tables) else [source]
    input_paths = [
        Path(path).expanduser() for path in inputs if isinstance(path, str | os.PathLike)
    ]
    if isinstance(source, Tables):
        return input_paths
    child_paths = [
        child for path in input_paths for pattern in _INPUT_PATTERNS for child in path.glob(pattern)
    ]
    return [path for path in input_paths if not path.is_dir()] + child_paths


def _read_path(path: Path, config: Config) -> Dataset:
    """Select the reader by the file's suffix or the directory's content."""
    if not paths.exists(path):
        matches = difflib.get_close_matches(str(path).lower(), catalog.NAMED_DATASETS, 1)
        advice = f"Did you mean {matches[0]}?" if matches else "`cmlp datasets` lists the names."
        raise InputError(
            f"{path} is neither a file nor a named dataset. {advice}", parameter="data", value=path
        )
    if paths.is_directory(path / "raw"):
        from .readers import ogb

        return ogb.read_dataset(path, config)
    if paths.is_file(path / "meta.yaml"):
        from .tables import csv_dataset, node_table

        return node_table.read_dataset(csv_dataset.read_table_spec(path), config)
    if path.suffix.lower() in (".bin", ".dgl"):
        from .readers import dgl_graph

        return dgl_graph.read_dataset(path, config)
    if path.suffix.lower() == ".npz" or paths.is_file(path / "x.npy"):
        return arrays.read_dataset(path, config)
    raise InputError(
        f"{path} is not a dataset: expected an .npz file, a DGL .bin file, or a directory with "
        ".npy files, OGB's layout or DGL's meta.yaml. For tables (`Tables` in Python), use ",
        Argument("nodes"),
        ", ",
        Argument("edges"),
        " and ",
        Argument("label"),
        parameter="data",
        value=path,
    )


def _load_named_dataset(name: str, data_directory: Path, config: Config) -> Dataset:
    """Download the dataset `name` if necessary, and read it with its benchmark's defaults."""
    family, file_name, _ = catalog.NAMED_DATASETS[name]
    # A split by id is only needed for data that grows, and a named dataset never does.
    config = config.apply_defaults({"split_by": "class", "task": "classification"})
    if family != "demo":  # each benchmark's published protocol is transductive
        config = config.apply_defaults({"holdout": 0.0})
    if family == "ogb":
        from .readers import ogb

        directory = data_directory / file_name
        if not paths.is_directory(directory / "raw"):
            url = ogb.get_download_url(name)
            download.download_ogb_directory(url, data_directory / url.rsplit("/", 1)[1], directory)
        return ogb.read_dataset(directory, config, name)
    if family in ("demo", "gnn-benchmark"):
        config = replace(config, train_share=config.train_share or _PAPER_TRAIN_FRACTION)
    if family == "demo":
        return build_dataset(name, *demo.generate_citation_graph(), config)
    directory = data_directory / family
    checksums = json.loads((Path(__file__).parent / "readers/checksums.json").read_text())
    planetoid_files = [f"ind.{name}.{suffix}" for suffix in planetoid.FILE_SUFFIXES]
    for required_file in [file_name] if file_name else planetoid_files:
        url = f"{catalog.BASE_URLS[family]}/{required_file}"
        download.download_file(url, directory / required_file, checksums.get(required_file))
    if family == "planetoid":
        return planetoid.read_dataset(directory, name, config)
    return arrays.read_dataset(directory / file_name, config, name)
