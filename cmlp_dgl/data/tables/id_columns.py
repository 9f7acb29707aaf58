"""Detect and validate a node table's id column, and match other tables' ids against it."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runtime import InputError
from runtime.encoders import values
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument

from . import arrow_columns
from .arrow_columns import ArrowColumn
from .kind_inference import is_id_name

# Conventional names, by precedence. The last three come from Gremlin, Neo4j and neo4j-admin.
_ID_NAME_PATTERNS = [r"id", r"node[ _]?id", r"node", r"~id", r"_id", r".*:id(\(.*\))?(\{.*\})?"]
# The names that pandas, R, Polars and Spark give a row index, including the empty name.
_ROW_INDEX_NAME_PATTERN = re.compile(
    r"column 1|unnamed: \d+(\.\d+)?|__index_level_\d+__|index|level_\d|row_nr|_c0|\.\.\.1|x(\.\d)?|"
)
_FORMATTED_ID_PATTERN = rf"^(-?\d+([.,]0+|(\.\d+)?[eE]\+\d+)|{values.GROUPED_INTEGER_PATTERN})$"
_ROUNDED_ID_PATTERN = r"^\d[.,]\d{1,5}E\+[1-9]\d$"  # as a spreadsheet saves a long integer
_PROBED_ID_COUNT = 1000  # cells at each end of a column, which are matched against it


def is_pandas_index(name: str) -> bool:
    """Return whether `name` is pandas's Parquet column for an unnamed index other than a range."""
    return name.startswith("__index_level_")


def is_row_index(name: str, column: ArrowColumn) -> bool:
    """Return whether `column` holds nonnegative integers under the `name` of a row index.

    R's "X" must also be consecutive, unlike a coordinate, and "index" must be unique.
    """
    key = normalize_header(name)
    if not _ROW_INDEX_NAME_PATTERN.fullmatch(key):
        return False
    texts = arrow_columns.to_text(column)
    if is_pandas_index(key):  # it may be missing from some parts of a table
        texts = texts.filter(pc.not_equal(texts, ""))
    if not pc.all(pc.match_substring_regex(texts, r"^\d{1,18}$")).as_py():
        return False
    if key.startswith("x"):
        return bool((np.diff(texts.cast(pa.int64()).to_numpy()) == 1).all())
    # Under the other names, duplicates are allowed: concatenated frames repeat their index.
    return len(pc.unique(texts)) == len(texts) or key != "index"


def _can_be_id_column(column: ArrowColumn) -> bool:
    """Return whether the cells are unique, and none is empty or a fractional number."""
    texts = normalize_integer_ids(arrow_columns.to_text(column))
    has_invalid_cell = pc.any(pc.match_substring_regex(texts, r"^(-?\d*[.,]\d+)?$")).as_py()
    return not has_invalid_cell and len(pc.unique(texts)) == len(texts)


def detect_id_column(
    columns: Mapping[str, ArrowColumn], row_index_names: list[str], *, is_required: bool
) -> str | None:
    """Return the name of the id column, or None.

    Args:
        columns: The node table's columns that have no other role.
        row_index_names: Those of them that are a row index, which is selected only as a fallback.
        is_required: Whether edges refer to the ids, so that weaker evidence is accepted.
    """
    for pattern in _ID_NAME_PATTERNS:
        for name in columns:
            if re.fullmatch(pattern, normalize_header(name)):
                return name
    data_names = [name for name in columns if name not in row_index_names]
    first_names = data_names[:1]
    for name in first_names:
        if is_id_name(name) and (is_required or _can_be_id_column(columns[name])):
            return name
    if not is_required:
        return None
    id_like_names = [
        name for name in data_names if is_id_name(name) and _can_be_id_column(columns[name])
    ]
    if row_index_names and len(id_like_names) == 1:
        return id_like_names[0]
    valid_first_names = [name for name in first_names if _can_be_id_column(columns[name])]
    return next(iter(valid_first_names + id_like_names + row_index_names + first_names), None)


