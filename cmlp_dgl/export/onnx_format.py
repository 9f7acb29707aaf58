"""Convert a model to an ONNX graph from unscaled features to probabilities, and run that graph."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from runtime.engines.network import fold_model
from runtime.modelfile.model import NORM_EPSILON, ModelFile
from runtime.modelfile.regression_head import DEFAULT_COVERAGE, MIN_DROP, Prediction, RegressionHead
from runtime.sparse import SparseRows
from runtime.text.session import import_onnxruntime

_INPUT_NAME = "features"
_OUTPUT_NAME = "probabilities"
_BATCH_SIZE = 64  # sparse rows that are densified at a time


class _GraphBuilder:
    """Appends ONNX nodes in a chain.

    Attributes:
        nodes: The nodes so far.
        initializers: The constant tensors that they read, by name.
        current: Name of the value that the next node takes as its first input. Assign an earlier
            name to start a branch.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, np.ndarray] = {}
        self.current = _INPUT_NAME

    def add_node(
        self, operator: str, *other_inputs: str, output: str = "", **attributes: Any
    ) -> None:
        """Apply `operator` to `current` and `other_inputs`, and make its output current."""
        output = output or f"step{len(self.nodes)}"
        inputs = [self.current, *other_inputs]
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        self.current = output


def describe_input(model: ModelFile) -> str:
    """Return a phrase that gives the name, dtype and shape of the ONNX graph's input."""
    input_transform, _ = fold_model(model)
    # float64 is needed only where float32 could not distinguish a feature's values.
    dtype = "float32" if input_transform.shift is None else "float64"
    description = f'one dense {dtype} matrix, "{_INPUT_NAME}", of shape (rows, {model.widths[0]})'
    if model.preprocessor is None:
        return f"{description}, unscaled"
    return f"{description}: encoded features, not raw records. docs/deploying.md shows the encoding"


def serialize_to_onnx(model: ModelFile) -> bytes:
    """Return `model`, without links, as a serialized ONNX model of opset 17.

    The graph maps "features", shape (rows, feature_count), to "probabilities", shape
    (rows, class_count). The metadata holds "classes", "offsets" and "preparation" as JSON. A
    regression first outputs the fields of `Prediction`, for the default coverage.
    """
    builder = _GraphBuilder()
    input_type = _add_network_nodes(builder, model)
    _add_activation_nodes(builder, model)
    output_shape: list[str | int] = ["rows", model.widths[-1]]
    outputs = [helper.make_tensor_value_info(_OUTPUT_NAME, TensorProto.FLOAT, output_shape)]
    if isinstance(model.head, RegressionHead):
        builder.initializers |= _add_regression_nodes(builder, model.head)
        outputs[:0] = (
            helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["rows"])
            for name in Prediction._fields
        )
    graph = helper.make_graph(
        builder.nodes,
        "cmlp",
        [helper.make_tensor_value_info(_INPUT_NAME, input_type, ["rows", model.widths[0]])],
        outputs,
        [numpy_helper.from_array(tensor, name) for name, tensor in builder.initializers.items()],
    )
    onnx_model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    metadata = {
        "classes": model.list_output_classes(),
        "offsets": model.head.offsets or [0.0] * len(model.list_output_classes()),
        "preparation": model.preprocessor.to_dict() if model.preprocessor else None,
    }
    helper.set_model_props(onnx_model, {key: json.dumps(value) for key, value in metadata.items()})
    return bytes(onnx_model.SerializeToString())


def _add_network_nodes(builder: _GraphBuilder, model: ModelFile) -> int:
    """Append the nodes from unscaled features to logits, and return the input's element type."""
    input_transform, folded_network = fold_model(model)
    has_float64_input = input_transform.shift is not None
    # The folded first layer holds the hidden units' columns, then those of the linear path.
    first_width = model.layers[0].width
    initializers = builder.initializers
    initializers |= {
        name: model.tensors[name]
        for name in sorted(model.tensors)  # safetensors loads them in an arbitrary order
        if name.startswith(("hidden.", "output."))
    }
    initializers["hidden.0.weight"] = folded_network.weights[0][:, :first_width]
    initializers["hidden.0.bias"] = folded_network.biases[0][:first_width]

    if has_float64_input:
        initializers |= {name: model.tensors[name] for name in ("input.shift", "input.scale")}
        builder.add_node("Sub", "input.shift")
        builder.add_node("Mul", "input.scale")
        builder.add_node("Cast", to=TensorProto.FLOAT)
    first_layer_input = builder.current
    if bins := input_transform.bins:
        initializers |= {f"bins.{name}": tensor for name, tensor in bins.to_dict().items()}
        initializers["bins.weight"] = bins.weight[:, :first_width]
        initializers["0"] = np.zeros((), np.float32)
        initializers["1"] = np.ones((), np.float32)
        builder.add_node("Gather", "bins.feature", axis=1)
        builder.add_node("Sub", "bins.start")
        builder.add_node("Mul", "bins.slope")
        builder.add_node("Clip", "0", "1")
        builder.add_node("MatMul", "bins.weight", output="from bins")
        builder.current = first_layer_input
    for i in range(len(model.layers)):
        builder.add_node("Gemm", f"hidden.{i}.weight", f"hidden.{i}.bias")
        if bins and i == 0:
            builder.add_node("Add", "from bins")
        builder.add_node("Relu")
        builder.add_node(
            "LayerNormalization", f"hidden.{i}.gain", f"hidden.{i}.offset", epsilon=NORM_EPSILON
        )
    builder.add_node("Gemm", "output.weight", "output.bias")
    if model.has_linear_path:
        shift = model.tensors["input.shift"]
        if has_float64_input:  # the graph has already subtracted it
            shift = np.zeros_like(input_transform.shift)
        linear_weight = folded_network.weights[0][:, first_width:]
        initializers["linear.weight"] = linear_weight
        initializers["linear.bias"] = (-shift @ linear_weight).astype(np.float32)
        mlp_logits = builder.current
        builder.current = first_layer_input
        builder.add_node("Gemm", "linear.weight", "linear.bias")
        builder.add_node("Add", mlp_logits)
    return TensorProto.DOUBLE if has_float64_input else TensorProto.FLOAT


