"""Match the column names that a user gave to those of a table."""

from collections.abc import Iterable, Sequence

from runtime.encoders.headers import match_headers, normalize_header
from runtime.errors import Argument, InputError


def split_column_names(names: str | Sequence[str] | None, column_names: Iterable[str]) -> list[str]:
    """Return the distinct `names`. Commas separate names, except within one of `column_names`."""
    keys = set(map(normalize_header, column_names))
    split_names = []
    for text in [names] if isinstance(names, str) else names or []:
        items = text.split(",")
        while items:
            counts = range(len(items), 1, -1)
            count = next((n for n in counts if normalize_header(",".join(items[:n])) in keys), 1)
            name = ",".join(items[:count])
            split_names.append(
                name if name == text and normalize_header(name) in keys else name.strip()
            )
            del items[:count]
    return list(dict.fromkeys(filter(None, split_names)))


def resolve_column_name(
    location: str | Argument,
    requested_name: str,
    column_names: Iterable[str],
    *,
    parameter: str | None = None,
) -> str:
    """Return the one of `column_names` that matches `requested_name`, as `resolve_column_names`."""
    return resolve_column_names(location, [requested_name], column_names, parameter=parameter)[0]


def resolve_column_names(
    location: str | Argument,
    requested_names: Sequence[str],
    column_names: Iterable[str],
    *,
    parameter: str | None = None,
) -> list[str]:
    """Return the match in `column_names` of each requested name, ignoring case and extra spaces.

    Args:
        location: The prefix of the error message, such as the table's name.
        requested_names: The names to look up.
        column_names: The table's columns.
        parameter: The parameter that `requested_names` came from, for the error's field.

    Raises:
        InputError: A requested name has no match.
    """
    try:
        return match_headers(requested_names, column_names)
    except InputError as error:
        raise InputError(location, ": ", error, parameter=parameter) from None
