"""The MLP of Eq. 12, generalized to any width and depth."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime import InputError
from runtime.atomic import PathLike
from runtime.modelfile.model import NORM_EPSILON, HiddenLayer, Label, ModelFile

from .kernels import FeatureBatch, SparseDenseBatch, apply_dropout, multiply_with_dropout


class _AffineLayer(nn.Module):
    """Computes `dropout(x) @ weight + bias`, where `x` may be sparse.

    With `has_layer_norm`, it also holds `gain` and `offset`: the weight and bias of the LayerNorm
    that `MLP.encode` applies after the activation.
    """

    def __init__(
        self, input_count: int, output_count: int, *, has_layer_norm: bool = False
    ) -> None:
        super().__init__()
        bound = input_count**-0.5
        self.weight = nn.Parameter(torch.empty(input_count, output_count).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(output_count))
        if has_layer_norm:
            self.gain = nn.Parameter(torch.ones(output_count))
            self.offset = nn.Parameter(torch.zeros(output_count))

    def forward(self, x: FeatureBatch | SparseDenseBatch, input_dropout: float = 0.0) -> Tensor:
        return multiply_with_dropout(x, self.weight, input_dropout) + self.bias


class MLP(nn.Module):
    """The node classifier of Eq. 12.

        Z = Dropout(LayerNorm(ReLU(X W0 + b0)))
        logits = Z W1 + b1

    `forward` is `output(drop(encode(x)))`. The steps are separate methods because the feature loss
    applies dropout twice to one encoding.

    Args:
        features: The number of input features.
        classes: The number of output logits.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        dropout: The dropout rate after each hidden layer.
        input_dropout: The dropout rate on the input features.
        layer_norm: Whether hidden layers have LayerNorm. `export` requires it.
    """

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        width: int = 256,
        depth: int = 1,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        layer_norm: bool = True,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.input_dropout = input_dropout
        self.layer_norm = layer_norm
        # torch derives the `state_dict` keys, such as "hidden.0.gain", from attribute names.
        # Checkpoints and model files store them, so these attributes and the layers' parameters
        # cannot be renamed without a new format.
        self.hidden = nn.ModuleList(
            _AffineLayer(width if i else features, width, has_layer_norm=layer_norm)
            for i in range(depth)
        )
        self.output = _AffineLayer(width, classes)

    @property
    def hidden_layers(self) -> list[_AffineLayer]:
        """`hidden` as a typed list."""
        return [layer for layer in self.hidden if isinstance(layer, _AffineLayer)]

    def encode(self, x: FeatureBatch | SparseDenseBatch) -> Tensor:
        """Return the last hidden layer's output before its dropout, shape (row_count, width)."""
        for i, layer in enumerate(self.hidden):
            dropout_rate = self.dropout if i else self.input_dropout
            h = layer(x, dropout_rate if self.training else 0.0).relu_()
            if self.layer_norm:
                h = F.layer_norm(h, h.shape[1:], layer.gain, layer.offset, NORM_EPSILON)  # type: ignore[arg-type]
            x = h
        return h

    def drop(self, h: Tensor) -> Tensor:
        """Apply a fresh dropout mask to `h`, the result of `encode`. In eval mode, return `h`."""
        return apply_dropout(h, self.dropout if self.training else 0.0)

    def forward(self, x: FeatureBatch | SparseDenseBatch) -> Tensor:
        """Map `x`, shape (row_count, features), to logits, shape (row_count, classes)."""
        return self.output(self.drop(self.encode(x)))

    def export(self, path: PathLike, classes: Iterable[Label] | None = None) -> Path:
        """Write a model file for `runtime.Predictor`, which takes the same features as `forward`.

        Args:
            path: The file to write, which is also returned.
            classes: The label of each output. By default 0, 1, 2 and so on.

        Raises:
            InputError: `classes` is not one distinct label per output, or `layer_norm` is off.

        >>> MLP(32, 2).export("model.safetensors", classes=["ham", "spam"])
        """
        feature_count = len(self.hidden_layers[0].weight)
        class_count = len(self.output.bias)
        raw_labels: Any = range(class_count) if classes is None else classes
        labels = [label.item() if hasattr(label, "item") else label for label in raw_labels]
        if len(set(labels)) != class_count or len(labels) != class_count:
            raise InputError(
                f"classes must be {class_count} different labels, one for each output; got "
                f"{len(labels)}, of which {len(set(labels))} are distinct",
                parameter="classes",
                value=labels,
            )
        if not self.layer_norm:
            raise InputError(
                "cannot export an MLP with layer_norm=False: a model file's hidden layers always "
                "have LayerNorm, so create the MLP with layer_norm=True",
                parameter="layer_norm",
                value=self.layer_norm,
            )
        tensors = {name: weight.cpu().float().numpy() for name, weight in self.state_dict().items()}
        tensors |= {"input.shift": np.zeros(feature_count), "input.scale": np.ones(feature_count)}
        layers = [HiddenLayer(len(layer.bias)) for layer in self.hidden_layers]
        ModelFile(tensors=tensors, layers=layers, classes=labels).save(path)
        return Path(path)
