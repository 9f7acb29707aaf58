"""`EventTimes`: the time of each event table, and the joins that would reveal the future."""

from cmlp_dgl.data.tables.spec import Tables, join_choices, split_qualified_name
from cmlp_dgl.data.tables.time_columns import probe_time_column
from runtime import InputError
from runtime.errors import Argument

from . import dating, names, summary
from .join_graph import JoinGraph
from .profiles import TableProfile, resolve_table_settings
from .schema import ColumnPath


class EventTimes:
    """Selects the times of the tables of `graph`, and removes its joins to later rows.

    Args:
        graph: The tables and their joins.
        time_name: The node table's time column, if it has one.
        spec: Supplies `table_time`.

    Attributes:
        row_times: A sample of the column `time_name`, or None.
        late_table_names: The tables that are dated after the rows that would join them.
    """

    def __init__(self, graph: JoinGraph, time_name: str | None, spec: Tables) -> None:
        self._graph = graph
        self._requested_times = resolve_table_settings(spec.table_time, graph.tables, "table_time")
        self.row_times = None
        if time_name:
            kind = graph.nodes.kind_overrides.get(time_name, "")
            self.row_times = probe_time_column(time_name, graph.nodes.columns[time_name], kind)
        self.late_table_names: set[str] = set()
        self._earlier_dates: set[tuple[str, str]] = set()  # (table, column), before the node rows

    def has_time_setting(self, table: TableProfile) -> bool:
        """Return whether the user named a time for `table`."""
        return self._requested_times.get(table.name, "none") != "none"

    def remove_future_joins(self, table: TableProfile, time: ColumnPath) -> None:
        """Remove the joins from `table` to rows after its `time`, and ignore other later dates."""
        for joins in self._graph.list_join_paths(table):
            source = self._graph.tables[joins[0][1]] if len(joins) > 1 else table
            target = self._graph.tables[joins[-1][1]]
            is_removed = joins[0] not in table.joins or joins[-1] not in source.joins
            if is_removed or self._requested_times.get(target.name) == "none":
                continue
            time_names = dating.list_time_columns(target, self.row_times)
            is_event = table is self._graph.nodes and self.has_time_setting(target)
            if time_names and not is_event:
                comparison = dating.compare_dates(
                    self._graph.tables, table, time, joins, time_names
                )
                is_event = comparison.is_event and joins != time.joins[: len(joins)]
                if table is self._graph.nodes:
                    self._earlier_dates |= {(target.name, n) for n in comparison.earlier_names}
                for name in [] if is_event else comparison.later_names:
                    if name != self._requested_times.get(target.name) and joins != time.joins:
                        target.kind_overrides.setdefault(name, "ignore")
            if is_event:
                source.joins.remove(joins[-1])
                self.late_table_names.add(target.name)

    def select_time(self, table: TableProfile) -> ColumnPath | None:
        """Return the time of an event table, or None if it is static."""
        requested_name = self._requested_times.get(table.name)
        if requested_name == "none":
            return None
        if requested_name:
            times = [self._parse_time(table, requested_name)]
        else:
            times = self._find_times(table)
        static_choice = Argument("table_time", {table.name: "none"})
        is_joined_by_day = not self._graph.domains.row_day_columns.isdisjoint(
            table.key_columns.values()
        )
        if is_joined_by_day and not requested_name:
            raise InputError(
                f"{table.name} has several rows for a date, and is joined by it. If each day's "
                "rows are known before that day, as those of a plan are, set ",
                static_choice,
                ". Otherwise remove the join of the dates, and a row sees only earlier rows",
                parameter="table_time",
                value=table.name,
            )
        row_time_name = None
        if not times and not self.row_times:
            row_time_name, times = self._find_shared_periods(table)
        if times and not self.row_times:
            raise InputError(
                f"{table.name} has events that are dated by {summary.format_time(times[0])!r}, but "
                "the node table has no time, so a row could see events after its label. Name the "
                "time at which each row is predicted with ",
                Argument("time", row_time_name),
                ". If every event precedes every label, set ",
                static_choice,
                parameter="time",
            )
        if self.row_times and not times:
            raise InputError(
                f"{table.name} has several rows for a key and no time, so it may hold a row's "
                "future. Name its time, as in ",
                Argument("table_time", {table.name: "COLUMN"}),
                ". If each of its rows is known before the node rows that it joins, set ",
                static_choice,
                parameter="table_time",
                value=table.name,
            )
        if len(times) > 1:
            choices = [Argument("table_time", {table.name: summary.format_time(t)}) for t in times]
            raise InputError(
                f"{table.name}: several columns may be its time, from which a row's values are "
                "known. Set ",
                *join_choices(choices),
                parameter="table_time",
                value=table.name,
            )
        return times[0] if times else None

    def _find_shared_periods(self, table: TableProfile) -> tuple[str | None, list[ColumnPath]]:
        """Return a numeric time such as step that the nodes share with `table`, and its path."""
        row_names = {
            name.casefold(): name for name in dating.list_period_columns(self._graph.nodes)
        }
        for joins in [(), *self._graph.list_join_paths(table)] if row_names else []:
            target = self._graph.tables[joins[-1][1]] if joins else table
            if not (joins and names.is_entity(target.stem)):
                for name in dating.list_period_columns(target):
                    if name.casefold() in row_names:
                        return row_names[name.casefold()], [ColumnPath(name, joins)]
        return None, []

    def _find_times(self, table: TableProfile) -> list[ColumnPath]:
        """Return the plausible times of `table`: its own, or else those of the nearest tables."""
        local_names = dating.list_time_columns(table, self.row_times)
        if local_names:
            return list(map(ColumnPath, dating.remove_attribute_dates(local_names) or local_names))
        paths = []
        for joins in self._graph.list_join_paths(table):
            target = self._graph.tables[joins[-1][1]]
            if target.is_extension and target.name in self.late_table_names:
                continue  # a refund does not date the lines of its order
            time_names = dating.list_event_times(target, self.row_times)
            if requested_name := self._requested_times.get(target.name):
                time_names = [
                    n for n in target.columns if n.casefold() == requested_name.casefold()
                ]
            paths += [
                ColumnPath(name, joins)
                for name in time_names
                if (target.name, name) not in self._earlier_dates
            ]
        ranks = [(len(p.joins), self._graph.tables[p.joins[-1][1]].is_extension) for p in paths]
        return [path for path, rank in zip(paths, ranks, strict=True) if rank == min(ranks)]

    def _parse_time(self, table: TableProfile, requested_name: str) -> ColumnPath:
        """Return the path of the user's COLUMN or TABLE.COLUMN."""
        joins_by_name = {
            joins[-1][1]: joins for joins in reversed(self._graph.list_join_paths(table))
        }
        joins_by_name[table.name] = ()
        match = split_qualified_name(requested_name, self._graph.tables)
        if not match or requested_name in table.columns:
            match = (table.name, requested_name)
        target = self._graph.tables[match[0]]
        name = target.resolve_column(match[1], "table_time")
        kind = target.kind_overrides.get(name, "")
        times = probe_time_column(name, target.columns[name].drop_null(), kind)
        has_dates = name in target.date_names or (times and times.end_days is not None)
        needs_dates = self.row_times is None or self.row_times.end_days is not None
        is_time = has_dates if needs_dates else times and not times.is_date
        if target.name not in joins_by_name or not is_time:
            raise InputError(
                Argument("table_time", {table.name: requested_name}),
                f" must name a column of {'dates' if needs_dates else 'numbers'} in "
                f"{' or '.join(joins_by_name)}",
                parameter="table_time",
                value=requested_name,
            )
        return ColumnPath(name, joins_by_name[target.name])
