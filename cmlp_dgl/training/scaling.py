"""Fit the per-feature shift and scale that the model file stores.

A continuous feature is mostly non-zero and not binary. It is standardized. An indicator feature
is mostly zero, or binary. It is not centered, so that it stays sparse, and its non-zero values are
scaled to about 1. Beside a bag of words, all embeddings together get the L2 norm of the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.data.dataset import Features, iter_row_chunks
from runtime.encoders.preprocessor import Preprocessor
from runtime.encoders.schema import MIN_EMBEDDING_WIDTH, FeatureSchema

# An indicator keeps its magnitude relative to the median indicator, up to this factor either way.
_MAX_MAGNITUDE_RATIO = 4.0
_SPARSE_DENSITY_THRESHOLD = 0.15  # below this fraction of non-zeros, sparse products are faster
_DENSE_FEATURE_THRESHOLD = 0.5  # above this fraction of non-zeros, a feature may be centered
_MIN_VOCABULARY_SIZE = 100  # word features, below which rows are not a bag of words
_MIN_WORDS_PER_ROW = 2.5  # an array with fewer non-zero indicators per row has one-hot categories
# An embedding's component is numerically constant below both of these standard deviations.
_NEGLIGIBLE_DEVIATION = 1e-5
_NEGLIGIBLE_RELATIVE_DEVIATION = 1e-3  # relative to the embedding's median component


@dataclass(frozen=True)
class FeatureScaling:
    """The transform (x - shift) * scale, with the feature statistics that training needs.

    All arrays have shape (feature_count,). Rows are not normalized, because LayerNorm does that.
    """

    shift: np.ndarray
    scale: np.ndarray
    density: np.ndarray  # the fraction of non-zero values before scaling
    mean_squares: np.ndarray  # after scaling
    non_binary_mask: np.ndarray  # False if a feature is all 0, or 0 and one other value
    is_bag_of_words: bool  # whether rows are mostly words of a large vocabulary, which suit dropout
    schema: FeatureSchema

    @property
    def row_length(self) -> float:
        """The root-mean-square L2 norm of a scaled row, or 1 if that is 0.

        Embeddings count only if they are the only features.
        """
        other_sum = self.mean_squares[~self.schema.embedding_mask].sum()
        return float(np.sqrt(other_sum or self.mean_squares.sum())) or 1.0

    @property
    def is_sparse(self) -> bool:
        """Whether the features other than embeddings are faster to multiply as a sparse matrix."""
        density = self.density[~self.schema.embedding_mask]
        return bool(len(density) and density.mean() < _SPARSE_DENSITY_THRESHOLD)

    def multiply_scale(self, factor: np.ndarray | float) -> "FeatureScaling":
        """Return a copy with `scale` multiplied by `factor`: a scalar, or one per feature."""
        return replace(self, scale=self.scale * factor, mean_squares=self.mean_squares * factor**2)

    def rescale_to_row_length(self, row_length: float) -> "FeatureScaling":
        """Return a uniformly rescaled copy that has this `row_length`."""
        return self.multiply_scale(row_length / self.row_length)

    def apply_idf_weights(self, power: float) -> "FeatureScaling":
        """Return a copy with uncentered features weighted by inverse document frequency.

        The weights are proportional to (1 - log(density))^power, and preserve `row_length`.
        """
        idf = (1 - np.log(np.maximum(self.density, 1e-9))) ** power
        is_indicator = (self.shift == 0) & ~self.schema.embedding_mask
        weighted_sum = (self.mean_squares * idf**2)[is_indicator].sum()
        idf *= np.sqrt(self.mean_squares[is_indicator].sum() / weighted_sum) if weighted_sum else 1
        return self.multiply_scale(np.where(is_indicator, idf, 1))

    def apply(self, x: Features) -> Features:
        """Return (x - shift) * scale in float32. A CSR matrix stays a CSR matrix."""
        if isinstance(x, np.ndarray):
            return ((x - self.shift) * self.scale).astype(np.float32)
        if self.shift.any():
            x = x - sp.kron(np.ones((x.shape[0], 1)), sp.csr_matrix(self.shift), "csr")
        values = (x.data * self.scale[x.indices]).astype(np.float32)
        return sp.csr_matrix((values, x.indices, x.indptr), x.shape)


def _compute_column_sums(x: Features) -> np.ndarray:
    """Return each column's non-zero count, sum and sum of squares, shape (3, feature_count)."""
    if isinstance(x, np.ndarray):
        x = x.astype(np.float64, copy=False)
        return np.stack([np.count_nonzero(x, axis=0), x.sum(axis=0), np.einsum("ij,ij->j", x, x)])
    values = x.data.astype(np.float64)
    return np.stack(
        [np.bincount(x.indices, weights, x.shape[1]) for weights in (None, values, values * values)]
    )


