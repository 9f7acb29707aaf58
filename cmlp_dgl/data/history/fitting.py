"""Select a history's features, compute them for every row, and build the state to export."""

import logging
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.splits import TRAIN, VAL, Split
from cmlp_dgl.data.tables.cell_errors import locate_row_errors
from cmlp_dgl.support.sampling import subsample_evenly
from runtime.encoders import columnar
from runtime.encoders.base import Encoder
from runtime.encoders.preprocessor import Preprocessor
from runtime.encoders.scalars import ScalarEncoder
from runtime.encoders.staleness import StalenessCorrection
from runtime.history.history import History
from runtime.history.replay import replay_history
from runtime.history.spec import ROW_TABLE, HistorySpec
from runtime.modelfile.model import StoredHistory

from . import staleness
from .candidates import Candidates, list_candidates
from .inputs import HistoryInputs
from .selection import CLIP_BOUND, restrict_spec, select_columns
from .staleness import LagFunction
from .stored_state import build_state
from .times import find_time_range

log = logging.getLogger(__name__)

_MAX_SAMPLE_VALUE_COUNT = 2**26  # rows * candidates, on which features are selected
_MAX_SAMPLE_ROW_COUNT = 50_000
_BOUND_QUANTILE = 0.002  # a feature's clipping bounds include this quantile and its complement
_MAX_TARGET_COUNT = 16  # classes that the selection predicts


class FittedHistory(NamedTuple):
    """The result of `fit_history`.

    Attributes:
        feature_names: One for each feature.
        features: Each row's features as of its timestamp, shape (row_count, feature_count).
        correction: For stale features. None if no source has timestamps.
        stored: The spec and the state for the model file.
    """

    feature_names: list[str]
    features: np.ndarray
    correction: StalenessCorrection | None
    stored: StoredHistory


class _FeatureBuilder:
    """Computes the features of node rows for any spec.

    Attributes:
        rows: The node table.
        scalar_count: The number of scalar features, which precede the history's in a matrix.
    """

    def __init__(self, inputs: HistoryInputs, encoders: list[Encoder]) -> None:
        self._inputs = inputs
        self._frames = {name: pa.table(t.columns) for name, t in inputs.get_tables().items()}
        self._scalars = Preprocessor([e for e in encoders if isinstance(e, ScalarEncoder)])
        self.rows = pa.table(inputs.rows.columns)
        self.scalar_count = self._scalars.feature_count

    def compute_history(
        self, spec: HistorySpec, queries: pa.Table, get_lags: LagFunction
    ) -> np.ndarray:
        """Return the history features of `queries`, which are some or all of `rows`."""
        labels = self._inputs.labels
        return replay_history(History(spec), queries, self.rows, labels, self._frames, get_lags)

    def build_matrix(
        self, spec: HistorySpec, indices: np.ndarray, get_lags: LagFunction
    ) -> np.ndarray:
        """Return the scalar features of the rows at `indices`, then their history features."""
        queries = self.rows.take(indices)
        cells = [queries[name] for name in self._scalars.column_names]
        with locate_row_errors(self._inputs.rows.name, indices):
            scalar_features = columnar.transform(self._scalars, cells, np.empty((len(indices), 0)))
        history_features = self.compute_history(spec, queries, get_lags)
        return np.hstack([np.asarray(scalar_features), history_features])


def fit_history(
    inputs: HistoryInputs, split: Split, encoders: list[Encoder]
) -> FittedHistory | None:
    """Return the history that best predicts the labels, or None if there is no candidate.

    Args:
        inputs: The tables and labels.
        split: Features are selected on its training and validation rows.
        encoders: Those of the node table, whose scalar features the history should complement.

    Raises:
        InputError: A cell of a table is invalid.
    """
    candidates = list_candidates(inputs)
    if not candidates.spec.feature_count:
        log.warning("The related tables have no column that a history can use")
        return None
    builder = _FeatureBuilder(inputs, encoders)
    train_times = candidates.times_by_table[ROW_TABLE][inputs.train_rows]
    time_span = float(np.ptp(find_time_range(train_times)))
    is_stale = np.random.default_rng(2).random(len(builder.rows)) < staleness.STALE_ROW_FRACTION
    is_stale &= split.assignments == TRAIN

    train_sample, val_sample = _sample_selection_rows(inputs, split, candidates.spec.feature_count)
    sample = np.concatenate([train_sample, val_sample])
    targets = _encode_targets(inputs, sample)
    get_lags = staleness.draw_lags(is_stale[sample], time_span)
    spec = _select_features(
        candidates,
        builder.build_matrix(candidates.spec, sample, get_lags),
        targets,
        len(train_sample),
    )

    features = builder.compute_history(spec, builder.rows, staleness.draw_lags(is_stale, time_span))
    bounds = _compute_bounds(features[subsample_evenly(inputs.train_rows, _MAX_SAMPLE_ROW_COUNT)])
    np.clip(features, *bounds, out=features)
    spec = replace(spec, bounds=bounds.tolist())
    correction = None
    if source_columns := staleness.find_source_columns(spec, builder.scalar_count):
        get_lags = staleness.draw_correction_lags(len(train_sample), time_span)
        correction = staleness.fit_correction(
            builder.build_matrix(spec, np.tile(train_sample, 3), get_lags),
            targets[: len(train_sample)],
            list(source_columns.values()),
        )
    state = build_state(spec, inputs, split, candidates.times_by_table)
    return FittedHistory(
        spec.list_feature_names(inputs.classes),
        features,
        correction,
        StoredHistory(spec.to_dict(), state.to_tensors()),
    )


