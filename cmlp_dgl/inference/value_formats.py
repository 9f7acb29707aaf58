"""Read a file whose dates or numbers have another format than in training."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.tables import arrow_columns
from cmlp_dgl.data.tables.arrow_columns import ColumnBatch
from cmlp_dgl.data.tables.column_lookup import resolve_column_names
from cmlp_dgl.data.tables.table import TableStream, select_column_indices
from cmlp_dgl.data.tables.total_rows import check_last_number
from runtime import InputError, Predictor
from runtime.encoders import columnar, values
from runtime.encoders.base import Encoder
from runtime.encoders.code import CodeEncoder
from runtime.encoders.columnar.arrays import parse_to_float64
from runtime.encoders.date import DateEncoder
from runtime.encoders.headers import normalize_header
from runtime.encoders.number import NumberEncoder
from runtime.encoders.preprocessor import Preprocessor
from runtime.errors import Argument, RowError
from runtime.history.fields import MILLISECONDS_PER_DAY
from runtime.history.history import History
from runtime.history.spec import ROW_TABLE
from runtime.modelfile.regression_head import RegressionHead

from .input_file import InputFile, locate_row_error

_FORMAT_SAMPLE_SIZE = 2000  # cells from which a column's value format is detected


def check_override_names(predictor: Predictor, input_file: InputFile) -> None:
    """Raise `InputError` unless the model parses each column of `input_file.format_overrides`."""
    preprocessor = predictor.preparation
    if preprocessor is None:
        return
    valid_names = list(preprocessor.column_names)
    valid_names += [preprocessor.time_spec.column] if preprocessor.time_spec else []
    valid_names += _list_numeric_label_names(predictor, input_file)
    if history := predictor.state.history:
        for table_name, encoders in history.spec.encoders.items():
            valid_names += [_qualify_name(table_name, name) for name in encoders]
    names = list(input_file.format_overrides)
    resolve_column_names(Argument("column"), names, dict.fromkeys(valid_names))


def convert_numeric_labels(
    predictor: Predictor, input_file: InputFile, table: TableStream, batches: Iterator[ColumnBatch]
) -> Iterator[ColumnBatch]:
    """Yield the `batches` of `table`, with a regression's labels as float64 if they will be read.

    Raises:
        InputError: A label is invalid, its override is not a number's format, or the last row is a
            total.
    """
    label_keys = list(map(normalize_header, _list_numeric_label_names(predictor, input_file)))
    label_indices = select_column_indices(table.column_names, label_keys)
    if not label_indices or not _are_labels_read(predictor, input_file):
        yield from batches
        return
    index = label_indices[0]
    name = table.column_names[index]
    parser = None
    label_chunks = []
    for batch in batches:
        cells = batch[index]
        parser = parser or _build_label_parser(predictor, input_file, table, name, cells)
        try:
            label_chunks.append(parse_to_float64(name, cells, parser))
        except RowError as error:
            raise locate_row_error(error, input_file, sum(map(len, label_chunks))) from None
        yield [*batch[:index], pa.array(label_chunks[-1], from_pandas=True), *batch[index + 1 :]]
    if any(map(len, label_chunks)):
        check_last_number(table.name, name, np.concatenate(label_chunks), is_label=True)


def _are_labels_read(predictor: Predictor, input_file: InputFile) -> bool:
    """Return whether the command reads the labels, or a history passes them to later rows."""
    history = predictor.state.history
    sources = history.spec.sources if history and not input_file.is_frozen else []
    return bool(input_file.label_column) or any(source.is_label_source for source in sources)


def _build_label_parser(
    predictor: Predictor, input_file: InputFile, table: TableStream, name: str, cells: pa.Array
) -> Callable[[Any], float]:
    """Return the parser of a regression's label column `name`, which starts with `cells`."""
    assert isinstance(predictor.head, RegressionHead)
    number_format = predictor.head.number_format
    encoder = _adapt_encoder(
        NumberEncoder(name, value_format=number_format.value_format),
        ROW_TABLE,
        input_file.format_overrides,
        table.has_decimal_commas,
        cells,
    )
    assert isinstance(encoder, NumberEncoder)
    settings = {**predictor.training.get("config", {}), **input_file.label_settings}
    number_format = number_format._replace(value_format=encoder.value_format)
    return number_format.build_parser(settings.get("unlabelled"))


def _list_numeric_label_names(predictor: Predictor, input_file: InputFile) -> list[str]:
    """Return the label column of a table for a regression, and nothing for any other input."""
    if (
        predictor.head.kind != "regression"
        or predictor.preparation is None
        or input_file.is_array_file
    ):
        return []
    return [str(input_file.label_column or predictor.preparation.label_column)]


def adapt_preprocessor(
    preprocessor: Preprocessor,
    format_overrides: Mapping[str, str],
    has_decimal_commas: bool,
    sample_columns: list[pa.Array],
) -> Preprocessor:
    """Return `preprocessor` with the file's value formats: overridden, or else detected.

    Raises:
        InputError: An override does not apply to its column, or a decimal mark is ambiguous.
    """
    columns = [sample_columns[index] for index in preprocessor.column_indices]
    encoder_columns = list(zip(preprocessor.encoders, columns, strict=True))
    _check_decimal_marks(encoder_columns, format_overrides)
    encoders = [
        _adapt_encoder(
            encoder,
            ROW_TABLE,
            format_overrides,
            has_decimal_commas and not _has_small_fractions(encoder, column),
            column,
        )
        for encoder, column in encoder_columns
    ]
    if encoders == preprocessor.encoders:
        return preprocessor
    return preprocessor.replace_encoders(encoders)


