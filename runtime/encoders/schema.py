"""The name, type and features of each input column. Derived from the encoders, and never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from .base import FeatureType
from .preprocessor import Preprocessor

# A narrower vector or array holds measurements, each with its own unit and meaning.
MIN_EMBEDDING_WIDTH = 32


class EncodedColumn(NamedTuple):
    """The features of one encoder. A column that has two encoders has two instances.

    Attributes:
        name: The input column's name.
        feature_type: What the features represent.
        feature_indices: Their indices in the feature matrix. For a number or a date: the value,
            the missing-value indicator, then any periodic features. For any other type: a range.
    """

    name: str
    feature_type: FeatureType
    feature_indices: Sequence[int]

    @property
    def is_embedding(self) -> bool:
        """Whether this is a wide vector, whose components have no meaning in isolation."""
        return self.feature_type == "vector" and len(self.feature_indices) >= MIN_EMBEDDING_WIDTH


@dataclass(frozen=True)
class FeatureSchema:
    """Describes a feature matrix. Each of its features belongs to exactly one of `columns`.

    Attributes:
        columns: In the order of `Preprocessor.encoders`, then one for each history feature. Array
            input is one column of type "array".
        feature_count: The number of features in a row.
    """

    columns: tuple[EncodedColumn, ...]
    feature_count: int

    @classmethod
    def from_preprocessor(cls, preprocessor: Preprocessor | None, feature_count: int) -> Self:
        """Return the schema of the output of `preprocessor` or, if that is None, of an array."""
        if preprocessor is None:
            array_column = EncodedColumn("the features", "array", range(feature_count))
            return cls((array_column,), feature_count)
        columns = tuple(
            EncodedColumn(encoder.name, encoder.feature_type, feature_indices)
            for encoder, feature_indices in zip(
                preprocessor.encoders, preprocessor.get_feature_indices(), strict=True
            )
        )
        history_columns = tuple(
            EncodedColumn(name, "history", range(index, index + 1))
            for index, name in enumerate(
                preprocessor.history_feature_names, preprocessor.history_slice.start
            )
        )
        if preprocessor.staleness_correction:
            indices = range(feature_count)[preprocessor.correction_slice]
            history_columns += (EncodedColumn("staleness of the history", "history", indices),)
        return cls(columns + history_columns, feature_count)

    @property
    def is_array(self) -> bool:
        """Whether the input is an array, whose features have no known type."""
        return any(column.feature_type == "array" for column in self.columns)

    @property
    def embedding_mask(self) -> np.ndarray:
        """Whether each feature is a component of an embedding column, shape (feature_count,)."""
        return self._build_mask([column for column in self.columns if column.is_embedding])

    @property
    def word_mask(self) -> np.ndarray:
        """Whether each feature belongs to a column of type "words", shape (feature_count,)."""
        return self._build_mask([c for c in self.columns if c.feature_type == "words"])

    def map_features_to_columns(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct column names, and each feature's index into them.

        The indices have shape (feature_count,). Each feature of an array counts as one column.
        """
        if self.is_array:
            names = [format_feature_name(index) for index in range(self.feature_count)]
            return names, np.arange(self.feature_count)
        index_by_name: dict[str, int] = {}
        column_indices = np.empty(self.feature_count, np.intp)
        for name, _, feature_indices in self.columns:
            column_indices[feature_indices] = index_by_name.setdefault(name, len(index_by_name))
        return list(index_by_name), column_indices

    def _build_mask(self, columns: list[EncodedColumn]) -> np.ndarray:
        mask = np.zeros(self.feature_count, bool)
        for column in columns:
            mask[column.feature_indices] = True
        return mask


def format_feature_name(feature_index: int) -> str:
    """Return the name that reports give to one feature of an array."""
    return f"feature {feature_index}"
