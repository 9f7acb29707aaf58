"""`TransformerSession`: a text model's ONNX graph in ONNX Runtime."""

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

_POOLED_OUTPUT = "sentence_embedding"
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_LOG_FATAL_ONLY = 4  # errors are raised, so they need not be logged too


def import_onnxruntime() -> Any:
    """Return the module, without the telemetry that its official builds send by default."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class TransformerSession:
    """Runs on the calling thread. It starts no thread, so it also works in a forked process.

    Attributes:
        has_pooled_output: Whether `run` returns one vector for each text, and not for each token.
        is_batch_dependent: Whether the graph quantizes activations by their range in the batch, so
            that a text's result depends on the other texts.

    Raises:
        ValueError: The graph has an input that a text encoder does not have.
    """

    def __init__(self, path: Path) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # it would keep a plan for each shape of a batch
        options.log_severity_level = _LOG_FATAL_ONLY
        self._session = onnxruntime.InferenceSession(
            str(path), options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        self._dtype_by_input = {
            node.name: np.int32 if node.type == "tensor(int32)" else np.int64
            for node in self._session.get_inputs()
        }
        if other_names := self._dtype_by_input.keys() - _INPUT_NAMES:
            raise ValueError(
                f"its ONNX file has the input {min(other_names)!r}, expected only "
                f"{', '.join(_INPUT_NAMES)}"
            )
        names = [node.name for node in self._session.get_outputs()]
        preferred_names = (name for name in (_POOLED_OUTPUT, *_TOKEN_OUTPUTS) if name in names)
        self._output_name = next(preferred_names, names[0])
        self.has_pooled_output = self._output_name == _POOLED_OUTPUT
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as graph:
            self.is_batch_dependent = graph.find(b"DynamicQuantize") >= 0

    def run(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the float32 vectors of `token_ids`, shape (text_count, token_count), unpadded.

        The result has shape (text_count, token_count, dimension) or, with `has_pooled_output`,
        (text_count, dimension).
        """
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
            "position_ids": np.indices(token_ids.shape)[1],
        }
        feeds = {name: inputs[name].astype(dtype) for name, dtype in self._dtype_by_input.items()}
        return np.asarray(self._session.run([self._output_name], feeds)[0], np.float32)
