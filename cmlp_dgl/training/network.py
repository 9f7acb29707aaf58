"""A trained MLP with its input scaling, bins and linear path, and its conversion to a file."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.contrastive.mlp import MLP
from runtime.modelfile.model import HiddenLayer, Label, ModelFile

from .bins import BinnedFeatures, QuantileBins
from .features import FeatureSource, NodeFeatures, compute_logits
from .logistic_regression import LinearModel
from .scaling import FeatureScaling


@dataclass(frozen=True)
class TrainedNetwork:
    """logits = mlp([x, bins(x)]) + linear(x), where x is a feature row after `scaling`."""

    scaling: FeatureScaling
    mlp: MLP
    bins: QuantileBins | None = None
    linear: LinearModel | None = None

    def get_input_source(self, source: NodeFeatures) -> FeatureSource:
        """Return the inputs of the MLP's first layer: `source`, with any bins appended."""
        return BinnedFeatures(source, self.bins) if self.bins else source

    def split_input_weights(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split a layer's `weight` by input, and fold the bins' standardization into it.

        Args:
            weight: Shape (feature_count + bin_count, width), for the rows of `get_input_source`.

        Returns:
            The weights for the features, the weights for raw bin activations in [0, 1], and a
            term to add to the layer's bias, shape (width,).
        """
        feature_weight, bin_weight = np.split(weight, [len(self.scaling.scale)])
        if self.bins is None:
            return feature_weight, bin_weight, np.zeros(weight.shape[1], np.float32)
        bin_weight = (bin_weight * self.bins.scale[:, None]).astype(np.float32)
        return feature_weight, bin_weight, (-self.bins.shift @ bin_weight).astype(np.float32)

    def compute_logits(self, source: NodeFeatures, nodes: np.ndarray) -> Tensor:
        """Return the logits of `nodes`, shape (len(nodes), class_count)."""
        logits = compute_logits(self.mlp, self.get_input_source(source), nodes)
        return logits + compute_logits(self.linear, source, nodes) if self.linear else logits

    def copy_to_cpu(self) -> "TrainedNetwork":
        """Return a copy whose weights are on the CPU."""
        mlp = copy.deepcopy(self.mlp)
        for parameter in mlp.parameters():
            parameter.data = parameter.data.cpu()
        linear = self.linear and LinearModel(self.linear.parameter_matrix.cpu())
        return replace(self, mlp=mlp, linear=linear)

    @torch.no_grad()
    def scale_logits(self, factor: float, bias: np.ndarray | float = 0.0) -> "TrainedNetwork":
        """Return a copy that outputs `factor * logits + bias`, where `bias` may be per class."""
        mlp = copy.deepcopy(self.mlp)
        mlp.output.weight.mul_(factor)
        mlp.output.bias.mul_(factor).add_(torch.tensor(bias).to(mlp.output.bias))
        return replace(self, mlp=mlp, linear=self.linear and self.linear.scale_logits(factor))

    def to_model_file(self, classes: list[Label]) -> ModelFile:
        """Return the network as a `ModelFile` whose outputs have the labels `classes`."""
        tensors = {name: weight.cpu().numpy() for name, weight in self.mlp.state_dict().items()}
        tensors |= {"input.shift": self.scaling.shift, "input.scale": self.scaling.scale}
        if bins := self.bins:
            feature_weight, bin_weight, bin_bias = self.split_input_weights(
                tensors["hidden.0.weight"]
            )
            tensors |= {
                "hidden.0.weight": feature_weight,
                "hidden.0.bias": tensors["hidden.0.bias"] + bin_bias,
                "bins.weight": bin_weight,
                "bins.feature": bins.feature_indices.astype(np.int64),
                "bins.start": bins.lower_edges,
                "bins.stop": bins.upper_edges,
            }
        if self.linear:
            parameter_matrix = self.linear.parameter_matrix.cpu().numpy()
            tensors["linear.weight"] = parameter_matrix[:-1]
            tensors["output.bias"] = tensors["output.bias"] + parameter_matrix[-1]
        return ModelFile(
            tensors=tensors,
            layers=[HiddenLayer(len(layer.bias)) for layer in self.mlp.hidden_layers],
            classes=classes,
            bin_count=len(bins.feature_indices) if bins else 0,
            has_linear_path=self.linear is not None,
        )
