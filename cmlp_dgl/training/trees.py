"""Create scikit-learn's tree ensembles for a task. Importing it takes a second, so that is lazy."""

from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from .task import RegressionTask, Task

_GROUP_COUNT = 3  # groups of a regression's adjacent outputs, each of which has one ensemble


class RegressionTrees:
    """Regresses the sum of each group of outputs, and maps those sums to the outputs' logits.

    Args:
        regressor: An unfitted scikit-learn regressor of several outputs.
    """

    def __init__(self, regressor: Any) -> None:
        self._regressor = regressor
        self._weight = np.empty(0)
        self.classes_ = np.empty(0, int)

    def fit(self, x: np.ndarray, targets: np.ndarray) -> None:
        """Fit to `targets`, which are probabilities of shape (row_count, bin_count)."""
        groups = np.array_split(targets, min(_GROUP_COUNT, targets.shape[1]), axis=1)
        self._regressor.fit(x, np.stack([group.sum(1) for group in groups], 1))
        inputs = self._predict_sums(x)
        shape = (inputs.shape[1], targets.shape[1])

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the cross-entropy of a logistic regression, with an L2 strength of 1."""
            logits = inputs @ parameters.reshape(shape)
            loss = (np.logaddexp(0, logits) - targets * logits).sum() + parameters @ parameters / 2
            return loss, (inputs.T @ (expit(logits) - targets)).ravel() + parameters

        result = minimize(
            compute_loss_and_gradient,
            np.zeros(shape).ravel(),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": 100},
        )
        self._weight = result.x.reshape(shape)
        self.classes_ = np.arange(targets.shape[1])

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        """Return each output's probability, shape (row_count, bin_count)."""
        return np.asarray(expit(self._predict_sums(x) @ self._weight))

    def _predict_sums(self, x: np.ndarray) -> np.ndarray:
        """Return the groups' sums, followed by a constant for the bias."""
        return np.pad(self._regressor.predict(x), ((0, 0), (0, 1)), constant_values=5)


def count_trees(task: Task, class_count: int) -> int:
    """Return how many trees a boosting round grows."""
    if isinstance(task, RegressionTask):
        return _GROUP_COUNT
    return class_count if class_count > 2 else 1


def create_boosted_trees(task: Task, seed: int, **hyperparameters: Any) -> Any:
    """Return an unfitted `HistGradientBoostingClassifier` or its `RegressionTrees`."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.multioutput import MultiOutputRegressor

    hyperparameters |= {"early_stopping": False, "random_state": seed % 2**32}
    if isinstance(task, RegressionTask):
        return RegressionTrees(
            MultiOutputRegressor(HistGradientBoostingRegressor(**hyperparameters))
        )
    return HistGradientBoostingClassifier(**hyperparameters)


def create_extra_trees(task: Task, seed: int, **hyperparameters: Any) -> Any:
    """Return an unfitted `ExtraTreesClassifier` or its `RegressionTrees`."""
    from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

    if isinstance(task, RegressionTask):
        return RegressionTrees(ExtraTreesRegressor(random_state=seed, **hyperparameters))
    return ExtraTreesClassifier(random_state=seed, **hyperparameters)
