"""Parse the settings and arguments that list names."""

from collections.abc import Sequence


def parse_name_list(names: str | Sequence[str] | None) -> list[str]:
    """Return the stripped, non-empty names in one or more comma-separated strings."""
    texts = [names] if isinstance(names, str) else names or []
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]
