"""Validate feature matrices, and convert them to the types that the engines accept."""

import sys
from typing import Any, NoReturn

import numpy as np

from ..errors import InputError, RowError
from ..sparse import SparseRows

_CHECK_CHUNK_ROW_COUNT = 256  # rows that `check_rows` converts to dense float64 at a time
_INT32 = np.dtype(np.int32)
_MALFORMED_MESSAGE = "the sparse matrix is malformed"


def check_shape(shape: tuple[int, ...], feature_count: int) -> None:
    """Raise InputError unless `shape` is (row_count, `feature_count`)."""
    if len(shape) != 2:
        raise InputError(
            f"expected one row or a matrix of rows, got shape {tuple(shape)}", parameter="x"
        )
    if shape[1] != feature_count:
        raise InputError(
            f"the model expects {feature_count} features per row, got {shape[1]}", parameter="x"
        )


def has_kernel_layout(x: Any, feature_count: int) -> bool:
    """Return whether `x` is a SciPy CSR matrix that the compiled kernel can read and validate.

    That needs floats, int32 indices and no unused storage. Single elements are not checked, which
    takes longer in NumPy than the prediction of a few rows does.
    """
    if getattr(x, "format", None) != "csr" or (shape := x.shape)[1:] != (feature_count,):
        return False
    indptr = x.indptr
    return bool(
        indptr.dtype is x.indices.dtype is _INT32
        and x.data.dtype.kind == "f"
        and len(indptr) == shape[0] + 1
        and indptr.item(0) == 0
        and indptr.item(-1) == len(x.indices) == len(x.data)
    )


def to_feature_matrix(x: Any, feature_count: int) -> Any:
    """Return `x` as an array or a validated SciPy CSR matrix, without a copy where possible.

    Args:
        x: A SciPy sparse matrix, a Polars LazyFrame or anything that `np.asarray` accepts. A
            vector is one row, or no row if it is empty.
        feature_count: The required number of columns.

    Raises:
        InputError: `x` has the wrong shape, values that are not real numbers, or invalid indices.
    """
    is_sparse = hasattr(x, "tocsr")
    if hasattr(x, "collect_schema") and hasattr(x, "collect"):  # a Polars LazyFrame
        x = x.collect()
    if not is_sparse:
        try:
            x = np.asarray(x)
            if x.dtype.kind == "O":
                x = x.astype(np.float64)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"expected rows of {feature_count} numbers: {error}", parameter="x"
            ) from error
    if x.dtype.kind not in "fiub":
        raise InputError(
            f"expected rows of {feature_count} real numbers, got values of type {x.dtype}",
            parameter="x",
        )
    if is_sparse:
        x = _convert_to_csr(x)
    if x.ndim == 1:
        x = x.reshape(1, -1) if x.shape[0] else np.empty((0, feature_count), np.float32)
    check_shape(x.shape, feature_count)
    return x.tocsr() if is_sparse else x


def _convert_to_csr(x: Any) -> Any:
    """Check the indices before converting: SciPy would write out of bounds."""
    if x.ndim > 2:
        check_shape(x.shape, x.shape[-1])
    if x.format == "coo":
        _check_coordinates(x.coords, len(x.data), x.shape)
    elif x.format == "csc":
        _check_compressed(x.indptr, x.indices, len(x.data), *x.shape[::-1])
    elif x.format == "bsr":
        block_counts = np.floor_divide(x.shape, x.blocksize)
        _check_compressed(x.indptr, x.indices, len(x.data), *block_counts)
    return _validate_csr(x.tocsr())


def _validate_csr(x: Any) -> Any:
    """Return `x` without unused storage, which SciPy allows and the engines do not expect."""
    nonzero_count = check_csr(x)
    if nonzero_count == len(x.data):
        return x
    return type(x)((x.data[:nonzero_count], x.indices[:nonzero_count], x.indptr), x.shape)


def check_csr(x: Any) -> int:
    """Raise InputError unless the index arrays of a CSR matrix are valid. Return indptr[-1]."""
    shape = x.shape
    row_count = shape[0] if len(shape) == 2 else 1
    return _check_compressed(x.indptr, x.indices, len(x.data), row_count, shape[-1])


