"""The tabular baselines: linear models, and LightGBM with or without neighbor aggregates.

In a regression they predict a number by their own loss, as their users would have them do.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from cmlp_dgl.data.dataset import Features
from cmlp_dgl.metrics.regression_metrics import compute_errors
from cmlp_dgl.training.task import RegressionTask
from cmlp_dgl.training.training_data import TrainingData
from cmlp_dgl.training.validation import score_logits
from runtime import InputError

from .base import Baseline, TrainedBaseline
from .context import BaselineContext

_MAX_BOOSTING_ROUND_COUNT = 1000
_EARLY_STOPPING_ROUND_COUNT = 30  # boosting rounds without a lower validation loss
_LEARNING_RATE = 0.05
_MIN_PROBABILITY = 1e-12  # keeps logits finite

# Maps feature rows to class probabilities, shape (row_count, class_count), or to numbers.
PredictionFunction = Callable[[Features], np.ndarray]


@dataclass(frozen=True)
class _LogisticLearner:
    """scikit-learn's logistic regression, at one point of its grid."""

    l2_strength: float

    def fit(self, x: Features, training_data: TrainingData) -> PredictionFunction:
        """Fit on the training nodes. `x` has one row for each node of `training_data`."""
        model = LogisticRegression(alpha=self.l2_strength, max_iter=300)
        train_nodes = training_data.train_nodes
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return model.fit(x[train_nodes], training_data.labels[train_nodes]).predict_proba


@dataclass(frozen=True)
class _RidgeLearner:
    """scikit-learn's ridge regression, at one point of its grid."""

    l2_strength: float

    def fit(self, x: Features, training_data: TrainingData) -> PredictionFunction:
        """Fit on the training nodes. `x` has one row for each node of `training_data`."""
        nodes = training_data.train_nodes
        return Ridge(self.l2_strength).fit(x[nodes], training_data.get_labels(nodes)).predict


@dataclass(frozen=True)
class _LightGbmLearner:
    """LightGBM, at one point of its grid. The fields are LightGBM's parameters of those names."""

    num_leaves: int
    min_data_in_leaf: int
    feature_fraction: float

    def fit(self, x: Features, training_data: TrainingData) -> PredictionFunction:
        """Fit on the training nodes, with early stopping on the validation nodes.

        `x` has one row for each node of `training_data`.

        Raises:
            InputError: LightGBM is not installed.
        """
        if not _has_lightgbm():
            raise InputError("the lightgbm baseline needs its package: pip install lightgbm")
        import lightgbm

        class_count = len(training_data.class_indices)
        objective_parameters: dict[str, Any] = (
            {"objective": "multiclass", "num_class": class_count}
            if class_count > 2
            else {"objective": "binary"}
        )
        if isinstance(task := training_data.task, RegressionTask):
            objective_parameters = {"objective": task.head.loss}
        parameters = objective_parameters | {
            "learning_rate": _LEARNING_RATE,
            "num_leaves": self.num_leaves,
            "min_data_in_leaf": self.min_data_in_leaf,
            "feature_fraction": self.feature_fraction,
            "lambda_l2": 1.0,  # without it, the leaf values of a rare class are unbounded
            "num_threads": torch.get_num_threads(),
            "verbose": -1,
        }
        train_set, val_set = (
            lightgbm.Dataset(x[nodes], training_data.get_labels(nodes))
            for nodes in (training_data.train_nodes, training_data.all_val_nodes)
        )
        early_stopping = lightgbm.early_stopping(_EARLY_STOPPING_ROUND_COUNT, verbose=False)
        booster = lightgbm.train(
            parameters, train_set, _MAX_BOOSTING_ROUND_COUNT, [val_set], callbacks=[early_stopping]
        )

        def predict_probabilities(features: Features) -> np.ndarray:
            probabilities = np.asarray(booster.predict(features))
            if objective_parameters["objective"] != "binary":
                return probabilities
            return np.stack([1 - probabilities, probabilities], 1)

        return predict_probabilities


