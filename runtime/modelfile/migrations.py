"""The model file's current format version, and the migration from each older version."""

import math
import re
from typing import Any

import numpy as np

from ..encoders.values import GROUPED_INTEGER_PATTERN, remove_digit_grouping
from ..errors import ModelFileError
from .container import FileContent
from .versions import VersionedFormat

# Format 1 stored the keys of every kind for each column. These are the ones that each kind used.
_FORMAT_1_KEYS_BY_KIND = {
    "number": ("centre", "spread", "log", "spelling"),
    "boolean": ("centre", "spread"),
    "date": ("centre", "spread", "spelling"),
    "vector": ("size",),
    "category": ("terms",),
    "tokens": ("terms",),
    "text": ("terms", "subwords"),
}
_MAX_Z_SCORE = 10  # a column's values are assumed to be within so many standard deviations


def _migrate_column_from_1(column: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that the column's kind does not use, and reinterpret the format "point"."""
    keys = ("name", "kind", *_FORMAT_1_KEYS_BY_KIND[column["kind"]])
    migrated = {key: column[key] for key in keys}
    if migrated.get("spelling") == "point":
        # In format 1, any decimal point set "point". From format 2 it declares that a comma is a
        # thousands separator, which a column whose values stay below 1,000 cannot have shown.
        thousand = math.log1p(1000) if migrated["log"] else 1000
        if abs(migrated["centre"]) + _MAX_Z_SCORE * migrated["spread"] < thousand:
            migrated["spelling"] = ""
    return migrated


def _migrate_training_from_1(training: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1's accuracies, its only metric, to scores. Its models are transductive."""
    scores = {
        key.removesuffix("_accuracy"): {
            "nodes": None,
            "leading": [{"metric": "accuracy", "value": value, "interval": None, "baseline": None}],
        }
        for key, value in training.items()
        if key.endswith("_accuracy") and value is not None
    }
    config = training.get("config", {}) | {"split_by": "class"}
    return training | {"purpose": "graph", "scores": scores, "config": config}


def _migrate_from_1(content: FileContent) -> FileContent:
    """Add the keys of format 2. Format 1 has no "layers", so they are inferred from the tensors."""
    tensors, description = content
    depth = sum(name.endswith(".gain") for name in tensors)
    layers = [{"width": len(tensors[f"hidden.{i}.gain"])} for i in range(depth)]
    preprocessor = description["preparation"]
    if preprocessor is not None:
        columns = list(map(_migrate_column_from_1, preprocessor["columns"]))
        preprocessor = preprocessor | {"columns": columns}
    updates = {
        "layers": layers,
        "bins": 0,
        "linear": False,
        "head": {"kind": "softmax"},
        "extras": [],
        "links": None,
        "preparation": preprocessor,
        "training": _migrate_training_from_1(description["training"]),
    }
    return FileContent(tensors, description | updates)


def _migrate_ids_from_2(tensor: np.ndarray) -> np.ndarray:
    """Store an id such as "1,234" as "1234", under which it is looked up, unless two ids merge."""
    text = tensor.tobytes().decode()
    if not re.search(GROUPED_INTEGER_PATTERN, text):
        return tensor
    ids = list(map(remove_digit_grouping, text.split("\0")))
    return np.frombuffer("\0".join(ids).encode(), np.uint8) if len(set(ids)) == len(ids) else tensor


def _migrate_from_2(content: FileContent) -> FileContent:
    """Keep "$ -" a missing number, and ungroup ids. What format 3 adds is optional."""
    tensors, description = content
    if (preprocessor := description["preparation"]) is None:
        return content
    id_names = [name for name in tensors if name.startswith("links.ids.")]
    tensors = tensors | {name: _migrate_ids_from_2(tensors[name]) for name in id_names}
    columns = [
        column | {"dash_missing": True} if column["kind"] in ("number", "code") else column
        for column in preprocessor["columns"]
    ]
    return FileContent(tensors, description | {"preparation": preprocessor | {"columns": columns}})


MODEL_FORMAT = VersionedFormat(3, {1: _migrate_from_1, 2: _migrate_from_2}, ModelFileError)