def normalize_integer_ids(ids: ArrowColumn) -> ArrowColumn:
    """Rewrite text `ids` such as "2700.0", "2.7e+03" and "2,700" as "2700".

    Integer ids become floats next to a missing value, or in a round trip through NumPy or R. A
    spreadsheet saves them with the thousands separators that it displays.
    """
    if not pc.any(pc.match_substring_regex(ids, _FORMATTED_ID_PATTERN)).as_py():
        return ids
    distinct_ids = pc.unique(ids)
    normalized_ids = pa.array(map(values.normalize_id, distinct_ids.to_pylist()), pa.string())
    return normalized_ids.take(pc.index_in(ids, distinct_ids))


def mark_missing_ids(ids: ArrowColumn) -> ArrowColumn:
    """Return a boolean array that is true where text `ids` have a marker such as "" or "null"."""
    return pc.is_in(pc.utf8_lower(ids), pa.array(values.MISSING_MARKERS, pa.string()))


def find_id_indices(query_ids: ArrowColumn, reference_ids: pa.Array) -> np.ndarray:
    """Return the index in `reference_ids` of each of `query_ids`, or -1. Both are text.

    An id without an exact match is looked up again after `normalize_integer_ids`.
    """
    indices = pc.index_in(query_ids, reference_ids)
    if indices.null_count:
        indices = pc.coalesce(indices, pc.index_in(normalize_integer_ids(query_ids), reference_ids))
    return indices.fill_null(-1).to_numpy()


def find_id_format_mismatch(
    unmatched_ids: pa.Array, reference_ids: pa.Array, *, digits_only: bool = False
) -> tuple[str, str] | None:
    """Detect that most `unmatched_ids` are `reference_ids` in another format.

    Args:
        unmatched_ids: Text ids that have no exact match.
        reference_ids: The text ids that they were looked up in.
        digits_only: Whether to compare only the digits of an id that has some. Letter case,
            leading zeros and thousands points are always ignored.

    Returns:
        An example pair (unmatched id, reference id), truncated for a message; or None if at least
        half of `unmatched_ids` still have no match.
    """

    def normalize_ids(ids: pa.Array) -> pa.Array:
        if digits_only:
            digits = pc.replace_substring_regex(ids, r"\D", "")
            ids = pc.if_else(pc.equal(digits, ""), ids, digits)
        ids = pc.replace_substring_regex(ids, r"\.(\d{3})\b", r"\1")
        return pc.utf8_ltrim(pc.utf8_lower(ids), "0")

    matches = pc.index_in(normalize_ids(unmatched_ids), normalize_ids(reference_ids))
    if 2 * matches.null_count >= len(matches):
        return None
    index = pc.index(matches.is_valid(), True).as_py()
    return unmatched_ids[index].as_py()[:60], reference_ids[matches[index].as_py()].as_py()[:60]


def check_id_precision(table_name: str, column_name: str, column: ArrowColumn) -> None:
    """Raise `InputError` if a `column` of ids has floats or text that have lost digits."""
    if arrow_columns.is_text(column):
        for ids in (column[:_PROBED_ID_COUNT], column[-_PROBED_ID_COUNT:]):
            if rounded_ids := ids.filter(pc.match_substring_regex(ids, _ROUNDED_ID_PATTERN)):
                rounded_id = rounded_ids[0].as_py()
                raise InputError(
                    f"{table_name}, column {column_name!r}: the id {rounded_id!r} has lost its "
                    "last digits, as in a spreadsheet. Export this column as text",
                    value=rounded_id,
                )
    elif pa.types.is_floating(column.type):
        max_magnitude = pc.max(pc.abs(column.cast(pa.float64()))).as_py()
        significand_bits = np.finfo(f"f{column.type.byte_width}").nmant + 1
        if (max_magnitude or 0) >= 2**significand_bits:
            raise InputError(
                f"{table_name}, column {column_name!r} holds ids as floats, and one as large as "
                f"{max_magnitude:g} has lost its last digits. Read them as text or as nullable "
                "integers",
                value=max_magnitude,
            )


