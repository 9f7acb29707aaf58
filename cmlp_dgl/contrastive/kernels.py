"""Differentiable matrix products and dropout, optimized because they dominate training time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.engines.threads import get_core_count

# oneDNN uses AVX-512 on AMD processors too, where torch's default backend, MKL, does not.
_USE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# If any dimension of a product is smaller, converting to oneDNN's layout costs more than it saves.
_ONEDNN_MIN_DIMENSION = 128
# With fewer output columns than this, MKL computes the transposed product several times faster.
_NARROW_OUTPUT_THRESHOLD = 16


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. On the CPU, the two share memory.

    A copy to a GPU is asynchronous, through pinned memory, so that the CPU prepares the next
    batch while the GPU works.
    """
    if isinstance(array, Tensor):
        return array.to(device)
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@dataclass
class SparseMatrix:
    """A float32 CSR matrix whose `values`, `indices` and `indptr` are tensors on `device`.

    The CSR layout of the transpose is computed on first use, usually by a backward pass.
    """

    host_matrix: sp.csr_matrix
    device: torch.device

    def __post_init__(self) -> None:
        self.shape: tuple[int, int] = self.host_matrix.shape
        self.values = to_device(self.host_matrix.data, self.device)
        self.indices = to_device(self.host_matrix.indices, self.device)
        self.indptr = to_device(self.host_matrix.indptr, self.device)

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, device: torch.device | str, **_: Any) -> "SparseMatrix":
        """Return this matrix on `device`, like `Tensor.to`, whose other options are ignored."""
        if torch.device(device) == self.device:
            return self
        return SparseMatrix(self.host_matrix, torch.device(device))

    @classmethod
    def from_tensor(cls, matrix: Tensor) -> "SparseMatrix":
        """Convert a dense or sparse 2-D tensor, keeping its device."""
        coo = matrix.detach().cpu().float().to_sparse_coo().coalesce()
        coo_arrays = (coo.values().numpy(), coo.indices().numpy())
        return cls(sp.csr_matrix(coo_arrays, tuple(matrix.shape)), matrix.device)

    @cached_property
    def _transposed_layout(self) -> list[Tensor]:
        """The transpose as [permutation of `values`, `indices`, `indptr`]."""
        csr = self.host_matrix
        value_indices = np.arange(csr.nnz, dtype=csr.indices.dtype)
        csc = sp.csr_matrix((value_indices, csr.indices, csr.indptr), csr.shape).tocsc()
        return [to_device(array, self.device) for array in (csc.data, csc.indices, csc.indptr)]

    @cached_property
    def _transposed_values(self) -> Tensor:
        return self.values.index_select(0, self._transposed_layout[0])

    def multiply(self, dense: Tensor, values: Tensor | None = None) -> Tensor:
        """Return `self @ dense`, without a gradient. `values` replace the stored non-zeros."""
        values = self.values if values is None else values
        return _multiply_csr(values, self.indices, self.indptr, dense)

    def multiply_transposed(self, dense: Tensor, values: Tensor | None = None) -> Tensor:
        """Return `self.T @ dense`, without a gradient. `values` are as in `multiply`."""
        permutation, indices, indptr = self._transposed_layout
        if values is None or values is self.values:
            return _multiply_csr(self._transposed_values, indices, indptr, dense)
        return _multiply_csr(values.index_select(0, permutation), indices, indptr, dense)


class SparseDenseBatch(NamedTuple):
    """A batch of feature rows: the columns of `sparse`, followed by the columns of `dense`."""

    sparse: "SparseMatrix | MixedMatrix"
    dense: Tensor


@dataclass
class MixedMatrix:
    """The matrix `sparse`, with `dense` in its columns `dense_indices`, where it has no element.

    Dense columns multiply several times faster as a tensor than in CSR layout.
    """

    sparse: SparseMatrix
    dense: Tensor
    dense_indices: Tensor

    def __post_init__(self) -> None:
        self.shape = self.sparse.shape
        self.device = self.sparse.device

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def host_matrix(self) -> sp.csr_matrix:
        """All columns as one CSR matrix."""
        row_count, dense_count = self.dense.shape
        indices = np.tile(self.dense_indices.cpu().numpy(), row_count)
        indptr = np.arange(row_count + 1) * dense_count
        dense = sp.csr_matrix((self.dense.cpu().numpy().ravel(), indices, indptr), self.shape)
        return self.sparse.host_matrix + dense


# A batch of feature rows, shape (row_count, feature_count).
FeatureBatch = Tensor | SparseMatrix | MixedMatrix


