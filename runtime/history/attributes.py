"""Attribute tables, which have one row for each id, and the joins that lead to them."""

from array import array
from collections.abc import Collection, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from .fields import Column, Field, IdColumn, expand_values

_UNKNOWN_VALUES = {"time": np.nan, "missing": 1.0}  # by kind, for an unknown id; otherwise 0
_UNREACHABLE_ID = " "  # equal to no parsed id, because `parse_id` strips spaces


def pack_ids(ids: list[str]) -> np.ndarray:
    """Return `ids` as a uint8 tensor of UTF-8, with a NUL after each."""
    return np.frombuffer("\0".join([*ids, ""]).encode(errors="surrogatepass"), np.uint8)


def unpack_ids(tensor: np.ndarray) -> list[str]:
    """Invert `pack_ids`."""
    return tensor.tobytes().decode(errors="surrogatepass").split("\0")[:-1]


class AttributeTable:
    """The parsed fields of each id, in columns whose index 0 stands for every unknown id."""

    def __init__(self, key_column: str, fields: Collection[Field]) -> None:
        self._key = Field(key_column, "id")
        self._index_by_id: dict[str, int] = {}
        self._columns: dict[Field, Any] = {
            field: [""] if field.kind == "id" else array("d", [_UNKNOWN_VALUES.get(field.kind, 0)])
            for field in sorted(fields)
        }

    def copy(self) -> "AttributeTable":
        """Return a table with the same rows, which `add_rows` changes independently."""
        table = AttributeTable(self._key.column, ())
        table._index_by_id = self._index_by_id.copy()
        table._columns = {field: stored[:] for field, stored in self._columns.items()}
        return table

    def contains_ids(self, ids: list[str]) -> list[bool]:
        """Return whether the table has a row for each of `ids`."""
        return list(map(self._index_by_id.__contains__, ids))

    def look_up(self, field: Field, ids: list[str]) -> Column:
        """Return the value of `field` for each of `ids`."""
        indices = map(self._index_by_id.get, ids, repeat(0))
        return list(map(self._columns[field].__getitem__, indices))

    def add_rows(self, columns: Mapping[Field, Column]) -> None:
        """Insert or replace parsed rows. No lookup finds a row whose id is missing."""
        keys = [key or _UNREACHABLE_ID for key in _list_ids(columns[self._key])]
        index_by_id = self._index_by_id
        indices = [index_by_id.setdefault(key, len(index_by_id) + 1) for key in keys]
        for field, stored in self._columns.items():
            stored.extend(repeat(stored[0], len(index_by_id) + 1 - len(stored)))
            if field.kind == "id":
                for index, value in zip(indices, _list_ids(columns[field]), strict=True):
                    stored[index] = value
            else:
                np.frombuffer(stored)[indices] = columns[field]

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Return one tensor for each field, named by its index."""
        return {
            str(index): pack_ids(stored[1:]) if field.kind == "id" else np.array(stored[1:])
            for index, (field, stored) in enumerate(self._columns.items())
        }

    def load_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Add the rows that `to_tensors` returned."""
        columns = {field: tensors[str(index)] for index, field in enumerate(self._columns)}
        self.add_rows(
            {
                field: IdColumn(unpack_ids(tensor)) if field.kind == "id" else tensor
                for field, tensor in columns.items()
            }
        )


def _list_ids(column: IdColumn) -> list[str]:
    return column.ids if column.codes is None else [column.ids[i] for i in column.codes.tolist()]


def resolve_field(
    field: Field, columns: Mapping[Field, Column], tables: Mapping[str, AttributeTable]
) -> Column:
    """Return the values of `field` for rows with the parsed `columns`, following its joins."""
    if not field.joins:
        return columns[field]
    key_column, table_name = field.joins[0]
    # A plain tuple equals its `Field`, and is faster to create.
    keys = columns[key_column, "id", "", ()]  # type: ignore[index]
    ids = keys.ids
    for key_column, next_table_name in field.joins[1:]:
        ids = tables[table_name].look_up(Field(key_column, "id"), ids)
        table_name = next_table_name
    cells = tables[table_name].look_up(Field(field.column, field.kind, field.term), ids)
    return IdColumn(cells, keys.codes) if field.kind == "id" else expand_values(cells, keys.codes)
