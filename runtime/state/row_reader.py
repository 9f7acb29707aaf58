"""`RowReader`: converts the arguments `x` and `links` of a `Predictor`'s methods."""

from collections.abc import Mapping
from typing import Any

from ..encoders.record_columns import extract_columns
from ..engines import inputs
from ..errors import InputError
from ..links.resolver import LinkResolver, ResolvedLinks
from ..modelfile.model import ModelFile
from ..sparse import MixedRows, SparseRows

_SINGLE_ROW_ADVICE = ": for one row, pass [[id, id]] or [{edge_type: [id]}]"


class RowReader:
    """Reads rows for `model`, whose link ids `resolver` looks up.

    Attributes:
        link_columns: The columns of a record that hold link ids (`link_by` in training).
    """

    def __init__(self, model: ModelFile, resolver: LinkResolver | None) -> None:
        self._preprocessor = model.preprocessor
        self._feature_count = model.widths[0]
        self._resolver = resolver
        id_spaces = model.links.spaces if model.links else []
        self.link_columns = [space.name for space in id_spaces if space.is_record_column]

    def get_records(self, x: Any) -> Any:
        """Return `x` as a sequence of dicts or a data frame, or None if it holds features."""
        if isinstance(x, list | tuple):
            return x if x and (type(x[0]) is dict or isinstance(x[0], Mapping)) else None
        if isinstance(x, Mapping):
            return [x]
        if hasattr(x, "collect") and hasattr(x, "collect_schema"):  # a Polars LazyFrame
            x = x.collect()
        return x if self._preprocessor is not None and hasattr(x, "columns") else None

    def to_feature_matrix(self, x: Any) -> Any:
        """Return `x` as a validated dense or CSR matrix of shape (row_count, feature_count)."""
        if hasattr(type(x), "is_cuda"):
            x = inputs.convert_tensor(x.cpu())
        if isinstance(x, (SparseRows, MixedRows)):
            inputs.check_shape(x.shape, self._feature_count)
            return x
        try:
            return inputs.to_feature_matrix(x, self._feature_count)
        except InputError as error:
            if self._preprocessor is None:
                raise
            raise InputError(
                "x must be a dict, a list of dicts or a data frame; otherwise ",
                error,
                parameter="x",
            ) from None

    def resolve_links(self, x: Any, links: Any, row_count: int) -> ResolvedLinks:
        """Look up the ids in `links`, and those in the link columns if `x` holds records."""
        if self._resolver is None:
            raise make_no_links_error()
        resolved_links = ResolvedLinks(row_count, self._resolver.gate_selector)
        if links is not None:
            check_row_count("links", links, row_count, _SINGLE_ROW_ADVICE)
            self._resolver.add_row_links(resolved_links, links)
        if self.link_columns and (records := self.get_records(x)) is not None:
            columns = extract_columns(records, self.link_columns)
            for name, column in zip(self.link_columns, columns, strict=False):
                self._resolver.add_column_links(resolved_links, name, column)
        return resolved_links


def make_no_links_error() -> InputError:
    """Return the error for an argument `links` to a model without links."""
    return InputError(
        "links= needs a model file with links: write one with `cmlp export --links`",
        parameter="links",
    )


def check_row_count(parameter: str, sequence: Any, row_count: int, advice: str = "") -> None:
    """Raise `InputError` unless the argument `parameter` is a sequence of length `row_count`."""
    is_sequence = not isinstance(sequence, str | bytes | Mapping) and hasattr(sequence, "__len__")
    is_sequence = is_sequence and getattr(sequence, "ndim", 1) > 0
    if is_sequence and len(sequence) == row_count:
        return
    received = f"length {len(sequence):,}" if is_sequence else type(sequence).__name__
    raise InputError(
        f"{parameter} must be a list with an entry for each of the {row_count:,} rows, got "
        f"{received}{advice}",
        parameter=parameter,
        value=sequence,
    )
