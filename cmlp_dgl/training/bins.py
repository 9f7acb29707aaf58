"""Piecewise-linear encoding of numeric features (Gorishniy et al., 2022).

Each bin between two quantiles of a feature x adds one input column,

    activation = clip((x - lower_edge) / (upper_edge - lower_edge), 0, 1)

after the original features. Like a tree, the MLP can then fit a threshold at any quantile from the
first training step.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.contrastive.kernels import (
    FeatureBatch,
    MixedMatrix,
    SparseDenseBatch,
    SparseMatrix,
    to_device,
)
from cmlp_dgl.support.sampling import subsample_evenly

from .features import NodeFeatures
from .sample_sizes import STATISTICS_SAMPLE_SIZE
from .scaling import FeatureScaling

# An array with more numeric features is probably an embedding, whose components have no thresholds.
_MAX_BINNED_FEATURE_COUNT = 256
_QUANTILE_WINDOW_SIZE = 5  # sorted values per quantile
# Relative to the bin's distance from 0. A narrower bin would span too few float32 values.
_MIN_RELATIVE_BIN_WIDTH = 2e-3


def find_binnable_features(scaling: FeatureScaling) -> np.ndarray:
    """Return the indices of the non-binary, non-constant features, or none if they are too many.

    The components of an embedding column are neither returned nor counted.
    """
    is_numeric = scaling.non_binary_mask & (scaling.scale > 0)
    feature_indices = np.flatnonzero(is_numeric & ~scaling.schema.embedding_mask)
    if len(feature_indices) > _MAX_BINNED_FEATURE_COUNT:
        return feature_indices[:0]
    return feature_indices


@dataclass(frozen=True)
class QuantileBins:
    """Bin k spans `lower_edges[k]` to `upper_edges[k]` of the scaled feature `feature_indices[k]`.

    All arrays have shape (bin_count,). Training reads `(activation - shift) * scale`: each bin has
    mean 0, and the variances of one feature's bins sum to 1.
    """

    feature_indices: np.ndarray
    lower_edges: np.ndarray
    upper_edges: np.ndarray
    shift: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(
        cls, source: NodeFeatures, nodes: np.ndarray, bins_per_feature: int
    ) -> "QuantileBins | None":
        """Fit at most `bins_per_feature` bins to each binnable feature, on a sample of `nodes`.

        A feature with fewer than two bins is omitted. Returns None if no feature remains.
        """
        scaling = source.scaling
        feature_indices = find_binnable_features(scaling)
        if not bins_per_feature or not len(feature_indices):
            return None
        batch = source.get_batch(subsample_evenly(nodes, STATISTICS_SAMPLE_SIZE))
        sample = _select_dense_columns(batch, feature_indices).cpu().numpy()
        fields_by_feature = []
        for feature_index, values in zip(feature_indices, sample.T, strict=True):
            scaled_shift = abs(scaling.shift[feature_index] * scaling.scale[feature_index])
            edges = _compute_bin_edges(values.astype(np.float64), bins_per_feature, scaled_shift)
            bin_count = len(edges) - 1
            if bin_count < 2:
                continue
            activations = np.clip((values[:, None] - edges[:-1]) / np.diff(edges), 0, 1)
            shift = activations.mean(0)
            scale = np.full(bin_count, activations.var(0).sum() ** -0.5)
            fields_by_feature.append(
                (np.full(bin_count, feature_index), edges[:-1], edges[1:], shift, scale)
            )
        if not fields_by_feature:
            return None
        return cls(*map(np.concatenate, zip(*fields_by_feature, strict=True)))


def _compute_anonymous_quantiles(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return evenly spaced quantiles from minimum to maximum, none of them a single row's value.

    The model file stores them. Each is the median of a window of sorted values if that value
    repeats, and otherwise the window's mean. Windows do not overlap, so a short sample has fewer
    than `max_count`.
    """
    window_size = min(_QUANTILE_WINDOW_SIZE, len(values))
    window_count = min(max_count, len(values) // window_size)
    starts = np.linspace(0, len(values) - window_size, window_count).astype(int)
    windows = np.sort(values)[starts[:, None] + np.arange(window_size)]
    medians = windows[:, window_size // 2]
    is_repeated = (windows == medians[:, None]).sum(1) > 1
    return np.where(is_repeated, medians, windows.mean(1))


def _compute_bin_edges(values: np.ndarray, max_bin_count: int, scaled_shift: float) -> np.ndarray:
    """Return increasing quantiles of `values`, without those that would make a bin too narrow.

    `scaled_shift` is the magnitude of the mean that scaling subtracted from `values`.
    """
    first_quantile, *other_quantiles = _compute_anonymous_quantiles(values, max_bin_count + 1)
    edges = [first_quantile]
    for quantile in other_quantiles:
        if quantile - edges[-1] > _MIN_RELATIVE_BIN_WIDTH * (abs(quantile) + scaled_shift) + 1e-6:
            edges.append(quantile)
    return np.array(edges)


def _select_dense_columns(x: FeatureBatch, column_indices: np.ndarray | Tensor) -> Tensor:
    """Return `x[:, column_indices]` as a dense tensor. An index may repeat."""
    if isinstance(x, MixedMatrix):
        x = x.sparse  # only embeddings are in its dense block, and they are never binned
    if isinstance(x, SparseMatrix):
        unique_indices, column_indices = np.unique(column_indices, return_inverse=True)
        x = to_device(x.host_matrix[:, unique_indices].toarray(), x.device)
    return x.gather(1, to_device(column_indices, x.device).expand(len(x), -1))


class BinnedFeatures:
    """A `FeatureSource` that appends the standardized bin activations to the rows of `source`."""

    def __init__(self, source: NodeFeatures, bins: QuantileBins) -> None:
        self._source = source
        self.device = source.device
        self.feature_count = source.feature_count + len(bins.feature_indices)
        self.is_dense_on_device = source.is_dense_on_device
        self._feature_indices: np.ndarray | Tensor = bins.feature_indices
        if self.is_dense_on_device:
            self._feature_indices = to_device(bins.feature_indices, self.device)
        # Bounds and an affine map that fold the standardization into the activation.
        slopes = bins.scale / (bins.upper_edges - bins.lower_edges)
        minimums = -bins.shift * bins.scale
        coefficients = [
            slopes,
            minimums - slopes * bins.lower_edges,
            minimums,
            minimums + bins.scale,
        ]
        self._coefficients = torch.tensor(np.stack(coefficients), device=self.device).float()

    def get_batch(self, nodes: np.ndarray) -> FeatureBatch | SparseDenseBatch:
        """Return the features and bin activations of `nodes`, shape (len(nodes), feature_count)."""
        x = self._source.get_batch(nodes)
        slopes, intercepts, minimums, maximums = self._coefficients
        activations = _select_dense_columns(x, self._feature_indices)
        activations.mul_(slopes).add_(intercepts).clamp_(minimums, maximums)
        if isinstance(x, Tensor):
            return torch.cat([x, activations], 1)
        return SparseDenseBatch(x, activations)
