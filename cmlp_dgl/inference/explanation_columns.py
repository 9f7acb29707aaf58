"""The output columns of `cmlp predict --explain`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from runtime import Predictor
from runtime.encoders.cells import convert_to_list
from runtime.encoders.columnar import decode_arrow_array

from .linked_chunks import LinkedChunk

if TYPE_CHECKING:
    from runtime.explain.results import Explanation


def build_explanation_columns(
    predictor: Predictor, job: LinkedChunk, features: Any, probabilities: np.ndarray, top_k: int
) -> dict[str, pa.Array]:
    """Return the columns that explain each row of `job` by its `top_k` largest contributions."""
    explanations = _explain_chunk(predictor, job, features, probabilities, top_k)
    return _convert_to_columns(predictor, explanations, top_k)


def _explain_chunk(
    predictor: Predictor, job: LinkedChunk, features: Any, probabilities: np.ndarray, top_k: int
) -> list["Explanation"]:
    """Explain the label that `probabilities` give, which rounding must not change at a tie."""
    explainer = predictor.get_explainer()
    column_names = predictor.preparation.column_names if predictor.preparation else []
    text_cells = {
        name: convert_to_list(decode_arrow_array(column))
        for name, column in zip(column_names, job.chunk.feature_columns, strict=False)
        if name in explainer.text_column_names
    }
    class_indices = (
        predictor.head.decide(probabilities) if predictor.head.kind == "softmax" else None
    )
    return explainer.explain_features([features], job.links, text_cells, top_k, class_indices)


def _convert_to_columns(
    predictor: Predictor, explanations: list["Explanation"], contribution_count: int
) -> dict[str, pa.Array]:
    """Return feature_N and contribution_N, which are null in a row with fewer contributions.

    For a multi-label model they follow explained_label.
    """
    columns = {}
    if predictor.head.is_multilabel:
        labels = [explanation.label for explanation in explanations]
        columns["explained_label"] = pa.array(labels, pa.array(predictor.classes).type)
    for index in range(contribution_count):
        pairs = [
            row.contributions[index] if index < len(row.contributions) else (None, None)
            for row in explanations
        ]
        columns[f"feature_{index + 1}"] = pa.array([name for name, _ in pairs], pa.string())
        columns[f"contribution_{index + 1}"] = pa.array([value for _, value in pairs], pa.float32())
    return columns
