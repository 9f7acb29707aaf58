"""Serializing a model to ONNX."""

from dataclasses import replace

from cmlp_dgl.export.onnx_format import serialize_to_onnx
from tests.support import make_random_model


def test_serialize_to_onnx_is_independent_of_tensor_order():
    model = make_random_model()
    reordered_model = replace(model, tensors=dict(reversed(model.tensors.items())))
    assert serialize_to_onnx(reordered_model) == serialize_to_onnx(model)
