"""The `FeatureSchema` of a preprocessor and of an array."""

import numpy as np
import pytest

from runtime.encoders.category import CategoryEncoder
from runtime.encoders.code import CodeEncoder
from runtime.encoders.date import DateEncoder
from runtime.encoders.number import NumberEncoder
from runtime.encoders.preprocessor import Preprocessor
from runtime.encoders.schema import MIN_EMBEDDING_WIDTH, FeatureSchema
from runtime.encoders.tokens import TokensEncoder
from runtime.encoders.vector import VectorEncoder

RECORD = {
    "shop": 1,
    "created": "2024-03-05",
    "color": "red",
    "tags": ["a"],
    "size": [1, 2, 3],
    "embedding": [1] * MIN_EMBEDDING_WIDTH,
}
PREPROCESSOR = Preprocessor(
    [
        NumberEncoder("shop"),
        CodeEncoder("shop", terms=["1", "2"]),
        DateEncoder.fit("created", ["2021-01-01", "2024-03-05", "2025-07-09"]),
        CategoryEncoder("color", terms=["blue", "red"]),
        TokensEncoder("tags", terms=["a", "b"]),
        VectorEncoder("size", size=3),
        VectorEncoder("embedding", size=MIN_EMBEDDING_WIDTH),
    ]
)
SCHEMA = FeatureSchema.from_preprocessor(PREPROCESSOR, PREPROCESSOR.feature_count)


def find_changed_features(name, cell):
    rows = PREPROCESSOR.transform(PREPROCESSOR.cells([RECORD, RECORD | {name: cell}]))
    features = rows.sparse_features.toarray()
    features[:, : PREPROCESSOR.dense_feature_count] = rows.dense_features
    return set(np.flatnonzero(features[0] != features[1]))


def test_schema_lists_encoder_types_in_feature_order():
    assert [(column.name, column.feature_type) for column in SCHEMA.columns] == [
        ("created", "date"),
        ("shop", "number"),
        ("embedding", "vector"),
        ("size", "vector"),
        ("color", "category"),
        ("shop", "category"),
        ("tags", "words"),
    ]
    assert not SCHEMA.is_array


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("shop", 2),
        ("created", "2021-08-07"),
        ("color", "blue"),
        ("tags", ["b"]),
        ("size", None),
        ("embedding", None),
    ],
)
def test_column_has_exactly_the_features_that_its_cell_changes(name, cell):
    expected = find_changed_features(name, cell) | find_changed_features(name, None)
    column_names, column_indices = SCHEMA.map_features_to_columns()
    assert set(np.flatnonzero(column_indices == column_names.index(name))) == expected


def test_masks_select_only_wide_vectors_and_only_words():
    assert set(np.flatnonzero(SCHEMA.embedding_mask)) == find_changed_features("embedding", None)
    assert set(np.flatnonzero(SCHEMA.word_mask)) == find_changed_features("tags", ["b"])


def test_array_schema_has_no_embedding_and_names_features_by_index():
    schema = FeatureSchema.from_preprocessor(None, 100)
    column_names, column_indices = schema.map_features_to_columns()
    assert schema.is_array
    assert not schema.embedding_mask.any()
    assert column_names[column_indices[42]] == "feature 42"
