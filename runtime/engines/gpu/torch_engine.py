"""The folded network as torch operations, for the batches that the fused kernel does not take."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import RowError
from ...modelfile.model import NORM_EPSILON
from ...sparse import MixedRows
from .. import inputs
from ..network import ArrayOps, FoldedBins, FoldedNetwork, InputTransform, OutputKind
from .packing import get_row_dtype
from .sparse import DeviceCsr
from .transfer import HostPipeline

_BLOCK_FLOATS = 32 * 2**20


def _normalize(hidden: Tensor) -> Tensor:
    return torch.layer_norm(hidden, hidden.shape[1:], eps=NORM_EPSILON)


_OPS = ArrayOps(
    relu=torch.relu,
    normalize=_normalize,
    normalized_linear=lambda hidden, weight, bias: torch.addmm(bias, _normalize(hidden), weight),
    softmax=lambda logits: logits.softmax(1),
    sigmoid=torch.sigmoid,
)


class TorchEngine:
    """Runs any network on any torch device, and names the first invalid row."""

    def __init__(
        self, input_transform: InputTransform, network: FoldedNetwork, device: torch.device
    ) -> None:
        self._input_transform = input_transform
        self._network = network
        self._device = device
        self._row_dtype = get_row_dtype(input_transform)
        self.pipeline = HostPipeline(device, self._row_dtype)
        self._feature_count, first_width = network.weights[0].shape
        self._parameters_by_dtype: dict[torch.dtype, tuple[FoldedNetwork, FoldedBins | None]] = {}
        self._label_offsets = torch.tensor(network.decision_offsets, device=device)
        scaling = (input_transform.shift, input_transform.scale)
        self._scaling = [torch.tensor(a, device=device) for a in scaling if a is not None]
        self._max_width = first_width
        if bins := input_transform.bins:
            self._max_width = max(first_width, len(bins.feature_indices))
            self._slot_count, slot_by_feature, slot_by_bin = bins.assign_slots(self._feature_count)
            self._slot_by_feature = torch.tensor(slot_by_feature, device=device)
            self._slot_by_bin = torch.tensor(slot_by_bin, device=device)

    def run(self, x: Any, output: OutputKind, dtype: torch.dtype = torch.float32) -> Any:
        """Return `output` for the rows `x`: a tensor on their device for a tensor, else an array.

        Products are in `dtype`, whatever the caller's TF32 and autocast settings. A batch that
        overflows float16 is recomputed in float32. Raises RowError for an invalid row.
        """
        if torch.is_autocast_enabled(self._device.type):
            with torch.autocast(self._device.type, enabled=False):
                return self.run(x, output, dtype)
        if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtype = torch.float64  # the setting is global, so changing it would not be thread-safe
        is_tensor = isinstance(x, Tensor)
        is_dense = x.layout is torch.strided if is_tensor else isinstance(x, np.ndarray)
        rows = DeviceCsr.from_tensor(x) if is_tensor and not is_dense else x
        row_width = max(self._max_width, self._feature_count if is_dense or self._scaling else 0)
        block_row_count = max(_BLOCK_FLOATS // row_width, 1)
        norms = []

        def compute_block(block: Any) -> Tensor:
            result, norm = self._compute_block(block, output, dtype)
            norms.append(norm)
            return result

        if is_dense and not is_tensor:
            block_row_count = min(block_row_count, self.pipeline.get_block_row_count(x.shape[1]))
            result: Any = self.pipeline.map_blocks(compute_block, x, block_row_count)
        else:
            result_device = x.device if is_tensor else torch.device("cpu")
            result = self._map_blocks(compute_block, rows, block_row_count, result_device)
            result = result if is_tensor else result.numpy()
        max_norm = self._input_transform.max_squared_norm**0.5
        suspect_blocks = [index for index, norm in enumerate(norms) if not norm.item() < max_norm]
        for index in suspect_blocks:
            self._check_rows(rows, index * block_row_count, block_row_count)
        return self.run(x, output) if suspect_blocks and dtype == torch.float16 else result

    def _map_blocks(
        self,
        function: Callable[[Any], Tensor],
        x: Any,
        block_row_count: int,
        result_device: torch.device,
    ) -> Tensor:
        row_count = x.shape[0]
        if row_count <= block_row_count:
            return function(self._upload(x)).to(result_device)
        for start in range(0, row_count, block_row_count):
            values = function(self._upload(x[start : start + block_row_count]))
            if start == 0:
                result = values.new_empty((row_count, *values.shape[1:]), device=result_device)
            result[start : start + block_row_count] = values
        return result

    def _upload(self, x: Any) -> Tensor | DeviceCsr:
        """Sparse rows stay sparse, unless centering would fill them."""
        if isinstance(x, Tensor):
            return x.to(self._device)
        x = x.to_sparse_rows() if isinstance(x, MixedRows) else x
        block = DeviceCsr.from_csr(x, self._device, self._row_dtype)
        return block.to_dense() if self._scaling else block

    def _get_parameters(self, dtype: torch.dtype) -> tuple[FoldedNetwork, FoldedBins | None]:
        def upload(array: np.ndarray, array_dtype: torch.dtype | None = dtype) -> Tensor:
            return torch.tensor(array, dtype=array_dtype, device=self._device)

        if dtype not in self._parameters_by_dtype:
            network = replace(
                self._network,
                weights=list(map(upload, self._network.weights)),
                biases=list(map(upload, self._network.biases)),
                embedding_gain=upload(self._network.embedding_gain),
                embedding_offset=upload(self._network.embedding_offset),
            )
            if bins := self._input_transform.bins:
                feature, start, slope = (upload(array, None) for array in bins[:3])
                bins = FoldedBins(feature, start, slope, upload(bins.weight))
            self._parameters_by_dtype[dtype] = (network, bins)
        return self._parameters_by_dtype[dtype]

    def _scale(self, x: Tensor) -> Tensor:
        return ((x.double() - self._scaling[0]) * self._scaling[1] if self._scaling else x).float()

    def _compute_block(
        self, x: Tensor | DeviceCsr, output: OutputKind, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Queue the result, and the norm of all rows together, which bounds each row's norm."""
        network, bins = self._get_parameters(dtype)
        if isinstance(x, DeviceCsr):
            values = x.data
            first = x.multiply(network.weights[0]).add_(network.biases[0])
            if bins:
                slots = x.compute_slot_sums(self._slot_by_feature, self._slot_count)
                bin_values = slots.index_select(1, self._slot_by_bin)
        else:
            values = self._scale(x)
            first = torch.addmm(network.biases[0], values.to(dtype), network.weights[0])
            if bins:
                bin_values = values.index_select(1, bins.feature_indices)
        if bins:
            first.addmm_(bins.compute_activations(bin_values).to(dtype), bins.weight)
        norm = torch.linalg.vector_norm(values)
        result = network.forward(first, _OPS, "logits" if output == "labels" else output).float()
        if dtype == torch.float16:
            norm.add_(result.sum() * 0)  # NaN after an overflow
        return (result + self._label_offsets).argmax(1) if output == "labels" else result, norm

    def _check_rows(self, x: Any, start: int, row_count: int) -> None:
        rows = x[start : start + row_count]
        if isinstance(rows, np.ndarray):
            rows = torch.tensor(rows.astype(np.float64))
        block = self._upload(rows)
        if isinstance(block, DeviceCsr):
            host_rows: Any = block.to_host()
        else:
            host_rows = self._scale(block).cpu().numpy()
        try:
            inputs.check_rows(host_rows, self._input_transform.max_squared_norm)
        except RowError as error:
            raise error.add_row_offset(start) from None
