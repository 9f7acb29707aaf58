"""The NumPy engine, which predicts in blocks of rows that fit in the CPU cache."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import RowError
from ..links.resolver import RowLinks
from ..modelfile.links import LinkModel
from ..sparse import MixedRows, SparseRows
from . import inputs, numpy_ops, threads
from .forking import delay_fork
from .linked import SingleRowLinkHead
from .network import FoldedNetwork, InputTransform, OutputKind

_FLOAT32 = np.dtype(np.float32)
_BLOCK_ACTIVATION_COUNT = 2**20  # the target for a block's row_count * width
_MAX_BLOCK_INPUT_COUNT = 4 * 2**20  # bounds a block's input, in dense values
_SPARSE_VALUE_COST = 12  # one stored sparse value costs about this many dense ones
_MIN_SPARSIFIED_FEATURE_COUNT = 512  # narrower dense input is never converted to sparse


class CpuEngine:
    """Runs a folded network with NumPy. It is safe to use from several threads."""

    # The outputs for which `run` itself validates the indices of a CSR matrix.
    csr_checking_outputs: Collection[OutputKind] = ()

    def __init__(self, input_transform: InputTransform, network: FoldedNetwork) -> None:
        self._input_transform = input_transform
        self._network = network
        self._feature_count = len(network.weights[0])
        self._width = network.width
        self._batch_ops = numpy_ops.create_batch_ops(self._width)
        self._row_ops = numpy_ops.create_single_row_ops(self._width, len(network.biases[-1]))
        # A vector times a narrow matrix is faster if the matrix is column-major.
        *hidden_weights, output_weight = network.weights
        self._row_network = replace(
            network, weights=[*hidden_weights, np.asfortranarray(output_weight)]
        )
        self._link_head = SingleRowLinkHead(network.links, network) if network.links else None
        self._may_sparsify = self._feature_count >= _MIN_SPARSIFIED_FEATURE_COUNT
        if bins := input_transform.bins:
            slots = bins.assign_slots(self._feature_count)
            self._slot_count, self._slot_by_feature, self._slot_by_bin = slots
        # BLAS repacks the weights for every block, so large weights need more rows to amortize it.
        weight_count = sum(weight.size for weight in network.weights)
        self._block_row_count = max(
            _BLOCK_ACTIVATION_COUNT // self._width, min(weight_count // 1024, 1024), 16
        )

    def run(self, x: Any, output: OutputKind) -> np.ndarray:
        """Compute `output` for every row of `x`.

        Args:
            x: Raw features, shape (row_count, feature_count): an array, `SparseRows`, `MixedRows`
                or a SciPy CSR matrix.
            output: What to return for each row.

        Returns:
            For "labels", shape (row_count,). Otherwise a float32 matrix with `row_count` rows.

        Raises:
            RowError: A feature is NaN, infinite or too large.
        """
        row_count = x.shape[0]
        if row_count == 1 and self._input_transform.shift is None:
            return self._run_row(x.to_sparse_rows() if type(x) is MixedRows else x, output)
        block_row_count = self._choose_block_row_count(x)
        if row_count <= block_row_count:
            return self._run_block(x, output)
        template = self._run_block(np.zeros((0, self._feature_count), np.float32), output)
        result = np.empty((row_count, *template.shape[1:]), template.dtype)

        def fill_block(start: int) -> None:
            rows = slice(start, start + block_row_count)
            try:
                result[rows] = self._run_block(x[rows], output)
            except RowError as error:
                raise error.add_row_offset(start) from None

        # A file's last chunk would leave the pool idle. Any other caller has the threads of BLAS.
        threads.run_parallel_if_in_pool(fill_block, range(0, row_count, block_row_count))
        return result

    def set_link_network(self, links: LinkModel) -> None:
        """Use the link network of `links`, whose weights have the same shapes as before."""
        self._link_head = SingleRowLinkHead(links, self._network)

    def run_linked(self, x: Any, links: RowLinks, output: OutputKind) -> np.ndarray:
        """Compute "labels" or "probabilities" for the single row `x` and its `links`."""
        assert self._link_head is not None
        return self._link_head.predict_row(self.run(x, "linking"), links, output)

    @delay_fork
    def _run_row(self, x: Any, output: OutputKind) -> np.ndarray:
        """Run one row as a vector, with few NumPy calls. The standardization must be folded."""
        weight = self._network.weights[0]
        if type(x) is not np.ndarray:
            values = x.data
            weight = weight.take(x.indices, 0)
        else:
            values = x[0]
            if self._may_sparsify and len(indices := (values != 0).nonzero()[0]) * 4 < len(values):
                values = values[indices]
                weight = weight.take(indices, 0)
        if values.dtype is not _FLOAT32:
            values = inputs.to_float32(values)
        if not np.vdot(values, values) < self._input_transform.max_squared_norm:
            inputs.check_rows(x, self._input_transform.max_squared_norm)
        first_product = values.dot(weight)
        first_product += self._network.biases[0]
        if bins := self._input_transform.bins:
            if type(x) is np.ndarray:
                bin_values = x[0].take(bins.feature_indices)
            else:
                slots = np.bincount(self._slot_by_feature.take(x.indices), x.data, self._slot_count)
                bin_values = slots.take(self._slot_by_bin)
            activations = bins.compute_activations(bin_values.astype(np.float32, copy=False))
            first_product += activations.dot(bins.weight)
        return self._row_network.forward(first_product, self._row_ops, output)[None]

    def _choose_block_row_count(self, x: Any) -> int:
        cost_per_row = self._feature_count
        if not isinstance(x, np.ndarray) and self._input_transform.shift is None:
            sparse_cost_per_row = x.nnz * _SPARSE_VALUE_COST // max(x.shape[0], 1) + 1
            cost_per_row = min(cost_per_row, sparse_cost_per_row)
        return max(min(self._block_row_count, _MAX_BLOCK_INPUT_COUNT // cost_per_row), 1)

    @delay_fork
    def _run_block(self, x: Any, output: OutputKind) -> np.ndarray:
        transform = self._input_transform
        x = self._convert_block(x)
        if type(x) is MixedRows:
            stored_arrays = [x.dense_features, x.sparse_features.data]
        else:
            stored_arrays = [x if isinstance(x, np.ndarray) else x.data]
        # The block's squared norm bounds each row's, so valid input needs only one reduction.
        if not sum(np.vdot(array, array) for array in stored_arrays) < transform.max_squared_norm:
            inputs.check_rows(x, transform.max_squared_norm)
        first_product = x @ self._network.weights[0]
        first_product += self._network.biases[0]
        if bins := transform.bins:
            bin_values = self._gather_bin_values(x, bins.feature_indices)
            first_product += bins.compute_activations(bin_values) @ bins.weight
        return self._network.forward(first_product, self._batch_ops, output)

    def _convert_block(self, x: Any) -> Any:
        """Return `x` in float32: standardized if that is not folded, and in its cheapest format."""
        transform = self._input_transform
        if not isinstance(x, np.ndarray):
            is_mixed = type(x) is MixedRows
            sparse_cost = (x.sparse_features if is_mixed else x).nnz * _SPARSE_VALUE_COST
            if sparse_cost <= x.shape[0] * self._feature_count and transform.shift is None:
                if is_mixed:
                    return MixedRows(inputs.to_float32(x.dense_features), x.sparse_features)
                if x.data.dtype == np.float32:
                    return x
                return SparseRows(inputs.to_float32(x.data), x.indices, x.indptr, x.shape)
            x = x.toarray()
        if transform.shift is not None:
            x = transform.standardize_rows(x)
        x = inputs.to_float32(x)
        is_sparse_cheaper = self._may_sparsify and len(x) and _is_sparse_cheaper(x)
        return SparseRows.from_dense(x) if is_sparse_cheaper else x

    def _gather_bin_values(self, x: Any, feature_indices: np.ndarray) -> np.ndarray:
        """Return x[:, feature_indices] as a dense array, shape (row_count, bin_count)."""
        if type(x) is MixedRows:
            is_dense = feature_indices.max() < x.dense_features.shape[1]
            x = x.dense_features if is_dense else x.to_sparse_rows()
        if isinstance(x, np.ndarray):
            return x.take(feature_indices, 1)
        slot_indices = self._slot_by_feature.take(x.indices)
        slots = SparseRows(x.data, slot_indices, x.indptr, (x.shape[0], self._slot_count))
        return slots.toarray().astype(np.float32).take(self._slot_by_bin, 1)


def _is_sparse_cheaper(x: np.ndarray) -> bool:
    """Estimate from up to four rows whether a sparse product costs under half of a dense one."""
    sample = x[:: len(x) // 4 + 1]
    return int(np.count_nonzero(sample != 0)) * 2 * _SPARSE_VALUE_COST < sample.size