def convert_history_columns(
    history: History,
    table_name: str,
    table: pa.Table,
    format_overrides: Mapping[str, str],
    has_decimal_commas: bool,
) -> pa.Table:
    """Return `table` with typed values in the text columns that `history` could not parse.

    Raises:
        InputError: An override does not apply to its column, or a cell is invalid.
    """
    index_by_key = {normalize_header(name): i for i, name in enumerate(table.column_names)}
    for name, encoder in history.spec.encoders.get(table_name, {}).items():
        if (index := index_by_key.get(normalize_header(name))) is None:
            continue
        column = table.column(index)
        file_encoder = _adapt_encoder(
            encoder, table_name, format_overrides, has_decimal_commas, column
        )
        if file_encoder == encoder or not arrow_columns.is_text(column):
            continue
        if isinstance(file_encoder, CodeEncoder):
            file_encoder = NumberEncoder(name, value_format=file_encoder.value_format)
        cells = columnar.decode_arrow_array(column)
        numbers = file_encoder.parse_column(cells, file_encoder.build_parser())
        typed_column = pa.array(numbers, from_pandas=True)
        if isinstance(encoder, DateEncoder):
            milliseconds = pa.array(np.rint(numbers * MILLISECONDS_PER_DAY), from_pandas=True)
            typed_column = milliseconds.cast(pa.int64()).cast(pa.timestamp("ms"))
        table = table.set_column(index, table.column_names[index], typed_column)
    return table


def find_override(format_overrides: Mapping[str, str], name: str) -> str:
    """Return the override of the column `name`, ignoring letter case, or ""."""
    override_by_key = {normalize_header(key): kind for key, kind in format_overrides.items()}
    return override_by_key.get(normalize_header(name), "")


def _qualify_name(table_name: str, column_name: str) -> str:
    return column_name if table_name == ROW_TABLE else f"{table_name}.{column_name}"


def _adapt_encoder(
    encoder: Encoder,
    table_name: str,
    format_overrides: Mapping[str, str],
    has_decimal_commas: bool,
    column: arrow_columns.ArrowColumn,
) -> Encoder:
    if override := find_override(format_overrides, _qualify_name(table_name, encoder.name)):
        return _override_value_format(encoder, override)
    if not arrow_columns.is_text(column):
        return encoder
    return encoder.resolve_value_format(_sample_cells(column), has_decimal_commas)


def _sample_cells(column: arrow_columns.ArrowColumn) -> list[str]:
    return list(column[:_FORMAT_SAMPLE_SIZE].drop_null().to_pylist())


def _has_small_fractions(encoder: Encoder, column: pa.Array) -> bool:
    """Return whether each cell has a point, as in 7.125, and 1,000 is beyond `encoder`'s range."""
    if not (isinstance(encoder, NumberEncoder) and arrow_columns.is_text(column)):
        return False
    thousand = np.log1p(1000) if encoder.log_scale else 1000
    if abs(encoder.mean) + encoder.clip_bound >= thousand:
        return False
    return {"." in cell for cell in _sample_cells(column) if cell} == {True}


def _check_decimal_marks(
    encoder_columns: list[tuple[Encoder, pa.Array]], format_overrides: Mapping[str, str]
) -> None:
    """Raise `InputError` if a column has only cells like 28,380, and another's mark has changed.

    The first column's format of training may then be wrong too, which scales it by 1,000.
    """
    number_columns = [
        (encoder, column)
        for encoder, column in encoder_columns
        if isinstance(encoder, NumberEncoder) and arrow_columns.is_text(column)
    ]
    for encoder, column in number_columns:
        if not encoder.value_format or find_override(format_overrides, encoder.name):
            continue
        cells = _sample_cells(column)
        if values.detect_decimal_mark(cells) or not any(map(values.has_digit_separator, cells)):
            continue
        had_commas = "comma" in encoder.value_format
        new_mark = "point" if had_commas else "comma"
        for other_encoder, other_column in number_columns:
            if ("comma" in other_encoder.value_format) == had_commas and (
                values.detect_decimal_mark(_sample_cells(other_column)) == new_mark
            ):
                raise InputError(
                    f"column {other_encoder.name!r} has decimal {new_mark}s, unlike in training, "
                    f"so the decimal mark of {encoder.name!r} is ambiguous. Set it, as in ",
                    Argument("columns", {encoder.name: f"number-{new_mark}"}),
                    parameter="columns",
                )


def _override_value_format(encoder: Encoder, override: str) -> Encoder:
    """Return `encoder` with the format in `override`, "KIND-FORMAT". The kind cannot change."""
    kind, _, value_format = override.partition("-")
    encoder_class = NumberEncoder if isinstance(encoder, CodeEncoder) else type(encoder)
    expected_kind = encoder_class.kind
    if kind != expected_kind or value_format not in encoder_class.value_formats:
        choices = " or ".join(f"{expected_kind}-{name}" for name in encoder_class.value_formats)
        raise InputError(
            Argument("columns", {encoder.name: override}),
            f": {encoder.name!r} is a {expected_kind}, which takes {choices or 'no value format'}",
            parameter="columns",
            value=override,
        )
    return replace(encoder, value_format=value_format)  # type: ignore[call-arg]