def join_id_columns(columns: Sequence[pa.Array]) -> pa.Array:
    """Return one text id for each row of several id `columns`."""
    texts = [normalize_integer_ids(arrow_columns.to_text(column)) for column in columns]
    return pc.binary_join_element_wise(*texts, values.ID_SEPARATOR)


def to_output_ids(column: ArrowColumn) -> pa.Array:
    """Return an id `column` as the text on which an output joins to the user's table.

    It is unchanged, except that a column of integers such as "7.0" loses the decimals.
    """
    texts = arrow_columns.combine_chunks(arrow_columns.to_text(column))
    if pc.any(pc.match_substring_regex(texts, f"^{values.GROUPED_INTEGER_PATTERN}$")).as_py():
        return texts
    ids = normalize_integer_ids(texts)
    is_integer_column = pc.all(pc.match_substring_regex(ids, r"^-?\d+$")).as_py()
    return ids if is_integer_column and len(pc.unique(ids)) == len(pc.unique(texts)) else texts


def rename_id_columns[T](columns: Mapping[str, T], output_names: Collection[str]) -> dict[str, T]:
    """Return id `columns` for a table that also has `output_names`, renaming any that conflict."""

    def get_output_name(name: str) -> str:
        if name not in output_names:
            return name
        return "id" if len(columns) == 1 else f"id_{name}"

    return {get_output_name(name): column for name, column in columns.items()}


def drop_copied_rows(
    columns: Mapping[str, pa.ChunkedArray], ids: pa.Array
) -> tuple[dict[str, pa.ChunkedArray], int]:
    """Return `columns` without the rows that repeat one of `ids`, and the number of those rows.

    Nothing is dropped if any such row differs from the first with its id. Null ids never repeat.
    """
    first_rows = pc.index_in(ids, ids).to_numpy()
    is_repeat = first_rows != np.arange(len(ids))
    is_repeat &= ids.is_valid().to_numpy(zero_copy_only=False)
    if not is_repeat.any() or not all(
        column.filter(is_repeat).equals(column.take(first_rows[is_repeat]))
        for column in columns.values()
    ):
        return dict(columns), 0
    kept_columns = {name: column.filter(~is_repeat) for name, column in columns.items()}
    return kept_columns, int(is_repeat.sum())


def _parse_id_cells(table_name: str, column_name: str, column: ArrowColumn) -> pa.Array:
    check_id_precision(table_name, column_name, column)
    ids = arrow_columns.combine_chunks(arrow_columns.to_text(column))
    if (empty_row := pc.index(ids, "").as_py()) >= 0:
        raise InputError(
            f"{table_name}, data row {empty_row + 1}: the id in column {column_name!r} is empty",
            row=empty_row,
        )
    return ids


def parse_node_ids(table_name: str, columns: Mapping[str, ArrowColumn]) -> pa.Array:
    """Return the id `columns` as one text array, joined by `join_id_columns` if there are several.

    A single column is passed through `normalize_integer_ids`, unless that merges two ids.

    Raises:
        InputError: An id is empty, duplicated, or a float that has lost digits.
    """
    id_cells = [_parse_id_cells(table_name, name, column) for name, column in columns.items()]
    ids = id_cells[0] if len(id_cells) == 1 else join_id_columns(id_cells)
    column_name = ",".join(columns)
    normalized_ids = normalize_integer_ids(ids)
    if len(pc.unique(normalized_ids)) == len(ids):
        return normalized_ids
    first_rows = pc.index_in(ids, ids).to_numpy()
    duplicate_rows = np.flatnonzero(first_rows != np.arange(len(ids)))
    if len(duplicate_rows):
        row = int(duplicate_rows[0])
        duplicate_id = ids[row].as_py().replace(values.ID_SEPARATOR, ",")
        raise InputError(
            f"{table_name}: {len(duplicate_rows):,} duplicate ids in column {column_name!r}, first "
            f"{duplicate_id[:60]!r} in data rows {first_rows[row] + 1} and {row + 1}. Keep one row "
            "for each node, or name the id column with ",
            Argument("id"),
            ". It takes several columns if only their combination is unique",
            parameter="id",
            value=duplicate_id,
            row=row,
        )
    return ids
