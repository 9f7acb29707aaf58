"""Training time and memory on the CPU, with each run in a separate process."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow.parquet

from .common import (
    ProcessResult,
    format_mean_percent,
    print_header,
    print_row,
    run_python,
    run_train_command,
)
from .tables import TEXT_COLUMNS, generate_edges, generate_nodes

# The "short" runs measure the time that cmlp needs to reach a baseline's accuracy.
_SMALL_GRAPH_FLAGS = {"cmlp, short": ("--teachers", "spread", "--epochs", 10), "cmlp": ()}
_ARXIV_FLAGS = {
    "default": (),
    "holdout": ("--holdout", 0.2),
    "short": ("--width", 512, "--epochs", 15),
}
_METRIC_KEY_BY_COLUMN = {
    "in the graph": "test_accuracy",
    "predictions.parquet": "predictions_accuracy",
    "new, without links": "new_node_accuracy",
    "new, with links": "linked_node_accuracy",
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("small")
@click.option("--seeds", "seed_count", default=2)
def benchmark_small_graphs(seed_count: int) -> None:
    """Cora and Citeseer, against a dense Graph-MLP."""
    print_header("dataset", "method", "training time", "wall time", "test accuracy")
    seeds = range(seed_count)
    for name in ("cora", "citeseer"):
        processes = [run_python("-m", "benchmarks.graph_mlp", name, seed) for seed in seeds]
        runs_by_method = {
            "Graph-MLP": [(process, json.loads(process.stdout)) for process in processes]
        }
        for method, flags in _SMALL_GRAPH_FLAGS.items():
            runs_by_method[method] = [
                run_train_command("--dataset", name, "--seed", seed, *flags) for seed in seeds
            ]
        for method, runs in runs_by_method.items():
            training_seconds = np.mean([metrics["seconds"] for _, metrics in runs])
            wall_seconds = np.mean([process.seconds for process, _ in runs])
            accuracy = format_mean_percent([metrics["test_accuracy"] for _, metrics in runs])
            print_row(name, method, f"{training_seconds:.2f} s", f"{wall_seconds:.1f} s", accuracy)


@main.command("table")
@click.option("--rows", "row_count", default=100_000)
def benchmark_table(row_count: int) -> None:
    """A default run on the table of `benchmarks.tables`, with five edges per row."""
    print_header("columns", "wall time", "peak memory")
    nodes = generate_nodes(row_count)
    with tempfile.TemporaryDirectory() as directory:
        nodes_path = Path(directory, "nodes.parquet")
        edges_path = Path(directory, "edges.parquet")
        pyarrow.parquet.write_table(generate_edges(nodes, 5 * row_count), edges_path)
        for title, dropped_columns in (("with text", []), ("without text", TEXT_COLUMNS)):
            pyarrow.parquet.write_table(nodes.drop_columns(dropped_columns), nodes_path)
            process, _ = run_train_command(
                "--nodes", nodes_path, "--edges", edges_path, "--label", "kind"
            )
            print_row(title, f"{process.seconds:.0f} s", f"{process.peak_megabytes:.0f} MB")


@main.command("shared")
@click.argument("flags", nargs=-1)
def benchmark_concurrent_runs(flags: tuple[str, ...]) -> None:
    """One run against two concurrent runs. FLAGS, after --, are passed to `cmlp train`."""
    flags = flags or ("--dataset", "cora")

    def measure_run() -> ProcessResult:
        process, _ = run_train_command(*flags)
        return process

    print_header("CPU time", "peak memory", "one run", "two concurrent runs")
    single = measure_run()
    with ThreadPoolExecutor(2) as pool:
        concurrent_seconds = max(pool.map(lambda _: measure_run(), range(2))).seconds
    slowdown = concurrent_seconds / single.seconds
    print_row(
        f"{single.cpu_seconds:.0f} s",
        f"{single.peak_megabytes:.0f} MB",
        f"{single.seconds:.1f} s",
        f"{concurrent_seconds:.1f} s, {slowdown:.2f}×",
    )


def _benchmark_arxiv_recipe(variant: str, seed_count: int) -> None:
    flags = ("--dataset", "ogbn-arxiv", "--hops", 3, *_ARXIV_FLAGS[variant])
    runs = [run_train_command(*flags, "--seed", seed) for seed in range(seed_count)]
    seconds = np.mean([process.seconds for process, _ in runs])
    cpu_seconds = np.mean([process.cpu_seconds for process, _ in runs])
    peak_megabytes = max(process.peak_megabytes for process, _ in runs)
    scores = (
        format_mean_percent([metrics[key] for _, metrics in runs])
        for key in _METRIC_KEY_BY_COLUMN.values()
    )
    duration = f"{seconds:.0f} s; CPU time {cpu_seconds:.0f} s"
    print_row(f"cmlp, {variant}", duration, f"{peak_megabytes:.0f} MB", *scores)


def _benchmark_arxiv_baselines(*flags: Any) -> None:
    process = run_python("-m", "cli", "compare", "--dataset", "ogbn-arxiv", *flags, "--json")
    for result in json.loads(process.stdout)["methods"]:
        scores = (
            f"{100 * result[key]:.2f}" if result.get(key) else "-"
            for key in _METRIC_KEY_BY_COLUMN.values()
        )
        costs = (f"{result['train_seconds']:.0f} s", f"{process.peak_megabytes:.0f} MB")
        print_row(result["method"], *costs, *scores)


@main.command("arxiv")
@click.option("--seeds", "seed_count", default=3)
@click.argument("variants", nargs=-1)
def benchmark_arxiv(seed_count: int, variants: tuple[str, ...]) -> None:
    """ogbn-arxiv, against a feature-only MLP and GLNN. VARIANTS: default holdout short mlp glnn."""
    print_header("run", "wall time", "peak memory", *_METRIC_KEY_BY_COLUMN)
    baseline_flags = {
        "mlp": ("--methods", "mlp", "--holdout", 0.2, "--seeds", seed_count),
        "glnn": ("--methods", "gcn,glnn", "--seeds", 1),
    }
    for variant in variants or (*_ARXIV_FLAGS, *baseline_flags):
        if variant in _ARXIV_FLAGS:
            _benchmark_arxiv_recipe(variant, seed_count)
        else:
            _benchmark_arxiv_baselines(*baseline_flags[variant])


if __name__ == "__main__":
    main()
