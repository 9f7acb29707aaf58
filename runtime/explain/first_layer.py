"""The first layer, as a function of a row's differences from the baseline.

The baseline is the model's `input.shift`: the training mean of each continuous feature, and 0 for
an indicator such as a word. A categorical column has the training frequencies of its categories.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..encoders.schema import FeatureSchema
from ..engines import inputs
from ..engines.network import fold_model
from ..modelfile.model import ModelFile
from ..sparse import MixedRows, SparseRows
from ..tools.histograms import TERM_COUNTS_TENSOR


class Differences(NamedTuple):
    """The standardized inputs of a block of rows, minus those of the baseline.

    Attributes:
        dense: Shape (row_count, dense_input_count): the dense features, the bins, and a -1 for each
            categorical column, whose weight is that column's input to the layer at the baseline.
        sparse: The other features, shape (row_count, feature_count), or None if there are none.
    """

    dense: np.ndarray
    sparse: SparseRows | None


class FirstLayer:
    """Computes the first layer's pre-activations, and splits a contribution among its inputs.

    Attributes:
        network: The model's network for standardized features.
        baseline_product: The baseline's pre-activations, shape (1, output_count).
        column_names: The columns with one contribution each. The remaining features, which are
            words or an array's indicators, have a contribution only in the rows that contain them.
    """

    def __init__(self, model: ModelFile) -> None:
        shift = model.tensors["input.shift"]
        scale = model.tensors["input.scale"]
        identity = {"input.shift": np.zeros_like(shift), "input.scale": np.ones_like(scale)}
        transform, self.network = fold_model(replace(model, tensors=model.tensors | identity))
        self._shift = shift
        self._scale = scale
        self._max_squared_norm = transform.max_squared_norm
        self._bins = bins = transform.bins
        self._weight = weight = self.network.weights[0]

        prefix_length = model.preprocessor.dense_feature_count if model.preprocessor else 0
        is_dense = shift * scale != 0
        is_dense[:prefix_length] = True
        if bins:
            is_dense[bins.feature_indices] = True
        self._dense_indices = dense_indices = np.flatnonzero(is_dense)
        self._dense_shift = shift[dense_indices]
        self._dense_scale = scale[dense_indices]
        self._sparse_scale = np.where(is_dense, 0, scale)
        self._slot_by_feature = np.where(is_dense, is_dense.cumsum() - 1, len(dense_indices))

        # For each dense input: its weight, and a feature of the column that it belongs to.
        input_weights = [weight[dense_indices]]
        input_features = [dense_indices]
        self.baseline_product = self.network.biases[0][None].copy()
        if bins:
            self._slot_by_bin = self._slot_by_feature[bins.feature_indices]
            self._baseline_activations = bins.compute_activations(np.zeros_like(bins.starts))
            self.baseline_product += self._baseline_activations @ bins.weight
            input_weights.append(bins.weight)
            input_features.append(bins.feature_indices)
        schema = FeatureSchema.from_preprocessor(model.preprocessor, len(scale))
        categories = [c.feature_indices for c in schema.columns if c.feature_type == "category"]
        for indices in categories:
            frequencies = _get_category_frequencies(model, indices)
            mean_weight = (frequencies * self._sparse_scale[indices])[None] @ weight[indices]
            self.baseline_product += mean_weight
            input_weights.append(mean_weight)
            input_features.append(np.array(indices[:1]))
        self._category_count = len(categories)
        self._dense_weight = np.concatenate(input_weights, dtype=np.float32)

        names, name_by_feature = schema.map_features_to_columns()
        name_by_input = name_by_feature[np.concatenate(input_features)]
        self._input_order = name_by_input.argsort(kind="stable")
        name_indices, self._column_starts = np.unique(
            name_by_input[self._input_order], return_index=True
        )
        self.column_names = [names[index] for index in name_indices]
        self._column_by_feature = np.full(len(scale), -1)  # -1 if the feature is not a category
        for indices in categories:
            self._column_by_feature[indices] = name_indices.searchsorted(name_by_feature[indices])

    def estimate_value_count(self, x: Any) -> int:
        """Return about how many floats the largest arrays need for all rows of `x`."""
        if isinstance(x, np.ndarray):
            sparse_count = np.count_nonzero(x) if len(self._dense_indices) < x.shape[1] else 0
        else:
            sparse_count = (x.sparse_features if isinstance(x, MixedRows) else x).nnz
        output_count = self._weight.shape[1]
        return int(
            x.shape[0] * (len(self._dense_weight) + output_count) + sparse_count * output_count
        )

    def compute_differences(self, x: Any) -> Differences:
        """Standardize `x`, a dense or sparse feature matrix. Raises `RowError` as engines do."""
        dense, sparse = self._split_features(x)
        dense_count = dense.shape[1]
        differences = np.empty((len(dense), len(self._dense_weight)), np.float32)
        standardized = differences[:, :dense_count]
        with np.errstate(all="ignore"):  # `check_rows` reports any overflow
            standardized[:] = (dense - self._dense_shift) * self._dense_scale
            squared_norm = np.vdot(standardized, standardized)
            if sparse is not None:
                data = (sparse.data * self._sparse_scale.take(sparse.indices)).astype(np.float32)
                sparse = SparseRows(data, sparse.indices, sparse.indptr, sparse.shape)
                squared_norm += data.dot(data)
            if not squared_norm < self._max_squared_norm:
                rows = x if isinstance(x, np.ndarray) else x.toarray()
                inputs.check_rows(rows, np.inf)
                inputs.check_rows((rows - self._shift) * self._scale, self._max_squared_norm)
        bins_end = len(self._dense_weight) - self._category_count
        if self._bins:
            activations = self._bins.compute_activations(standardized.take(self._slot_by_bin, 1))
            differences[:, dense_count:bins_end] = activations - self._baseline_activations
        differences[:, bins_end:] = -1
        return Differences(differences, sparse)

    def _split_features(self, x: Any) -> tuple[np.ndarray, Any]:
        """Return the dense features of `x`, and a CSR matrix with at least the others, or None."""
        dense_count = len(self._dense_indices)
        if isinstance(x, np.ndarray):
            if dense_count == x.shape[1]:
                return x, None
            return x.take(self._dense_indices, 1), SparseRows.from_dense(x)
        if isinstance(x, MixedRows):
            if dense_count == x.dense_features.shape[1]:
                return x.dense_features, x.sparse_features
            x = x.to_sparse_rows()
        slots = self._slot_by_feature.take(x.indices)
        # The last slot collects the features that are not dense.
        by_slot = SparseRows(x.data, slots, x.indptr, (x.shape[0], dense_count + 1)).toarray()
        return by_slot[:, :-1], x

    def compute_product(self, differences: Differences) -> np.ndarray:
        """Return the pre-activations, as `FoldedNetwork.forward` takes them."""
        dense, sparse = differences
        product = dense.dot(self._dense_weight)
        product += self.baseline_product
        if sparse is not None and len(dense) == 1:  # avoids the overhead of `SparseRows`
            product += sparse.data.dot(self._weight.take(sparse.indices, 0))
        elif sparse is not None:
            product += sparse @ self._weight
        return np.asarray(product)

    def compute_contributions(
        self, differences: Differences, multipliers: np.ndarray
    ) -> tuple[np.ndarray, SparseRows | None]:
        """Return the contributions of `column_names`, and those of the remaining features.

        Args:
            differences: The rows.
            multipliers: Those of the pre-activations, shape (row_count, output_count).

        Returns:
            Shapes (row_count, len(column_names)) and (row_count, feature_count). The second is None
            if `differences.sparse` is, and may store zeros.
        """
        dense, sparse = differences
        by_input = multipliers.dot(self._dense_weight.T)
        by_input *= dense
        by_column = np.add.reduceat(by_input.take(self._input_order, 1), self._column_starts, 1)
        if sparse is None:
            return by_column, None
        row_indices = np.arange(len(dense)).repeat(sparse.indptr[1:] - sparse.indptr[:-1])
        values = np.vecdot(self._weight.take(sparse.indices, 0), multipliers.take(row_indices, 0))
        values *= sparse.data
        if self._category_count:
            column_indices = self._column_by_feature.take(sparse.indices)
            category_values = values * (column_indices >= 0)
            np.add.at(by_column, (row_indices, column_indices), category_values)
            values -= category_values
        return by_column, SparseRows(values, sparse.indices, sparse.indptr, sparse.shape)


def _get_category_frequencies(model: ModelFile, feature_indices: Any) -> np.ndarray:
    """Return each category's frequency in training. Before format 3 they count as equal."""
    term_counts = model.extra_tensors.get(TERM_COUNTS_TENSOR, np.zeros(0))
    counts = term_counts[feature_indices] if len(term_counts) else np.zeros(len(feature_indices))
    return np.asarray(counts / counts.sum() if counts.any() else counts + 1 / len(counts))
