"""`ServedModel`: one version of the model file, loaded and warmed up."""

import hashlib
import os
from contextlib import suppress
from typing import Any

from ..atomic import PathLike
from ..errors import InputError
from ..links.resolver import ResolvedLinks
from ..modelfile.regression_head import DEFAULT_COVERAGE
from ..predictor import Predictor

# Timestamps after every event of a history, as a date and as a plain number.
_LATE_DATE = "2100-01-01"
_LATE_NUMBER = 1e18
REGRESSION_KEYS = ("predictions", "lower_bounds", "upper_bounds")  # of a response

type FileSignature = tuple[int, ...] | None


class ServedModel:
    """A predictor, and what a client needs to know of it.

    Attributes:
        predictor: The predictor.
        sha256: The digest of its file, in hexadecimal.
        signature: The result of `read_signature` for that file.
        kind_by_column: The columns of a record, those of links and the history included. Empty for
            a model trained on arrays.
        optional_columns: Those that a record may lack.
        text_model: The pretrained model of its embedded columns, if it has any.
    """

    def __init__(self, predictor: Predictor, sha256: str, signature: FileSignature) -> None:
        self.predictor = predictor
        self.sha256 = sha256
        self.signature = signature
        self.kind_by_column: dict[str, str] = {}
        self.optional_columns: list[str] = []
        self.text_model = predictor.preparation.text_model if predictor.preparation else None
        if preprocessor := predictor.preparation:
            key_kinds = dict.fromkeys(predictor.state.reader.link_columns, "id")
            if history := predictor.state.history:
                key_kinds |= dict.fromkeys(history.query_columns, "id")
                if history.spec.time:
                    key_kinds[history.spec.time.column] = "time"
            self.kind_by_column = preprocessor.kind_by_column | key_kinds
            self.optional_columns = [
                name for name in preprocessor.optional_columns if name not in key_kinds
            ]

    def make_example_row(self) -> Any:
        """Return a valid row: zeros, or a record in which only the time is not missing."""
        if not self.kind_by_column:
            return [0] * self.predictor.num_features
        record: dict[str, Any] = dict.fromkeys(self.kind_by_column)
        history = self.predictor.state.history
        if history and history.spec.time:
            record[history.spec.time.column] = (
                _LATE_DATE if history.spec.has_dates else _LATE_NUMBER
            )
        return record

    def warm_up(self) -> None:
        """Predict one row and a batch, so that no request waits for an import or a compilation."""
        row = self.make_example_row()
        for row_count in (1, 2):
            links: Any = [{}] * row_count if self.predictor.link_resolver else None
            with suppress(InputError):  # an encoder may reject the example, and the model be valid
                self.predictor.compute_outputs([row] * row_count, links)

    def predict_rows(
        self, rows: list[Any], links: Any, top_k: int | None, coverage: float | None
    ) -> dict[str, Any]:
        """Return the response to `POST /predict`. Raises `InputError` as `Predictor` does."""
        predictor = self.predictor
        if predictor.head.kind == "regression":
            coverage = DEFAULT_COVERAGE if coverage is None else coverage
            arrays = predictor.predict_with_interval(rows, links, coverage=coverage)
            response = dict(zip(REGRESSION_KEYS, (array.tolist() for array in arrays), strict=True))
        elif coverage is not None:
            raise InputError('"coverage" does not apply to a classifier', parameter="coverage")
        else:
            response = self._classify_rows(rows, links)
        if top_k:
            explanations = predictor.explain_predictions(rows, links, top_k)
            response["explanations"] = [explanation.to_dict() for explanation in explanations]
        return response

    def _classify_rows(self, rows: list[Any], links: Any) -> dict[str, Any]:
        predictor = self.predictor
        classes = predictor.classes
        probabilities = predictor.predict_proba(rows, links)
        decisions = predictor.head.decide(probabilities)
        labels: list[Any]
        if predictor.head.is_multilabel:
            labels = [[classes[i] for i in mask.nonzero()[0]] for mask in decisions]
        else:
            labels = [classes[i] for i in decisions.tolist()]
        return {"labels": labels, "probabilities": probabilities.tolist(), "classes": classes}

    def resolve_links(self, rows: list[Any], links: Any) -> ResolvedLinks | None:
        """Return a request's links, or None if it has none. Raises `InputError`."""
        reader = self.predictor.state.reader
        if links is None and not reader.link_columns:
            return None
        return reader.resolve_links(rows, links, len(rows))

    def count_link_ids(self, links: ResolvedLinks) -> list[tuple[str, int, int]]:
        """Return (space_name, id_count, unknown_count) for each group of ids in `links`."""
        assert self.predictor.link_resolver is not None
        spaces = self.predictor.link_resolver.spaces
        return [
            (spaces[space_index].name, id_count, id_count - matched_count)
            for space_index, id_count, matched_count in links.match_counts
        ]

    def describe(self) -> dict[str, Any]:
        """Return the model's inputs and outputs, without any id, vocabulary or training path."""
        predictor = self.predictor
        links = None
        if resolver := predictor.link_resolver:
            id_counts = {space.name: space.id_count for space in resolver.spaces}
            links = {"id_counts": id_counts, "edge_types": resolver.edge_types}
        return {
            "sha256": self.sha256,
            "format": predictor.model.stored_format,
            "task": predictor.head.task,
            "classes": predictor.classes,
            "multi_label": predictor.head.is_multilabel,
            "feature_count": predictor.num_features,
            "columns": self.kind_by_column or None,
            "optional_columns": self.optional_columns,
            "links": links,
        }


def read_signature(path: PathLike) -> FileSignature:
    """Return a value that changes with the file's content or permissions. None if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def load_model(path: PathLike, backend: Any, text_model: PathLike | None = None) -> ServedModel:
    """Load and warm up the model at `path`. Raises `ModelFileError` if it is missing or invalid."""
    while True:
        signature = read_signature(path)
        predictor = Predictor(path, "cpu", backend=backend, text_model=text_model)
        with open(path, "rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if read_signature(path) == signature:  # otherwise `sha256` may be of another file
            break
    model = ServedModel(predictor, sha256, signature)
    model.warm_up()
    return model
