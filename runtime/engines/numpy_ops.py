"""`ArrayOps` in NumPy: for a batch of rows, and for a single row as a vector."""

import numpy as np

from ..modelfile.model import NORM_EPSILON
from .network import ArrayOps


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of each row of `logits`, shape (row_count, class_count)."""
    transposed = logits.T.copy()  # NumPy reduces slowly along a short last axis
    transposed -= np.maximum.reduce(transposed)
    np.exp(transposed, out=transposed)
    transposed /= np.add.reduce(transposed)
    return transposed.T.copy()


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-logits)), without overflow."""
    return np.exp(-np.logaddexp(np.float32(0), -logits))


ACTIVATIONS = {"softmax": compute_softmax, "sigmoid": compute_sigmoid}  # by `Head.activation`


def create_batch_ops(width: int) -> ArrayOps:
    """Return the operations for hidden activations of shape (row_count, width).

    `normalized_linear` does not center its input: it needs folded weights, whose columns sum to 0.
    """
    zeros = np.zeros(width, np.float32)  # `np.maximum` takes its SIMD loop for an array operand
    mean_weights = np.full(width, 1 / width, np.float32)

    def apply_relu(hidden: np.ndarray) -> np.ndarray:
        return np.maximum(hidden, zeros, out=hidden)

    def compute_inverse_std(hidden: np.ndarray) -> np.ndarray:
        variance = np.abs(np.vecdot(hidden, hidden) / width - np.square(hidden @ mean_weights))
        return 1 / np.sqrt(variance + NORM_EPSILON)[..., None]

    def normalize(hidden: np.ndarray) -> np.ndarray:
        return (hidden - (hidden @ mean_weights)[..., None]) * compute_inverse_std(hidden)

    def apply_normalized_linear(
        hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray
    ) -> np.ndarray:
        result = hidden @ weight
        result *= compute_inverse_std(hidden)
        result += bias
        return result

    return ArrayOps(
        apply_relu, normalize, apply_normalized_linear, compute_softmax, compute_sigmoid
    )


def create_single_row_ops(width: int, class_count: int) -> ArrayOps:
    """Return the operations for hidden activations of shape (width,).

    Call overhead dominates at this size, so they use the NumPy calls that have the least of it.
    """
    ones = np.ones(class_count, np.float32)
    mean_weights = np.full(width, 1 / width, np.float32)

    def apply_normalized_linear(
        hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray
    ) -> np.ndarray:
        variance = abs(float(hidden.dot(hidden)) / width - float(hidden.dot(mean_weights)) ** 2)
        result = hidden.dot(weight)
        result *= (variance + NORM_EPSILON) ** -0.5
        result += bias
        return result

    def apply_softmax(logits: np.ndarray) -> np.ndarray:
        logits -= logits[logits.argmax()]
        np.exp(logits, logits)
        logits /= logits.dot(ones)
        return logits

    return create_batch_ops(width)._replace(
        normalized_linear=apply_normalized_linear, softmax=apply_softmax
    )
