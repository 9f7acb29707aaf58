"""Raw records through `Preprocessor`: containers, invalid cells and the columnar path."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import InputError, Predictor
from runtime.encoders import columnar
from runtime.encoders.preprocessor import Preprocessor
from runtime.modelfile.model import ModelFile


def test_probabilities_do_not_depend_on_container_or_batch_size(tables):
    predictor = Predictor(tables.model)
    records = tables.records
    expected = predictor.predict_proba(records)
    upper_case_records = [
        {f" {name.upper()}": cell for name, cell in record.items()} | {"extra": 1}
        for record in records
    ]
    text_frame = pd.read_csv(tables.nodes, dtype=str)
    typed_frame = pl.DataFrame(records).with_columns(pl.col("created").str.to_datetime())
    frames = (
        pd.DataFrame(records),
        pa.Table.from_pylist(records),
        text_frame,
        typed_frame,
        typed_frame.lazy(),
    )
    for container in (*frames, upper_case_records):
        np.testing.assert_allclose(predictor.predict_proba(container), expected, atol=1e-6)
    single_row_probabilities = np.concatenate(
        [predictor.predict_proba(record) for record in records]
    )
    np.testing.assert_allclose(single_row_probabilities, expected, atol=1e-5)


def test_predict_accepts_unknown_and_missing_values_and_rejects_invalid_records(tables):
    predictor = Predictor(tables.model)
    record = tables.records[1]
    unknown_value_record = record | {"country": "XX", "page_name": "qqq", "tags": [999]}
    assert np.isfinite(predictor.predict_proba([unknown_value_record, dict.fromkeys(record)])).all()
    with pytest.raises(InputError, match="row 1: missing column 'rating'"):
        predictor.predict(
            [record, {name: cell for name, cell in record.items() if name != "rating"}]
        )
    with pytest.raises(
        InputError, match="row 5000: column 'rating': 'high' is not a number"
    ) as raised:
        predictor.predict([record] * 5000 + [record | {"rating": "high"}])
    assert (raised.value.row, raised.value.value) == (5000, "high")
    with pytest.raises(InputError, match="longer than the limit"):
        predictor.predict(record | {"page_name": "a" * 1_000_001})


SCALAR_CELLS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.datetimes()


@settings(max_examples=300)
@given(data=st.data(), cell=SCALAR_CELLS | st.lists(SCALAR_CELLS, max_size=5))
def test_arbitrary_cell_gives_probabilities_or_error_with_row_index(tables, data, cell):
    predictor = Predictor(tables.model)
    column = data.draw(st.sampled_from(predictor.preparation.column_names))
    try:
        probabilities = predictor.predict_proba(tables.records[1] | {column: cell})
    except InputError as error:
        assert "row 0" in str(error)
    else:
        assert probabilities.sum() == pytest.approx(1, abs=1e-5)


TEXT_CELLS = (
    st.none()
    | st.text("13 07.,|;[]-:/eE\t'aNßé", max_size=8)
    | st.sampled_from(
        ["City Library", "3|7", "2012-03-04", "2012-03-04 05:06", "true", "DE", "1.5", "n7 3.0"]
    )
)


@settings(max_examples=400)
@given(data=st.data(), cells=st.lists(TEXT_CELLS, min_size=1, max_size=3))
def test_columnar_transform_equals_cell_by_cell_transform(tables, data, cells):
    encoder = data.draw(st.sampled_from(ModelFile.load(tables.model).preprocessor.encoders))
    preprocessor = Preprocessor(
        [replace(encoder, has_time_of_day=True) if encoder.kind == "date" else encoder]
    )

    def get_features_or_error(transform, column):
        try:
            x = transform([column])
        except InputError as error:
            return str(error)
        return (x if isinstance(x, np.ndarray) else x.toarray()).round(4).tolist()

    columnar_result = get_features_or_error(
        partial(columnar.transform, preprocessor), pa.array(cells, pa.string())
    )
    assert columnar_result == get_features_or_error(preprocessor.transform, cells)