type _Learner = _LogisticLearner | _RidgeLearner | _LightGbmLearner


def _has_lightgbm() -> bool:
    """Return True if the optional package `lightgbm` is installed."""
    return find_spec("lightgbm") is not None


def _scale_dataset_features(training_data: TrainingData) -> Features:
    """Apply cmlp's scaling to every dataset row. The result is CSR only if it is mostly zero."""
    x = training_data.raw_features
    if training_data.scaling.is_sparse:
        return training_data.scaling.apply(sp.csr_matrix(x, dtype=np.float32))
    return training_data.scaling.apply(x if isinstance(x, np.ndarray) else x.toarray())


def _convert_to_logits(probabilities: np.ndarray) -> torch.Tensor:
    """Return the finite logarithms of `probabilities`, as a float32 tensor."""
    return torch.from_numpy(np.log(np.maximum(probabilities, _MIN_PROBABILITY))).float()


def _fit_learner(learner: _Learner, x: Features, training_data: TrainingData) -> TrainedBaseline:
    """Fit `learner` on `x`, which has one row for each dataset row."""
    predict = learner.fit(x[training_data.dataset_indices], training_data)
    val_nodes = training_data.all_val_nodes
    val_predictions = predict(x[training_data.dataset_indices[val_nodes]])
    get_row = cache(lambda node: x[node : node + 1])
    if isinstance(task := training_data.task, RegressionTask):
        errors = compute_errors(val_predictions, training_data.get_labels(val_nodes))
        return TrainedBaseline(
            validation_score=-errors["mae" if task.head.loss == "mae" else "rmse"],
            compute_logits=lambda include_new_nodes: torch.from_numpy(predict(x)),
            predict_node=lambda node: predict(get_row(node)),
            predicts_numbers=True,
        )
    val_logits = _convert_to_logits(val_predictions)
    return TrainedBaseline(
        validation_score=score_logits(val_logits, training_data, val_nodes)["score"],
        compute_logits=lambda include_new_nodes: _convert_to_logits(predict(x)),
        predict_node=lambda node: predict(get_row(node)),
    )


def _train_on_features(context: BaselineContext, learner: _Learner) -> TrainedBaseline:
    x = _scale_dataset_features(context.training_data)
    return _fit_learner(learner, x, context.training_data)


def _train_with_aggregates(context: BaselineContext, learner: _LightGbmLearner) -> TrainedBaseline:
    """Fit `learner` on each row's scaled features, followed by its neighbor aggregates."""
    x = _scale_dataset_features(context.training_data)
    if isinstance(x, np.ndarray):
        x = np.hstack([x, context.neighbor_aggregates])
    else:
        x = sp.hstack([x, sp.csr_matrix(context.neighbor_aggregates)], "csr")
    return _fit_learner(learner, x, context.training_data)


_LOGISTIC_GRID = [_LogisticLearner(l2_strength) for l2_strength in (100.0, 10.0, 1.0, 0.1)]
_RIDGE_GRID = [_RidgeLearner(l2_strength) for l2_strength in (1000.0, 100.0, 10.0, 1.0, 0.1)]
_LIGHTGBM_GRID = [
    _LightGbmLearner(num_leaves=7, min_data_in_leaf=5, feature_fraction=0.3),
    _LightGbmLearner(num_leaves=15, min_data_in_leaf=50, feature_fraction=0.7),
    _LightGbmLearner(num_leaves=31, min_data_in_leaf=20, feature_fraction=1.0),
]

LOGISTIC_BASELINE = Baseline(train=_train_on_features, grid=_LOGISTIC_GRID, head_kinds=["softmax"])
LINEAR_BASELINE = Baseline(train=_train_on_features, grid=_RIDGE_GRID, head_kinds=["regression"])
LIGHTGBM_BASELINE = Baseline(
    train=_train_on_features, grid=_LIGHTGBM_GRID, is_default=_has_lightgbm()
)
LINKED_LIGHTGBM_BASELINE = replace(
    LIGHTGBM_BASELINE, train=_train_with_aggregates, needs_graph=True
)
