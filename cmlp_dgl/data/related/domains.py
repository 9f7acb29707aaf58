"""Group the columns that hold the same ids into domains, and select each table's primary key."""

from collections.abc import Collection, Iterator, Mapping
from itertools import combinations, product

import pyarrow.compute as pc

from cmlp_dgl.data.tables import id_columns
from cmlp_dgl.data.tables.spec import NODE_TABLE_NAME, Tables, join_choices, split_qualified_name
from runtime import InputError
from runtime.errors import Argument

from . import names
from .matching import ColumnMatcher, Evidence, has_same_name
from .profiles import KeyColumn, TableProfile, convert_to_ids, resolve_table_settings

_MAX_SUGGESTION_COUNT = 4
_MAX_DUPLICATE_FRACTION = 0.05  # with more, a table has several rows for an id by design


class Domains:
    """A partition of the key columns of `tables`. Creating it sets each table's `primary_key`.

    Args:
        tables: The node table and the related tables.
        spec: The user's `join` and `table_key`.
        link_names: The node table's link columns.

    Attributes:
        row_day_columns: Both sides of each join that the user set on a date of the node table.

    Raises:
        InputError: A join is ambiguous, or one of the user's settings is invalid.
    """

    def __init__(
        self, tables: Mapping[str, TableProfile], spec: Tables, link_names: Collection[str]
    ) -> None:
        self._tables = tables
        joins = list(self._parse_joins(spec))
        self._requested_keys = {
            name: None if key == "none" else self._parse_key(tables[name], key)
            for name, key in resolve_table_settings(spec.table_key, tables, "table_key").items()
        }
        self.matcher = ColumnMatcher(tables, link_names)
        self._confirmed_columns = {column for pair in joins if pair[1] for column in pair}
        self.row_day_columns = {
            column
            for pair in joins
            if any(side and side.is_day and side.table_name == NODE_TABLE_NAME for side in pair)
            for column in pair
        }
        self._excluded_columns = {column for column, other in joins if other is None}
        self._domain_by_column = {
            column: {column} for table in tables.values() for column in table.key_columns.values()
        }
        for table in tables.values():
            if table.name != NODE_TABLE_NAME:
                table.primary_key = self._select_primary_key(table)
                if table.primary_key and table.primary_key.is_day:  # as in a calendar
                    table.date_names.remove(table.primary_key.name)
        self._primary_keys = [
            table.primary_key
            for table in tables.values()
            if table.primary_key and table.primary_key not in self._excluded_columns
        ]
        for column, other in joins:
            if other:
                self._add_requested_join(column, other)
        # The user's join to a primary key replaces a column's inferred joins. Any other adds one.
        corrected_columns = {column for column, other in joins if other in self._primary_keys}
        self._infer_domains([c for c in self._list_columns() if c not in corrected_columns])

    def are_joined(self, column: KeyColumn, other: KeyColumn) -> bool:
        """Return whether two columns are in one domain, and have ids in common."""
        return other in self._domain_by_column[column] and self.matcher.has_overlap(column, other)

    def get_domain(self, column: KeyColumn) -> frozenset[KeyColumn]:
        """Return the columns that hold the same ids as `column`, including itself."""
        return frozenset(self._domain_by_column[column])

    def is_property(self, column: KeyColumn) -> bool:
        """Return whether `column` holds a property such as a status, which keys no events."""
        is_confirmed = column in self._confirmed_columns
        return not is_confirmed and names.is_property(names.get_stem(column.name))

    def add_fallback_key(self, table: TableProfile, row_columns: Collection[KeyColumn]) -> None:
        """Join a `table` that has no other key to `row_columns`, on weaker evidence.

        Raises:
            InputError: Several columns qualify.
        """
        columns = [
            column
            for column in table.key_columns.values()
            if column is not table.primary_key
            and column not in self._excluded_columns
            and not column.is_day
        ]
        pairs = [
            (column, other)
            for column in columns
            for other in dict.fromkeys(row_columns)
            if other not in self._excluded_columns
            and self.matcher.may_be_shared_key(column, other, is_first=column is columns[0])
        ]
        pairs = (
            [pair for pair in pairs if any(names.may_name_ids(column.name) for column in pair)]
            or [pair for pair in pairs if pair[0] is columns[0]]
            or pairs
        )
        # Roles, such as origin and dest, may all refer to one column. Other columns may not.
        sides = [set(side) for side in zip(*pairs, strict=True)]
        if any(sum(not names.is_role(names.get_stem(c.name)) for c in side) > 1 for side in sides):
            raise InputError(
                f"{table.name}: several columns may be its key. Set ",
                *join_choices([_make_join_argument(*pair) for pair in pairs]),
                parameter="join",
            )
        for pair in pairs:
            self._merge(*pair)
            self._confirmed_columns.update(pair)

    def make_unjoined_error(self, table: TableProfile) -> InputError:
        """Return the error for a `table` without a usable join, with the likeliest causes."""
        message = f"{table.name} does not join the node table, directly or through two other tables"
        suggestions = []
        for column, other in product(table.key_columns.values(), self._list_columns()):
            if other.table_name == table.name or other in self._domain_by_column[column]:
                continue
            if has_same_name(column, other) and not self.matcher.has_overlap(column, other):
                message += f". {_describe_mismatch(column, other)}"
            elif has_same_name(column, other) or self._may_refer(column, other):
                suggestions.append(_make_join_argument(column, other))
            elif self._may_refer(other, column):
                suggestions.append(_make_join_argument(other, column))
        date_pairs = list(product(self._tables[NODE_TABLE_NAME].date_names, table.date_names))
        if date_pairs and not suggestions:
            message += ". Join it by date only if each day's values are known before that day"
            suggestions = [
                Argument("join", {f"{NODE_TABLE_NAME}.{row_name}": f"{table.name}.{name}"})
                for row_name, name in date_pairs
            ]
        generic_join = Argument("join", {f"{table.name}.COLUMN": f"{NODE_TABLE_NAME}.COLUMN"})
        return InputError(
            f"{message}. Remove it, or name the columns that hold the same ids, as in ",
            *join_choices(suggestions[:_MAX_SUGGESTION_COUNT] or [generic_join]),
            parameter="tables",
            value=table.name,
        )

    def _may_refer(self, column: KeyColumn, key: KeyColumn) -> bool:
        """Return whether `column` is worth suggesting as a foreign key to `key`."""
        is_candidate = key in self._primary_keys and names.may_name_ids(column.name)
        return is_candidate and self.matcher.has_key_range(column, key)

    def _list_columns(self) -> list[KeyColumn]:
        return [c for c in self._domain_by_column if c not in self._excluded_columns]

    def _parse_joins(self, spec: Tables) -> Iterator[tuple[KeyColumn, KeyColumn | None]]:
        """Yield each pair of columns in `spec.join`. The second is None for "none"."""
        for name, other_names in spec.join.items():
            for other_name in [other_names] if isinstance(other_names, str) else other_names:
                sides = [self._parse_column(name)]
                sides += [] if other_name == "none" else [self._parse_column(other_name)]
                is_day = sum(column in table.date_names for table, column in sides) == 2
                columns = [table.get_key_column(column, is_day=is_day) for table, column in sides]
                yield columns[0], columns[1] if len(columns) > 1 else None

    def _parse_column(self, qualified_name: str) -> tuple[TableProfile, str]:
        if not (match := split_qualified_name(qualified_name, self._tables)):
            raise InputError(
                Argument("join"),
                f" takes columns as TABLE.COLUMN, where TABLE is one of {', '.join(self._tables)}, "
                f"got {qualified_name!r}",
                parameter="join",
                value=qualified_name,
            )
        table = self._tables[match[0]]
        return table, table.resolve_column(match[1], "join")

    def _parse_key(self, table: TableProfile, requested_name: str) -> KeyColumn:
        key = table.get_key_column(table.resolve_column(requested_name, "table_key"))
        if not key.is_unique:
            raise InputError(
                Argument("table_key", {table.name: requested_name}),
                f" must name a unique column, got {key.distinct_count:,} distinct ids in "
                f"{table.row_count:,} rows",
                parameter="table_key",
                value=requested_name,
            )
        return key

    def _select_primary_key(self, table: TableProfile) -> KeyColumn | None:
        """Return the unique column with the best evidence that other tables refer to it."""
        if table.name in self._requested_keys:
            return self._requested_keys[table.name]
        other_columns = [c for c in self._list_columns() if c.table_name != table.name]
        rank_by_key = {}
        for index, key in enumerate(table.key_columns.values()):
            is_requested = key in self._confirmed_columns
            is_id = names.may_name_ids(key.name) or not names.get_stem(key.name)
            is_table_id = is_id and table.is_table_id(key)
            is_plausible = is_requested or is_id or index == 0 or key.sampled_integers is None
            if not (is_plausible and (is_table_id or key.is_unique)):
                continue
            ratings = [self.matcher.compute_evidence(column, key) for column in other_columns]
            if not key.is_unique:
                if Evidence.SAME_NAME in ratings and names.has_id_word(key.name):
                    _check_duplicate_ids(key)
            elif is_requested or any(ratings) or names.has_id_word(key.name):
                rank_by_key[key] = (is_requested, any(ratings), is_table_id, is_id)
        return max(rank_by_key, key=rank_by_key.__getitem__, default=None)

    def _add_requested_join(self, column: KeyColumn, other: KeyColumn) -> None:
        if column.table_name == other.table_name or not self.matcher.has_overlap(column, other):
            raise InputError(
                _make_join_argument(column, other),
                f" must name columns of two tables with ids in common. "
                f"{_describe_mismatch(column, other)}",
                parameter="join",
            )
        self._merge(column, other)

    def _infer_domains(self, columns: list[KeyColumn]) -> None:
        """Join each column to a primary key, by its best evidence. Then join those without one."""
        # Primary keys go first, so that those of one domain are not mistaken for alternatives.
        columns = sorted(columns, key=lambda column: column not in self._primary_keys)
        ratings_by_column = {
            column: {
                key: self.matcher.compute_evidence(column, key)
                for key in self._primary_keys
                if key.table_name != column.table_name
            }
            for column in columns
        }
        for evidence in (Evidence.SAME_NAME, Evidence.SIMILAR_NAME, Evidence.VALUES):
            for column, ratings in ratings_by_column.items():
                keys = [key for key, rating in ratings.items() if rating == evidence]
                if evidence == Evidence.SAME_NAME:
                    for key in keys:
                        self._merge(column, key)
                elif keys and not self._is_resolved(column):
                    self._join_single_key(column, keys)
        unresolved_columns = [
            column
            for column in columns
            if self._domain_by_column[column].isdisjoint(self._primary_keys)
        ]
        for column, other in combinations(unresolved_columns, 2):
            if column.table_name != other.table_name and self.matcher.is_shared_key(column, other):
                self._merge(column, other)

    def _is_resolved(self, column: KeyColumn) -> bool:
        """Return whether `column` is already joined to a primary key, or as one."""
        domain = self._domain_by_column[column]
        return len(domain) > 1 and not domain.isdisjoint(self._primary_keys)

    def _join_single_key(self, column: KeyColumn, keys: list[KeyColumn]) -> None:
        """Join `column` to the domain of `keys`. Raise `InputError` if they have several."""
        if not self._domain_by_column[keys[0]].issuperset(keys):
            choices = [_make_join_argument(column, name) for name in (*map(str, keys), "none")]
            raise InputError(
                f"{column} may refer to several tables. Set ",
                *join_choices(choices),
                parameter="join",
                value=str(column),
            )
        self._merge(column, keys[0])

    def _merge(self, column: KeyColumn, other: KeyColumn) -> None:
        domain = self._domain_by_column[column] | self._domain_by_column[other]
        self._domain_by_column.update(dict.fromkeys(domain, domain))


