"""Evaluate a model on labeled data, optionally against a second model on the same rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.data import sources
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.metrics.paired_bootstrap import compute_metric_differences
from runtime import InputError, Predictor
from runtime.errors import Argument
from runtime.tools.drift import Drift

from .input_file import InputFile
from .row_scoring import ScoredRows, is_training_dataset, score_rows
from .split_metrics import (
    SCORES_BEFORE_REFIT_KEY,
    MetricsBySplit,
    compute_split_metrics,
)
from .training_row_filter import (
    IN_GRAPH,
    LABEL_USED,
    NOT_IN_TRAINING,
    has_updated_labels,
)

# The training settings that determine a dataset's edges, splits and labels.
_DATA_SETTINGS = {
    *("seed", "holdout", "train_share", "val_share", "split_by", "drop_dangling"),
    *("unlabelled", "as_class", "label_case", "multi_label"),
}


@dataclass
class Evaluation:
    """The result of `evaluate_model`.

    Attributes:
        metrics_by_split: None for a split without rows.
        trained_row_count: Rows that were excluded because training or an update used their labels.
        drifts: The columns whose distribution differs from training.
        comparison: With a second model: the split ("part"), its row count ("rows"), and the result
            of `compute_metric_differences` ("differences").
        stored_splits: The splits whose metrics were measured in training, before the refit added
            their rows to the model.
    """

    metrics_by_split: MetricsBySplit
    trained_row_count: int = 0
    drifts: list[Drift] = field(default_factory=list)
    comparison: dict[str, Any] | None = None
    stored_splits: list[str] = field(default_factory=list)


def evaluate_model(
    predictor: Predictor,
    input_file: InputFile,
    setting_overrides: dict[str, Any],
    data_dir: Path | None = None,
    other_predictor: Predictor | None = None,
) -> Evaluation:
    """Compute a model's metrics on the labeled rows whose labels it was not trained on.

    For a single model on its own training dataset, those are the dataset's test nodes.

    Args:
        predictor: The model to evaluate.
        input_file: A table, an .npz file, or a dataset's name or path.
        setting_overrides: `Config` fields that replace those of training, such as `unlabelled`.
        data_dir: The directory of named datasets.
        other_predictor: A model to compare with. Rows that either model trained on are excluded.

    Raises:
        InputError: The input is invalid, or has no row to evaluate.
    """
    config = _build_config(predictor, setting_overrides)
    if other_predictor and other_predictor.head.task != predictor.head.task:
        raise InputError(
            "a regression cannot be compared with a classifier: omit ",
            Argument("against"),
            parameter="against",
        )
    input_file = replace(input_file, label_settings=setting_overrides)
    dataset = _try_load_dataset(predictor, input_file, config, data_dir)
    stored_metrics = predictor.training.get(SCORES_BEFORE_REFIT_KEY, {})
    uses_training_split = not (other_predictor or has_updated_labels(predictor.model))
    if dataset and uses_training_split and is_training_dataset(predictor, dataset):
        all_metrics = compute_split_metrics(predictor, dataset) | stored_metrics
        test_splits = ("test", "new_node", "linked_node")
        metrics_by_split = {split: all_metrics[split] for split in test_splits}
        return Evaluation(metrics_by_split, stored_splits=list(stored_metrics))

    predictors = [model for model in (predictor, other_predictor) if model]
    results = _score_models(predictors, input_file, dataset, config)
    labeled_mask = np.logical_and.reduce([result.labeled_mask for result in results])
    statuses = np.max([result.statuses for result in results], axis=0)
    mask_by_split = {
        "labelled": labeled_mask & (statuses == NOT_IN_TRAINING),
        "test": labeled_mask & (statuses == IN_GRAPH),
    }
    metrics_by_split = {
        split: results[0].scorer.select_rows(mask).compute_metrics()
        for split, mask in mask_by_split.items()
    }
    trained_row_count = int(np.count_nonzero(labeled_mask & (statuses == LABEL_USED)))
    evaluation = Evaluation(metrics_by_split, trained_row_count, results[0].drifts)
    if any(metrics_by_split.values()):
        if other_predictor:
            split = "labelled" if metrics_by_split["labelled"] else "test"
            evaluation.comparison = _compare_models(results, split, mask_by_split[split])
        return evaluation
    if not trained_row_count:
        raise InputError(f"{input_file.path} has no labeled row, so there is nothing to evaluate")
    if other_predictor or not stored_metrics:
        raise InputError(
            f"every labeled row of {input_file.path} was used in training, so there is nothing "
            "to evaluate. Pass later rows, or train with `cmlp train --no-refit`"
        )
    evaluation.metrics_by_split |= stored_metrics
    evaluation.stored_splits = list(stored_metrics)
    return evaluation


def _build_config(predictor: Predictor, setting_overrides: dict[str, Any]) -> Config:
    """Return the settings that read the data as in training, apart from `setting_overrides`."""
    training_settings = predictor.training.get("config", {})
    settings = {key: training_settings[key] for key in training_settings.keys() & _DATA_SETTINGS}
    return Config(**settings | {"task": predictor.head.task} | setting_overrides)


def _score_models(
    predictors: list[Predictor], input_file: InputFile, dataset: Dataset | None, config: Config
) -> list[ScoredRows]:
    """Return `score_rows` for each of one or two models.

    If only one of two models takes edge files or related tables, the other does not get them.
    """
    any_has_links = any(predictor.link_resolver for predictor in predictors)
    any_has_history = any(predictor.state.history for predictor in predictors)
    results = []
    for predictor in predictors:
        model_input = input_file
        if any_has_links and not predictor.link_resolver:
            model_input = replace(model_input, edges=())
        if any_has_history and not predictor.state.history:
            model_input = replace(model_input, tables={})
        results.append(score_rows(predictor, model_input, dataset, config))
    row_counts = [len(result.statuses) for result in results]
    if len(set(row_counts)) > 1:
        raise InputError(
            f"{input_file.path}: the two models read different numbers of rows, {row_counts[0]:,} "
            f"and {row_counts[1]:,}. Rename the id column to 'id'"
        )
    return results


def _compare_models(results: list[ScoredRows], split: str, row_mask: np.ndarray) -> dict[str, Any]:
    """Return `Evaluation.comparison` for two models' `results`, on the rows in `row_mask`."""
    row_count = int(row_mask.sum())
    scorer, other_scorer = (result.scorer.select_rows(row_mask) for result in results)
    differences = compute_metric_differences(scorer, other_scorer, row_count)
    return {"part": split, "rows": row_count, "differences": differences}


def _try_load_dataset(
    predictor: Predictor, input_file: InputFile, config: Config, data_dir: Path | None
) -> Dataset | None:
    """Load the input as a graph dataset, or return None if it must be streamed as rows.

    Tables are streamed, and so are arrays that are no valid dataset, such as those without edges.
    """
    path = input_file.path
    if predictor.preparation is not None and path.exists() and not input_file.is_array_file:
        return None
    if input_file.edges:
        if not path.is_file():
            raise InputError(
                Argument("edges"),
                f" needs a table or an .npz file of new rows, got {path}",
                parameter="edges",
                value=input_file.edges,
            )
        return None
    try:
        dataset = sources.load_dataset(str(path), config, data_dir)
    except InputError:
        if path.is_file() and input_file.is_array_file:
            return None
        raise
    if dataset.preprocessor is not None:
        raise InputError(f"{path} is a dataset of tables: pass its node table instead", value=path)
    return dataset
