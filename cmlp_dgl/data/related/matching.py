"""`ColumnMatcher`: the evidence, from names and values, that two columns hold the same ids."""

import re
from collections.abc import Collection, Mapping
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.tables.arrow_columns import has_unique_rows
from cmlp_dgl.data.tables.spec import NODE_TABLE_NAME

from . import names
from .profiles import KeyColumn, TableProfile

# The fraction of one column's ids that the other must have. The first applies if their names agree,
# since either table may cover few of the other's ids, and the second if they do not.
_MIN_OVERLAP = 0.05
_MIN_CONTAINMENT = 0.8
_MIN_DISTINCT_COUNT = 20  # fewer values are levels of a category, unless other evidence says not
_MIN_UNNAMED_DISTINCT_COUNT = 100
_MAX_SPARSE_DENSITY = 0.1  # integer ids are sparse if they fill less than this of their range


class Evidence(IntEnum):
    """How strongly a column is known to refer to a primary key."""

    NONE = 0
    VALUES = 1
    SIMILAR_NAME = 2
    SAME_NAME = 3


class ColumnMatcher:
    """Compares the key columns of `tables`. The node table's `link_names` are known to be ids."""

    def __init__(self, tables: Mapping[str, TableProfile], link_names: Collection[str]) -> None:
        self._tables = tables
        self._link_names = link_names
        samples = [c.sample for table in tables.values() for c in table.key_columns.values()]
        self._sampled_ids = pa.array(frozenset().union(*samples), pa.string())
        self._matched_ids: dict[KeyColumn, set[str]] = {}

    def compute_containment(self, column: KeyColumn, other: KeyColumn) -> float:
        """Estimate the fraction of the ids of `column` that are in `other`."""
        if other not in self._matched_ids:  # one pass looks up the samples of all columns
            matched_ids = other.ids.filter(pc.is_in(other.ids, self._sampled_ids))
            self._matched_ids[other] = set(matched_ids.to_pylist())
        return len(column.sample & self._matched_ids[other]) / max(len(column.sample), 1)

    def has_overlap(
        self, column: KeyColumn, other: KeyColumn, minimum: float = _MIN_OVERLAP
    ) -> bool:
        """Return whether a fraction `minimum` of either column's ids are in the other."""
        pairs = ((column, other), (other, column))
        return any(self.compute_containment(*pair) >= minimum for pair in pairs)

    def compute_evidence(self, column: KeyColumn, key: KeyColumn) -> Evidence:
        """Return the evidence that `column` refers to `key`, another table's unique column."""
        table = self._tables[column.table_name]
        stem = names.get_stem(column.name)
        key_stem = names.get_stem(key.name)
        key_stems = [key_stem] if key_stem else []
        if not (key_stem and names.has_id_word(key.name)):
            key_stems.append(self._tables[key.table_name].stem)
        # An integer column such as orders or rating is a quantity, whatever tables there are.
        is_id = column.sampled_integers is None or names.may_name_ids(column.name)
        if has_same_name(column, key) or (is_id and stem and _is_any_stem(stem, key_stems)):
            return Evidence.SAME_NAME if self.has_overlap(column, key) else Evidence.NONE
        is_table_id = table.is_table_id(column) and column.is_unique
        if is_table_id and NODE_TABLE_NAME not in (table.name, key.table_name):
            return Evidence.NONE
        if is_id and not is_table_id and any(names.has_suffix(stem, s) for s in key_stems):
            return Evidence.SIMILAR_NAME if self.has_overlap(column, key) else Evidence.NONE
        if self._has_same_values(column, key):
            return Evidence.VALUES
        has_compatible_name = (
            names.is_role(stem)
            or any(names.has_suffix(stem, s) or names.is_abbreviation(stem, s) for s in key_stems)
            or (not stem and self._is_repeated_id(column))
        )
        if has_compatible_name and not is_table_id and not names.is_plural(column.name):
            return Evidence.VALUES if self.has_key_range(column, key) else Evidence.NONE
        return Evidence.NONE

    def has_key_range(self, column: KeyColumn, key: KeyColumn, minimum: float = 0.98) -> bool:
        """Return whether the integers of `column` are in `key`, and reach its largest ones."""
        if column.sampled_integers is None or key.sampled_integers is None:
            return False
        rank = np.mean(key.sampled_integers <= column.sampled_integers[-1])
        return bool(rank >= 0.9) and self.compute_containment(column, key) >= minimum

    def is_shared_key(self, column: KeyColumn, other: KeyColumn) -> bool:
        """Return whether two columns, neither of them a primary key, hold the same entities."""
        pair = (column, other)
        if not any(map(self._is_id_like, pair)):
            return False
        if has_same_name(column, other) or any(
            names.has_id_word(short.name)
            and names.may_name_ids(long.name)
            and names.has_suffix(names.get_stem(long.name), names.get_stem(short.name))
            for short, long in (pair, pair[::-1])
        ):
            return self.has_overlap(column, other)
        has_many_ids = min(len(column.sample), len(other.sample)) >= _MIN_DISTINCT_COUNT
        return has_many_ids and (
            self._has_same_values(column, other) or self._has_same_values(other, column)
        )

    def may_be_shared_key(self, column: KeyColumn, other: KeyColumn, *, is_first: bool) -> bool:
        """Return whether `column`, of a table without another key, matches a node's `other`.

        `is_first` is whether it is its table's first key column.
        """
        pair = (column, other)
        stems = [names.get_stem(c.name) for c in pair]
        is_text = column.sampled_integers is None
        if any(map(names.is_property, stems)) and not (is_text and self._is_panel_key(column)):
            return False
        if has_same_name(column, other):
            has_many_ids = len(column.sample) >= _MIN_UNNAMED_DISTINCT_COUNT
            is_id = is_text or is_first or has_many_ids or names.may_name_ids(column.name)
            return is_id and self.has_overlap(column, other)
        return any(
            self._has_same_values(first, second)
            or (
                names.is_role(names.get_stem(first.name))
                and names.may_name_ids(second.name)
                and self.has_key_range(first, second, _MIN_CONTAINMENT)
            )
            for first, second in (pair, pair[::-1])
        )

    def _is_panel_key(self, column: KeyColumn) -> bool:
        """Return whether each date's rows have distinct ids, like a day's exchange rates."""
        table = self._tables[column.table_name]
        for name in table.date_names:
            rows = pa.table({"id": column.cells, "date": table.columns[name]})
            has_shared_dates = len(pc.unique(rows["date"])) <= len(rows) / 2
            if has_shared_dates and has_unique_rows(rows):
                return True
        return False

    def _is_id_like(self, column: KeyColumn) -> bool:
        if column.table_name == NODE_TABLE_NAME and column.name in self._link_names:
            return True
        stem = names.get_stem(column.name)
        if names.is_property(stem):
            return False
        if names.has_id_word(column.name):
            return True
        if names.may_name_ids(column.name):
            return len(column.sample) >= _MIN_DISTINCT_COUNT
        return bool(
            column.sampled_integers is None
            and len(column.sample) >= _MIN_UNNAMED_DISTINCT_COUNT
            and np.mean([bool(re.fullmatch(r"\S*[\d@_]\S*", text)) for text in column.sample]) > 0.5
        )

    def _is_repeated_id(self, column: KeyColumn) -> bool:
        """Return whether a column such as "id" repeats too often to identify its own rows."""
        return names.has_id_word(column.name) and column.distinct_count < 0.9 * len(column.cells)

    def _has_same_values(self, column: KeyColumn, other: KeyColumn) -> bool:
        """Return whether most ids of `column` are in `other`, and could not be by chance."""
        integers = column.sampled_integers
        if (integers is None) != (other.sampled_integers is None):
            return False
        if integers is None:
            is_distinctive = len(column.sample) > 1 and max(map(len, column.sample)) > 1
        else:
            is_distinctive = len(integers) >= _MIN_DISTINCT_COUNT and _is_sparse(other, integers)
        if not is_distinctive:
            return False
        if other.table_name == NODE_TABLE_NAME and len(other.sample) >= _MIN_DISTINCT_COUNT:
            return self.has_overlap(column, other, _MIN_CONTAINMENT)  # few entities may be labeled
        return self.compute_containment(column, other) >= _MIN_CONTAINMENT


def _is_any_stem(stem: names.Stem, other_stems: list[names.Stem]) -> bool:
    return "".join(stem) in map("".join, other_stems)


def has_same_name(column: KeyColumn, other: KeyColumn) -> bool:
    """Return whether both are named for one type of entity, as userId and USER_ID are."""
    stem = names.get_stem(column.name)
    return (
        bool(stem)
        and _is_any_stem(stem, [names.get_stem(other.name)])
        and re.findall(r"\d+", column.name) == re.findall(r"\d+", other.name)
        and names.is_plural(column.name) == names.is_plural(other.name)
    )


def _is_sparse(column: KeyColumn, integers: np.ndarray) -> bool:
    """Return whether few numbers in the interquartile range of `integers` are ids of `column`."""
    assert column.sampled_integers is not None
    low, high = np.quantile(integers, [0.25, 0.75])
    fraction = np.mean((low <= column.sampled_integers) & (column.sampled_integers <= high))
    return bool(0 < fraction * column.distinct_count < _MAX_SPARSE_DENSITY * (high - low))
