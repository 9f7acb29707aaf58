"""Open a pandas, Polars or Arrow data frame as a `TableStream`."""

from typing import Any

import pyarrow as pa

from runtime import InputError
from runtime.encoders import columnar

from . import arrow_columns
from .table import TableStream


def _reset_index(frame: Any) -> Any:
    """Return a pandas `frame` with its named or text index levels as its first columns."""
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        is_text = frame.index.nlevels == 1 and index.dtype.kind == "O"
        if index.name not in frame.columns and (index.name or is_text):
            frame = frame.copy(deep=False)
            frame.insert(0, index.name or "", index, allow_duplicates=True)
    return frame


def open_frame(frame: Any, table_name: str) -> TableStream:
    """Return the rows of `frame` as a stream that messages call `table_name`.

    Raises:
        InputError: `frame` is not a pandas or Polars frame, and has no Arrow stream interface.
    """
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):  # pandas
        frame = _reset_index(frame)
        all_series = [frame.iloc[:, index] for index in range(frame.shape[1])]
    elif hasattr(frame, "collect_schema") and hasattr(frame, "lazy"):  # Polars
        frame = frame.lazy().collect()
        all_series = frame.get_columns()
    elif hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
        batches = (
            list(map(arrow_columns.decode_column, batch.columns)) for batch in table.to_batches()
        )
        column_types = list(map(arrow_columns.get_decoded_type, table.schema.types))
        return TableStream(
            table_name, table.column_names, batches, is_typed=True, column_types=column_types
        )
    else:
        raise InputError(
            f"{table_name} must be a path or a data frame, got {type(frame).__name__}", value=frame
        )
    columns = [arrow_columns.to_array(columnar.convert_series(series)) for series in all_series]
    return TableStream(
        table_name,
        list(map(str, frame.columns)),
        iter([columns]),
        is_typed=True,
        column_types=[column.type for column in columns],
    )
