"""Batches of scaled node features on the training device, cached or read on demand."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from cmlp_dgl.contrastive.kernels import (
    FeatureBatch,
    MixedMatrix,
    SparseDenseBatch,
    SparseMatrix,
    to_device,
)
from cmlp_dgl.data.dataset import Features, iter_row_chunks

from .scaling import FeatureScaling

_MAX_CPU_CACHE_BYTES = 2**29  # larger dense features are read and scaled batch by batch
_NODES_PER_CHUNK = 4096


class FeatureSource(Protocol):
    """Supplies a model's input rows by node index."""

    feature_count: int
    device: torch.device
    is_dense_on_device: bool  # if so, `get_batch` needs no host, and `nodes` may be a tensor too

    def get_batch(self, nodes: np.ndarray) -> FeatureBatch | SparseDenseBatch:
        """Return the rows of `nodes` on `device`, shape (len(nodes), feature_count)."""


class NodeFeatures:
    """A `FeatureSource` in which node i has row `dataset_indices[i]` of `raw_features`, scaled.

    Batches are sparse if `scaling.is_sparse`, whatever the type of `raw_features`. Sparse features
    are always cached, on the host, with any embeddings in a dense block. Dense features are cached
    on `device` if they fit, and are otherwise read from `raw_features`, which may be a memory map.
    """

    def __init__(
        self,
        raw_features: Features,
        dataset_indices: np.ndarray,
        scaling: FeatureScaling,
        device: torch.device,
    ) -> None:
        self._raw_features = raw_features
        self._dataset_indices = dataset_indices
        self.scaling = scaling
        self.device = device
        self.feature_count: int = raw_features.shape[1]
        self._cache: Tensor | sp.csr_matrix | None = None
        self._embedding_indices = np.flatnonzero(scaling.schema.embedding_mask)
        self._embeddings: np.ndarray | None = None
        node_count = len(dataset_indices)
        chunks = [chunk for chunk in iter_row_chunks(raw_features) if chunk.start < node_count]
        max_cache_bytes = _MAX_CPU_CACHE_BYTES
        if device.type == "cuda":
            max_cache_bytes = torch.cuda.mem_get_info(device)[0] // 2
        if scaling.is_sparse and len(self._embedding_indices):
            self._embeddings = np.empty((node_count, len(self._embedding_indices)), np.float32)
            self._cache = sp.vstack([self._split_embeddings(chunk) for chunk in chunks], "csr")
        elif scaling.is_sparse:
            self._cache = sp.vstack([self._read_sparse(chunk) for chunk in chunks], format="csr")
        elif 4 * node_count * self.feature_count <= max_cache_bytes:
            self._cache = torch.empty(node_count, self.feature_count, device=device)
            for chunk in chunks:
                self._cache[chunk] = self._read_dense(chunk)
        self.is_dense_on_device = isinstance(self._cache, Tensor)

    def _read_sparse(self, nodes: slice) -> Features:
        """Return the scaled rows of `nodes` as a CSR matrix on the host."""
        x = self._raw_features[self._dataset_indices[nodes]]
        x = x.astype(np.result_type(x.dtype, np.float32), copy=False)  # SciPy has no float16
        return self.scaling.apply(sp.csr_matrix(x))

    def _split_embeddings(self, nodes: slice) -> Features:
        """Cache the scaled embeddings of `nodes`, and return their other features as CSR."""
        assert self._embeddings is not None
        indices = self._embedding_indices
        scaling = self.scaling
        x = sp.csr_matrix(self._raw_features[self._dataset_indices[nodes]])
        embeddings = x[:, indices].toarray()
        self._embeddings[nodes] = (embeddings - scaling.shift[indices]) * scaling.scale[indices]
        is_embedding = scaling.schema.embedding_mask
        x.data[is_embedding[x.indices]] = 0
        x.eliminate_zeros()
        return replace(scaling, shift=np.where(is_embedding, 0, scaling.shift)).apply(x)

    def _read_dense(self, nodes: np.ndarray | slice) -> Tensor:
        """Return the scaled rows of `nodes` as a dense tensor on `device`."""
        x = self._raw_features[self._dataset_indices[nodes]]
        dense_x = x.toarray() if isinstance(x, sp.csr_matrix) else x
        return to_device(self.scaling.apply(dense_x), self.device)

    def get_batch(self, nodes: np.ndarray) -> FeatureBatch:
        """Return the scaled features of `nodes`, shape (len(nodes), feature_count)."""
        if isinstance(self._cache, sp.csr_matrix):
            x = SparseMatrix(self._cache[nodes], self.device)
            if self._embeddings is None:
                return x
            embeddings = to_device(self._embeddings[nodes], self.device)
            return MixedMatrix(x, embeddings, to_device(self._embedding_indices, self.device))
        if self._cache is None:
            return self._read_dense(nodes)
        return self._cache.index_select(0, to_device(nodes, self.device))

    def get_normalized_rows(self, nodes: np.ndarray) -> Features:
        """Return the rows of `nodes` on the host, with unit L2 norm apart from their embeddings.

        Embeddings are divided by the mean of that norm, `scaling.row_length`.
        """
        from sklearn.preprocessing import normalize  # takes a second to import

        x = self.get_batch(nodes)
        if isinstance(x, MixedMatrix):
            others = SparseMatrix(normalize(x.sparse.host_matrix), self.device)
            return replace(x, sparse=others, dense=x.dense / self.scaling.row_length).host_matrix
        matrix = to_host_matrix(x)
        if not (is_embedding := self.scaling.schema.embedding_mask).any():
            return normalize(matrix)
        embeddings = matrix / np.float32(self.scaling.row_length)
        return np.where(is_embedding, embeddings, normalize(matrix * ~is_embedding))


def iter_node_chunks(nodes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `nodes`, each small enough for one inference batch."""
    for start in range(0, len(nodes), _NODES_PER_CHUNK):
        yield nodes[start : start + _NODES_PER_CHUNK]


def to_host_matrix(x: FeatureBatch) -> Features:
    """Return `x` as a NumPy array or a CSR matrix."""
    return x.cpu().numpy() if isinstance(x, Tensor) else x.host_matrix


def get_dense_batch(source: FeatureSource, nodes: np.ndarray) -> np.ndarray:
    """Return the features of `nodes` as a NumPy array, shape (len(nodes), feature_count)."""
    x = source.get_batch(nodes)
    blocks = map(to_host_matrix, x if isinstance(x, SparseDenseBatch) else [x])
    return np.hstack(
        [block if isinstance(block, np.ndarray) else block.toarray() for block in blocks]
    )


@torch.no_grad()
def compute_logits(
    model: nn.Module, source: FeatureSource, nodes: np.ndarray, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Put `model` in eval mode and return its logits, shape (len(nodes), class_count).

    It runs in chunks, so that the hidden activations of all `nodes` are never in memory at once.
    """
    model.eval()
    return torch.cat(
        [model(source.get_batch(chunk)).to(dtype) for chunk in iter_node_chunks(nodes)]
    )
