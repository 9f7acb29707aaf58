"""Render the library's errors and log records for the command line, with flags for parameters."""

import logging
import shlex
from collections.abc import Mapping

from runtime.errors import Argument

_FLAG_BY_PARAMETER = {"columns": "column", "tables": "table"}


def format_flag(argument: Argument) -> str:
    """Return `argument` as a shell user would type it, such as `--val-share 0.3`."""
    flag_name = _FLAG_BY_PARAMETER.get(argument.parameter, argument.parameter.replace("_", "-"))
    match argument.value:
        case None | True:
            return f"--{flag_name}"
        case False:
            return f"--no-{flag_name}"
        case Mapping() as value_by_name:  # such as `Tables(columns={name: kind})`
            assignments = (f"{name}={value}" for name, value in value_by_name.items())
            return " ".join(f"--{flag_name} {shlex.quote(text)}" for text in assignments)
        case value:
            return f"--{flag_name} {shlex.quote(str(value))}"


class FlagFormatter(logging.Formatter):
    """Formats each `Argument` among a log record's arguments as a flag."""

    def format(self, record: logging.LogRecord) -> str:
        if isinstance(record.args, tuple):
            record.args = tuple(
                format_flag(value) if isinstance(value, Argument) else value
                for value in record.args
            )
        return super().format(record)
