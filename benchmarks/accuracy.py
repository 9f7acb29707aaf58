"""Transductive test accuracy on the published splits: 3 seeds per baseline, and 10 for cmlp."""

from functools import partial

import click

from cmlp_dgl import Config
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.experiments.compare import compare_methods

from .common import (
    PLANETOID_DATASETS,
    format_mean_percent,
    print_header,
    print_row,
    train_with_seeds,
)

_BASELINES = ("mlp", "gcn", "gat", "appnp", "graph-mlp", "glnn")


@click.command(help=__doc__)
@click.argument("dataset_names", nargs=-1)
@click.option("--baselines/--no-baselines", "include_baselines", default=True)
def main(dataset_names: tuple[str, ...], include_baselines: bool) -> None:
    methods = _BASELINES if include_baselines else ()
    print_header("dataset", *methods, "cmlp", "predictions.parquet")
    for name in dataset_names or PLANETOID_DATASETS:
        cells = []
        if methods:
            comparison = compare_methods(partial(load_dataset, name), Config(), methods=methods)
            cells += [f"{100 * result['test_accuracy']:.2f}" for result in comparison["methods"]]
        runs = train_with_seeds(name, range(20, 30))
        for key in ("test_accuracy", "predictions_accuracy"):
            cells.append(format_mean_percent([run[key] for run in runs]))
        print_row(name, *cells)


if __name__ == "__main__":
    main()
