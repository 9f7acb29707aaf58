"""Size limits, far above real use, that reject an input before it costs time or memory."""

from .errors import InputError

MAX_HEADER_BYTES = 64 * 2**20  # a model file's JSON header, with class names and vocabularies
MAX_COLUMN_COUNT = 20_000  # columns of a table
MAX_FEATURE_COUNT = 5_000_000  # features of a row
MAX_CLASS_COUNT = 10_000
MAX_HOP_COUNT = 10  # hops between a node and its positives
MAX_TEXT_LENGTH = 1_000_000  # characters of a cell
MAX_UNPACKED_BYTES = 64 * 2**30  # a download, or the decompressed content of a file


def check_limit(description: str, size: int, limit: int) -> None:
    """Raise `InputError` if `size` exceeds `limit`. `description` names the quantity."""
    if size > limit:
        raise InputError(f"{description}: {size:,} is over the limit of {limit:,}", value=size)
