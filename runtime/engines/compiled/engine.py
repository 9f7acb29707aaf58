"""The Numba engine, which passes rows to the compiled kernel and splits large batches by thread."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ...errors import RowError
from ...links.resolver import RowLinks
from ...modelfile.links import LinkModel
from ...sparse import MixedRows, SparseRows
from .. import inputs, threads
from ..cpu import CpuEngine
from ..network import FoldedNetwork, InputTransform, OutputKind
from . import kernels, packing, row_kernels
from .kernels import FEW_ROW_COUNT
from .matmul import MIN_SPLIT_WEIGHT_COUNT
from .spin_worker import spin_worker
from .term_kernels import merge_terms

# Importing this module compiles every kernel of a prediction, so one import fills the disk cache.
__all__ = ["CompiledEngine", "merge_terms"]

# Called without Numba's dispatcher, which takes 0.5 µs. So every array must be C-contiguous, and
# have the dtype and the dimensions of the kernel's signature.
_forward = kernels.forward.get_overload(kernels.forward.signatures[0])

_FLOAT32 = np.dtype(np.float32)
_INT32 = np.dtype(np.int32)
_INT64 = np.dtype(np.int64)
_MODE_BY_OUTPUT = {
    "labels": row_kernels.LABELS,
    "logits": row_kernels.LOGITS,
    "probabilities": row_kernels.PROBABILITIES,
    "linking": row_kernels.LOGITS,
}

# Costs are in dense multiply-adds.
_MIN_SPLIT_COST = 250_000  # a cheaper batch gains nothing even from a thread that is spinning
_MIN_COST_PER_THREAD = 4_000_000  # below this, thread wake-up takes longer than it saves
_MAX_CHUNK_COST = 100_000_000  # bounded, so that a late or preempted thread takes fewer chunks
_SPARSE_VALUE_COST = 2  # per weight that a stored sparse value is multiplied with
_BINNED_FEATURE_COST = 4  # per hidden unit
_ROW_OVERHEAD_COST = 3000
_WEIGHT_READ_COST = 4  # per weight, in a batch of few rows
# The spin worker occupies a core between batches. It joins a batch that does not repay a wake-up
# only if the pause before that batch is shorter than a few times the batch itself.
_MAX_IDLE_SECONDS_PER_COST = 5e-11


class CompiledEngine(CpuEngine):
    """Runs a folded network with `kernels.forward`. The output "embeddings" still uses NumPy.

    With `int8`, large layers use quantized weights and activations. A dense row whose two best
    classes are then nearly tied is recomputed in float32.
    """

    def __init__(
        self, input_transform: InputTransform, network: FoldedNetwork, *, int8: bool = False
    ) -> None:
        super().__init__(input_transform, network)
        if input_transform.shift is None:  # otherwise NumPy reads the rows first
            self.csr_checking_outputs = ("probabilities", "labels", "logits", "linking")
        self._int8 = int8
        self._parameters, self._plan = packing.pack_network(input_transform, network, int8=int8)
        header = self._plan[0]
        self._float32_plan = None
        if header[packing.MIN_MARGIN_OFFSET]:
            self._float32_plan = packing.make_float32_plan(self._plan)
        class_count = len(network.biases[-1])
        self._column_count_by_output = {
            "labels": 0,
            "logits": class_count,
            "probabilities": class_count,
            "linking": network.extra_column_count or class_count,
        }
        # A row's cost, apart from the product of its features with the first layer.
        self._fixed_row_cost = (
            sum(weight.size for weight in network.weights[1:])
            + _BINNED_FEATURE_COST * int(header[packing.BINNED_FEATURE_COUNT]) * self._width
            + _ROW_OVERHEAD_COST
        )
        # The cost of few rows that two threads can share, in the layers that are large enough.
        split_costs = [
            _WEIGHT_READ_COST * weight.size * (weight.size >= MIN_SPLIT_WEIGHT_COUNT and not int8)
            for weight in network.weights
        ]
        self._few_dense_rows_cost = sum(split_costs)
        self._few_sparse_rows_cost = sum(split_costs[1:])

    def set_link_network(self, links: LinkModel) -> None:
        """See `CpuEngine.set_link_network`."""
        network = replace(self._network, links=links)
        self._parameters, _ = packing.pack_network(self._input_transform, network, int8=self._int8)

    def run_linked(self, x: Any, links: RowLinks, output: OutputKind) -> np.ndarray:
        """See `CpuEngine.run_linked`."""
        channel_counts, vector_indices, vectors = links
        if not channel_counts:
            return self.run(x, output)
        packed_links = np.array([len(channel_counts), *channel_counts, *vector_indices], _INT64)
        return self.run(x, output, packed_links, vectors)

    def run(
        self,
        x: Any,
        output: OutputKind,
        packed_links: np.ndarray | None = None,
        vectors: np.ndarray | None = None,
    ) -> np.ndarray:
        """See `CpuEngine.run`, and `kernels.forward` for a single row's links."""
        if output == "embeddings":
            return super().run(x, output)
        row_count = x.shape[0]
        if output == "labels":
            result = np.empty(row_count, _INT64)
        else:
            result = np.empty((row_count, self._column_count_by_output[output]), _FLOAT32)
        if row_count > FEW_ROW_COUNT:
            cost = self._estimate_cost(x, row_count)
        else:
            is_dense = type(x) is np.ndarray
            cost = self._few_dense_rows_cost if is_dense else self._few_sparse_rows_cost
        if cost < _MIN_SPLIT_COST or (thread_count := threads.get_thread_count()) == 1:
            self._run_kernel(x, result, output, 0, packed_links, vectors, None)
            return result
        max_idle_seconds = cost * _MAX_IDLE_SECONDS_PER_COST
        if cost >= 2 * _MIN_COST_PER_THREAD:
            chunk_count = _count_chunks(cost, thread_count)
            if chunk_count > 2 and row_count > FEW_ROW_COUNT:
                self._run_chunks(x, result, output, chunk_count)
                return result
            max_idle_seconds = math.inf
        mailbox = spin_worker.acquire_mailbox(max_idle_seconds)
        try:
            self._run_kernel(x, result, output, 0, packed_links, vectors, mailbox)
        finally:
            spin_worker.release_mailbox(mailbox)
        return result

    def _estimate_cost(self, x: Any, row_count: int) -> int:
        """Return the cost of the batch `x`, in dense multiply-adds."""
        inputs_per_row = self._feature_count
        if type(x) is not np.ndarray and self._input_transform.shift is None:
            value_count = x.nnz if type(x) is MixedRows else len(x.data)  # SciPy's `nnz` is slow
            inputs_per_row = _SPARSE_VALUE_COST * value_count // row_count
        return row_count * (inputs_per_row * self._width + self._fixed_row_cost)

    def _run_chunks(self, x: Any, result: np.ndarray, output: OutputKind, chunk_count: int) -> None:
        """Fill `result` for `x` on the thread pool, in at most `chunk_count` ranges of rows."""

        def run_chunk(rows: slice) -> None:
            chunk = _slice_rows(x, rows)
            self._run_kernel(chunk, result[rows], output, rows.start, None, None, None)

        row_count = len(result)
        rows_per_thread = -(-row_count // min(threads.get_thread_count(), chunk_count))
        min_chunk_size = min(kernels.BLOCK_ROW_COUNT, rows_per_thread)
        chunk_size = max(-(-row_count // chunk_count), min_chunk_size)
        starts = range(0, row_count, chunk_size)
        threads.run_parallel(run_chunk, [slice(start, start + chunk_size) for start in starts])

    def _run_kernel(
        self,
        x: Any,
        result: np.ndarray,
        output: OutputKind,
        row_offset: int,
        packed_links: np.ndarray | None,
        vectors: np.ndarray | None,
        mailbox: np.ndarray | None,
    ) -> None:
        """Fill `result` for `x`, which starts at row `row_offset` of its batch."""
        if self._input_transform.shift is not None:
            x = x if isinstance(x, np.ndarray) else x.toarray()
            x = self._input_transform.standardize_rows(x)
        if type(x) is np.ndarray:
            dense = x
            indptr = indices = data = None
        elif type(x) is MixedRows:
            dense = x.dense_features
            indptr, indices, data = _to_csr_arrays(x.sparse_features)
        else:
            dense = None
            indptr, indices, data = _to_csr_arrays(x)
        if dense is not None and (dense.dtype is not _FLOAT32 or not dense.flags.c_contiguous):
            dense = np.require(inputs.to_float32(dense), None, ["C", "A"])
        scores, labels = (None, result) if output == "labels" else (result, None)
        if self._float32_plan is not None and labels is None:
            labels = np.empty(len(result), _INT64)  # the kernel writes LOW_MARGIN here
        invalid_row = _forward(
            self._parameters,
            self._plan,
            vectors,
            dense,
            indptr,
            indices,
            data,
            packed_links,
            scores,
            labels,
            mailbox,
            _MODE_BY_OUTPUT[output],
        )
        if invalid_row != kernels.NO_INVALID_ROW:
            self._raise_invalid_row(x, invalid_row, row_offset)
        if self._float32_plan is None or dense is None:
            return
        if len(rows := np.flatnonzero(labels == kernels.LOW_MARGIN)):
            result[rows] = self._run_in_float32(dense[rows], output, packed_links, vectors)

    def _run_in_float32(
        self,
        dense: np.ndarray,
        output: OutputKind,
        packed_links: np.ndarray | None,
        vectors: np.ndarray | None,
    ) -> np.ndarray:
        """Return `output` for valid rows in the kernel's layout, without the int8 weights."""
        scores = np.empty((len(dense), self._column_count_by_output[output]), _FLOAT32)
        labels = np.empty(len(dense), _INT64)
        features = (dense, None, None, None)
        mode = _MODE_BY_OUTPUT[output]
        plan = self._float32_plan
        _forward(
            self._parameters, plan, vectors, *features, packed_links, scores, labels, None, mode
        )
        return labels if output == "labels" else scores

    def _raise_invalid_row(self, x: Any, row_index: int, row_offset: int) -> NoReturn:
        """Raise the error for a row of `x` that the kernel rejected."""
        if not isinstance(x, np.ndarray):
            inputs.check_csr(x.sparse_features if type(x) is MixedRows else x)
        try:
            row = _slice_rows(x, slice(row_index, row_index + 1))
            # Half the bound, so that float64 rejects every row that the kernel's float32 did.
            inputs.check_rows(row, self._input_transform.max_squared_norm / 2)
        except RowError as error:
            raise error.add_row_offset(row_offset + row_index) from None
        reason = "its values are too large, although those with the same index cancel"
        raise RowError(row_offset + row_index, reason)


def _count_chunks(cost: int, thread_count: int) -> int:
    """Return a chunk count for a batch of `cost`: a multiple of the threads that it repays."""
    thread_count = min(thread_count, cost // _MIN_COST_PER_THREAD)
    return thread_count * (cost // (thread_count * _MAX_CHUNK_COST) + 1)


def _slice_rows(x: Any, rows: slice) -> Any:
    """Return `x[rows]` without copying the values, which slicing a SciPy matrix would do."""
    if hasattr(x, "tocsr"):
        x = SparseRows(x.data, x.indices, x.indptr, x.shape)
    return x[rows]


def _to_csr_arrays(x: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (indptr, indices, data) as contiguous vectors, of int32, int32 and float32."""
    indptr = x.indptr
    indices = x.indices
    data = x.data
    if indptr.dtype is not _INT32 or indices.dtype is not _INT32:
        indptr = indptr.astype(_INT32)
        indices = indices.astype(_INT32, copy=False)
    if data.dtype is not _FLOAT32:
        data = inputs.to_float32(data)
    return indptr.ravel(), indices.ravel(), data.ravel()
