"""scikit-learn's interface for a fitted model, without importing scikit-learn up front."""

from typing import Any, Self

import numpy as np

from ..errors import InputError


class FrozenEstimatorMixin:
    """Like scikit-learn's `FrozenEstimator`: fitting and cloning leave the model unchanged.

    A subclass provides `classes`, `head` and `predict`.
    """

    classes: list[Any]
    head: Any

    def predict(self, x: Any, links: Any = None) -> Any:
        """Return each row's label, or list of labels."""
        raise NotImplementedError

    @property
    def _estimator_type(self) -> str:  # scikit-learn reads it before 1.6
        return "regressor" if self.head.kind == "regression" else "classifier"

    @property
    def classes_(self) -> np.ndarray:
        """`classes` as an array, of dtype object if the labels are strings."""
        if not self.classes:
            raise AttributeError("a regression has no classes_")
        return np.array(self.classes, object if isinstance(self.classes[0], str) else None)

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Return the model unchanged: `cmlp train` has already fitted it."""
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on `X`, or a regression's R².

        A multilabel row is correct if its label set matches exactly.

        Args:
            X: Anything that `predict` accepts.
            y: Each row's label. For a multilabel model, each row's list of labels, or a 0/1 matrix
                of shape (row_count, class_count).
            sample_weight: Each row's weight, or None for equal weights.

        Raises:
            InputError: `y` has another row count than `X`, or neither of the multilabel forms.
        """
        predicted = self.predict(X)
        label_count = y.shape[0] if hasattr(y, "shape") else len(y)
        if label_count != len(predicted):
            raise InputError(
                f"expected y to have {len(predicted)} rows, as X has, got {label_count}",
                parameter="y",
            )
        if self._estimator_type == "regressor":
            labels = np.ravel(y).astype(np.float64)
            deviations = [labels - predicted, labels - np.average(labels, weights=sample_weight)]
            error, variance = np.average(np.square(deviations), 1, sample_weight)
            return float(1 - error / variance) if variance else 0.0
        if self.head.is_multilabel:
            is_correct = [
                set(predicted_labels) == set(true_labels)
                for predicted_labels, true_labels in zip(
                    predicted, self._to_label_lists(y), strict=True
                )
            ]
            return float(np.average(is_correct, weights=sample_weight))
        return float(np.average(predicted == np.ravel(y), weights=sample_weight))

    def _to_label_lists(self, y: Any) -> list[Any]:
        if getattr(y, "ndim", 0) == 2 and y.shape[1] == len(self.classes):
            indicators = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
            return [self.classes_[row != 0].tolist() for row in indicators]
        for row_index, labels in enumerate(y):
            if isinstance(labels, str) or not hasattr(labels, "__len__"):
                raise InputError(
                    "expected y to hold each row's labels as a list, or to be a 0/1 matrix in the "
                    f"order of `classes`, got {labels!r:.60} in row {row_index}",
                    parameter="y",
                    value=labels,
                    row=row_index,
                )
        return list(y)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return an empty dict: a frozen model has no hyperparameters to tune."""
        return {}

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        is_classifier = self._estimator_type == "classifier"
        return Tags(
            estimator_type=self._estimator_type,
            target_tags=TargetTags(required=False),
            classifier_tags=ClassifierTags() if is_classifier else None,
            regressor_tags=None if is_classifier else RegressorTags(),
            input_tags=InputTags(sparse=True, string=True, allow_nan=True),
        )
