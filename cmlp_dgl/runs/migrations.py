"""The format version of a run directory, and one migration from each older version.

The model file, the verification sample and the checkpoints are versioned separately.
"""

from typing import Any, NamedTuple

from runtime import InputError
from runtime.modelfile.versions import VersionedFormat


class RunRecords(NamedTuple):
    """The content of run.json and, if the run has finished, of metrics.json."""

    request: dict[str, Any]
    metrics: dict[str, Any] | None


def _migrate_scores_from_1(scores: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that format 2 introduced to the metrics of one evaluation split."""
    primary_metrics = [
        {"metric": metric, "value": scores[metric], "interval": None, "baseline": None}
        for metric in ("roc_auc", "accuracy", "macro_f1")
        if scores[metric] is not None
    ]
    return scores | {"leading": primary_metrics, "average_precision": None}


def _migrate_from_1(records: RunRecords) -> RunRecords:
    """Add format 2's keys. A format-1 run is transductive, and has no predictions.parquet."""
    request, metrics = records
    if request["settings"].get("patience") == 15:  # format 1's default; later formats derive it
        del request["settings"]["patience"]
    request["settings"]["split_by"] = "class"
    if metrics is None:
        return records
    scores_by_split = {
        split_name: scores and _migrate_scores_from_1(scores)
        for split_name, scores in metrics["scores"].items()
    }
    added_metrics: dict[str, Any] = {
        "purpose": "graph",
        "predictions_accuracy": None,
        "candidates": [],
        "linked_node_accuracy": None,
    }
    return RunRecords(request, metrics | added_metrics | {"scores": scores_by_split})


def _migrate_from_2(records: RunRecords) -> RunRecords:
    """Return `records` unchanged: every key that format 3 adds is optional."""
    return records


RUN_FORMAT = VersionedFormat(3, {1: _migrate_from_1, 2: _migrate_from_2}, InputError)