def _multiply_csr(values: Tensor, indices: Tensor, indptr: Tensor, dense: Tensor) -> Tensor:
    """Return CSR @ `dense`. On the CPU, `embedding_bag` is several times faster than sparse.mm."""
    dense = dense.detach().contiguous()
    values = values.to(dense.dtype)
    return F.embedding_bag(
        indices, dense, indptr, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def _multiply_dense(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, through the fastest backend for their shapes."""
    is_large = min(*left.shape, right.shape[1]) >= _ONEDNN_MIN_DIMENSION
    if _USE_ONEDNN and is_large and left.is_cpu and left.dtype == torch.float32:
        return F.linear(left.to_mkldnn(), right.T).to_dense()
    if left.is_cpu and right.shape[1] < _NARROW_OUTPUT_THRESHOLD:
        return (right.T.contiguous() @ left.T).T
    return left @ right


class _DenseMatmul(torch.autograd.Function):
    """`left @ right`, with `_multiply_dense` in the backward pass too."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _multiply_dense(left, right)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor]:
        left, right = ctx.saved_tensors
        grad_left = _multiply_dense(grad_output, right.T) if ctx.needs_input_grad[0] else None
        return grad_left, _multiply_dense(left.T, grad_output)


class _SparseMatmul(torch.autograd.Function):
    """`matrix @ dense`, with `values` as the non-zeros. Only `dense` gets a gradient."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: SparseMatrix, values: Tensor) -> Tensor:
        ctx.matrix = matrix
        ctx.values = values
        return matrix.multiply(dense, values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return ctx.matrix.multiply_transposed(grad_output, ctx.values), None, None


class _MixedMatmul(torch.autograd.Function):
    """`_SparseMatmul` for a `MixedMatrix`, with `block` in place of its dense columns."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, matrix: MixedMatrix, values: Tensor, block: Tensor
    ) -> Tensor:
        ctx.inputs = (matrix, values, block)
        block_output = _multiply_dense(block, weight.index_select(0, matrix.dense_indices))
        return matrix.sparse.multiply(weight, values) + block_output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        matrix, values, block = ctx.inputs
        grad_weight = matrix.sparse.multiply_transposed(grad_output, values)
        grad_weight[matrix.dense_indices] = _multiply_dense(block.T, grad_output)
        return grad_weight, None, None, None


class _PairDotProducts(torch.autograd.Function):
    """`z @ z.T` at the non-zeros of `pairs`: a sampled dense-dense matrix product (SDDMM)."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, pairs: SparseMatrix) -> Tensor:
        ctx.pairs = pairs
        ctx.save_for_backward(z)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
            sparsity_pattern = torch.sparse_csr_tensor(
                pairs.indptr,
                pairs.indices,
                pairs.values.to(z.dtype),
                pairs.shape,
                check_invariants=False,
            )
        return torch.sparse.sampled_addmm(sparsity_pattern, z[: len(pairs)], z.T, beta=0).values()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (z,) = ctx.saved_tensors
        pairs = ctx.pairs
        grad_output = grad_output.contiguous()
        grad_z = pairs.multiply_transposed(z[: len(pairs)], grad_output)
        grad_z[: len(pairs)] += pairs.multiply(z, grad_output)
        return grad_z, None


def multiply_with_dropout(
    x: FeatureBatch | SparseDenseBatch, weight: Tensor, input_dropout: float = 0.0
) -> Tensor:
    """Return `dropout(x) @ weight`, shape (row_count, output_count).

    Args:
        x: Shape (row_count, feature_count). Only dense columns get a gradient.
        weight: Shape (feature_count, output_count).
        input_dropout: The dropout rate on `x`. The caller passes 0 for evaluation.
    """
    if isinstance(x, SparseDenseBatch):
        sparse_weight, dense_weight = weight.split([x.sparse.shape[1], x.dense.shape[1]])
        sparse_output = multiply_with_dropout(x.sparse, sparse_weight, input_dropout)
        return sparse_output + multiply_with_dropout(x.dense, dense_weight, input_dropout)
    if isinstance(x, MixedMatrix):
        values = apply_dropout(x.sparse.values, input_dropout)
        return _MixedMatmul.apply(weight, x, values, apply_dropout(x.dense, input_dropout))
    if isinstance(x, SparseMatrix):
        return _SparseMatmul.apply(weight, x, apply_dropout(x.values, input_dropout))
    return _DenseMatmul.apply(apply_dropout(x, input_dropout), weight)


def compute_pair_dot_products(z: Tensor, pairs: SparseMatrix) -> Tensor:
    """Return z[i] · z[j] for each non-zero (i, j) of `pairs`, in the order of `pairs.values`.

    `z` has shape (node_count, width), and `pairs` (anchor_count, node_count). No row of `z` is
    gathered per pair.
    """
    return _PairDotProducts.apply(z, pairs)


def apply_dropout(x: Tensor, rate: float) -> Tensor:
    """Zero each element of `x` with probability `rate`, and rescale the rest to keep the mean.

    It follows torch's seed. On the CPU it draws one random byte per element, which is ten times
    faster than `F.dropout` and rounds `rate` to a multiple of 1/256.
    """
    byte_threshold = min(round(rate * 256), 255)
    if not byte_threshold:
        return x
    if not x.is_cpu:
        return F.dropout(x, rate)
    random_words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 8 + 1)
    random_bytes = random_words.view(np.uint8)[: x.numel()]
    keep_mask = torch.from_numpy((random_bytes >= byte_threshold).view(np.uint8))
    return x * keep_mask.view(x.shape).to(x.dtype).mul_(256 / (256 - byte_threshold))


@contextmanager
def configure_torch_for_training(
    device: torch.device, *, single_threaded: bool = False
) -> Iterator[None]:
    """Enable gradients, flush denormals and limit thread pools for the duration of the block.

    Weight decay produces denormal floats, which are slow. BLAS is limited to one thread so that
    NumPy's idle threads do not spin in competition with torch's. On exit, these settings and
    torch's random state are restored.

    Args:
        device: The training device, whose random state is restored too.
        single_threaded: Use one torch thread. A small job gains nothing from a second thread,
            and is much slower with it on a busy machine.
    """
    from threadpoolctl import threadpool_limits  # importing it sets an environment variable

    previous_thread_count = torch.get_num_threads()
    thread_count = 1 if single_threaded else min(previous_thread_count, get_core_count())
    # torch has no getter for this flag, so test whether a denormal product becomes 0.
    was_flushing_denormals = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.enable_grad(),
            threadpool_limits({"blas": 1, "openmp": thread_count}),
        ):
            torch.set_num_threads(thread_count)
            yield
    finally:
        torch.set_flush_denormal(was_flushing_denormals)
        torch.set_num_threads(previous_thread_count)
