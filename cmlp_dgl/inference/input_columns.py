"""Open an input table, and find the columns that a model reads from it."""

import logging
from typing import NamedTuple

import pyarrow as pa

from cmlp_dgl.data.tables.arrow_columns import ColumnBatch
from cmlp_dgl.data.tables.column_lookup import resolve_column_names, split_column_names
from cmlp_dgl.data.tables.reading import TableStream, TextOptions, open_table
from cmlp_dgl.data.tables.table import select_column_indices
from cmlp_dgl.support.name_lists import parse_name_list
from runtime import Predictor
from runtime.encoders.headers import match_headers, normalize_header
from runtime.encoders.preprocessor import Preprocessor, TimeSpec
from runtime.errors import Argument
from runtime.history.spec import ROW_TABLE

from .input_file import InputFile

log = logging.getLogger(__name__)


class InputColumns(NamedTuple):
    """The index in a table's batches of each column that has a role. None marks an absent one."""

    feature_indices: list[int | None]  # one for each of `Preprocessor.column_names`
    link_indices: list[int]
    id_index_by_name: dict[str, int]
    label_index: int | None
    time_index: int | None

    def select_features(self, batch: ColumnBatch) -> ColumnBatch:
        """Return the feature columns of `batch`, with nulls in place of an absent one."""
        return [
            pa.nulls(len(batch[0]), pa.string()) if index is None else batch[index]
            for index in self.feature_indices
        ]


def open_input_table(
    predictor: Predictor,
    input_file: InputFile,
    link_column_names: list[str],
    time_spec: TimeSpec | None,
) -> tuple[TableStream, InputColumns]:
    """Open the table `input_file` for a model that was trained on tables, and locate its columns.

    Args:
        predictor: The model.
        input_file: The table, and the user's id and label columns.
        link_column_names: The columns of link ids, which are required.
        time_spec: Names the time column, if that is to be read. The table may lack it.

    Raises:
        InputError: The table is unreadable, or lacks a required column.
    """
    preprocessor = predictor.preparation
    assert preprocessor is not None
    time_name = time_spec.column if time_spec else None
    table = _open_columns(predictor, input_file, link_column_names, time_name)
    index_by_name = {name: index for index, name in enumerate(table.column_names)}
    feature_names = match_headers(
        preprocessor.column_names, table.column_names, _get_optional_names(preprocessor, input_file)
    )
    link_names = resolve_column_names(table.name, link_column_names, table.column_names)
    id_names = _find_id_columns(preprocessor, input_file, table)
    return table, InputColumns(
        feature_indices=[None if name is None else index_by_name[name] for name in feature_names],
        link_indices=[index_by_name[name] for name in link_names],
        id_index_by_name={name: index_by_name[name] for name in id_names},
        label_index=_find_column_index(table, input_file.label_column),
        time_index=_find_column_index(table, time_name),
    )


def _find_column_index(table: TableStream, name: str | None) -> int | None:
    indices = select_column_indices(table.column_names, [normalize_header(name)]) if name else []
    return indices[0] if indices else None


def _open_columns(
    predictor: Predictor, input_file: InputFile, link_column_names: list[str], time_name: str | None
) -> TableStream:
    """Open the columns that the model may read. Raise `InputError` if a required one is absent."""
    preprocessor = predictor.preparation
    assert preprocessor is not None
    history = predictor.state.history
    optional_names = _get_optional_names(preprocessor, input_file)
    feature_names = [name for name in preprocessor.column_names if name not in optional_names]
    label_names = [input_file.label_column] if input_file.label_column else []
    required_names = [*feature_names, *link_column_names]
    required_names += history.query_columns if history else []
    required_names += label_names if input_file.is_label_required else []
    requested_id = input_file.id_column or "id"
    id_candidates = [*preprocessor.id_columns, requested_id, *parse_name_list(requested_id)]
    time_names = [time_name] if time_name else []
    other_names = [*id_candidates, *time_names, *label_names, *link_column_names]
    if history:
        other_names += history.list_columns(ROW_TABLE) + history.list_identity_columns(ROW_TABLE)
        other_names.append(str(preprocessor.label_column))
    table = open_table(
        input_file.path,
        text_options=TextOptions(encoding=input_file.encoding),
        header_names=feature_names or required_names,
        columns=[*required_names, *optional_names, *other_names],
        dictionary_columns=[] if history else _list_category_columns(preprocessor, other_names),
    )
    # Checked against the source's columns, so that the error also lists those that are not read.
    resolve_column_names(table.name, required_names, table.source_column_names)
    return table


def _get_optional_names(preprocessor: Preprocessor, input_file: InputFile) -> list[str]:
    """Return the feature columns that `input_file` may lack."""
    return preprocessor.optional_columns if input_file.has_features else preprocessor.column_names


def _list_category_columns(preprocessor: Preprocessor, excluded_names: list[str]) -> list[str]:
    """Return the columns that only a category encoder reads, apart from `excluded_names`."""
    excluded_keys = set(map(normalize_header, excluded_names))
    return [
        name
        for name, kind in preprocessor.kind_by_column.items()
        if kind == "category" and normalize_header(name) not in excluded_keys
    ]


def _find_id_columns(
    preprocessor: Preprocessor, input_file: InputFile, table: TableStream
) -> list[str]:
    """Return the names in `table` of the requested id columns or of default ones, if any."""
    if names := split_column_names(input_file.id_column, table.column_names):
        resolve_column_names(table.name, names, table.source_column_names)
        return resolve_column_names(table.name, names, table.column_names)
    headers = set(map(normalize_header, table.column_names))
    for names in (preprocessor.id_columns, ["id"]):
        if names and headers.issuperset(map(normalize_header, names)):
            return resolve_column_names(table.name, names, table.column_names)
    log.info(
        "%s has no id column, so rows are numbered from 0; %s selects one",
        table.name,
        Argument("id"),
    )
    return []
