"""Stream an input file through a model in chunks, and build the table of predictions."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.tables.id_columns import rename_id_columns
from runtime import Predictor
from runtime.engines import threads
from runtime.errors import Argument, RowError
from runtime.links.resolver import ResolvedLinks
from runtime.modelfile.regression_head import DEFAULT_COVERAGE, RegressionHead
from runtime.tools import drift, histograms

from .explanation_columns import build_explanation_columns
from .input_chunks import IdColumn
from .input_file import InputFile, locate_row_error
from .interval_replay import replay_interval_masses
from .linked_chunks import LinkedChunk, read_linked_chunks, read_tables
from .output_columns import create_output_columns, reject_option
from .replay import RowTimeline

log = logging.getLogger(__name__)

_MAX_DRIFT_ROW_COUNT = 1000  # rows sampled from each chunk for drift detection


@dataclass
class PredictedChunk:
    """Consecutive input rows, with the model's outputs for them."""

    features: Any  # dense or sparse, (row_count, feature_count)
    ids: IdColumn
    probabilities: np.ndarray  # (row_count, class_count)
    embeddings: np.ndarray | None = None  # (row_count, hidden_width)
    label_cells: pa.Array | None = None
    links: ResolvedLinks | None = None
    timeline: RowTimeline | None = None
    link_columns: Sequence[pa.Array] = ()
    explanation_columns: dict[str, pa.Array] | None = None
    interval_masses: np.ndarray | None = None  # for a regression, shape (row_count,)

    def compute_band_keys(self) -> np.ndarray:
        """Return the key that selects each row's band in a regression."""
        return self.links.compute_band_keys() if self.links else np.zeros(len(self.probabilities))


def predict_chunks(
    predictor: Predictor,
    input_file: InputFile,
    *,
    include_embeddings: bool = False,
    contribution_count: int | None = None,
    coverage: float | None = None,
) -> Iterator[PredictedChunk]:
    """Yield the predictions for `input_file` in row order, at least one chunk.

    Chunks are encoded and predicted on worker threads. With `contribution_count`, they also have
    the columns that explain each row by that many contributions. `coverage` is that of a
    regression's intervals.

    Raises:
        InputError: The file is unreadable, a row or `coverage` is invalid, or the edge files do not
            match the rows or the model.
    """
    head = predictor.head
    if not isinstance(head, RegressionHead):
        reject_option("coverage", coverage, "a classifier, which predicts no interval")
    if predictor.link_resolver and predictor.link_resolver.uses_edges and not input_file.edges:
        log.warning(
            "Without %s, the rows are predicted as if they had no edges, although this model can "
            "use them",
            Argument("edges"),
        )
    jobs = read_linked_chunks(predictor, input_file, read_tables(predictor, input_file))

    def predict_chunk(job: LinkedChunk) -> PredictedChunk:
        try:
            features = job.chunk.compute_features()
            probabilities = predictor.compute_outputs(features, job.links)
            explanation_columns = None
            if contribution_count:
                explanation_columns = build_explanation_columns(
                    predictor, job, features, probabilities, contribution_count
                )
        except RowError as error:
            raise locate_row_error(error, input_file, job.row_offset) from None
        embeddings = predictor.embed(features) if include_embeddings else None
        return PredictedChunk(
            features,
            job.ids,
            probabilities,
            embeddings,
            job.chunk.label_cells,
            job.links,
            job.chunk.timeline,
            job.chunk.link_columns,
            explanation_columns,
        )

    chunks = threads.map_parallel(predict_chunk, jobs)
    if sys.stderr and sys.stderr.isatty():
        chunks = _report_progress(chunks)
    if isinstance(head, RegressionHead):
        chunks = _add_interval_masses(
            head, chunks, DEFAULT_COVERAGE if coverage is None else coverage
        )
    yield from chunks


def _add_interval_masses(
    head: RegressionHead, chunks: Iterator[PredictedChunk], coverage: float
) -> Iterator[PredictedChunk]:
    """Yield `chunks` with `interval_masses`. Those of a replay depend on all of its rows."""
    head.get_interval_masses(coverage)  # validates it before any row is read
    replayed_chunks = []
    for chunk in chunks:
        if chunk.timeline:
            replayed_chunks.append(chunk)
        else:
            yield replace(
                chunk, interval_masses=head.get_row_masses(chunk.compute_band_keys(), coverage)
            )
    if not replayed_chunks:
        return
    arrays_by_chunk = (
        (chunk.probabilities, chunk.compute_band_keys(), *(chunk.timeline or ()))
        for chunk in replayed_chunks
    )
    probabilities, band_keys, *timeline = map(np.concatenate, zip(*arrays_by_chunk, strict=True))
    masses = replay_interval_masses(
        head, probabilities, band_keys, RowTimeline(*timeline), coverage
    )
    for chunk in replayed_chunks:
        chunk.interval_masses, masses = np.split(masses, [len(chunk.probabilities)])
        yield chunk


def _report_progress(chunks: Iterator[PredictedChunk]) -> Iterator[PredictedChunk]:
    """Yield `chunks`, and count their rows in a progress bar."""
    from cmlp_dgl.support.progress import create_progress_bar  # tqdm takes 20 ms to import

    with create_progress_bar("predicting", None, unit="row") as progress_bar:
        for chunk in chunks:
            yield chunk
            progress_bar.update(len(chunk.probabilities))


class ChunkDriftMonitor:
    """Feeds chunks to a `DriftMonitor`. It reports nothing if the model stores no statistics."""

    def __init__(self, predictor: Predictor) -> None:
        has_statistics = histograms.COUNTS_TENSOR in predictor.model.extra_tensors
        self._monitor = drift.DriftMonitor(predictor.model) if has_statistics else None

    def add_chunk(self, chunk: PredictedChunk) -> PredictedChunk:
        """Record the features and links of `chunk`, and return it unchanged."""
        if self._monitor:
            self._monitor.add_rows(chunk.features, max_row_count=_MAX_DRIFT_ROW_COUNT)
            if chunk.links:
                self._monitor.add_links(chunk.links)
        return chunk

    def find_drift(self) -> list[drift.Drift]:
        """Return the columns whose distribution differs from training, largest distance first."""
        return self._monitor.find_drift() if self._monitor else []


def iter_output_batches(
    predictor: Predictor, chunks: Iterator[PredictedChunk], **options: Any
) -> Iterator[pa.RecordBatch]:
    """Yield the output table of `cmlp predict`, one record batch per chunk.

    The columns are the ids, those of `create_output_columns` with `options`, and the explanations
    and embedding if the chunks have them.
    """
    output_columns = create_output_columns(predictor.classes, predictor.head, **options)
    for chunk in chunks:
        columns = output_columns.build(chunk.probabilities, chunk.interval_masses)
        columns |= chunk.explanation_columns or {}
        if (embeddings := chunk.embeddings) is not None:
            columns["embedding"] = pa.FixedSizeListArray.from_arrays(
                embeddings.ravel(), embeddings.shape[1]
            )
        yield pa.record_batch(rename_id_columns(chunk.ids.columns, columns) | columns)