def _add_activation_nodes(builder: _GraphBuilder, model: ModelFile) -> None:
    """Append the nodes from logits to the output probabilities, with any label noise."""
    if label_noise := model.head.label_noise:
        builder.initializers["noise.scale"] = np.array(1 - label_noise, np.float32)
        builder.initializers["noise.floor"] = np.array(label_noise / len(model.classes), np.float32)
        builder.add_node("Softmax")
        builder.add_node("Mul", "noise.scale")
        builder.add_node("Add", "noise.floor", output=_OUTPUT_NAME)
    else:
        builder.add_node(model.head.activation.capitalize(), output=_OUTPUT_NAME)


def _add_regression_nodes(builder: _GraphBuilder, head: RegressionHead) -> dict[str, np.ndarray]:
    """Append `head.compute_interval` of the current probabilities, and return its constants."""
    constants: dict[str, np.ndarray] = {}

    def add_node(operator: str, *operands: Any, output: str = "") -> None:
        """Add a node whose further inputs are the float64 constants `operands`."""
        names = [f"head.{len(constants) + index}" for index in range(len(operands))]
        constants.update(zip(names, (np.asarray(x, np.float64) for x in operands), strict=True))
        builder.add_node(operator, *names, output=output)

    def add_rounding(output: str) -> None:
        add_node("Mul", 10.0**head.decimal_count)
        add_node("Round")
        add_node("Div", 10.0**head.decimal_count)
        add_node("Clip", head.edges[0], head.edges[-1], output=output)

    def add_quantile(level: float, output: str) -> None:
        builder.current = "midpoints"
        add_node("Add", arrays.first_segment / 2 + level - 1)
        builder.add_node("Div", "drops")
        add_node("Add", 0.5)
        add_node("Clip", 0, 1)
        add_node("MatMul", arrays.segment_widths)
        add_node("Add", head.edges[0])
        add_rounding(output)

    arrays = head.decoding_arrays
    builder.add_node("Cast", output="float64 probabilities", to=TensorProto.DOUBLE)
    add_node("MatMul", arrays.midpoint_weight, output="midpoints")
    builder.current = "float64 probabilities"
    add_node("MatMul", arrays.drop_weight)
    add_node("Add", arrays.first_segment)
    add_node("Abs")
    add_node("Add", MIN_DROP, output="drops")
    if head.loss == "mae":
        add_quantile(0.5, "prediction")
    else:
        builder.current = "float64 probabilities"
        add_node("MatMul", arrays.bin_widths)
        add_node("Add", head.mean_offset)
        add_rounding("prediction")
    mass = head.get_interval_masses(DEFAULT_COVERAGE)[0]
    add_quantile(0.5 - mass / 2, "lower quantile")
    builder.add_node("Min", "prediction", output="lower_bound")
    add_quantile(0.5 + mass / 2, "upper quantile")
    builder.add_node("Max", "prediction", output="upper_bound")
    return constants


def create_session(model: onnx.ModelProto) -> Any:
    """Return an object whose `run(None, inputs)` evaluates `model`.

    It is an onnxruntime session or, if that is not installed, onnx's reference evaluator.
    """
    if find_spec("onnxruntime") is None:
        from onnx.reference import ReferenceEvaluator

        onnx.checker.check_model(model, full_check=True)  # the evaluator does not check types
        return ReferenceEvaluator(model)
    return import_onnxruntime().InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )


def predict_probabilities(path: Path, features: SparseRows) -> np.ndarray:
    """Run the ONNX file at `path` on `features`; the result has shape (row_count, class_count)."""
    model = onnx.load(path, format="protobuf")
    session = create_session(model)
    dtype = helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    batches = (
        features[start : start + _BATCH_SIZE].toarray().astype(dtype)
        for start in range(0, features.shape[0], _BATCH_SIZE)
    )
    return np.concatenate([session.run(None, {_INPUT_NAME: batch})[-1] for batch in batches])
