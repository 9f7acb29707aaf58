"""Match column names, ignoring letter case and extra whitespace."""

from collections.abc import Collection, Iterable
from typing import Any

from ..errors import InputError

_MAX_LISTED_NAME_COUNT = 30  # available columns that an error message lists


def normalize_header(name: Any) -> str:
    """Return `name` case-folded, with whitespace collapsed and without a byte order mark."""
    return " ".join(str(name).lstrip("\ufeff").casefold().split())


def match_headers(
    requested_names: Iterable[str],
    available_names: Iterable[Any],
    optional_names: Collection[str] = (),
) -> list[Any]:
    """Return the one of `available_names` that matches each distinct requested name.

    An exact match takes precedence over a match by `normalize_header`. One of `optional_names`
    without a match gives None.

    Raises:
        InputError: Any other requested name has no match.
    """
    headers = list(available_names)
    header_by_key = {normalize_header(header): header for header in headers}
    exact_headers = set(headers)
    header_by_name = {
        name: name if name in exact_headers else header_by_key.get(normalize_header(name))
        for name in requested_names
    }
    missing_names = [
        name
        for name, header in header_by_name.items()
        if header is None and name not in optional_names
    ]
    if missing_names:
        missing_list = ", ".join(map(repr, missing_names))
        available_list = ", ".join(map(repr, headers[:_MAX_LISTED_NAME_COUNT]))
        raise InputError(f"missing column {missing_list} (found: {available_list})")
    return list(header_by_name.values())
