"""The commands that train models, and the one that lists the named datasets.

Each validates its options before it imports torch, so that a usage error is reported at once.
"""

import os
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click

from cmlp_dgl.metrics import formatting
from cmlp_dgl.runs.directory import RunDirectory

from . import options, printing, training_options
from .comparison import format_method_comparison


@click.command()
@click.option("--out", type=options.PATH, help="The run directory.  [default: a new one in runs/]")
@click.option("--resume", is_flag=True, help="Resume the unfinished run of this same command.")
@options.single_option(
    "--teacher",
    type=options.PATH,
    help="An external model's probabilities for each node: an .npy file, or a table with an id "
    "column and a column per class. For a regression, its numbers, in a column named prediction.",
)
@training_options.all_options
def train(out: Path | None, resume: bool, teacher: Path | None, **cli_options: Any) -> None:
    """Train a model on a graph, and save it in a run directory."""
    source = training_options.parse_data_source(cli_options)
    training_options.load_config(cli_options)  # only to validate the settings
    from cmlp_dgl import fit

    run = fit(
        source,
        config=cli_options["config"],
        out=out,
        resume=resume,
        teacher=teacher,
        device=cli_options["device"],
        data_dir=cli_options["data_dir"],
        **training_options.get_setting_overrides(cli_options),
    )
    if os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ:
        return  # under torchrun, only rank 0 prints
    if out is not None and os.access(".", os.W_OK):
        RunDirectory(run.path).mark_latest()
    metrics = run.metrics
    result_keys = [
        *map("_".join, product(formatting.SPLIT_DESCRIPTIONS, formatting.SUMMARY_METRICS)),
        "seconds",
        "graph_helps",
        "purpose",
        "classes_without_training",
    ]
    result = {"run": str(run.path), **{key: metrics[key] for key in result_keys if key in metrics}}
    result["scores"] = formatting.summarize_metrics(metrics["scores"])
    lines = printing.format_run_summary(metrics["scores"], metrics["purpose"])
    if untrained_classes := metrics.get("classes_without_training"):
        names = " or ".join(map(repr, untrained_classes))
        lines.append(f"No training node has the class {names}, so the model never predicts it.")
    lines.append(f"Saved in {run.path}. Next: cmlp export")
    printing.print_result(result, cli_options["as_json"], lines)


@click.command()
@click.option(
    "--seeds", default=3, type=click.IntRange(1), show_default=True, help="Runs per method."
)
@options.list_option(
    "--methods",
    help="Comma-separated methods. By default logistic, lightgbm, lightgbm-links, mlp, gcn, gat, "
    "appnp, graph-mlp, glnn, paper and default. The others are sage, sgc, tuned-gnn, nodeformer, "
    "ltd and e2gnn. A regression has linear in place of logistic, and lacks the last two.",
)
@training_options.all_options
def compare(seeds: int, methods: str | None, **cli_options: Any) -> None:
    """Compare cmlp with MLP and GNN baselines on the same splits."""
    source = training_options.parse_data_source(cli_options)
    config = training_options.load_config(cli_options)
    from cmlp_dgl.data import sources
    from cmlp_dgl.experiments.compare import compare_methods

    result = compare_methods(
        partial(sources.load_dataset, source, data_dir=cli_options["data_dir"]),
        config,
        seed_count=seeds,
        methods=methods.split(",") if methods else None,
        device=cli_options["device"],
    )
    printing.print_result(result, cli_options["as_json"], format_method_comparison(result, seeds))


@click.command()
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    default="tuned.toml",
    help="Output file.  [default: tuned.toml]",
)
@click.option(
    "--seconds", default=300.0, type=click.FloatRange(0), show_default=True, help="Time budget."
)
@click.option("--trials", type=click.IntRange(1), help="Stop after this many additional trials.")
@training_options.all_options
def tune(output: Path, seconds: float, trials: int | None, **cli_options: Any) -> None:
    """Tune settings on validation nodes; write a file for --config.

    Settings that you pass stay fixed. Rerunning the command resumes the search.
    """
    source = training_options.parse_data_source(cli_options)
    config = training_options.load_config(cli_options)
    from cmlp_dgl.data import sources
    from cmlp_dgl.experiments.tune import tune_settings
    from cmlp_dgl.support.overwrite import check_no_input_overwritten
    from cmlp_dgl.training.distributed import resolve_training_device

    data_dir = cli_options["data_dir"]
    input_paths = [
        *sources.list_input_paths(source, data_dir),
        *filter(None, [cli_options["config"]]),
    ]
    check_no_input_overwritten(output, input_paths)
    device = resolve_training_device(cli_options["device"])
    dataset = sources.load_dataset(source, config, data_dir)
    result = tune_settings(
        dataset, config, output, device=device, time_budget_seconds=seconds, max_trial_count=trials
    )
    lines = printing.format_table(list(result["settings"].items()))
    lines.append(f"The best of {result['trials']} trials. Next: cmlp train ... --config {output}")
    printing.print_result(result, cli_options["as_json"], lines)


@click.command()
@options.json_option
def datasets(as_json: bool) -> None:
    """List the named datasets that --dataset accepts."""
    from cmlp_dgl.data.catalog import CITATIONS, NAMED_DATASETS

    rows = [
        (name, dataset_info.description, CITATIONS[dataset_info.family])
        for name, dataset_info in NAMED_DATASETS.items()
    ]
    result = {
        name: {"about": description, "credit": citation} for name, description, citation in rows
    }
    printing.print_result(result, as_json, printing.format_table(rows))
