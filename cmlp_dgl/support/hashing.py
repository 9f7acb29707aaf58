"""Hash functions whose results are stable across processes and releases."""

import zlib
from collections.abc import Iterable

import numpy as np


def compute_checksums(texts: Iterable[str]) -> np.ndarray:
    """Return the CRC-32 of each string's UTF-8 bytes, as a uint64 array."""
    return np.fromiter(map(zlib.crc32, map(str.encode, texts)), np.uint64)
