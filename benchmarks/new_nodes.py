"""The exported model on new nodes, without and with their links, against baselines.

Cells are accuracy or, where marked, ROC AUC or average precision. "Best baseline" is the better of
logistic regression and a feature-only MLP. "Overconfidence" is mean confidence minus accuracy.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from cmlp_dgl import Config, Tables
from cmlp_dgl.data.array_dataset import build_dataset
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.splits import TEST, Split
from cmlp_dgl.experiments.compare import compare_methods

from .common import NAMED_DATASETS, get_seed_count, print_header, print_row
from .generated import DISTRIBUTIONS, TableDistribution
from .payments import generate_payments

_FEATURE_ONLY_BASELINES = "logistic,mlp,lightgbm"
_TITLE_SUFFIX_BY_METRIC = {
    "accuracy": "",
    "roc_auc": ", ROC AUC",
    "average_precision": ", average precision",
}
_RANKING_METRICS = ("roc_auc", "average_precision")
_EXISTING_PATH = click.Path(exists=True, path_type=Path)


def _add_methods_option(baselines: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--methods", default=f"{baselines},default")


def _run_comparison(
    load: Callable[[Config], Dataset], config: Config, methods: str, seed_count: int = 5
) -> list[dict[str, Any]]:
    """Return the mean metrics of each of the comma-separated `methods`."""
    comparison = compare_methods(
        load, config, seed_count=seed_count, methods=methods.split(","), measure_latency=False
    )
    return comparison["methods"]


def _print_results_header(methods: str) -> None:
    print_header(
        "dataset",
        *methods.split(","),
        "vs best baseline",
        "overconfidence",
        "with links",
        "overconfidence",
        "predictions.parquet",
    )


def _print_results(title: str, results: list[dict[str, Any]], metric: str) -> None:
    """Print each method's `metric` on new nodes, then the default recipe's other columns."""
    result_by_method = {result["method"]: result for result in results}
    scores = {name: 100 * result[f"new_node_{metric}"] for name, result in result_by_method.items()}
    cells = [f"{score:.2f}" for score in scores.values()]
    if cmlp_result := result_by_method.get("default"):
        baseline_scores = [scores[name] for name in ("logistic", "mlp") if name in scores]
        cells.append(f"{scores['default'] - max(baseline_scores):+.2f}" if baseline_scores else "")
        for key, format_spec in (
            ("new_node_overconfidence", "+.1f"),
            (f"linked_node_{metric}", ".2f"),
            ("linked_node_overconfidence", "+.1f"),
            (f"predictions_{metric}", ".2f"),
        ):
            value = cmlp_result[key]
            cells.append("" if value is None else format(100 * value, format_spec))
    print_row(title + _TITLE_SUFFIX_BY_METRIC[metric], *cells)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("named")
@click.argument("dataset_names", nargs=-1)
@_add_methods_option(f"{_FEATURE_ONLY_BASELINES},glnn,gcn")
def benchmark_named_datasets(dataset_names: tuple[str, ...], methods: str) -> None:
    """Each named dataset with --holdout 0.2, over 5 seeds or all ten splits."""
    _print_results_header(methods)
    for name in dataset_names or NAMED_DATASETS:
        load = partial(load_dataset, name)
        results = _run_comparison(load, Config(holdout=0.2), methods, get_seed_count(name))
        _print_results(name, results, "accuracy")
        if name == "tolokers":
            _print_results(name, results, "roc_auc")


def load_tolokers_table(nodes_path: Path, config: Config) -> Dataset:
    """Load the raw node table, with the named dataset's edges and its split for `config.seed`."""
    named_dataset = load_dataset("tolokers", config)
    nodes = pd.read_csv(nodes_path, sep="\t")
    nodes["split"] = np.array(["", "train", "val", "test"])[named_dataset.split.assignments]
    edges = pd.DataFrame(named_dataset.edges.T, columns=["source", "target"])
    return load_dataset(Tables(nodes, edges, "banned"), config)


