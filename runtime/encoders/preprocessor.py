"""Convert raw records to a feature matrix. Training and serving both run this code."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from .. import limits
from ..sparse import MixedRows, SparseRows
from .base import Encoder
from .embedding import EmbeddingEncoder, EmbedFunction
from .headers import normalize_header
from .record_columns import extract_columns
from .scalars import ScalarEncoder, ScalarTransform
from .staleness import StalenessCorrection
from .terms import TermEncoder

# Bounds on a chunk of rows, which keep its arrays to a few megabytes.
_MAX_CHUNK_VALUE_COUNT = 2**21
_MAX_CHUNK_ROW_COUNT = 32_000  # no power of two, whose stride makes a transposition miss the cache
_MAX_EMBEDDED_CHUNK_ROW_COUNT = 512  # keeps a chunk of long texts to seconds
# Components that identify the text of a column that has only an embedding. They are so few that
# rounding hides the processor's effect in nearly every row.
_IDENTIFYING_COMPONENT_COUNT = 4
# Single sparse rows take their values as a slice of this array, which avoids an allocation.
_ONES = np.ones(1024, np.float32)
_ONES.flags.writeable = False


def _get_sort_key(encoder: Encoder) -> tuple[bool, bool, str]:
    return (
        isinstance(encoder, TermEncoder),
        not isinstance(encoder, ScalarEncoder),
        normalize_header(encoder.name),
    )


class TimeSpec(NamedTuple):
    """The time columns of training, by which a reader drops the edges dated after their rows.

    Attributes:
        column: The name of the rows' time column.
        value_format: Its format, such as "dmy", or "".
        is_exact: Whether its values were instants, as opposed to whole days or years.
        edge_columns: The names of the edge tables' time columns.
    """

    column: str
    value_format: str
    is_exact: bool
    edge_columns: list[str]


_TIME_SPEC_KEYS = ("column", "spelling", "exact", "edge_columns")  # stored, in the fields' order


class Preprocessor:
    """Applies the fitted encoders of a table, and concatenates their features.

    A column may have two encoders, such as an integer column that is both a number and a code.

    Attributes:
        encoders: In feature order: scalar, vector and term encoders, each group sorted by name.
        id_column: Name of the training table's id column, or a list of the names of several.
        id_columns: Those names as a list, which may be empty.
        label_column: Name of the training table's label column.
        time_spec: The time columns, if training had a temporal split and edge tables.
        optional_columns: The input columns that a record may lack. Their cells are then missing.
        history_feature_names: Features that a `History` computes. They follow the scalar features.
        history_slice: Their indices.
        staleness_correction: Computes further features from the scalar and history features.
        correction_slice: Their indices, which precede those of the vector features.
        text_model: The pretrained model of the embedded text columns, if there are any.
        column_names: The distinct input columns, in the order of `encoders`.
        column_indices: For each encoder, the index of its column in `column_names`.
        feature_offsets: For each vector or term encoder, the index of its first feature. The
            features of scalar encoders are interleaved, as `ScalarTransform` describes.
        redundant_slices: The features of text embeddings that are not needed to identify a row.
            Their last digits depend on the processor.
        parsers: For each encoder, its cell parser.
        scalar_encoder_count: The number of scalar encoders, which come first in `encoders`.
        dense_encoder_count: The number of scalar and vector encoders. The others yield terms.
        feature_count: The number of features in a row.
        dense_feature_count: The number of scalar, vector and history features, which come first.
        chunk_row_count: The number of rows that a caller should transform in one call.
    """

    def __init__(
        self,
        encoders: Sequence[Encoder],
        id_column: str | list[str] | None = None,
        label_column: str | None = None,
        time_spec: TimeSpec | None = None,
        optional_columns: Collection[str] = (),
        history_feature_names: Sequence[str] = (),
        staleness_correction: StalenessCorrection | None = None,
    ) -> None:
        limits.check_limit("columns", len(encoders), limits.MAX_COLUMN_COUNT)
        self.encoders = sorted(encoders, key=_get_sort_key)
        self.id_column = id_column
        self.id_columns = (
            [id_column] if id_column and isinstance(id_column, str) else list(id_column or ())
        )
        self.label_column = label_column
        self.time_spec = time_spec
        self.optional_columns = sorted(optional_columns)
        self.history_feature_names = list(history_feature_names)
        self.staleness_correction = staleness_correction

        text_models = {e.text_model for e in encoders if isinstance(e, EmbeddingEncoder)}
        if len(text_models) > 1:
            raise ValueError(f"the columns have {len(text_models)} text models, expected one")
        self.text_model = next(iter(text_models), None)

        encoder_names = [encoder.name for encoder in self.encoders]
        self.column_names = list(dict.fromkeys(encoder_names))
        index_by_name = {name: index for index, name in enumerate(self.column_names)}
        self.column_indices = [index_by_name[name] for name in encoder_names]

        scalar_encoders = [
            encoder for encoder in self.encoders if isinstance(encoder, ScalarEncoder)
        ]
        self._scalar_transform = ScalarTransform(scalar_encoders)
        dense_end = sum(not isinstance(encoder, TermEncoder) for encoder in self.encoders)
        self.scalar_encoder_count = len(scalar_encoders)
        self.dense_encoder_count = dense_end

        # The history features and their correction count as one more encoder, after the scalars.
        correction_count = len(staleness_correction.bias) if staleness_correction else 0
        feature_counts = [encoder.feature_count for encoder in self.encoders]
        feature_counts.insert(len(scalar_encoders), len(history_feature_names) + correction_count)
        *self.feature_offsets, self.feature_count = accumulate(feature_counts, initial=0)
        history_start = self.feature_offsets.pop(len(scalar_encoders))
        self.history_slice = slice(history_start, history_start + len(history_feature_names))
        self.correction_slice = slice(
            self.history_slice.stop, self.history_slice.stop + correction_count
        )
        self.dense_feature_count = sum(feature_counts[: dense_end + 1])
        self.redundant_slices = self._list_redundant_slices()
        self.parsers = [
            encoder.build_parser(feature_offset)
            for encoder, feature_offset in zip(self.encoders, self.feature_offsets, strict=True)
        ]
        self._named_parsers = list(zip(encoder_names, self.parsers, strict=True))

        values_per_row = self.dense_feature_count + len(encoders) + 1
        self.chunk_row_count = min(
            max(_MAX_CHUNK_VALUE_COUNT // values_per_row, 1),
            _MAX_EMBEDDED_CHUNK_ROW_COUNT if self.text_model else _MAX_CHUNK_ROW_COUNT,
        )

    def _list_redundant_slices(self) -> tuple[slice, ...]:
        slices = []
        for encoder, offset in zip(self.encoders, self.feature_offsets, strict=True):
            if isinstance(encoder, EmbeddingEncoder):
                has_other_encoder = sum(other.name == encoder.name for other in self.encoders) > 1
                start = offset + (0 if has_other_encoder else _IDENTIFYING_COMPONENT_COUNT)
                slices.append(slice(start, offset + encoder.feature_count))
        return tuple(slices)

    @property
    def kind_by_column(self) -> dict[str, str]:
        """Each column's kind, such as "text" or "number and code"."""
        kinds_by_column: dict[str, list[str]] = {name: [] for name in self.column_names}
        for encoder in sorted(self.encoders, key=lambda e: isinstance(e, EmbeddingEncoder)):
            kinds_by_column[encoder.name].append(encoder.kind)
        return {name: " and ".join(kinds) for name, kinds in kinds_by_column.items()}

    def get_feature_indices(self) -> list[Sequence[int]]:
        """Return, for each of `encoders`, the ascending indices of its features."""
        scalar_end = self.scalar_encoder_count
        scalar_indices: list[list[int]] = [[] for _ in range(scalar_end)]
        for feature_index, encoder_index in enumerate(self._scalar_transform.encoder_indices):
            scalar_indices[encoder_index].append(feature_index)
        spans = [
            range(offset, offset + encoder.feature_count)
            for encoder, offset in zip(self.encoders, self.feature_offsets, strict=True)
        ]
        return [*scalar_indices, *spans[scalar_end:]]

    def to_dict(self) -> dict[str, Any]:
        """Return the value of a model file's "preparation" key."""
        description: dict[str, Any] = {
            "columns": [encoder.to_dict() for encoder in self.encoders],
            "id": self.id_column,
            "label": self.label_column,
        }
        if self.time_spec:
            description["time"] = dict(zip(_TIME_SPEC_KEYS, self.time_spec, strict=True))
        if self.optional_columns:
            description["optional"] = self.optional_columns
        if self.history_feature_names:
            description["history"] = self.history_feature_names
        if self.staleness_correction:
            description["staleness"] = self.staleness_correction.to_dict()
        return description

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> "Preprocessor":
        """Invert `to_dict`."""
        from . import registry  # imported lazily: a model trained on arrays needs no encoder

        time = description.get("time")
        staleness = description.get("staleness")
        return cls(
            [registry.deserialize_encoder(column) for column in description["columns"]],
            description["id"],
            description["label"],
            TimeSpec(*(time[key] for key in _TIME_SPEC_KEYS)) if time else None,
            description.get("optional", ()),
            description.get("history", ()),
            StalenessCorrection.from_dict(staleness) if staleness else None,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor.from_dict, (self.to_dict(),)

    def replace_encoders(self, encoders: Sequence[Encoder]) -> "Preprocessor":
        """Return a copy with other `encoders` of the same columns and features."""
        return Preprocessor(
            encoders,
            self.id_column,
            self.label_column,
            self.time_spec,
            self.optional_columns,
            self.history_feature_names,
            self.staleness_correction,
        )

    def replace_embed_function(self, embed_texts: EmbedFunction) -> "Preprocessor":
        """Return a copy that calls `embed_texts` for the embeddings of `text_model`."""
        return self.replace_encoders(
            [
                replace(encoder, embed_texts=embed_texts)
                if isinstance(encoder, EmbeddingEncoder)
                else encoder
                for encoder in self.encoders
            ]
        )

    def cells(self, records: Any) -> list[Sequence[Any]]:
        """Return the columns `column_names` of `records`, as `extract_columns` does."""
        return extract_columns(records, self.column_names, self.optional_columns)

    def transform(
        self, cells: Sequence[Sequence[Any]], history: np.ndarray | None = None
    ) -> np.ndarray | MixedRows:
        """Encode a batch of rows.

        Args:
            cells: One sequence of row_count raw cells for each of `column_names`.
            history: The rows' history features. By default zeros, as for ids without events.

        Returns:
            float32 features of shape (row_count, feature_count): a dense array if there is no
            term encoder, and otherwise `MixedRows`.

        Raises:
            RowError: A cell cannot be parsed, or is infinite.
        """
        row_count = len(cells[0] if history is None else history)
        dense_end = self.dense_encoder_count
        parsed_columns = [
            encoder.parse_batch(cells[column_index], parser)
            for encoder, column_index, parser in zip(
                self.encoders, self.column_indices, self.parsers, strict=True
            )
        ]
        dense_features = self.build_dense_features(parsed_columns, row_count, history)
        if dense_end == len(parsed_columns):
            return dense_features
        indices_by_row = [
            [*chain.from_iterable(row)] for row in zip(*parsed_columns[dense_end:], strict=True)
        ]
        indptr = np.array([0, *accumulate(map(len, indices_by_row))], np.int32)
        indices = np.fromiter(chain.from_iterable(indices_by_row), np.int32, indptr[-1])
        data = np.ones(len(indices), np.float32)
        shape = (row_count, self.feature_count)
        return MixedRows(dense_features, SparseRows(data, indices, indptr, shape))

    def transform_record(
        self, record: Mapping[str, Any], history: np.ndarray | None = None
    ) -> np.ndarray | MixedRows:
        """Return `transform(cells([record]), history)`, without building columns."""
        scalar_end = self.scalar_encoder_count
        dense_end = self.dense_encoder_count
        try:
            parsed_cells = [parser(record[name]) for name, parser in self._named_parsers]
            dense_row = self._scalar_transform.transform_row(parsed_cells[:scalar_end])
        except (KeyError, ValueError):
            # The batch path matches normalized column names, and raises a descriptive error.
            return self.transform(self.cells([record]), history)
        if self.history_feature_names:
            dense_row += [0.0] * (self.correction_slice.stop - self.history_slice.start)
        for vector in parsed_cells[scalar_end:dense_end]:
            dense_row += vector
        dense_features = np.array([dense_row], np.float32)
        if self.history_feature_names:
            self._fill_history(dense_features, history)
        if dense_end == len(parsed_cells):
            return dense_features
        # One allocation holds the CSR arrays: indptr in buffer[:2], and indices in buffer[2:].
        buffer = np.array([0, 0, *chain(*parsed_cells[dense_end:])], np.int32)
        buffer[1] = term_count = len(buffer) - 2
        data = _ONES[:term_count] if term_count <= len(_ONES) else np.ones(term_count, np.float32)
        return MixedRows(
            dense_features, SparseRows(data, buffer[2:], buffer[:2], (1, self.feature_count))
        )

    def build_dense_features(
        self, parsed_columns: Sequence[Any], row_count: int, history: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the non-term features, float32 of shape (row_count, dense_feature_count).

        `parsed_columns[i]` holds the results of `parsers[i]` for every row. Raises `RowError` for
        an infinite scalar.
        """
        scalar_end = self.scalar_encoder_count
        dense_end = self.dense_encoder_count
        features = np.empty((row_count, self.dense_feature_count), np.float32)
        if scalar_end:
            transform = self._scalar_transform
            values = np.array(parsed_columns[:scalar_end], np.float64)
            features[:, : transform.feature_count] = transform.transform_batch(values).T
        for i in range(scalar_end, dense_end):
            start = self.feature_offsets[i]
            size = self.encoders[i].feature_count
            features[:, start : start + size] = np.reshape(parsed_columns[i], (row_count, size))
        features[:, self.history_slice.start : self.correction_slice.stop] = 0
        self._fill_history(features, history)
        return features

    def _fill_history(self, dense_features: np.ndarray, history: np.ndarray | None) -> None:
        """Write `history` and its staleness correction to their columns, which are 0."""
        if history is not None:
            dense_features[:, self.history_slice] = history
        if self.staleness_correction:
            self.staleness_correction.fill_features(dense_features[:, : self.correction_slice.stop])
