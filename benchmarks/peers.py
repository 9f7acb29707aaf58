"""Inference baselines: the network of a model file in eager torch and in ONNX Runtime."""

import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runtime.modelfile.model import HiddenLayer, ModelFile


def create_random_model(widths: tuple[int, ...]) -> ModelFile:
    """Return a model whose layer `widths` run from the feature count to the class count.

    Its input scaling is the identity, so that the baselines have none to apply.
    """
    rng = np.random.default_rng(0)
    tensors = {"input.shift": np.zeros(widths[0]), "input.scale": np.ones(widths[0])}
    layer_names = [*(f"hidden.{i}" for i in range(len(widths) - 2)), "output"]
    for name, shape in zip(layer_names, pairwise(widths), strict=True):
        tensors[f"{name}.weight"] = rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
        for parameter in ("bias",) if name == "output" else ("bias", "gain", "offset"):
            tensors[f"{name}.{parameter}"] = rng.random(shape[1], np.float32)
    return ModelFile(
        tensors=tensors,
        layers=list(map(HiddenLayer, widths[1:-1])),
        classes=list(range(widths[-1])),
    )


class TorchNetwork(torch.nn.Module):
    """A model file as standard torch modules, with the input scaling folded into the weights."""

    def __init__(self, model: ModelFile) -> None:
        super().__init__()
        tensors = {name: torch.tensor(array).double() for name, array in model.tensors.items()}
        shift = tensors["input.shift"]
        scale = tensors["input.scale"]

        def create_linear(name: str, *, reads_input: bool = False) -> torch.nn.Linear:
            weight = tensors[f"{name}.weight"]
            bias = tensors.get(f"{name}.bias", weight.new_zeros(weight.shape[1]))
            if reads_input:
                weight = weight * scale[:, None]
                bias = bias - shift @ weight
            layer = torch.nn.Linear(*weight.shape)
            layer.load_state_dict({"weight": weight.T, "bias": bias})
            return layer

        self.input_layer = create_linear("hidden.0", reads_input=True)
        self.linear_path = (
            create_linear("linear", reads_input=True) if model.has_linear_path else None
        )
        self.bins = create_linear("bins") if model.bin_count else None
        if model.bin_count:
            feature_indices = tensors["bins.feature"].long()
            start = tensors["bins.start"]
            slope = scale[feature_indices] / (tensors["bins.stop"] - start)
            self.bin_features = torch.nn.Buffer(feature_indices)
            self.bin_start = torch.nn.Buffer(
                (start / scale[feature_indices] + shift[feature_indices]).float()
            )
            self.bin_slope = torch.nn.Buffer(slope.float())
        self.remaining_layers = torch.nn.Sequential()
        for index, layer in enumerate(model.layers):
            norm = torch.nn.LayerNorm(layer.width)
            gain, offset = (tensors[f"hidden.{index}.{name}"] for name in ("gain", "offset"))
            norm.load_state_dict({"weight": gain, "bias": offset})
            next_name = f"hidden.{index + 1}" if index + 1 < len(model.layers) else "output"
            self.remaining_layers.extend(
                [torch.nn.ReLU(inplace=True), norm, create_linear(next_name)]
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.input_layer(x)
        if self.bins:
            bin_activations = (x[:, self.bin_features] - self.bin_start) * self.bin_slope
            hidden += self.bins(bin_activations.clamp_(0, 1))
        logits = self.remaining_layers(hidden)
        return (logits + self.linear_path(x) if self.linear_path else logits).softmax(1)


def create_torch_predictor(model: ModelFile, device: str = "cpu") -> Callable[[Any], torch.Tensor]:
    """Return a function from a dense batch to probabilities on `device`, in eager mode."""
    network = TorchNetwork(model).to(device).eval()
    return torch.inference_mode()(lambda x: network(torch.as_tensor(x, device=device)))


def create_onnx_predictor(
    model: ModelFile, thread_count: int, *, use_int8: bool = False
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a dense batch to probabilities, optionally quantized to int8."""
    import onnxruntime

    from cmlp_dgl.export.onnx_format import serialize_to_onnx

    onnx_bytes = serialize_to_onnx(model)
    if use_int8:
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.onnx")
            path.write_bytes(onnx_bytes)
            quantize_dynamic(path, path)
            onnx_bytes = path.read_bytes()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(onnx_bytes, options)
    return lambda x: session.run(None, {"features": x})[0]