def _check_duplicate_ids(key: KeyColumn) -> None:
    """Raise `InputError` if `key` would be its table's primary key, but for a few duplicates."""
    id_counts = pc.value_counts(convert_to_ids(key.cells).drop_null())
    duplicate_ids = id_counts.field("values").filter(pc.greater(id_counts.field("counts"), 1))
    if 0 < len(duplicate_ids) <= _MAX_DUPLICATE_FRACTION * len(id_counts):
        raise InputError(
            f"{key} has {len(duplicate_ids):,} duplicate ids, such as "
            f"{duplicate_ids[0].as_py()[:60]!r}. Keep one row for each id or, if the rows are "
            "events, set ",
            Argument("table_key", {key.table_name: "none"}),
            parameter="table_key",
            value=duplicate_ids[0].as_py(),
        )


def _make_join_argument(column: KeyColumn, other: KeyColumn | str) -> Argument:
    return Argument("join", {str(column): str(other)})


def _describe_mismatch(column: KeyColumn, other: KeyColumn) -> str:
    """Return a sentence with an id of each column: one id in two formats, if there is one."""
    examples = id_columns.find_id_format_mismatch(column.ids, other.ids, digits_only=True)
    first, second = examples or (min(c.sample, default="")[:60] for c in (column, other))
    return f"{column} has ids such as {first!r}, and {other} such as {second!r}"
