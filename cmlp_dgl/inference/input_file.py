"""`InputFile`: the input of `predict`, `evaluate` or `update`, and how to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cmlp_dgl.data.tables.cell_errors import get_advice_segments
from runtime import InputError
from runtime.errors import RowError


@dataclass(frozen=True, kw_only=True)
class InputFile:
    """A file of rows to predict, with the user's options for reading it.

    Attributes:
        path: A table, or an .npy or .npz file. For `evaluate`, also a dataset's name or path.
        id_column: One name, or several joined by commas. Defaults to the id columns of training, or
            else to a column named "id".
        label_column: The column to read as labels, if any.
        is_label_required: Whether a table without `label_column` is an error.
        label_settings: Replace the settings of training that say which labels are missing.
        has_features: If False, the feature columns are not read.
        chunk_row_count: The maximum size of a table's chunks. By default, what encodes fastest.
        edges: Edge files that link the rows to ids that the model stores.
        tables: Later rows of the related tables of training, by name.
        is_frozen: Whether the rows and labels of `path` are hidden from its later rows.
        warns_about_old_rows: Whether to log that rows are older than the model's history.
        source: The source column of `edges`. By default it is detected.
        target: The target column of `edges`.
        edge_time: The time column of `edges`, or "none". By default that of training.
        encoding: Text encoding of `path`.
        edge_encoding: Text encoding of `edges`.
        format_overrides: "KIND-FORMAT" by column name, such as {"day": "date-dmy"}. A related
            table's column is TABLE.COLUMN.
    """

    path: Path
    id_column: str | None = None
    label_column: str | None = None
    is_label_required: bool = True
    label_settings: Mapping[str, Any] = field(default_factory=dict)
    has_features: bool = True
    chunk_row_count: int | None = None
    edges: Sequence[Path] = ()
    tables: Mapping[str, Path] = field(default_factory=dict)
    is_frozen: bool = False
    warns_about_old_rows: bool = True
    source: str | None = None
    target: str | None = None
    edge_time: str | None = None
    encoding: str | None = None
    edge_encoding: str | None = None
    format_overrides: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_array_file(self) -> bool:
        return self.path.suffix.lower() in (".npy", ".npz")


def locate_row_error(error: RowError, input_file: InputFile, row_offset: int) -> InputError:
    """Return `error` with the file's name and row number: from 0 in arrays, from 1 in tables."""
    row_index = row_offset + error.row
    location = f"row {row_index}" if input_file.is_array_file else f"data row {row_index + 1}"
    advice = get_advice_segments(error)
    return InputError(
        f"{input_file.path}, {location}: {error.reason}",
        *([". ", *advice] if advice else []),
        value=error.value,
        row=row_index,
    )
