"""Multilabel classification: the genres of new MovieLens films, from titles and ratings.

DIRECTORY holds ml-latest-small (Harper and Konstan 2015). Cells are micro F1. The baseline is one
logistic regression per genre, on the same features and training labels, with its L2 penalty and one
shared threshold selected on validation. With links, it also has an indicator feature per user.
"""

from pathlib import Path
from typing import Any

import click
import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier

from cmlp_dgl import Config, Tables
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.splits import TEST, TRAIN, VAL

from .common import format_mean_percent, print_header, print_row, train_with_seeds

_L2_STRENGTHS = (30, 10, 3, 1, 0.3)
_THRESHOLDS = np.linspace(0.1, 0.5, 17)
_SETTINGS = {"multi_label": True, "holdout": 0.5}


def _evaluate_logistic_regression(
    features: Any, dataset: Dataset, evaluation_nodes: np.ndarray
) -> float:
    """Return the micro F1 on `evaluation_nodes` of the best configuration on validation."""
    labels = dataset.target.get_values(dataset.labels)
    train_mask = dataset.split.assignments == TRAIN
    val_mask = dataset.split.assignments == VAL
    score_pairs = []
    for l2_strength in _L2_STRENGTHS:
        model = OneVsRestClassifier(LogisticRegression(alpha=l2_strength, max_iter=300))
        probabilities = model.fit(features[train_mask], labels[train_mask]).predict_proba(features)
        for threshold in _THRESHOLDS:
            score_pairs.append(
                [
                    f1_score(labels[nodes], probabilities[nodes] > threshold, average="micro")
                    for nodes in (val_mask, evaluation_nodes)
                ]
            )
    _, evaluation_score = max(score_pairs, key=lambda pair: pair[0])
    return evaluation_score


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", "seed_count", default=5)
@click.option("--first-seed", default=0, help="The recipe was designed on seeds from 100 up.")
@click.option(
    "--validation",
    "use_validation",
    is_flag=True,
    help="Score new validation nodes, not test nodes.",
)
def main(directory: Path, seed_count: int, first_seed: int, use_validation: bool) -> None:
    tables = Tables(directory / "movies.csv", directory / "ratings.csv", "genres", entity="userId")
    key_prefix = "val_" if use_validation else ""
    scores = []
    for seed in range(first_seed, first_seed + seed_count):
        dataset = load_dataset(tables, Config(seed=seed, **_SETTINGS))
        evaluation_nodes = dataset.split.get_nodes(VAL if use_validation else TEST, is_new=True)
        (users,) = dataset.entities
        shape = (len(dataset.labels), users.entity_count)
        user_indicators = sp.csr_matrix((np.ones(users.edges.shape[1]), tuple(users.edges)), shape)
        (metrics,) = train_with_seeds(tables, [seed], **_SETTINGS)
        cmlp_scores = [
            metrics["scores"][key_prefix + key]["micro_f1"] for key in ("new_node", "linked_node")
        ]
        baseline_scores = [
            _evaluate_logistic_regression(features, dataset, evaluation_nodes)
            for features in (
                dataset.features,
                sp.hstack([dataset.features, user_indicators], "csr"),
            )
        ]
        scores.append([baseline_scores, cmlp_scores])
    print_header("new films", "logistic regression", "cmlp")
    titles = ("without links", "with links")
    for title, scores_by_method in zip(titles, np.transpose(scores), strict=True):
        print_row(title, *map(format_mean_percent, scores_by_method))


if __name__ == "__main__":
    main()