def _select_features(
    candidates: Candidates, x: np.ndarray, targets: np.ndarray, train_count: int
) -> HistorySpec:
    """Return the spec of the `candidates` that best complement the scalar features.

    `x` is the `_FeatureBuilder.build_matrix` of all candidates. See `select_columns` for the rest.
    """
    spec = candidates.spec
    scalar_count = x.shape[1] - spec.feature_count
    deferred_columns = [scalar_count + index for index in candidates.deferred_indices]
    optional_columns = [scalar_count + index for index in candidates.optional_indices]
    columns = select_columns(
        x, targets, train_count, range(scalar_count), deferred_columns, optional_columns
    )
    if not (selected := [column - scalar_count for column in columns[scalar_count:]]):
        log.warning("No feature of the history clearly helps to predict the labels")
        selected = [0]  # so that the model still accepts tables and updates
    # The staleness correction needs the recency of each dated source that is used.
    used_keys = {(s.table, s.is_label_source) for s in restrict_spec(spec, selected).sources}
    source_columns = staleness.find_source_columns(spec)
    selected += [source_columns[key].recency_index for key in source_columns.keys() & used_keys]
    selected_spec = restrict_spec(spec, selected)
    _log_selection(selected_spec, spec.feature_count)
    return selected_spec


def _compute_bounds(features: np.ndarray) -> np.ndarray:
    """Return each column's minimum and maximum: its extreme quantiles, but not close to its mean.

    A rare category can become common, and its mean is then far outside what the model trained on.
    """
    quantiles = np.quantile(features, [_BOUND_QUANTILE, 1 - _BOUND_QUANTILE], 0)
    limits = features.mean(0) + np.outer([-CLIP_BOUND, CLIP_BOUND], features.std(0))
    bounds = [np.minimum(quantiles[0], limits[0]), np.maximum(quantiles[1], limits[1])]
    return np.array(bounds, np.float32)


def _sample_selection_rows(
    inputs: HistoryInputs, split: Split, candidate_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the validation rows on which features are selected."""
    max_count = min(_MAX_SAMPLE_VALUE_COUNT // (candidate_count + 1), _MAX_SAMPLE_ROW_COUNT)
    new_val_rows = split.get_nodes(VAL, is_new=True)
    val_rows = new_val_rows if len(new_val_rows) else split.get_nodes(VAL)
    return (
        _sample_rows(inputs.train_rows, inputs, 2 * max_count // 3),
        _sample_rows(val_rows, inputs, max_count // 3),
    )


def _sample_rows(rows: np.ndarray, inputs: HistoryInputs, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `rows`, in order, preferring those of rare classes."""
    priorities = np.random.default_rng(0).random(len(rows))
    priorities *= inputs.target.compute_group_sizes(inputs.labels.values[rows])
    return np.sort(rows[priorities.argsort()[:max_count]])


def _encode_targets(inputs: HistoryInputs, rows: np.ndarray) -> np.ndarray:
    """Return indicators of the most frequent classes, shape (len(rows), target_count)."""
    sample = inputs.labels.take(rows)
    class_indices = inputs.target.select_history_outputs(sample.values, _MAX_TARGET_COUNT)
    return np.stack(list(map(sample.get_indicator, class_indices)), 1).astype(np.float32)


def _log_selection(spec: HistorySpec, candidate_count: int) -> None:
    counts = Counter(source.name for source in spec.sources for _ in source.aggregates)
    counts.update(field.joins[-1][1] for field in spec.attributes)
    log.info(
        f"History: {sum(counts.values())} of {candidate_count:,} candidate features selected on "
        f"validation rows ({', '.join(f'{name} {count}' for name, count in counts.items())})"
    )
