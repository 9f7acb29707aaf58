"""Describe a `RelatedSchema` for the log."""

from cmlp_dgl.data.tables.spec import NODE_TABLE_NAME

from .schema import ColumnPath, RelatedSchema


def format_time(path: ColumnPath) -> str:
    """Return `path` as `Tables.table_time` takes it: COLUMN, or a joined TABLE.COLUMN."""
    return _format_path(path, "").lstrip(".")


def _format_path(path: ColumnPath, table_name: str) -> str:
    return f"{path.joins[-1][1] if path.joins else table_name}.{path.column}"


def format_schema(schema: RelatedSchema) -> str:
    """Return a few lines for each table: its role, its time, and the columns that join it."""
    tables = schema.attribute_tables | {
        n: events.table for n, events in schema.event_tables.items()
    }
    joins_by_name = {NODE_TABLE_NAME: schema.row_joins} | {n: t.joins for n, t in tables.items()}
    lines = ["Related tables:"]
    for name, table in tables.items():
        roles = []
        if events := schema.event_tables.get(name):
            keys = dict.fromkeys(
                f"{_format_path(event_path, name)} = {_format_path(row_path, NODE_TABLE_NAME)}"
                for row_path, event_path in events.keys
            )
            kind = f"events at {format_time(events.time)}" if events.time else "static rows"
            roles.append(f"{kind}, by {', '.join(keys)}")
        if name in schema.attribute_tables:
            foreign_keys = [
                f"{source_name}.{foreign_key}"
                for source_name, joins in joins_by_name.items()
                for foreign_key, target_name in joins
                if target_name == name
            ]
            roles.append(f"attributes, by {name}.{table.primary_key} = {', '.join(foreign_keys)}")
        if ignored_names := [n for n, kind in table.kind_overrides.items() if kind == "ignore"]:
            roles.append(f"not used: {', '.join(ignored_names)}")
        lines += [f"  {'' if i else name:<24} {role}" for i, role in enumerate(roles)]
    return "\n".join(lines)
