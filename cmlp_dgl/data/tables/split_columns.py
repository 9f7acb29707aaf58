"""Extract a node table's predefined split: one column of train, val and test, or mask columns."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.config import Config
from cmlp_dgl.data import predefined_splits
from cmlp_dgl.data.predefined_splits import parse_mask_name, tokenize_name
from cmlp_dgl.data.splits import TEST, TRAIN, UNASSIGNED
from runtime import InputError
from runtime.encoders import values
from runtime.errors import Argument

from . import arrow_columns
from .arrow_columns import ArrowColumn
from .column_lookup import resolve_column_name

# Words in a column's name that confirm that its train and test values are a split.
_SPLIT_NAME_WORDS = frozenset(
    "split splits set subset dataset partition part fold mask usage train test".split()
)
# A column with only these values names teams or environments, and is not a split.
_NON_SPLIT_VALUES = {"training", "dev"}


def _has_split_values(column: ArrowColumn) -> bool:
    """Return whether `column` holds only split names: train and at least one other."""
    if not arrow_columns.is_text(column) or len(pc.unique(column[:1000])) > 20:
        return False
    texts, _ = arrow_columns.factorize_text(column)
    split_ids = {predefined_splits.SPLIT_ID_BY_VALUE.get(text.lower()) for text in texts}
    return None not in split_ids and TRAIN in split_ids and len(split_ids - {UNASSIGNED}) > 1


def _parse_mask(column: ArrowColumn) -> np.ndarray | None:
    """Return `column` as booleans, or None if a cell is not one. A missing cell is false."""
    texts, value_indices = arrow_columns.factorize_text(column)
    try:
        return (np.array([values.parse_boolean(text) for text in texts]) == 1)[value_indices]
    except ValueError:
        return None


def _find_masks(
    table_name: str, columns: dict[str, pa.ChunkedArray], candidate_names: list[str]
) -> predefined_splits.SplitMasks:
    """Return the split masks by name. Without a train mask, is_valid or test is a feature."""
    masks = {}
    for name in filter(parse_mask_name, candidate_names):
        if (mask := _parse_mask(columns[name])) is not None:
            masks[name] = mask
        elif "mask" in tokenize_name(name):
            raise InputError(f"{table_name}: column {name!r} must hold only true and false")
    multiword_names = [name for name in masks if len(tokenize_name(name)) > 1]
    if any(parse_mask_name(name) == TRAIN for name in masks):
        ambiguous_names = [] if len(masks) > 1 or multiword_names else list(masks)
    else:
        ambiguous_names = [
            name
            for name in multiword_names
            if parse_mask_name(name) == TEST or "mask" in name.lower()
        ]
        masks = {}
    if ambiguous_names:
        raise InputError(
            f"{table_name}: {ambiguous_names[0]!r} may be part of a split. If so, provide the "
            "columns train_mask and test_mask. If it is a feature, set ",
            Argument("columns", {ambiguous_names[0]: "boolean"}),
            parameter="columns",
            value=ambiguous_names[0],
        )
    return masks


def _find_split_column(
    table_name: str, columns: dict[str, pa.ChunkedArray], candidate_names: list[str]
) -> str | None:
    """Return the column of split names, or None. Raise `InputError` if that is ambiguous."""
    split_names = []
    for name in candidate_names:
        words = tokenize_name(name)
        if words == ["split"]:
            split_names.append(name)
        elif _has_split_values(columns[name]):
            texts, _ = arrow_columns.factorize_text(columns[name])
            if not _SPLIT_NAME_WORDS.isdisjoint(words):
                split_names.append(name)
            elif not _NON_SPLIT_VALUES.issubset(map(str.lower, texts)):
                raise InputError(
                    f"{table_name}: {name!r} may be the split or a feature. Set either ",
                    Argument("split", name),
                    " or ",
                    Argument("columns", {name: "category"}),
                    parameter="split",
                    value=name,
                )
    if len(split_names) > 1:
        raise InputError(
            f"{table_name}: {split_names[0]!r} and {split_names[1]!r} are both split columns: name "
            "one with ",
            Argument("split"),
            parameter="split",
        )
    return split_names[0] if split_names else None


def extract_split(
    table_name: str,
    columns: dict[str, pa.ChunkedArray],
    requested_name: str | None,
    excluded_names: Collection[str],
    config: Config,
) -> np.ndarray | None:
    """Remove the split columns from `columns`, and return each row's split id, or None without any.

    Args:
        table_name: The node table's name in messages.
        columns: The node table's columns by name; modified in place.
        requested_name: The split column that the user named, if any.
        excluded_names: Columns that the user gave another role, which are never detected as splits.
        config: Passed to `predefined_splits.convert_masks_to_assignments`.

    Raises:
        InputError: A column may be either a split or a feature, or a split column is invalid.
    """
    candidate_names = [name for name in columns if name not in excluded_names]
    masks: predefined_splits.SplitMasks = {}
    split_name: str | None
    if requested_name:
        split_name = resolve_column_name(table_name, requested_name, columns, parameter="split")
        # Other split columns must not become features.
        removed_names = [
            name
            for name in candidate_names
            if ("mask" in tokenize_name(name) and parse_mask_name(name))
            or ("split" in tokenize_name(name) and _has_split_values(columns[name]))
        ]
    else:
        masks = _find_masks(table_name, columns, candidate_names)
        split_name = _find_split_column(table_name, columns, candidate_names)
        removed_names = list(masks)
    split_column = None if split_name is None else columns.pop(split_name)
    for name in removed_names:
        columns.pop(name, None)
    if split_column is None:
        row_count = len(next(iter(masks.values()), ()))
        return predefined_splits.convert_masks_to_assignments(table_name, masks, row_count, config)
    return predefined_splits.parse_split_values(
        f"{table_name}, column {split_name!r}",
        *arrow_columns.factorize_text(split_column),
        "Correct it or, if this is not a split, set ",
        Argument("columns", {split_name: "category"}),
    )
