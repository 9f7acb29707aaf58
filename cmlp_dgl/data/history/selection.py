"""Select features by forward stepwise least squares (Chen, Billings and Luo, 1989)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from runtime.history.aggregator import COUNT
from runtime.history.spec import HistorySpec

_MIN_FEATURE_COUNT = 16
_MAX_FEATURE_COUNT = 96
_L2_STRENGTH = 0.2  # relative to a feature's variance; it discounts nearly collinear features
_MIN_GAIN = 6.0  # in variances of the targets; a column of noise gains 1 on average
_MIN_DEFERRED_GAIN = 2.0  # lower, since the validation rows test deferred columns as a group
_MIN_OPTIONAL_GAIN = 20.0  # far above that of noise
_MIN_OPTIONAL_ERROR_FRACTION = 0.005  # of the validation error, that optional columns must remove
CLIP_BOUND = 5.0  # in standard deviations


def select_columns(
    x: np.ndarray,
    targets: np.ndarray,
    train_count: int,
    required: Sequence[int],
    deferred: Sequence[int] = (),
    optional: Sequence[int] = (),
) -> list[int]:
    """Return the sorted indices of `required` and of the columns that best complement them.

    Each step adds the column that most reduces the squared error on the training rows. The
    validation error decides how many steps are kept.

    Args:
        x: Training rows followed by validation rows, shape (row_count, column_count). Overwritten.
        targets: Shape (row_count, target_count).
        train_count: The number of training rows.
        required: Columns that are selected first.
        deferred: Columns that easily fit the training rows by chance. They are tried last, and kept
            if they reduce the validation error by over 1 / sqrt(validation row count) of it.
        optional: Those of `deferred` that only seldom help. They are tried once more, with a higher
            minimum gain on the training rows and a lower one on the validation rows.
    """
    x -= x[:train_count].mean(0)
    deviations = np.sqrt(np.einsum("ij,ij->j", x[:train_count], x[:train_count]) / train_count)
    x *= np.where(deviations > 1e-4, 1 / np.maximum(deviations, 1e-4), 0)
    np.clip(x, -CLIP_BOUND, CLIP_BOUND, out=x)
    max_count = len(required) + _MAX_FEATURE_COUNT
    is_deferred = np.isin(np.arange(x.shape[1]), deferred)
    rank_columns = partial(_rank_columns, x, targets, train_count, max_count)
    selected, errors = rank_columns(required, is_deferred, _MIN_GAIN)
    min_count = min(len(required) + _MIN_FEATURE_COUNT, len(selected))
    count = min_count + int(np.argmin(errors[min_count:]))
    trials = [
        (deferred, _MIN_DEFERRED_GAIN, max(len(x) - train_count, 1) ** -0.5),
        (optional, _MIN_OPTIONAL_GAIN, _MIN_OPTIONAL_ERROR_FRACTION),
    ]
    for columns, min_gain, min_error_fraction in trials:
        if len(columns):
            is_excluded = np.isin(np.arange(x.shape[1]), columns, invert=True)
            selected, errors = rank_columns(selected[:count], is_excluded, min_gain)
            if min(errors[count:]) < (1 - min_error_fraction) * errors[count]:
                count += int(np.argmin(errors[count:]))
    return sorted(selected[:count])


def _rank_columns(
    x: np.ndarray,
    targets: np.ndarray,
    train_count: int,
    max_count: int,
    required: Sequence[int],
    is_excluded: np.ndarray,
    min_gain: float,
) -> tuple[list[int], list[float]]:
    """Return up to `max_count` columns in order of selection, and the validation errors.

    Error k is that of the first k columns. `required` come first. After them, the ranking stops
    once no column outside the mask `is_excluded` gains more than `min_gain`.
    """
    train_x, val_x = np.split(x, [train_count])
    train_y, residuals = np.split(
        (targets - targets[:train_count].mean(0)).astype(x.dtype), [train_count]
    )

    # An incremental Cholesky factorization keeps these orthogonal to the selected columns.
    covariances = (train_x.T @ train_y).astype(np.float64)
    norms = np.einsum("ij,ij->j", train_x, train_x) + _L2_STRENGTH * np.float64(train_count)
    step_count = min(max_count, x.shape[1])
    factors = np.zeros((step_count, x.shape[1]))
    val_basis = np.zeros((step_count, len(val_x)))
    min_gain *= train_y.var(0).sum()
    selected: list[int] = []
    errors = [residuals.var(0).sum()]
    for step in range(step_count):
        gains = np.square(covariances).sum(1) / norms
        gains[selected] = -1
        gains[is_excluded] = -1
        column = required[step] if step < len(required) else int(gains.argmax())
        if step >= len(required) and gains[column] <= min_gain:
            break
        scale = norms[column] ** -0.5
        loadings = factors[:step, column]
        gram_row = np.ascontiguousarray(train_x[:, column]) @ train_x
        factors[step] = scale * (gram_row - loadings @ factors[:step])
        val_basis[step] = scale * (val_x[:, column] - loadings @ val_basis[:step])
        weights = scale * covariances[column]
        covariances -= np.outer(factors[step], weights)
        norms -= np.square(factors[step])
        residuals = residuals - np.outer(val_basis[step], weights)
        selected.append(column)
        errors.append(residuals.var(0).sum())
    return selected, errors


def restrict_spec(spec: HistorySpec, feature_indices: Sequence[int]) -> HistorySpec:
    """Return `spec` with only `feature_indices`, and the sources, keys and values that they use."""
    is_selected = iter(np.isin(np.arange(spec.feature_count), feature_indices))
    sources = []
    for source in spec.sources:
        if not (aggregates := [aggregate for aggregate in source.aggregates if next(is_selected)]):
            continue
        key_indices = sorted({aggregate.key_index for aggregate in aggregates})
        value_indices = sorted({a.value_index for a in aggregates if a.value_index > COUNT})
        new_value_indices = {old: new for new, old in enumerate(value_indices, 1)}
        sources.append(
            replace(
                source,
                keys=[source.keys[index] for index in key_indices],
                values=[source.values[index - 1] for index in value_indices],
                value_means=[source.value_means[index - 1] for index in value_indices],
                aggregates=[
                    aggregate._replace(
                        key_index=key_indices.index(aggregate.key_index),
                        value_index=new_value_indices.get(
                            aggregate.value_index, aggregate.value_index
                        ),
                    )
                    for aggregate in aggregates
                ],
            )
        )
    attributes = [field for field in spec.attributes if next(is_selected)]
    return replace(spec, sources=sources, attributes=attributes)
