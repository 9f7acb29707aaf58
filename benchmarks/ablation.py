"""Ablate the paper's three losses in the default recipe: in the student, and as a teacher.

Cells are test accuracy in predictions.parquet / on new nodes, with --holdout 0.2. A component's
cell is the mean improvement from including it, paired by seed, ± its standard error.
"""

from functools import partial
from typing import Any

import click
import numpy as np

from .common import PAPER_DATASETS, print_header, print_row, train_with_seeds

_METRIC_KEYS = ("predictions_accuracy", "new_node_accuracy")


def _get_accuracies(runs: list[dict[str, Any]]) -> np.ndarray:
    """Return percentages of shape (run_count, len(_METRIC_KEYS))."""
    return 100 * np.array([[run[key] for key in _METRIC_KEYS] for run in runs])


def _format_improvement(runs: list[dict[str, Any]], ablated_runs: list[dict[str, Any]]) -> str:
    differences = _get_accuracies(runs) - _get_accuracies(ablated_runs)
    standard_errors = differences.std(0, ddof=1) / len(differences) ** 0.5
    return " / ".join(
        f"{mean:+.2f} ± {standard_error:.2f}"
        for mean, standard_error in zip(differences.mean(0), standard_errors, strict=True)
    )


@click.command(help=__doc__)
@click.argument("dataset_names", nargs=-1)
@click.option("--seeds", "seed_count", default=5)
def main(dataset_names: tuple[str, ...], seed_count: int) -> None:
    print_header("dataset", "default recipe", "losses in the student", "`contrast` teacher")
    for name in dataset_names or PAPER_DATASETS:
        train = partial(train_with_seeds, name, range(seed_count), holdout=0.2)
        default_runs = train()
        runs_without_losses = train(alpha=0, beta=0, gamma=0)
        teacher_names = {row["teacher"].split(",")[0] for row in default_runs[0]["race"]}
        teacher_names -= {"no graph"}
        toggled_runs = train(teachers=",".join(teacher_names ^ {"contrast"}))
        if "contrast" in teacher_names:
            teacher_improvement = _format_improvement(default_runs, toggled_runs)
        else:
            teacher_improvement = _format_improvement(toggled_runs, default_runs)
        print_row(
            name,
            "{:.1f} / {:.1f}".format(*_get_accuracies(default_runs).mean(0)),
            _format_improvement(default_runs, runs_without_losses),
            teacher_improvement,
        )


if __name__ == "__main__":
    main()
