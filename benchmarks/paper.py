"""The paper's experiments, with `--recipe paper` and its baselines."""

from functools import partial
from typing import Any

import click
import numpy as np

from cli.comparison import VALIDATION_LABELS_NOTE, format_method_name
from cmlp_dgl import Config
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.experiments.compare import compare_methods

from .common import (
    NAMED_DATASETS,
    PAPER_DATASETS,
    RESULTS_DIRECTORY,
    format_duration,
    format_mean_percent,
    print_header,
    print_row,
    train_with_seeds,
)
from .published_splits import PROTOCOLS

# Table 2's rows, with APPNP for PPNP, which it approximates. The paper has no tuned-gnn or default.
_TABLE_METHODS = "mlp,gcn,gat,appnp,graph-mlp,ltd,nodeformer,e2gnn,tuned-gnn,paper,default"
_ABLATIONS = {
    "no edge loss": {"alpha": 0},
    "no feature loss": {"beta": 0},
    "no node loss": {"gamma": 0},
    "none of the three": {"alpha": 0, "beta": 0, "gamma": 0},
}
_BATCH_VARIANTS = {
    "batches of 2,000": {"batch_size": 2000},
    "full batch": {"batch_size": 10**6, "epochs": 200},
}
# The best variant of a search on Cora's validation nodes.
_WIDE_VARIANT = {"width 1,024": {"width": 1024, "alpha": 500, "gamma": 200, "weight_decay": 0.1}}
_SWEEP_VALUES = {
    "alpha": [0.001, 0.1, 1, 10, 100],
    "beta": [0.001, 0.01, 0.1, 1, 10],
    "gamma": [0.001, 0.1, 1, 10, 100],
    "hops": [1, 2, 3, 4, 5],
    "batch_size": [270, 540, 1000, 2000, 2708],
}
_dataset_names_argument = click.argument("dataset_names", nargs=-1)
_seed_count_option = click.option("--seeds", "seed_count", default=5)


def _measure_metric(key: str, dataset_name: str, seed_count: int, **settings: Any) -> list[float]:
    """Train the paper's recipe, and return the metric `key` of each seed."""
    runs = train_with_seeds(dataset_name, range(seed_count), recipe="paper", **settings)
    return [run[key] for run in runs]


def _compare_variants(
    settings_by_title: dict[str, dict[str, Any]], dataset_names: tuple[str, ...], seed_count: int
) -> None:
    """Print the test accuracy, with a row per variant and a column per dataset."""
    print_header("variant", *dataset_names)
    for title, settings in settings_by_title.items():
        accuracies = (
            _measure_metric("test_accuracy", name, seed_count, **settings) for name in dataset_names
        )
        print_row(title, *map(format_mean_percent, accuracies))


@click.group(help=__doc__)
def main() -> None:
    pass


def _format_accuracy(result: dict[str, Any]) -> str:
    return f"{100 * result['test_accuracy']:.2f} ± {100 * result['test_accuracy_sd']:.2f}"


@main.command("table")
@_dataset_names_argument
@_seed_count_option
@click.option("--methods", default=_TABLE_METHODS, show_default=True)
def benchmark_methods(dataset_names: tuple[str, ...], seed_count: int, methods: str) -> None:
    """Table 2 and Fig. 5: each method's accuracy and time per prediction, on every named dataset.

    The seed selects among a dataset's splits.
    """
    print_header("dataset", "method", "needs the graph", "accuracy", "one node", "all nodes")
    for name in dataset_names or NAMED_DATASETS:
        comparison = compare_methods(
            partial(load_dataset, name), Config(), seed_count=seed_count, methods=methods.split(",")
        )
        for result in comparison["methods"]:
            print_row(
                name,
                format_method_name(result),
                "yes" if result["needs_graph"] else "no",
                _format_accuracy(result),
                format_duration(result["one_node_seconds"]),
                format_duration(result["all_nodes_seconds"]),
            )
    print("\n\\" + VALIDATION_LABELS_NOTE)


@main.command("published")
@click.argument("methods", nargs=-1, type=click.Choice(list(PROTOCOLS)))
@_seed_count_option
def check_published_accuracies(methods: tuple[str, ...], seed_count: int) -> None:
    """Each baseline on its authors' split of Cora, beside a GCN on that split and their figure."""
    print_header("method", "split", "gcn", "accuracy", "published")
    for method in methods or PROTOCOLS:
        protocol = PROTOCOLS[method]
        comparison = compare_methods(
            protocol.load_cora,
            Config(),
            seed_count=seed_count,
            methods=["gcn", method],
            measure_latency=False,
            hyperparameters={method: protocol.hyperparameters}
            if protocol.hyperparameters
            else None,
        )
        accuracies = map(_format_accuracy, comparison["methods"])
        print_row(method, protocol.description, *accuracies, protocol.published_accuracy)


@main.command("batches")
@_dataset_names_argument
@_seed_count_option
def compare_batch_sizes(dataset_names: tuple[str, ...], seed_count: int) -> None:
    """Batches of 2,000 nodes against 200 full-batch steps."""
    _compare_variants(_BATCH_VARIANTS, dataset_names or PAPER_DATASETS, seed_count)


@main.command("wide")
@_seed_count_option
def benchmark_wide_variant(seed_count: int) -> None:
    """The variant that comes closest to the paper's figure on Cora."""
    _compare_variants(_WIDE_VARIANT, ("cora",), seed_count)


@main.command("ablations")
@_dataset_names_argument
@_seed_count_option
def compare_ablations(dataset_names: tuple[str, ...], seed_count: int) -> None:
    """Table 3: the accuracy without each contrastive loss."""
    _compare_variants(_ABLATIONS, dataset_names or PAPER_DATASETS, seed_count)


@main.command("plots")
@click.option("--seeds", "seed_count", default=1)
def plot_sensitivity(seed_count: int) -> None:
    """Figs. 2 and 3: Cora's validation accuracy against each hyperparameter."""
    from matplotlib.figure import Figure

    figure = Figure((11, 2.6), layout="constrained")
    all_axes = figure.subplots(1, len(_SWEEP_VALUES), sharey=True)
    for axes, (name, values) in zip(all_axes, _SWEEP_VALUES.items(), strict=True):
        accuracies = [
            100 * np.mean(_measure_metric("val_accuracy", "cora", seed_count, **{name: value}))
            for value in values
        ]
        print_row(name, *map("{}: {:.1f}".format, values, accuracies))
        axes.plot(values, accuracies, "o-")
        axes.set(xlabel=name, xscale="linear" if name in ("hops", "batch_size") else "log")
    figure.supylabel("validation accuracy, %", size="medium")
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    figure.savefig(RESULTS_DIRECTORY / "sensitivity.png", dpi=90)


if __name__ == "__main__":
    main()
