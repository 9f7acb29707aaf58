"""Regression with default settings, beside its peers on the same splits.

DIRECTORY holds counties/ (nodes.csv and edges.csv; each target is predicted from the other columns)
and f1/ (as for `benchmarks.history`, with task_position).
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd

import cmlp_dgl
from cmlp_dgl.config import Config
from cmlp_dgl.data import sources
from cmlp_dgl.experiments.compare import compare_methods
from runtime import Predictor

from . import history
from .common import print_header, print_row, run_python

_TARGETS = ("election", "income", "education", "unemployment")
_DEGREE_BANDS = pd.IntervalIndex.from_breaks([-1, 0, 3, 5, 100])
_directory_argument = click.argument("directory", type=click.Path(exists=True, path_type=Path))
_seeds_option = click.option("--seeds", "seed_count", default=3)


@click.group(help=__doc__)
def main() -> None:
    pass


def _make_county_tables(directory: Path, target: str) -> cmlp_dgl.Tables:
    nodes, edges = (directory / "counties" / name for name in ("nodes.csv", "edges.csv"))
    return cmlp_dgl.Tables(nodes, edges=edges, label=target)


def _print_r2_table(r2_by_row: dict[str, list[float]]) -> None:
    print_header("R²", *_TARGETS, "mean")
    for name, values in r2_by_row.items():
        print_row(name, *(f"{value:.3f}" for value in (*values, np.mean(values))))


def _compare_on_counties(
    directory: Path, config: Config, seed_count: int, rows: dict[str, tuple[str, str]]
) -> dict[str, list[float]]:
    """Return each target's mean R² for `rows`, which maps a name to a method and its split."""
    r2_by_row = defaultdict(list)
    methods = list(dict.fromkeys(method for method, _ in rows.values()))
    for target in _TARGETS:
        load_dataset = partial(sources.load_dataset, _make_county_tables(directory, target))
        results = compare_methods(
            load_dataset, config, seed_count=seed_count, methods=methods, measure_latency=False
        )["methods"]
        for name, (method, split) in rows.items():
            r2_by_row[name].append(results[methods.index(method)][f"{split}_r2"])
    return r2_by_row


@main.command()
@_directory_argument
@_seeds_option
def graph(directory: Path, seed_count: int) -> None:
    """Test counties in the graph, under a 60/20/20 split."""
    rows = {
        "LightGBM with aggregates": ("lightgbm-links", "test"),
        "GraphSAGE": ("sage", "test"),
        "cmlp, the model file": ("default", "test"),
        "cmlp, predictions.parquet": ("default", "predictions"),
    }
    config = Config(task="regression", holdout=0.0)
    _print_r2_table(_compare_on_counties(directory, config, seed_count, rows))


@main.command()
@_directory_argument
@_seeds_option
def new(directory: Path, seed_count: int) -> None:
    """New test counties, before the refit: every model has the labels of the training split."""
    rows = {
        "linear": ("linear", "new_node"),
        "LightGBM": ("lightgbm", "new_node"),
        "cmlp": ("default", "new_node"),
        "LightGBM with aggregates": ("lightgbm-links", "new_node"),
        "cmlp with links": ("default", "linked_node"),
    }
    _print_r2_table(_compare_on_counties(directory, Config(task="regression"), seed_count, rows))


def _cover_new_counties(tables: cmlp_dgl.Tables, seed: int) -> pd.DataFrame:
    """Train without a fifth of the counties. Return "degree" and "is_covered" for that fifth.

    Each county has a row with its links, and one without, whose degree is 0.
    """
    nodes = pd.read_csv(tables.nodes)
    edges = pd.read_csv(tables.edges)
    new_rows = nodes.sample(frac=0.2, random_state=seed)
    old_rows = nodes.drop(new_rows.index)
    old_edges = edges[edges.isin(old_rows.id.tolist()).all(axis=1)]
    with tempfile.TemporaryDirectory() as scratch:
        old_tables = replace(tables, nodes=old_rows, edges=old_edges)
        run = cmlp_dgl.fit(old_tables, task="regression", seed=seed, out=Path(scratch, "run"))
        model = Predictor(run.export(Path(scratch, "model"), links=True))
    pairs = edges.to_numpy()
    pairs = np.unique(np.vstack([pairs, pairs[:, ::-1]]), axis=0)
    sources, targets = pairs[np.isin(pairs[:, 1], old_rows.id)].T
    new_rows = new_rows.dropna(subset=tables.label)
    links = [targets[sources == node].tolist() for node in new_rows.id]
    labels = new_rows[tables.label]
    return pd.concat(
        labels.between(*model.predict_interval(new_rows, row_links))
        .to_frame("is_covered")
        .assign(degree=degrees)
        for row_links, degrees in ((None, 0), (links, list(map(len, links))))
    )


@main.command()
@_directory_argument
@_seeds_option
def coverage(directory: Path, seed_count: int) -> None:
    """The exported file's 90% intervals on counties outside its table, by the number of links."""
    rows = pd.concat(
        _cover_new_counties(_make_county_tables(directory, target), seed)
        for target in _TARGETS
        for seed in range(seed_count)
    )
    print_header("links", "rows", "coverage")
    for band, values in rows.is_covered.groupby(pd.cut(rows.degree, _DEGREE_BANDS), observed=True):
        print_row(band, len(values), f"{values.mean():.1%}")


@main.command()
@_directory_argument
@_seeds_option
def position(directory: Path, seed_count: int) -> None:
    """rel-f1's driver-position with `--loss mae` and fresh history, through `cmlp predict`."""
    task = history.load_f1_task(directory, "position")
    task = task._replace(tables=replace(task.tables, label_delay="60d"))
    config = Config(task="regression", loss="mae")
    labels = task.test_rows.label.to_numpy()
    outputs = []
    for seed in range(seed_count):
        with tempfile.TemporaryDirectory() as scratch:
            model, rows, output = (Path(scratch, n) for n in ("model", "in.parquet", "out.parquet"))
            run = cmlp_dgl.fit(task.tables, config=config, seed=seed, out=Path(scratch, "run"))
            task.test_rows.to_parquet(rows)
            flags = [f"--table={path}" for path in task.table_paths]
            run_python("-m", "cli", "predict", run.export(model), rows, *flags, "-o", output)
            outputs.append(pd.read_parquet(output))
    coverages = [
        ((rows.lower_bound <= labels) & (labels <= rows.upper_bound)).mean() for rows in outputs
    ]
    print_header("model", "MAE", "coverage")
    for name, runs, coverage_text in (
        ("cmlp", [rows.prediction for rows in outputs], f"{np.mean(coverages):.1%}"),
        ("LightGBM", history.predict_with_lightgbm(task, seed_count, config, "l1"), ""),
    ):
        errors = [np.abs(labels - predictions).mean() for predictions in runs]
        print_row(name, f"{np.mean(errors):.3f} ± {np.std(errors):.3f}", coverage_text)


if __name__ == "__main__":
    main()
