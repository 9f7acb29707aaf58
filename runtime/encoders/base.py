"""The interface of column encoders. Encoding is row-wise: no row's features depend on another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np

from . import placeholders
from .cells import parse_cells

# What a column's features represent. "array" is the type of input that has no encoders.
type FeatureType = Literal["number", "date", "vector", "category", "words", "history", "array"]


class UnusedColumnError(Exception):
    """The column yields no feature. The message is the reason, such as "constant"."""


@dataclass(frozen=True)
class Encoder(ABC):
    """A fitted, immutable encoder of one column.

    The parser of a direct subclass maps a cell to `feature_count` floats. Subclass `ScalarEncoder`
    if a cell is one number, and `TermEncoder` if it is a set of terms.

    Every dataclass field is written to the model file, so it must be JSON-serializable. Its key
    there is `metadata["stored_key"]`, which must never change once released.

    Attributes:
        kind: The encoder's name in the model file and in column overrides.
        feature_type: Its type in the `FeatureSchema`, which training and drift detection read.
        value_formats: The formats that an override may append to `kind`, as in "date-dmy".
        name: The column's name.
        missing_values: Stripped, lower-cased cells that are parsed as missing, such as "unknown".
    """

    kind: ClassVar[str]
    feature_type: ClassVar[FeatureType] = "vector"
    value_formats: ClassVar[tuple[str, ...]] = ()

    name: str = field(metadata={"stored_key": "name"})
    missing_values: list[str] = field(
        default_factory=list, kw_only=True, metadata={"stored_key": "missing_values"}
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reset_inherited_fast_path(cls, Encoder.parse_batch)
        reset_inherited_fast_path(cls, Encoder.parse_column)

    def __post_init__(self) -> None:
        strings = [self.name, *self.missing_values]
        if not (all(isinstance(string, str) for string in strings) and self.is_valid()):
            raise ValueError(
                f"column {self.name!r} is malformed: a field of its {self.kind} encoder has the "
                "wrong type or is out of range"
            )

    @classmethod
    @abstractmethod
    def fit(cls, name: str, cells: list[Any], value_format: str = "") -> Self:
        """Return an encoder fitted to a sample of the column.

        Args:
            name: The column's name.
            cells: The sampled raw cells.
            value_format: The decimal mark or date order of text cells, or "" if unknown.

        Raises:
            UnusedColumnError: The column yields no feature.
            RowError: A cell cannot be parsed.
        """

    @property
    @abstractmethod
    def feature_count(self) -> int:
        """The number of features that the column yields."""

    @abstractmethod
    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], Any]:
        """Return a function that parses one cell, and raises `ValueError` for an invalid one.

        `feature_offset` is the index of the column's first feature in the feature matrix.
        """

    def parse_batch(self, cells: Sequence[Any], parser: Callable[[Any], Any]) -> Any:
        """Return `parser(cell)` for each of `cells`. It is `parse_column` without pyarrow."""
        return parse_cells(self.name, cells, parser)

    def parse_column(self, column: Any, parser: Callable[[Any], Any]) -> np.ndarray:
        """Return the dense values that `parser` gives for each cell. It requires pyarrow.

        The default calls `parser` once for each distinct cell. An override is a faster way to the
        same values, and a subclass that overrides `build_parser` does not inherit it.

        Args:
            column: A decoded Arrow array, or a list, of row_count cells.
            parser: The result of `build_parser`.

        Returns:
            Scalars of shape (row_count,), or vectors that reshape to (row_count, feature_count).

        Raises:
            RowError: A cell is invalid.
        """
        from .columnar.arrays import parse_to_float64

        return parse_to_float64(self.name, column, parser)

    @property
    def summary(self) -> str:
        """The kind and any notable fitted option, for the training log, such as "number (log)"."""
        return self.kind

    def apply_missing_values[T](self, parser: Callable[[Any], T]) -> Callable[[Any], T]:
        """Wrap `parser` so that it receives None for each cell that is in `missing_values`."""
        if not self.missing_values:
            return parser
        missing_values = frozenset(self.missing_values)

        def parse_cell(cell: Any) -> T:
            is_short = isinstance(cell, str) and len(cell) <= placeholders.MAX_LENGTH
            return parser(None if is_short and cell.strip().lower() in missing_values else cell)

        return parse_cell

    def is_valid(self) -> bool:
        """Return whether the fields, which may come from a file, have valid types and ranges."""
        return True

    @classmethod
    def detect_value_format(cls, cells: list[Any], has_decimal_commas: bool) -> str:
        """Return the value format of `cells`, or "". `has_decimal_commas` describes their file."""
        return ""

    def resolve_value_format(self, cells: list[Any], has_decimal_commas: bool) -> Self:
        """Return the encoder for an input file that starts with `cells`.

        It may resolve a value format that training left undetermined. A cell that both encoders
        accept must have the same value in both.
        """
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the column's entry in a model file: its kind, and each field by stored key."""
        description = {"name": self.name, "kind": self.kind}
        for stored_key, field_name in self._get_field_names().items():
            description[stored_key] = copy(getattr(self, field_name))
        return description

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. An absent key takes its default; an unknown one raises `ValueError`."""
        field_names = cls._get_field_names()
        stored_keys = description.keys() - {"kind"}
        if unknown_keys := stored_keys - field_names.keys():
            raise ValueError(f"a {cls.kind} column has the unknown keys {sorted(unknown_keys)}")
        return cls(**{field_names[key]: description[key] for key in stored_keys})

    @classmethod
    def _get_field_names(cls) -> dict[str, str]:
        """Return each field's name by its stored key, which defaults to that name."""
        return {spec.metadata.get("stored_key", spec.name): spec.name for spec in fields(cls)}


def reset_inherited_fast_path(encoder_class: type[Encoder], default: Callable[..., Any]) -> None:
    """Restore the method `default` if its override would bypass a later `build_parser` override."""
    name = default.__name__
    owner = next(
        base for base in encoder_class.__mro__ if vars(base).keys() & {name, "build_parser"}
    )
    if name not in vars(owner):
        setattr(encoder_class, name, default)
