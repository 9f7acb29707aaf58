"""Fold a model's weights for inference, and run the forward pass on NumPy arrays or torch tensors.

A trained hidden layer is LayerNorm(ReLU(x W + b)). LayerNorm's centering, gain and offset are
affine, so they fold into the next layer's weight W and bias b:

    W' = gain[:, None] * W, minus its column means        b' = b + offset @ W

What remains is one division per row: (h @ W') / sqrt(var(h) + NORM_EPSILON) + b'.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..modelfile.links import LinkModel
from ..modelfile.model import ModelFile

# What an engine returns. "labels" are class indices. "linking" is the link network's input: the
# logits, followed by the row's contribution to that network's hidden units if it has one.
OutputKind = Literal["logits", "linking", "labels", "probabilities", "embeddings"]

# As ufunc operands, arrays are faster than Python scalars.
_ZERO = np.zeros(1, np.float32)
_ONE = np.ones(1, np.float32)
# The largest input shift that is folded into the bias, in standard deviations. Beyond it, float32
# loses digits to cancellation.
_MAX_FOLDED_SHIFT = 8.0
_CACHE_LINE_BYTES = 64


class ArrayOps(NamedTuple):
    """The operations that differ between one NumPy row, a NumPy batch and a torch batch."""

    relu: Callable[[Any], Any]  # may overwrite its input
    normalize: Callable[[Any], Any]  # LayerNorm without gain or offset
    normalized_linear: Callable[[Any, Any, Any], Any]  # normalize(hidden) @ weight + bias
    softmax: Callable[[Any], Any]
    sigmoid: Callable[[Any], Any]


@dataclass(frozen=True)
class FoldedNetwork:
    """An MLP whose LayerNorm parameters are folded into its weights.

    Attributes:
        weights: `weights[i]` produces hidden layer i, and the last produces the logits. After the
            first, every column sums to 0, so the input needs no centering.
        biases: The bias for each of `weights`.
        embedding_gain: The last LayerNorm's gain, which only the output "embeddings" needs.
        embedding_offset: The last LayerNorm's offset, likewise.
        decision_offsets: Added to the logits before the argmax, shape (class_count,).
        width: The width of the first hidden layer.
        extra_column_count: The columns of `weights[0]` after the first `width`: one per class for
            the linear path, then one per hidden unit of a link network that uses row features.
        activation: The name of the function in `ArrayOps` that turns logits into probabilities.
        links: The model's link model, if it has one.
    """

    weights: list[Any]
    biases: list[Any]
    embedding_gain: Any
    embedding_offset: Any
    decision_offsets: Any
    width: int
    extra_column_count: int
    activation: str
    links: LinkModel | None

    def forward(self, first_product: Any, ops: ArrayOps, output: OutputKind) -> Any:
        """Run the network from the first layer's pre-activations, which each engine computes.

        Args:
            first_product: x @ weights[0] + biases[0], plus the bins' contribution, shape
                (..., width + extra_column_count). It may be overwritten.
            ops: The operations for the array type of `first_product`.
            output: What to return for each row.
        """
        relu, normalize, normalized_linear, _, _ = ops
        weights = self.weights
        biases = self.biases
        hidden = relu(
            first_product[..., : self.width] if self.extra_column_count else first_product
        )
        for i in range(1, len(weights) - 1):
            hidden = relu(normalized_linear(hidden, weights[i], biases[i]))
        if output == "embeddings":
            return normalize(hidden) * self.embedding_gain + self.embedding_offset
        logits = normalized_linear(hidden, weights[-1], biases[-1])
        if self.extra_column_count:
            linear_logits = first_product[..., self.width : self.width + len(biases[-1])]
            if output == "linking":
                linear_logits += logits  # in place, so the slice below starts with the logits
                return first_product[..., self.width :]
            logits += linear_logits
        if output == "labels":
            return (logits + self.decision_offsets).argmax(-1)
        if output == "probabilities":
            return getattr(ops, self.activation)(logits)
        return logits


class FoldedBins(NamedTuple):
    """The piecewise-linear encoding (Gorishniy et al., 2022), in the first layer's input units.

    The first layer adds clip((x[feature_indices] - starts) * slopes, 0, 1) @ weight. The first
    three have shape (bin_count,), and `weight` has the columns of `FoldedNetwork.weights[0]`.
    """

    feature_indices: Any
    starts: Any
    slopes: Any
    weight: Any

    def to_dict(self) -> dict[str, Any]:
        """Return the arrays by their names in an ONNX export, without the prefix "bins."."""
        return {
            "feature": self.feature_indices,
            "start": self.starts,
            "slope": self.slopes,
            "weight": self.weight,
        }

    def compute_activations(self, values: Any) -> Any:
        """Overwrite `values`, which is x[..., feature_indices], with the bins' activations."""
        values -= self.starts
        values *= self.slopes
        if isinstance(values, np.ndarray):
            return np.minimum(np.maximum(values, _ZERO, out=values), _ONE, out=values)
        return values.clamp_(0, 1)

    def assign_slots(self, feature_count: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Return (slot_count, slot_by_feature, slot_by_bin), to gather bin inputs from sparse rows.

        Each binned feature has one slot, and all other features map to the last slot.
        """
        binned_features, slot_by_bin = np.unique(self.feature_indices, return_inverse=True)
        slot_by_feature = np.full(feature_count, len(binned_features))
        slot_by_feature[binned_features] = np.arange(len(binned_features))
        return len(binned_features) + 1, slot_by_feature, slot_by_bin


@dataclass(frozen=True)
class InputTransform:
    """What an engine applies to the features before the first layer.

    Attributes:
        shift: Subtracted in float64. None if standardization is folded into the first layer.
        scale: Multiplied after `shift`, and None whenever that is.
        max_squared_norm: Exclusive bound on a row's squared L2 norm, so float32 cannot overflow.
        bins: The piecewise-linear encoding, if the model has one.
        center: The center of the first layer's input: the model's shift if folded, else zeros.
    """

    shift: np.ndarray | None
    scale: np.ndarray | None
    max_squared_norm: float
    bins: FoldedBins | None
    center: np.ndarray

    def standardize_rows(self, x: np.ndarray) -> np.ndarray:
        """Return (x - shift) * scale in float64. `shift` must not be None."""
        with np.errstate(all="ignore"):  # the engine's row check reports any overflow
            return np.asarray((x - self.shift) * self.scale)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a float32 copy that starts on a cache line, which speeds up wide SIMD loads."""
    buffer = np.empty(array.size + _CACHE_LINE_BYTES // 4, np.float32)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE_BYTES // 4
    copy = buffer[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


def fold_model(model: ModelFile) -> tuple[InputTransform, FoldedNetwork]:
    """Fold LayerNorm into the weights, and also the standardization if float32 stays accurate."""
    tensors = model.tensors
    depth = len(model.layers)
    width = model.layers[0].width
    class_count = len(model.classes)
    shift = tensors["input.shift"]
    scale = tensors["input.scale"]

    first_weight, first_bias = _stack_first_layer(model)
    column_count = first_weight.shape[1]

    is_foldable = bool(np.abs(shift * scale).max() <= _MAX_FOLDED_SHIFT)
    is_foldable &= bool(np.all((scale == 0) | ((scale > 1e-9) & (scale < 1e9))))
    if is_foldable:
        shifted_indices = np.flatnonzero(shift)
        first_bias = first_bias - (shift * scale)[shifted_indices] @ first_weight[shifted_indices]
        first_weight *= scale.astype(np.float32)[:, None]

    weights = [first_weight]
    biases = [copy_aligned(first_bias)]
    for layer_index in range(depth):
        next_layer = f"hidden.{layer_index + 1}" if layer_index + 1 < depth else "output"
        weight = tensors[f"{next_layer}.weight"].astype(np.float64)
        gain = tensors[f"hidden.{layer_index}.gain"]
        offset = tensors[f"hidden.{layer_index}.offset"]
        biases.append(copy_aligned(tensors[f"{next_layer}.bias"] + offset @ weight))
        weight *= gain[:, None]
        weight -= weight.mean(axis=0)
        weights.append(copy_aligned(weight))

    # By Cauchy-Schwarz, the squared norm of x @ first_weight then stays below 1e34.
    max_squared_norm = 1e34 / max(float(np.vdot(first_weight, first_weight)), 1.0)
    bins = _fold_bins(model, column_count, is_input_raw=is_foldable) if model.bin_count else None
    if is_foldable:
        input_transform = InputTransform(None, None, max_squared_norm, bins, shift)
    else:
        input_transform = InputTransform(shift, scale, max_squared_norm, bins, np.zeros_like(shift))
    network = FoldedNetwork(
        weights=weights,
        biases=biases,
        embedding_gain=gain,
        embedding_offset=offset,
        decision_offsets=np.array(model.head.offsets or [0] * class_count, np.float32),
        width=width,
        extra_column_count=column_count - width,
        activation=model.head.activation,
        links=model.links,
    )
    return input_transform, network


def _stack_first_layer(model: ModelFile) -> tuple[np.ndarray, np.ndarray]:
    """Return a new weight and the bias of one product for all layers that read the features.

    `FoldedNetwork.extra_column_count` describes the columns after the first hidden layer's.
    """
    weight = model.tensors["hidden.0.weight"]
    bias = model.tensors["hidden.0.bias"]
    link_weights = _get_link_row_weights(model, "row.weight")
    if model.has_linear_path or link_weights:
        no_linear_path = np.zeros((len(weight), len(model.classes)))
        linear_weight = model.tensors["linear.weight"] if model.has_linear_path else no_linear_path
        weight = np.hstack([weight, linear_weight, *link_weights])
        bias = np.pad(bias, (0, weight.shape[1] - len(bias)))
    return copy_aligned(weight), bias


def _get_link_row_weights(model: ModelFile, name: str) -> list[np.ndarray]:
    """Return the link tensor `name` in a list, or [] if no link network uses row features."""
    return [model.links.tensors[name]] if model.links and model.links.uses_row_features else []


def _fold_bins(model: ModelFile, column_count: int, *, is_input_raw: bool) -> FoldedBins:
    """Pad the bins' weight to `column_count`, and undo standardization in their edges if raw."""
    tensors = model.tensors
    feature_indices = tensors["bins.feature"]
    starts = tensors["bins.start"]
    slopes = 1 / (tensors["bins.stop"] - starts)
    if is_input_raw:
        scale = tensors["input.scale"][feature_indices]
        starts = starts / scale + tensors["input.shift"][feature_indices]
        slopes = slopes * scale
    weight = tensors["bins.weight"]
    weight = np.pad(weight, ((0, 0), (0, column_count - weight.shape[1])))
    for link_weight in _get_link_row_weights(model, "row.bins"):
        weight[:, -link_weight.shape[1] :] = link_weight
    return FoldedBins(feature_indices, *map(copy_aligned, (starts, slopes, weight)))
