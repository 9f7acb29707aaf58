"""Parse a split that comes with the data: masks, index arrays, or a column of split names.

An array whose name suggests a split is either used or rejected. It is never silently replaced
by a generated split.
"""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from cmlp_dgl.config import Config
from runtime import InputError
from runtime.encoders import values
from runtime.errors import Argument, CmlpError

from .splits import SPLIT_NAMES, TEST, TRAIN, UNASSIGNED, VAL

SplitMasks = Mapping[str, np.ndarray]
_SPLIT_ID_BY_NAME = {
    **dict.fromkeys(("train", "training", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), VAL),
    **dict.fromkeys(("test", "testing", "tst"), TEST),
}
# The lowercase values that a split column may contain.
SPLIT_ID_BY_VALUE = (
    dict.fromkeys((*values.MISSING_MARKERS, "unlabelled", "unlabeled"), UNASSIGNED)
    | _SPLIT_ID_BY_NAME
)
# Tokens that may accompany the split's name in the name of a mask.
_MASK_TOKENS = frozenset(
    "mask masks idx index indices indexes id ids nid nids node nodes set split is in".split()
)


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of a snake_case or camelCase `name`."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_mask_name(name: str) -> int | None:
    """Return the split id that an array called `name` selects, or None if it is not a mask.

    "train_mask", "idx_train", "isTrain" and "train" give TRAIN; "train_score" gives None.
    """
    tokens = [token for token in tokenize_name(name) if token not in _MASK_TOKENS]
    return _SPLIT_ID_BY_NAME.get(tokens[0].removesuffix("mask")) if len(tokens) == 1 else None


def find_split_keys(name: str, keys: Iterable[str]) -> list[str]:
    """Return those `keys`, of a file's arrays or a graph's ndata, that define the split.

    Raises InputError, prefixed with `name`, if a key suggests a split but is not recognized.
    """
    split_keys = []
    for key in keys:
        tokens = tokenize_name(key)
        if parse_mask_name(key) or tokens in (["split"], ["splits"]):
            split_keys.append(key)
        elif not {"train", "test", "split", "splits"}.isdisjoint(tokens):
            raise InputError(
                f"{name}: {key!r} appears to define a split, but is not a recognized mask name. "
                "Provide train_mask, val_mask and test_mask, or remove it",
                value=key,
            )
    return split_keys


def parse_split_values(
    location: str,
    distinct_values: list[str],
    value_indices: np.ndarray,
    *advice: str | Argument | CmlpError,
) -> np.ndarray:
    """Return the int8 split id of each row of a column of split names.

    Args:
        location: The file and column, which prefixes the error message.
        distinct_values: The column's distinct strings.
        value_indices: Each row's index into `distinct_values`, shape (row_count,).
        *advice: Segments that end the error message.

    Raises:
        InputError: A value is not in `SPLIT_ID_BY_VALUE`.
    """
    for i, value in enumerate(distinct_values):
        if value.lower() not in SPLIT_ID_BY_VALUE:
            row = int(np.argmax(value_indices == i))
            raise InputError(
                f"{location}, data row {row + 1}: {value[:60]!r} is not train, val, test or "
                "empty. ",
                *advice,
                value=value,
                row=row,
            )
    split_ids = [SPLIT_ID_BY_VALUE[value.lower()] for value in distinct_values]
    return np.array(split_ids, np.int8)[value_indices]


def convert_masks_to_assignments(
    name: str, masks: SplitMasks, node_count: int, config: Config
) -> np.ndarray | None:
    """Return the int8 split id of each node, or None if `masks` is empty.

    Args:
        name: The dataset's name or path, which prefixes error messages.
        masks: Arrays under the keys that `find_split_keys` accepts: boolean masks, node indices,
            or a single array of split names.
        node_count: The number of nodes.
        config: If a 2-D mask stacks several splits, `config.seed` selects one.

    Raises:
        InputError: A mask is malformed, masks overlap, two keys name the same split, or there is
            no training mask.
    """
    if not masks:
        return None
    key_by_split_id: dict[int | None, str] = {}
    for key in masks:
        if (first_key := key_by_split_id.setdefault(parse_mask_name(key), key)) != key:
            raise InputError(f"{name}: {first_key} and {key} define the same split: keep one")
    if list(key_by_split_id) == [None]:
        return _parse_split_array(name, masks[key_by_split_id[None]], node_count)
    if TRAIN not in key_by_split_id:
        raise InputError(f"{name}: got {' and '.join(masks)} without train_mask")
    assignments = np.zeros(node_count, np.int8)
    for split_id in (TRAIN, VAL, TEST):
        if split_id in key_by_split_id:
            key = key_by_split_id[split_id]
            selector = _convert_mask(f"{name}: {key}", masks[key], node_count, config)
            if overlap_count := np.count_nonzero(assignments[selector]):
                raise InputError(
                    f"{name}: {overlap_count:,} nodes of {key} are also in another mask; expected "
                    "disjoint masks"
                )
            assignments[selector] = split_id
    return assignments


def _parse_split_array(name: str, split_names: np.ndarray, node_count: int) -> np.ndarray:
    """Return the split id of each node, from a string array of split names."""
    if split_names.shape != (node_count,) or split_names.dtype.kind not in "US":
        raise InputError(
            f"{name}: split has dtype {split_names.dtype} and shape {split_names.shape}; expected "
            f"one of {', '.join(SPLIT_NAMES[1:])} for each of {node_count} nodes. Or replace it "
            "with train_mask, val_mask and test_mask"
        )
    distinct_values, value_indices = np.unique(split_names.astype(str), return_inverse=True)
    return parse_split_values(
        f"{name}: split", distinct_values.tolist(), value_indices, "Correct it"
    )


def _convert_mask(location: str, mask: np.ndarray, node_count: int, config: Config) -> np.ndarray:
    """Return `mask` as a 1-D node selector: booleans or node indices."""
    if mask.ndim == 2 and (node_count in mask.shape or 1 in mask.shape):
        has_split_per_row = mask.shape[1] == node_count or len(mask) == 1
        stacked_masks = mask if has_split_per_row else mask.T
        mask = stacked_masks[config.seed % len(stacked_masks)]
    if mask.shape == (node_count,) and np.isin(mask, (0, 1)).all():
        return mask.astype(bool)
    if not mask.size:
        return np.zeros(0, int)
    if mask.ndim != 1 or mask.dtype.kind not in "iu" or ((mask < 0) | (mask >= node_count)).any():
        raise InputError(
            f"{location} has dtype {mask.dtype} and shape {mask.shape}; expected {node_count} "
            f"booleans, or node indices from 0 to {node_count - 1}"
        )
    return mask
