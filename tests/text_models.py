"""A tiny text model with random weights, in the layout of sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

DIMENSION = 32
MAX_TOKEN_COUNT = 16
TOPIC_WORDS = [[f"{topic}{letter}" for letter in "abcdefghij"] for topic in ("cat", "dog")]
TOKENS = ["[UNK]", "[CLS]", "[SEP]", "query", *TOPIC_WORDS[0], *TOPIC_WORDS[1]]
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": index, "content": token, "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        for index, token in enumerate(TOKENS[:3])
    ],
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
    "model": {
        "type": "WordLevel",
        "vocab": {token: index for index, token in enumerate(TOKENS)},
        "unk_token": "[UNK]",
    },
}


def make_token_vectors(seed=0):
    """Return a vector for each of `TOKENS`. The words of a topic have similar ones."""
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(len(TOKENS), DIMENSION)).astype(np.float32)
    vectors[4:] += 2 * rng.normal(size=(2, DIMENSION)).repeat(10, axis=0)
    return vectors


def compute_token_outputs(words):
    """Return the model's output for each token of `words`, the special tokens included."""
    vectors = make_token_vectors()[[TOKENS.index(token) for token in ["[CLS]", *words, "[SEP]"]]]
    return vectors + vectors.mean(0)


def write_text_model(directory, *, seed=0, files=None, is_quantized=False, is_pooled=False):
    """Write the model, and `files`, a dict of JSON values by path. Return `directory`."""
    directory = Path(directory)
    (directory / "onnx").mkdir(parents=True)
    make_node = helper.make_node
    nodes = [make_node("Gather", ["table", "input_ids"], ["raw" if is_quantized else "vectors"])]
    if is_quantized:
        nodes.append(make_node("DynamicQuantizeLinear", ["raw"], ["bytes", "scale", "zero"]))
        nodes.append(make_node("DequantizeLinear", ["bytes", "scale", "zero"], ["vectors"]))
    nodes.append(make_node("ReduceMean", ["vectors"], ["context"], axes=[1]))
    nodes.append(make_node("Add", ["vectors", "context"], ["last_hidden_state"]))
    if is_pooled:
        nodes.append(
            make_node("ReduceMin", ["vectors"], ["sentence_embedding"], axes=[1], keepdims=0)
        )
    input_names = ["input_ids", "attention_mask"]
    output_names = ["last_hidden_state", "sentence_embedding"][: 1 + is_pooled]
    graph = helper.make_graph(
        nodes,
        "encoder",
        [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["b", "t"])
            for name in input_names
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
        [numpy_helper.from_array(make_token_vectors(seed), "table")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, directory / "onnx/model.onnx")
    default_files = {
        "tokenizer.json": TOKENIZER,
        "sentence_bert_config.json": {"max_seq_length": MAX_TOKEN_COUNT},
    }
    for name, content in (default_files | (files or {})).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    return directory