def _compute_column_moments(features: Features, row_indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each column's density, mean, mean square and variance over `row_indices`."""
    row_count = len(row_indices)

    def iter_chunks() -> Iterator[Features]:
        for chunk in iter_row_chunks(features):
            if chunk.start < row_count:
                yield features[row_indices[chunk]]

    column_sums = reduce(np.add, map(_compute_column_sums, iter_chunks()))
    density, mean, mean_square = column_sums / row_count
    variance = np.maximum(mean_square - mean**2, 0)
    # Where the mean dwarfs the deviation, that subtraction cancels. Recompute from centered values.
    columns = np.flatnonzero((density > _DENSE_FEATURE_THRESHOLD) & (variance < 1e-6 * mean_square))
    if len(columns):
        blocks = (chunk[:, columns] for chunk in iter_chunks())
        dense_blocks = (x if isinstance(x, np.ndarray) else x.toarray() for x in blocks)
        square_sums = sum(np.square(x - mean[columns]).sum(axis=0) for x in dense_blocks)
        variance[columns] = square_sums / row_count
    return density, mean, mean_square, variance


def _find_dead_components(deviations: np.ndarray, schema: FeatureSchema) -> np.ndarray:
    """Return a mask of the embedding components whose standard deviation is only rounding error.

    Standardizing one would turn a difference of 1e-7 between two encoders into a large input.
    """
    is_dead = np.zeros(len(deviations), bool)
    is_wide_array = schema.is_array and schema.feature_count >= MIN_EMBEDDING_WIDTH
    for _, feature_type, indices in schema.columns:
        if feature_type == "vector" or is_wide_array:
            relative_limit = _NEGLIGIBLE_RELATIVE_DEVIATION * np.median(deviations[indices])
            is_dead[indices] = deviations[indices] < min(relative_limit, _NEGLIGIBLE_DEVIATION)
    return is_dead


def _compute_indicator_scales(
    mean_square: np.ndarray, density: np.ndarray, row_count: int
) -> np.ndarray:
    """Return the factors that scale the non-zero values of a group of indicators to about 1."""
    # The root mean square of each indicator's non-zero values.
    magnitudes = np.sqrt(mean_square / density)
    # The scale must not reveal a single row's value, so that is rounded to a power of 2.
    is_single_row = np.rint(density * row_count) == 1
    magnitudes = np.where(is_single_row, np.exp2(np.rint(np.log2(magnitudes))), magnitudes)
    # Moderate differences in magnitude, such as TF-IDF weights, are intended and are kept.
    scaled_magnitudes = np.clip(
        magnitudes / np.median(magnitudes), 1 / _MAX_MAGNITUDE_RATIO, _MAX_MAGNITUDE_RATIO
    )
    return np.asarray(scaled_magnitudes / magnitudes)


def _is_bag_of_words(
    is_indicator: np.ndarray, density: np.ndarray, mean_squares: np.ndarray, schema: FeatureSchema
) -> bool:
    """Return True if words or tags, not categories, make up most of a row's squared length.

    Embeddings do not count toward that length.
    """
    is_word_array = schema.is_array and density[is_indicator].sum() >= _MIN_WORDS_PER_ROW
    is_word = is_indicator & (schema.word_mask | is_word_array)
    return bool(
        is_word.sum() >= _MIN_VOCABULARY_SIZE
        and mean_squares[is_word].sum() > mean_squares[~schema.embedding_mask].sum() / 2
    )


def fit_feature_scaling(
    features: Features, row_indices: np.ndarray, preprocessor: Preprocessor | None = None
) -> FeatureScaling:
    """Fit a scaling that standardizes continuous features, and scales indicators to about 1.

    A constant feature gets a scale of 0, because training cannot learn a weight for it.

    Args:
        features: A dense or CSR matrix, shape (row_count, feature_count), read in chunks.
        row_indices: The rows to fit on.
        preprocessor: For a table, identifies its text and embedding columns.
    """
    row_count = len(row_indices)
    schema = FeatureSchema.from_preprocessor(preprocessor, features.shape[1])
    density, mean, mean_square, variance = _compute_column_moments(features, row_indices)
    # mean^2 = mean_square * density exactly if all non-zero values are equal.
    is_binary = (density < 1) & np.isclose(mean**2, mean_square * density, rtol=1e-9, atol=0)
    is_dead = _find_dead_components(np.sqrt(variance), schema)
    is_continuous = (density > _DENSE_FEATURE_THRESHOLD) & ~is_binary & ~is_dead
    is_indicator = (density > 0) & ~is_continuous & ~is_dead

    scale = np.zeros(len(mean))
    is_standardized = is_continuous & (variance > 1e-24 * mean_square)
    scale[is_standardized] = variance[is_standardized] ** -0.5
    # The components of a mostly missing embedding are indicators too. They form a separate group,
    # because their number would make them the median that scales the other columns.
    is_embedding = schema.embedding_mask
    for group in (is_indicator & is_embedding, is_indicator & ~is_embedding):
        if group.any():
            scale[group] = _compute_indicator_scales(mean_square[group], density[group], row_count)
    scaled_mean_squares = np.where(is_continuous, variance, mean_square) * scale**2
    scaling = FeatureScaling(
        shift=np.where(is_continuous, mean, 0.0),
        scale=scale,
        density=density,
        mean_squares=scaled_mean_squares,
        non_binary_mask=(density > 0) & ~is_binary,
        is_bag_of_words=_is_bag_of_words(is_indicator, density, scaled_mean_squares, schema),
        schema=schema,
    )
    if scaling.is_bag_of_words and (embedding_sum := scaled_mean_squares[is_embedding].sum()):
        # Standardized, hundreds of components would outweigh a row's few words.
        factor = scaling.row_length / np.sqrt(embedding_sum)
        return scaling.multiply_scale(np.where(is_embedding, factor, 1))
    return scaling
