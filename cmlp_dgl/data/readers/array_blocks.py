"""Stream the feature matrix of an .npy or .npz file in blocks of rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse as sp
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from . import arrays


class _ArrayStream:
    """Sequential reader for an .npy member of an archive, which NumPy can only read in full."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        is_version_1 = read_magic(file) == (1, 0)
        read_header = read_array_header_1_0 if is_version_1 else read_array_header_2_0
        self.shape, self.is_column_major, self._dtype = read_header(file)

    def read_rows(self, row_count: int) -> np.ndarray:
        """Return the next `row_count` rows, as a writable array."""
        shape = (row_count, *self.shape[1:])
        content = self._file.read(math.prod(shape) * self._dtype.itemsize)
        return np.frombuffer(bytearray(content), self._dtype).reshape(shape)


def _iter_row_ranges(row_count: int, block_size: int) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) for each block. Zero rows give one empty block."""
    starts = range(0, max(row_count, 1), block_size)
    return ((start, min(start + block_size, row_count)) for start in starts)


def _stream_archive(archive: Any, block_size: int, stack: ExitStack) -> Iterator[Any] | None:
    """Return the blocks of a dense or CSR matrix, or None if it is not stored in row order."""

    def open_member(key: str) -> _ArrayStream:
        return _ArrayStream(stack.enter_context(archive.zip.open(f"{key}.npy")))

    dense_keys = [key for key in arrays.DENSE_KEYS if key in archive]
    if dense_keys or len(archive) == 1:
        stream = open_member((dense_keys or list(archive))[0])
        if stream.is_column_major or len(stream.shape) != 2:
            return None
        row_ranges = _iter_row_ranges(stream.shape[0], block_size)
        return (stream.read_rows(stop - start) for start, stop in row_ranges)

    prefix = next((name for name in arrays.SPARSE_PREFIXES if name + "indptr" in archive), None)
    if prefix is None or archive.get("format", np.array("csr")).astype(str) != "csr":
        return None
    row_count, column_count = archive[prefix + "shape"]
    indptr = archive[prefix + "indptr"]
    if indptr.shape != (row_count + 1,) or indptr[0] or (indptr[1:] < indptr[:-1]).any():
        return None  # loading the full matrix makes SciPy report the invalid indptr
    streams = [open_member(prefix + key) for key in ("data", "indices")]

    def read_block(start: int, stop: int) -> sp.csr_matrix:
        block_indptr = indptr[start : stop + 1] - indptr[start]
        data, indices = (stream.read_rows(int(block_indptr[-1])) for stream in streams)
        block = sp.csr_matrix((data, indices, block_indptr), (stop - start, column_count))
        block.check_format()
        return block

    return (read_block(start, stop) for start, stop in _iter_row_ranges(row_count, block_size))


def read_feature_blocks(
    path: Path, block_size: int, validate: Callable[[Any], Any]
) -> Iterator[Any]:
    """Yield at least one block of the feature matrix at `path`.

    A column-major, CSC or COO matrix in an archive cannot be streamed, and is loaded in full.

    Args:
        path: An .npy or .npz file, or a directory of .npy files.
        block_size: The maximum number of rows in a block.
        validate: Checks and converts each streamed block, or else the full matrix.

    Raises:
        InputError: The file cannot be read or has no feature matrix.
    """
    with arrays.open_arrays(path, is_streamed=True) as archive, ExitStack() as stack:
        is_archive = isinstance(archive, np.lib.npyio.NpzFile)
        if is_archive and (blocks := _stream_archive(archive, block_size, stack)) is not None:
            yield from map(validate, blocks)
            return

    def load_matrix() -> Any:
        with arrays.open_arrays(path) as archive:
            return validate(arrays.get_features(path, archive))

    matrix = load_matrix()
    for start, stop in _iter_row_ranges(matrix.shape[0], block_size):
        yield matrix[start:stop]
        if not is_archive:
            matrix = load_matrix()  # a new memory map releases the pages read so far
