"""Prepare a model for being served without updates: lagged training rows, and a correction.

A row's lag is how long before it a source's events stop. A row without a lag is fresh, and any
other is stale. A frozen row has the same lag for all sources, as in a model that is never updated.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from runtime.encoders.staleness import RECENCY_RANGE, Cutoff, StalenessCorrection
from runtime.history.aggregator import RECENCY, Aggregate
from runtime.history.spec import HistorySpec, SourceSpec

STALE_ROW_FRACTION = 0.25  # of the training rows
_LAG_RANGE = (0.002, 1.0)  # a lag is log-uniform between these fractions of the rows' time span
_FROZEN_LAG_RANGE = (0.02, 0.5)  # the same for frozen rows, on which cutoffs are found
_FRESH_SOURCE_PROBABILITY = 0.2  # that one source of a lagged row is up to date nonetheless
_FRESH_QUANTILE = 0.05  # a recency below this quantile of the fresh ones counts as stale
_L2_STRENGTH = 0.01  # relative to a feature's variance
# A source gets a cutoff if the error that its stale features add has this z-score. It is above 2
# because the cutoff is chosen to maximize that error.
_MIN_Z_SCORE = 2.5


type LagFunction = Callable[[SourceSpec], np.ndarray]


def _draw_log_uniform(minimum: float, maximum: float, count: int) -> np.ndarray:
    exponents = np.random.default_rng(0).random(count)
    return np.asarray(minimum**exponents * maximum ** (1 - exponents))


def draw_lags(is_stale: np.ndarray, time_span: float) -> LagFunction:
    """Return a function from a source to how long before each row its events stop."""
    lags = is_stale * time_span * _draw_log_uniform(*_LAG_RANGE, len(is_stale))

    def get_lags(source: SourceSpec) -> np.ndarray:
        draws = np.random.default_rng([1, *source.name.encode()]).random(len(lags))
        return np.asarray(lags * (draws > _FRESH_SOURCE_PROBABILITY))

    return get_lags


def draw_correction_lags(row_count: int, time_span: float) -> LagFunction:
    """Return the lags of three copies of some rows: fresh, as in training, and frozen."""
    get_lags = draw_lags(np.arange(2 * row_count) >= row_count, time_span)
    frozen_lags = time_span * _draw_log_uniform(*_FROZEN_LAG_RANGE, row_count)
    return lambda source: np.concatenate([get_lags(source), frozen_lags])


class SourceColumns(NamedTuple):
    """The indices of a dated source's features, and of the recency of all its events."""

    start: int
    stop: int
    recency_index: int


def find_source_columns(
    spec: HistorySpec, offset: int = 0
) -> dict[tuple[str, bool], SourceColumns]:
    """Return the columns of each dated source, in a matrix whose history starts at `offset`.

    A key is the source's `table` and `is_label_source`, since a table may be named "labels".
    """
    columns = {}
    for source in spec.sources:
        stop = offset + len(source.aggregates)
        if source.time:
            index = offset + source.aggregates.index(Aggregate(source.keys.index(None), RECENCY))
            columns[source.table, source.is_label_source] = SourceColumns(offset, stop, index)
        offset = stop
    return columns


def fit_correction(
    x: np.ndarray, targets: np.ndarray, sources: Sequence[SourceColumns]
) -> StalenessCorrection:
    """Regress `targets` on x and on staleness * x, and return the second term with its cutoffs.

    A cutoff is where that regression gets worse on frozen rows than one without dated sources.

    Args:
        x: The dense features of the rows of `draw_correction_lags`, shape
            (3 * row_count, feature_count). Overwritten.
        targets: Shape (row_count, target_count).
        sources: From `find_source_columns`.
    """
    row_count = len(targets)
    recency_indices = np.array([source.recency_index for source in sources])
    thresholds = np.quantile(x[:row_count, recency_indices], _FRESH_QUANTILE, 0).astype(np.float32)
    correction = StalenessCorrection(recency_indices, thresholds, np.empty(0), np.empty(0))
    targets = targets - targets.mean(0)
    dated_columns = np.concatenate([np.arange(source.start, source.stop) for source in sources])
    _, undated_errors = _fit_ridge(_standardize(np.delete(x, dated_columns, 1))[0], targets)
    _, errors = _fit_weights(correction, x, targets)
    cutoffs = []
    for source, max_recency in zip(sources, thresholds - RECENCY_RANGE, strict=True):
        recencies = x[-row_count:, source.recency_index]
        if min_recency := _find_min_recency(recencies, errors - undated_errors, max_recency):
            cutoffs.append(Cutoff(*source, min_recency))
    for cutoff in cutoffs:
        cutoff.apply(x)
    return _fit_weights(correction._replace(cutoffs=cutoffs), x, targets)[0]


def _find_min_recency(
    recencies: np.ndarray, excess_errors: np.ndarray, max_recency: float
) -> float | None:
    """Return the recency below which the history most adds to the error, or None if it is noise."""
    is_stale = (recencies > 0) & (recencies < max_recency)
    order = recencies[is_stale].argsort()
    errors = excess_errors[is_stale][order]
    if not len(errors):
        return None
    count = int(errors.cumsum().argmax()) + 1
    if errors[:count].sum() <= _MIN_Z_SCORE * np.linalg.norm(errors[:count]):
        return None
    return float(recencies[is_stale][order][count - 1])


def _standardize(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(x - mean) * scale`, `mean` and `scale`, as fitted without the frozen rows."""
    train_x = x[: 2 * len(x) // 3]
    mean = train_x.mean(0)
    scale = np.divide(1, train_x.std(0), out=np.zeros_like(mean), where=train_x.std(0) > 1e-4)
    return (x - mean) * scale, mean, scale


def _fit_ridge(design: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients for the other rows, and each frozen row's squared error."""
    design, frozen_design = np.split(design, [2 * len(targets)])
    gram = design.T @ design + _L2_STRENGTH * len(design) * np.eye(design.shape[1])
    coefficients = np.linalg.solve(gram, design.T @ np.tile(targets, (2, 1)))
    return coefficients, np.square(targets - frozen_design @ coefficients).sum(1)


def _fit_weights(
    correction: StalenessCorrection, x: np.ndarray, targets: np.ndarray
) -> tuple[StalenessCorrection, np.ndarray]:
    """Return `correction` with its weights and bias, and each frozen row's squared error."""
    staleness = correction.compute_staleness(x)
    z, mean, scale = _standardize(x)
    design = np.hstack([z, staleness * z, staleness, np.ones_like(staleness)])
    coefficients, errors = _fit_ridge(design, targets)
    weights = coefficients[len(mean) : -2] * scale[:, None]
    return correction._replace(weights=weights, bias=coefficients[-2] - mean @ weights), errors