def _check_compressed(
    indptr: Any, indices: Any, value_count: int, major_size: int, minor_size: int
) -> int:
    """Check CSR or CSC index arrays, of NumPy or torch on any device. Return indptr[-1]."""
    if len(indptr) != major_size + 1 or len(indices) != value_count:
        raise InputError(
            f"{_MALFORMED_MESSAGE}: expected len(indptr) == {major_size + 1} and len(indices) == "
            f"{value_count}, got {len(indptr)} and {len(indices)}"
        )
    nonzero_count = int(indptr[-1])
    if (
        indptr[0]
        or not 0 <= nonzero_count <= value_count
        or (major_size > 1 and (indptr[1:] < indptr[:-1]).any())
    ):
        raise InputError(
            f"{_MALFORMED_MESSAGE}: indptr must start at 0, never decrease and end at "
            f"{value_count} at most"
        )
    _check_indices(indices if nonzero_count == value_count else indices[:nonzero_count], minor_size)
    return nonzero_count


def _check_coordinates(coordinates: Any, value_count: int, shape: tuple[int, ...]) -> None:
    """Check a COO matrix's index array for each dimension."""
    for indices, size in zip(coordinates, shape, strict=False):
        if len(indices) != value_count:
            raise InputError(
                f"{_MALFORMED_MESSAGE}: it has {len(indices)} indices for {value_count} values"
            )
        _check_indices(indices, size)


def _check_indices(indices: Any, size: int) -> None:
    """Raise InputError unless every index is in range(size)."""
    # For short arrays, NumPy's argmin and argmax are several times faster than min and max.
    if len(indices) and (
        (index := indices[indices.argmin()]) < 0 or (index := indices[indices.argmax()]) >= size
    ):
        raise InputError(
            f"{_MALFORMED_MESSAGE}: expected indices from 0 to {size - 1}, got {int(index)}"
        )


def check_sparse_tensor(x: Any) -> None:
    """Raise InputError if the indices of a sparse tensor, on any device, are out of bounds.

    torch does not check them by default, and a kernel that reads out of bounds ends the process.
    """
    torch = sys.modules["torch"]
    if x.layout == torch.sparse_coo:
        _check_coordinates(x._indices(), len(x._values()), x.shape)
    elif x.layout == torch.sparse_csr:
        _check_compressed(x.crow_indices(), x.col_indices(), len(x.values()), *x.shape)
    elif x.layout == torch.sparse_csc:
        _check_compressed(x.ccol_indices(), x.row_indices(), len(x.values()), *x.shape[::-1])
    elif x.layout != torch.strided:
        raise InputError(f"expected a dense, COO, CSR or CSC tensor, got layout {x.layout}")


def convert_tensor(x: Any) -> np.ndarray | SparseRows:
    """Return a 2-D CPU tensor as an array, or as validated `SparseRows` if it is sparse."""
    torch = sys.modules["torch"]
    x = x.detach().float() if x.dtype == torch.bfloat16 else x.detach()
    if x.layout == torch.strided:
        return np.asarray(x.numpy())
    check_sparse_tensor(x)
    x = x.to_sparse_csr()
    csr_arrays = (tensor.numpy() for tensor in (x.values(), x.col_indices(), x.crow_indices()))
    return SparseRows(*csr_arrays, shape=tuple(x.shape))  # type: ignore[misc]


def to_float32(x: np.ndarray) -> np.ndarray:
    """Return `x` as a C-contiguous float32 array. A value that overflows becomes infinite."""
    if x.dtype == np.float32:
        return np.ascontiguousarray(x)
    with np.errstate(over="ignore"):  # the engine's row check reports any overflow
        return x.astype(np.float32, order="C")


def check_rows(x: Any, max_squared_norm: float) -> None:
    """Raise RowError for the first row whose squared norm is NaN or reaches `max_squared_norm`.

    `x` is an array or a sparse matrix, shape (row_count, feature_count).
    """
    for start in range(0, x.shape[0], _CHECK_CHUNK_ROW_COUNT):
        chunk = x[start : start + _CHECK_CHUNK_ROW_COUNT]
        dense = (chunk if isinstance(chunk, np.ndarray) else chunk.toarray()).astype(np.float64)
        with np.errstate(all="ignore"):
            invalid_rows = np.flatnonzero(~(np.vecdot(dense, dense) < max_squared_norm))
        if len(invalid_rows):
            _raise_invalid_feature(start + int(invalid_rows[0]), dense[invalid_rows[0]])


def _raise_invalid_feature(row_index: int, features: np.ndarray) -> NoReturn:
    """Raise RowError for the feature with the largest magnitude, or the first that is NaN."""
    feature_index = int(np.abs(features).argmax())
    value = float(features[feature_index])
    problem = "NaN" if np.isnan(value) else "infinite" if np.isinf(value) else "too large"
    raise RowError(row_index, f"feature {feature_index} is {problem}", value=value)