@main.command("tolokers")
@click.argument("nodes_path", metavar="NODES", type=_EXISTING_PATH)
@_add_methods_option(f"{_FEATURE_ONLY_BASELINES},lightgbm-links")
@click.option("--seeds", "seed_count", default=10)
def benchmark_tolokers(nodes_path: Path, methods: str, seed_count: int) -> None:
    """Tolokers from its raw node table, NODES. The seed selects among its ten splits."""
    _print_results_header(methods)
    load = partial(load_tolokers_table, nodes_path)
    results = _run_comparison(load, Config(holdout=0.2), methods, seed_count)
    for metric in _RANKING_METRICS:
        _print_results("Tolokers as a table", results, metric)


@main.command("facebook")
@click.argument("directory", type=_EXISTING_PATH)
@_add_methods_option("logistic,gcn")
@click.option("--seeds", "seed_count", default=5)
def benchmark_facebook(directory: Path, methods: str, seed_count: int) -> None:
    """MUSAE's Facebook pages in DIRECTORY, from the page names and 5% of the labels."""
    _print_results_header(methods)
    tables = Tables(
        directory / "facebook_target.csv", directory / "facebook_edges.csv", "page_type"
    )
    load = partial(load_dataset, tables)
    results = _run_comparison(load, Config(train_share=0.05), methods, seed_count)
    _print_results("Facebook page names", results, "accuracy")


@main.command("payments")
@_add_methods_option("logistic,lightgbm,lightgbm-links")
@click.option("--rows", "row_count", default=100_000)
@click.option("--seeds", "seed_count", default=5)
def benchmark_payments(methods: str, row_count: int, seed_count: int) -> None:
    """Synthetic payments with --link-by and --time."""

    def load_payments(config: Config) -> Dataset:
        nodes = generate_payments(row_count, config.seed)
        tables = Tables(nodes, label="fraud", link_by="card,device,ip", time="created")
        return load_dataset(tables, config)

    _print_results_header(methods)
    results = _run_comparison(load_payments, Config(), methods, seed_count)
    for metric in _RANKING_METRICS:
        _print_results("payments", results, metric)


def load_synthetic_table(distribution: TableDistribution, config: Config) -> Dataset:
    """Sample and split a table, then append its new rows as additional held-out test nodes."""
    table = distribution.sample_table(config.seed)
    dataset = build_dataset(
        "generated", table.features, table.edges, table.labels, config, masks=table.split_masks
    )
    new_row_count = len(table.new_labels)
    assignments = np.concatenate([dataset.split.assignments, np.full(new_row_count, TEST, np.int8)])
    new_node_mask = np.concatenate([dataset.split.new_node_mask, np.ones(new_row_count, bool)])
    return replace(
        dataset,
        features=np.vstack([table.features, table.new_features]),
        labels=np.concatenate([table.labels, table.new_labels]),
        split=Split(assignments, new_node_mask, dataset.split.holdout_fraction),
    )


@main.command("tables")
@click.argument("table_names", nargs=-1)
@_add_methods_option(_FEATURE_ONLY_BASELINES)
@click.option("--seeds", "seed_count", default=5)
@click.option("--first-seed", default=0, help="The recipe was designed on seeds from 100 up.")
def benchmark_synthetic_tables(
    table_names: tuple[str, ...], methods: str, seed_count: int, first_seed: int
) -> None:
    """Synthetic numeric tables, each evaluated on at least 10,000 new rows."""
    _print_results_header(methods)
    for name in table_names or DISTRIBUTIONS:
        distribution = DISTRIBUTIONS[name]
        load = partial(load_synthetic_table, distribution)
        results = _run_comparison(load, Config(seed=first_seed), methods, seed_count)
        _print_results(name, results, "roc_auc" if distribution.rare_class_fraction else "accuracy")


if __name__ == "__main__":
    main()
