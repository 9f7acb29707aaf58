"""CSR rows on a torch device."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ...sparse import SparseRows


@dataclass(frozen=True)
class DeviceCsr:
    """The attributes have SciPy's names. Duplicate entries add up."""

    data: Tensor
    indices: Tensor
    indptr: Tensor
    shape: tuple[int, int]

    @classmethod
    def from_tensor(cls, x: Tensor) -> Self:
        x = x.to_sparse_csr()
        row_count, feature_count = x.shape
        return cls(
            x.values(), x.col_indices().long(), x.crow_indices().long(), (row_count, feature_count)
        )

    @classmethod
    def from_csr(cls, x: Any, device: torch.device, dtype: torch.dtype) -> Self:
        """Copy a `DeviceCsr`, `SparseRows` or SciPy CSR matrix to `device`, as `dtype`.

        Its indices must be valid: an out-of-bounds read ends CUDA for the whole process.
        """
        arrays = [x.data, x.indices, x.indptr]
        if not isinstance(x, DeviceCsr):
            arrays = [torch.from_numpy(np.require(array, None, ["C", "W"])) for array in arrays]
        data, indices, indptr = (array.to(device) for array in arrays)
        return cls(data.to(dtype), indices.long(), indptr.long(), x.shape)

    def __getitem__(self, rows: slice) -> "DeviceCsr":
        indptr = self.indptr[rows.start : rows.stop + 1]
        positions = slice(int(indptr[0]), int(indptr[-1]))
        shape = (len(indptr) - 1, self.shape[1])
        return DeviceCsr(self.data[positions], self.indices[positions], indptr - indptr[0], shape)

    def to_host(self) -> SparseRows:
        data, indices, indptr = (t.cpu().numpy() for t in (self.data, self.indices, self.indptr))
        return SparseRows(data, indices, indptr, self.shape)

    def to_dense(self) -> Tensor:
        feature_count = self.shape[1]
        identity = torch.arange(feature_count, device=self.data.device)
        return self.compute_slot_sums(identity, feature_count)

    def multiply(self, weight: Tensor) -> Tensor:
        """Return self @ weight, in the dtype of `weight`."""
        return torch.nn.functional.embedding_bag(
            self.indices,
            weight,
            self.indptr,
            mode="sum",
            per_sample_weights=self.data.to(weight.dtype),
            include_last_offset=True,
        )

    def compute_slot_sums(self, slot_by_feature: Tensor, slot_count: int) -> Tensor:
        """Return (rows, slot_count), in which each entry is added to its feature's slot."""
        row_count = self.shape[0]
        positions = torch.arange(len(self.data), device=self.data.device)
        row_indices = torch.searchsorted(self.indptr, positions, right=True) - 1
        flat = self.data.new_zeros(row_count * slot_count)
        flat.index_add_(0, row_indices * slot_count + slot_by_feature[self.indices], self.data)
        return flat.view(row_count, slot_count)
