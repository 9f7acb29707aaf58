"""Training time and memory on large synthetic graphs with hubs and memory-mapped features."""

import tempfile
from pathlib import Path

import click
import numpy as np

from .common import print_header, print_row, run_train_command

_GRAPH_SIZES = {  # node_count, edge_count, feature_count, class_count
    "small": (16_934, 116_624, 128, 40),
    "arxiv": (169_343, 1_166_243, 128, 40),
    "products": (2_449_029, 61_859_140, 100, 47),
}
_CHUNK_ROW_COUNT = 2**16


def write_graph(
    directory: Path, node_count: int, edge_count: int, feature_count: int, class_count: int
) -> None:
    """Write a homophilous graph with a skewed in-degree and a split, as .npy files."""
    rng = np.random.default_rng(0)
    labels = np.arange(node_count) % class_count
    centers = rng.standard_normal((class_count, feature_count), np.float32)
    features = np.lib.format.open_memmap(
        directory / "x.npy", "w+", np.float32, (node_count, feature_count)
    )
    for start in range(0, node_count, _CHUNK_ROW_COUNT):
        chunk = slice(start, start + _CHUNK_ROW_COUNT)
        signal = 0.2 * centers[labels[chunk]]
        features[chunk] = signal + rng.standard_normal(signal.shape, np.float32)
    features.flush()

    sources = rng.integers(node_count, size=edge_count, dtype=np.int32)
    target_labels = np.where(
        rng.random(edge_count) < 0.65, labels[sources], rng.integers(class_count, size=edge_count)
    )
    indices_in_class = (rng.random(edge_count) ** 3 * (node_count // class_count)).astype(np.int32)
    targets = indices_in_class * class_count + target_labels
    split_values = rng.random(node_count)
    arrays = {
        "y": labels,
        "edge_index": np.stack([sources, targets.astype(np.int32)]),
        "train_mask": split_values < 0.54,
        "val_mask": (split_values >= 0.54) & (split_values < 0.71),
        "test_mask": split_values >= 0.71,
    }
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)


@click.command(help=__doc__)
@click.argument("graph_names", nargs=-1, type=click.Choice(list(_GRAPH_SIZES)))
@click.option("--epochs", "epoch_count", type=int, help="Fewer than the default, to save time.")
def main(graph_names: tuple[str, ...], epoch_count: int | None) -> None:
    print_header(
        "nodes", "edges", "CPU time", "wall time", "peak memory", "model", "predictions.parquet"
    )
    flags = ["--hops", 3, "--holdout", 0]
    if epoch_count:
        flags += ["--epochs", epoch_count]
    for name in graph_names or _GRAPH_SIZES:
        with tempfile.TemporaryDirectory() as directory:
            write_graph(Path(directory), *_GRAPH_SIZES[name])
            process, metrics = run_train_command("--dataset", directory, *flags)
        node_count, edge_count, *_ = _GRAPH_SIZES[name]
        print_row(
            f"{node_count:,}",
            f"{edge_count:,}",
            f"{process.cpu_seconds:.0f} s",
            f"{process.seconds:.0f} s",
            f"{process.peak_megabytes:.0f} MB",
            f"{metrics['test_accuracy']:.1%}",
            f"{metrics['predictions_accuracy']:.1%}",
        )


if __name__ == "__main__":
    main()
