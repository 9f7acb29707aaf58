"""CSR matrices and their product with a dense matrix, in NumPy, so that serving needs no SciPy."""

from dataclasses import dataclass

import numpy as np

_MAX_GATHERED_FLOAT_COUNT = 512 * 1024  # weights gathered for one matmul, or one row's if more
_MIN_BUCKET_LENGTH_RATIO = 0.65  # shortest row / longest row in a bucket, which bounds the padding


@dataclass(slots=True)
class SparseRows:
    """A CSR matrix with the attributes of `scipy.sparse.csr_matrix`. Duplicate indices add up."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def from_dense(cls, x: np.ndarray) -> "SparseRows":
        """Return the nonzero elements of `x`, shape (row_count, column_count)."""
        row_count, column_count = x.shape
        flat_indices = (x != 0).ravel().nonzero()[0]
        row_starts = np.arange(0, (row_count + 1) * column_count, column_count)
        indptr = flat_indices.searchsorted(row_starts)
        indices = flat_indices - flat_indices // column_count * column_count
        return cls(x.ravel()[flat_indices], indices, indptr, (row_count, column_count))

    @property
    def nnz(self) -> int:
        """The number of stored elements."""
        return len(self.data)

    def __getitem__(self, rows: slice) -> "SparseRows":
        """Return a range of rows. `rows` needs a non-negative start and stop, and no step."""
        indptr = self.indptr[rows.start : rows.stop + 1]
        span = slice(indptr[0], indptr[-1])
        shape = (len(indptr) - 1, self.shape[1])
        return SparseRows(self.data[span], self.indices[span], indptr - indptr[0], shape)

    def toarray(self) -> np.ndarray:
        """Return the matrix as a dense array."""
        row_count, column_count = self.shape
        row_starts = np.repeat(np.arange(row_count) * column_count, np.diff(self.indptr))
        flat_values = np.bincount(row_starts + self.indices, self.data, row_count * column_count)
        return flat_values.reshape(row_count, column_count)

    def __matmul__(self, weight: np.ndarray) -> np.ndarray:
        """Return the float32 product with `weight`, shape (row_count, weight.shape[1]).

        Rows are bucketed by their number of stored elements, and zero-padded to the bucket's
        longest. A batched BLAS matmul then sums the rows of `weight` that each row selects.
        """
        row_count = self.shape[0]
        lengths = self.indptr[1:] - self.indptr[:-1]
        if self.nnz and int(lengths.min()) * row_count == self.nnz:  # one bucket without padding
            matrices = (array.reshape(row_count, -1) for array in (self.data, self.indices))
            return _multiply_indexed(weight, *matrices)
        order = lengths.argsort()
        lengths = lengths[order]
        stop = row_count
        output = np.zeros((row_count, weight.shape[1]), np.float32)
        while stop and (max_length := int(lengths[stop - 1])):
            start = lengths.searchsorted(max_length * _MIN_BUCKET_LENGTH_RATIO)
            row_indices = order[start:stop]
            positions = np.arange(max_length)
            element_indices = self.indptr[row_indices, None] + positions
            is_stored = positions < lengths[start:stop, None]
            values = self.data.take(element_indices, mode="clip") * is_stored
            column_indices = self.indices.take(element_indices, mode="clip")
            output[row_indices] = _multiply_indexed(weight, values, column_indices)
            stop = start
        return output


def _multiply_indexed(weight: np.ndarray, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return values[i] @ weight[indices[i]] for each row i of two matrices, in float32."""
    row_count, length = indices.shape
    if length == 1:  # for which `matmul` does not use BLAS
        return np.multiply(weight.take(indices[:, 0], 0), values, dtype=np.float32)
    output = np.empty((row_count, 1, weight.shape[1]), np.float32)
    chunk_size = max(_MAX_GATHERED_FLOAT_COUNT // (length * weight.shape[1]), 1)
    for start in range(0, row_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        np.matmul(values[chunk, None], weight.take(indices[chunk], 0), output[chunk])
    return output[:, 0]


@dataclass(slots=True)
class MixedRows:
    """A feature matrix whose first columns are dense and whose other columns are sparse.

    Attributes:
        dense_features: Shape (row_count, dense_feature_count).
        sparse_features: Shape (row_count, feature_count), with no element in the dense columns.
    """

    dense_features: np.ndarray
    sparse_features: SparseRows

    @property
    def shape(self) -> tuple[int, int]:
        """(row_count, feature_count)."""
        return self.sparse_features.shape

    @property
    def nnz(self) -> int:
        """The number of stored elements, including dense zeros."""
        return self.dense_features.size + self.sparse_features.nnz

    def __getitem__(self, rows: slice) -> "MixedRows":
        return MixedRows(self.dense_features[rows], self.sparse_features[rows])

    def __matmul__(self, weight: np.ndarray) -> np.ndarray:
        """Return the float32 product with `weight`, shape (row_count, weight.shape[1])."""
        product = self.sparse_features @ weight
        product += self.dense_features @ weight[: self.dense_features.shape[1]]
        return product

    def to_sparse_rows(self) -> SparseRows:
        """Return one CSR matrix. Each row stores all its dense features, then its sparse ones."""
        row_count, dense_count = self.dense_features.shape
        sparse = self.sparse_features
        if row_count == 1:
            indices = np.concatenate([np.arange(dense_count), sparse.indices])
            data = np.concatenate([self.dense_features[0], sparse.data])
            return SparseRows(data, indices, np.array([0, len(data)]), self.shape)
        indptr = sparse.indptr + np.arange(row_count + 1) * dense_count
        indices = np.full(indptr[-1], -1, np.int32)
        data = np.empty(indptr[-1], np.float32)
        dense_positions = indptr[:-1, None] + np.arange(dense_count)
        indices[dense_positions] = np.arange(dense_count)
        data[dense_positions] = self.dense_features
        sparse_mask = indices < 0
        indices[sparse_mask] = sparse.indices
        data[sparse_mask] = sparse.data
        return SparseRows(data, indices, indptr, self.shape)

    def toarray(self) -> np.ndarray:
        """Return the matrix as a dense float64 array."""
        features = self.sparse_features.toarray().astype(np.float64, copy=False)
        features[:, : self.dense_features.shape[1]] = self.dense_features
        return features


def stack_rows(blocks: list[np.ndarray | MixedRows]) -> np.ndarray | MixedRows | SparseRows:
    """Concatenate the rows of one or more `blocks`, which all have the same type."""
    if len(blocks) == 1:
        return blocks[0]
    sparse_blocks = [block.to_sparse_rows() for block in blocks if isinstance(block, MixedRows)]
    if not sparse_blocks:
        return np.concatenate([block for block in blocks if isinstance(block, np.ndarray)])
    lengths = np.concatenate([np.diff(block.indptr) for block in sparse_blocks])
    return SparseRows(
        np.concatenate([block.data for block in sparse_blocks]),
        np.concatenate([block.indices for block in sparse_blocks]),
        np.append(0, lengths.cumsum()),
        (len(lengths), sparse_blocks[0].shape[1]),
    )
