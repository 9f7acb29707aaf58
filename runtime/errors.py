"""Errors that a user can fix, with structured fields for each interface to render."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Argument:
    """A user-facing parameter, and optionally a value for it, inside an error or log message.

    `str` renders it for Python callers, as `val_share` or `val_share=0.3`. The CLI renders it as
    `--val-share` or `--val-share 0.3`.
    """

    parameter: str
    value: Any = None

    def __str__(self) -> str:
        return self.parameter if self.value is None else f"{self.parameter}={self.value!r}"


class CmlpError(Exception):
    """Base class of every error that cmlp raises deliberately.

    Args:
        *segments: The message, concatenated without separators. A nested `CmlpError` contributes
            its segments, and the fields that are not set here.
        parameter: Python name of the invalid argument or setting.
        value: The rejected value.
        row: Zero-based index of the input row at fault.

    >>> str(InputError("no label column: set ", Argument("label"), parameter="label"))
    'no label column: set label'
    """

    def __init__(
        self,
        *segments: "str | Argument | CmlpError",
        parameter: str | None = None,
        value: Any = None,
        row: int | None = None,
    ) -> None:
        self.parameter = parameter
        self.value = value
        self.row = row
        self.segments: list[str | Argument] = []
        for segment in segments:
            if not isinstance(segment, CmlpError):
                self.segments.append(segment)
                continue
            self.segments += segment.segments
            for field_name in ("parameter", "value", "row"):
                if getattr(self, field_name) is None:
                    setattr(self, field_name, getattr(segment, field_name))
        super().__init__(self.render_message(str))

    def render_message(self, render_argument: Callable[[Argument], str]) -> str:
        """Return the message, with each `Argument` rendered by `render_argument`."""
        return "".join(
            render_argument(segment) if isinstance(segment, Argument) else segment
            for segment in self.segments
        )


class ModelFileError(CmlpError, ValueError):
    """The model file is missing, truncated, corrupt, not cmlp's, or from a newer release."""


class InputError(CmlpError, ValueError):
    """Features, records, a dataset or a setting are invalid."""


class DeviceError(CmlpError, RuntimeError):
    """The requested device is not available."""


class RowError(InputError):
    """One input row is invalid. `reason` is the message without the row index."""

    row: int

    def __init__(self, row: int, reason: str, *, value: Any = None) -> None:
        super().__init__(f"row {row}: {reason}", value=value, row=row)
        self.reason = reason

    def add_row_offset(self, row_offset: int) -> "RowError":
        """Return this error with `row_offset` added to `row`: the start index of its chunk."""
        return RowError(self.row + row_offset, self.reason, value=self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.row, self.reason), vars(self)
