"""`Explainer`: reads rows, runs DeepLIFT on blocks of them, and ranks the contributions."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..encoders.record_columns import extract_columns
from ..engines.forking import delay_fork
from ..engines.records import map_record_blocks
from ..errors import Argument, InputError, RowError
from ..links.resolver import ResolvedLinks
from ..modelfile.model import Label, ModelFile
from ..state.model_state import ModelState
from . import targets
from .deeplift import DeepLift
from .first_layer import FirstLayer
from .links import LinkPass, NamedLinks
from .results import Contribution, Explanation
from .terms import TermNamer

_BLOCK_VALUE_COUNT = 2**18  # floats in a block's largest arrays, which then fit in the CPU cache
_MIN_BLOCK_ROW_COUNT = 32  # for fewer rows, NumPy's call overhead dominates


class Explainer:
    """Explains the predictions of `model`, in float32 on the CPU. It is thread-safe and fork-safe.

    `state` is that of the model's `Predictor`, so updates take effect here too.

    Attributes:
        text_column_names: The columns that `explain_features` takes as `text_cells`.
    """

    def __init__(self, model: ModelFile, state: ModelState) -> None:
        self._model = model
        self._state = state
        self._link_head = state.link_head
        self._first_layer = first_layer = delay_fork(FirstLayer)(model)
        self._deeplift = delay_fork(DeepLift)(first_layer.network, first_layer.baseline_product)
        self._term_namer = TermNamer(model)
        self.text_column_names = self._term_namer.text_column_names

    def explain_rows(
        self, rows: Any, links: Any, top_k: int | None, label: Label | None
    ) -> list[Explanation]:
        """Implement `Predictor.explain_predictions`."""
        _check_top_k(top_k)
        class_index = None if label is None else self._find_class_index(label)
        reader = self._state.reader
        preprocessor = self._model.preprocessor
        records = reader.get_records(rows)
        text_cells = {}
        with self._state.lock:
            if records is None:
                blocks = [reader.to_feature_matrix(rows)]
            else:
                blocks = self._encode_records(records)
                if preprocessor and (names := self.text_column_names):
                    columns = extract_columns(records, names, preprocessor.optional_columns)
                    text_cells = dict(zip(names, columns, strict=True))
            row_count = sum(block.shape[0] for block in blocks)
            if (links is not None or reader.link_columns) and not isinstance(links, ResolvedLinks):
                links = reader.resolve_links(records, links, row_count)
            class_indices = None if class_index is None else np.full(row_count, class_index)
            return self.explain_features(blocks, links, text_cells, top_k, class_indices)

    def explain_features(
        self,
        blocks: Sequence[Any],
        links: ResolvedLinks | None,
        text_cells: Mapping[str, Sequence[Any]],
        top_k: int | None,
        class_indices: np.ndarray | None,
    ) -> list[Explanation]:
        """Return the explanation of each row that has been encoded already.

        If the model may be updated meanwhile, the caller holds the state's lock.

        Args:
            blocks: Validated feature matrices of consecutive rows.
            links: The links of all rows, if they have any.
            text_cells: Their cells of each of `text_column_names`, or {} if these are unknown.
            top_k: The number of contributions to list, or None for all.
            class_indices: The class to explain in each row, or None for the predicted one.

        Raises:
            RowError: A feature is NaN, infinite or too large.
        """
        named_links = None
        link_value_count = 0
        if links and self._link_head:
            named_links = NamedLinks.from_resolved(links, self._link_head.resolver.vectors)
            link_count = named_links.indices.shape[1]
            link_value_count = link_count * named_links.vectors.shape[1] // max(links.row_count, 1)
        explanations: list[Explanation] = []
        for block in blocks:
            for x in self._split_block(block, link_value_count):
                start = len(explanations)
                stop = start + x.shape[0]
                try:
                    explanations += self._explain_block(
                        x,
                        named_links and named_links.select_rows(start, stop),
                        {name: cells[start:stop] for name, cells in text_cells.items()},
                        top_k,
                        None if class_indices is None else class_indices[start:stop],
                    )
                except RowError as error:
                    raise error.add_row_offset(start) from None
        return explanations

    def _find_class_index(self, label: Label) -> int:
        classes = self._model.list_output_classes()
        if np.ndim(label) or label not in classes:
            raise InputError(
                Argument("label"),
                f" must be one of the model's classes, {classes!r:.200}, got {label!r:.60}",
                parameter="label",
                value=label,
            )
        return classes.index(label)

    def _encode_records(self, records: Any) -> list[Any]:
        """Return the features of `records`, as one matrix for each block of rows."""
        preprocessor = self._model.preprocessor
        history = self._state.compute_history_features(records)
        return map_record_blocks(preprocessor, self._model.widths[0], records, lambda x: x, history)

    def _split_block(self, x: Any, link_value_count: int) -> Iterable[Any]:
        """Return `x` in smaller blocks. A row's links need `link_value_count` floats."""
        row_count = x.shape[0]
        if row_count <= _MIN_BLOCK_ROW_COUNT:
            return [x] if row_count else []
        value_count = self._first_layer.estimate_value_count(x) // row_count
        value_count += link_value_count + len(self._model.classes)
        size = max(_BLOCK_VALUE_COUNT // value_count, _MIN_BLOCK_ROW_COUNT)
        return (x[start : start + size] for start in range(0, row_count, size))

    @delay_fork
    def _explain_block(
        self,
        x: Any,
        links: NamedLinks | None,
        text_cells: Mapping[str, Sequence[Any]],
        top_k: int | None,
        class_indices: np.ndarray | None,
    ) -> list[Explanation]:
        model = self._model
        first_layer = self._first_layer
        class_count = len(model.classes)
        baseline_output = self._deeplift.baseline.output

        differences = first_layer.compute_differences(x)
        trace = self._deeplift.run_forward(first_layer.compute_product(differences))
        logits = trace.output[:, :class_count]
        link_pass = None
        if links and self._link_head:
            link_pass = LinkPass(self._link_head.links, links, trace.output, baseline_output)
            logits = link_pass.logits
        target, labels = targets.select_target(
            model, logits, baseline_output[0, :class_count], class_indices
        )

        if link_pass:
            multipliers, values_by_row = link_pass.run_backward(target.multipliers.astype("f"))
        else:
            multipliers = np.zeros(trace.output.shape, np.float32)
            multipliers[:, :class_count] = target.multipliers
            values_by_row = [{} for _ in range(len(logits))]
        multipliers = self._deeplift.run_backward(trace, multipliers)
        by_column, by_term = first_layer.compute_contributions(differences, multipliers)
        if by_term is not None:
            self._term_namer.add_contributions(values_by_row, by_term, text_cells)

        # Only a row's `top_k` largest columns can be listed, and there may be thousands.
        column_indices = (-np.abs(by_column)).argsort(1, kind="stable")[:, :top_k]
        column_values = by_column[np.arange(len(logits))[:, None], column_indices]
        get_column_name = first_layer.column_names.__getitem__
        explanations = []
        for label, baseline_logit, logit, indices, values, value_by_name in zip(
            labels,
            target.baseline_values.tolist(),
            target.values.tolist(),
            column_indices.tolist(),
            column_values.tolist(),
            values_by_row,
            strict=True,
        ):
            candidates = [*zip(map(get_column_name, indices), values, strict=True)]
            candidates += value_by_name.items()
            candidates.sort(key=lambda candidate: -abs(candidate[1]))
            contributions = [Contribution(*pair) for pair in candidates[:top_k] if pair[1]]
            remainder = logit - baseline_logit - sum([value for _, value in contributions])
            explanations.append(Explanation(label, baseline_logit, logit, contributions, remainder))
        return explanations


def _check_top_k(top_k: Any) -> None:
    if top_k is not None and (
        isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 1
    ):
        raise InputError(
            Argument("top_k"),
            f" must be a positive integer, or None for all contributions, got {top_k!r:.60}",
            parameter="top_k",
            value=top_k,
        )
