"""`JoinGraph`: the joins between tables, and the paths along them to shared keys."""

from collections.abc import Iterator

from cmlp_dgl.data.tables.spec import NODE_TABLE_NAME
from runtime.history.fields import Joins

from .dating import find_joined_rows
from .domains import Domains
from .profiles import KeyColumn, TableProfile, is_copy, sample_rows
from .schema import ColumnPath

_SAMPLED_ROW_COUNT = 1000

type _Keys = list[tuple[ColumnPath, ColumnPath]]  # as in `EventTable.keys`


class JoinGraph:
    """Sets the `joins` of `tables`, and follows them. A caller may remove joins afterwards.

    Attributes:
        tables: Every table by name, including the node table.
        domains: The groups of columns that hold the same ids.
        nodes: The node table.
        related_tables: The other tables.
    """

    def __init__(self, tables: dict[str, TableProfile], domains: Domains) -> None:
        self.tables = tables
        self.domains = domains
        self.nodes = tables[NODE_TABLE_NAME]
        self.related_tables = [table for table in tables.values() if table is not self.nodes]
        for table in tables.values():
            table.joins = self._find_joins(table)

    def _find_joins(self, table: TableProfile) -> list[tuple[str, str]]:
        return [
            (column.name, target.name)
            for column in table.key_columns.values()
            for target in self.related_tables
            if target is not table
            and target.primary_key
            and self.domains.are_joined(column, target.primary_key)
        ]

    def list_join_paths(self, table: TableProfile) -> list[Joins]:
        """Return the paths of one or two joins from `table`, shortest first."""
        paths: list[Joins] = [(join,) for join in table.joins]
        for join in table.joins:
            middle = self.tables[join[1]]
            paths += [
                (join, (foreign_key, target_name))
                for foreign_key, target_name in middle.joins
                if target_name != table.name
                and middle.key_columns[foreign_key] is not middle.primary_key
            ]
        return paths

    def iter_key_paths(self, table: TableProfile) -> Iterator[tuple[ColumnPath, KeyColumn]]:
        """Yield the key columns that a row of `table` reaches, with their paths, shortest first."""
        for joins in [(), *self.list_join_paths(table)]:
            last_table = self.tables[joins[-1][1]] if joins else table
            for column in last_table.key_columns.values():
                if not joins or column is not last_table.primary_key:
                    yield ColumnPath(column.name, joins), column

    def find_keys(self, table: TableProfile) -> _Keys:
        """Return the shortest pairs of paths, from a node row and from `table`, in each domain.

        They are followed by those in which the event reaches an entity in another role.
        """
        row_paths = [
            (path, column)
            for path, column in self.iter_key_paths(self.nodes)
            if all(name != table.name for _, name in path.joins)
            and (column.name, table.name) not in self.tables[column.table_name].joins
        ]
        keys_by_domain: dict[frozenset[KeyColumn], _Keys] = {}
        for event_path, column in self.iter_key_paths(table):
            for row_path, row_column in row_paths:
                is_property = all(map(self.domains.is_property, (column, row_column)))
                if not is_property and self.domains.are_joined(row_column, column):
                    domain = self.domains.get_domain(column)
                    keys_by_domain.setdefault(domain, []).append((row_path, event_path))
        shortest_keys = []
        role_keys = []
        for keys in keys_by_domain.values():
            shortest_keys += _select_shortest(keys)
            role_keys += self._find_role_keys(table, keys)
        shortest_keys = _select_shortest(shortest_keys, min_join_count=1)
        row_sides = {row_path for row_path, _ in shortest_keys}
        return shortest_keys + [key for key in role_keys if key[0] in row_sides]

    def _find_role_keys(self, table: TableProfile, keys: _Keys) -> _Keys:
        """Return those of one domain's `keys` that reach another entity than the shortest do.

        A vote holds its voter, and reaches the owner of its post by one more join.
        """
        local_names = [event_path.column for _, event_path in keys if not event_path.joins]
        return [
            (row_path, event_path)
            for row_path, event_path in keys
            if local_names
            and len(event_path.joins) == 1
            and not any(self._is_copied(table, name, event_path) for name in local_names)
        ]

    def _is_copied(self, table: TableProfile, name: str, path: ColumnPath) -> bool:
        """Return whether the column `name` of `table` has the same ids as the one at `path`."""
        rows = sample_rows(table.row_count, _SAMPLED_ROW_COUNT)
        target, target_rows = find_joined_rows(self.tables, table, path.joins, rows)
        return is_copy(
            table.key_columns[name].cells.take(rows[target_rows >= 0]),
            target.key_columns[path.column].cells.take(target_rows[target_rows >= 0]),
        )

    def is_referenced(self, table: TableProfile) -> bool:
        """Return whether another table's rows look up those of `table`."""
        return any(
            table.is_extension
            or other is self.nodes
            or other.key_columns[name] is not other.primary_key
            for other in self.tables.values()
            for name, target_name in other.joins
            if target_name == table.name
        )


def _select_shortest(keys: _Keys, min_join_count: int = 0) -> _Keys:
    """Return the `keys` with the fewest joins, or with at most `min_join_count`."""
    join_counts = [len(row_path.joins) + len(event_path.joins) for row_path, event_path in keys]
    max_count = max(min(join_counts, default=0), min_join_count)
    return [key for key, count in zip(keys, join_counts, strict=True) if count <= max_count]
