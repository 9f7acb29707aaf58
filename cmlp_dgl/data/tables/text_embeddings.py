"""Embed the distinct texts of a node table before it is encoded, through a cache on disk."""

import json
import logging
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from cmlp_dgl.support import memory
from cmlp_dgl.support.progress import create_progress_bar
from runtime.encoders import columnar
from runtime.encoders.columnar.arrays import parse_distinct_cells
from runtime.encoders.embedding import EmbeddingEncoder
from runtime.encoders.preprocessor import Preprocessor
from runtime.engines import threads
from runtime.text.model import TextModel, hash_text

from .cell_errors import locate_row_errors

log = logging.getLogger(__name__)

# Characters that one thread embeds between two writes to the cache: a few seconds of work.
_CHUNK_CHARACTER_COUNT = 40_000
_LOCK_TIMEOUT_SECONDS = 60


def get_cache_directory() -> Path:
    """Return the directory of cached embeddings, in $CMLP_CACHE_DIR or else the user's cache."""
    from platformdirs import user_cache_path

    parent = os.environ.get("CMLP_CACHE_DIR") or user_cache_path("cmlp")
    return Path(parent, "embeddings").expanduser()


class EmbeddingCache:
    """One text model's embeddings by `hash_text`, in a SQLite file that only this user can read.

    Transactions make it safe under interruption and concurrent runs. If the file cannot be used,
    the cache logs a warning and stays empty.
    """

    def __init__(self, model: TextModel) -> None:
        options = model.spec.to_dict() | {"name": None, "revision": None}
        self._path = get_cache_directory() / f"{hash_text(json.dumps(options)).hex()}.sqlite"
        self._is_usable = True

    def read_embeddings(self, texts: Sequence[str], embeddings: np.ndarray) -> np.ndarray:
        """Fill the rows of `embeddings` whose `texts` are cached, and return their mask."""
        is_cached = np.zeros(len(texts), bool)
        if self._is_usable:
            with self._disable_on_error(), closing(self._open_connection()) as connection:
                query = "SELECT embedding FROM embeddings WHERE key = ?"
                for index, key in enumerate(map(hash_text, texts)):
                    if row := connection.execute(query, [key]).fetchone():
                        embeddings[index] = np.frombuffer(row[0], "<f4")
                        is_cached[index] = True
        return is_cached

    def write_embeddings(self, texts: Sequence[str], embeddings: np.ndarray) -> None:
        """Store the `embeddings` of `texts` in one transaction."""
        if self._is_usable:
            rows = zip(map(hash_text, texts), map(bytes, embeddings.astype("<f4")), strict=True)
            with (
                self._disable_on_error(),
                closing(self._open_connection()) as connection,
                connection,
            ):
                connection.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", rows)

    def _open_connection(self) -> sqlite3.Connection:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not self._path.exists():  # closing a descriptor would release this process's locks
            self._path.touch(0o600)  # SQLite gives its journal the same mode
        connection = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)
        try:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, embedding BLOB)"
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError) as error:
            self._is_usable = False
            log.warning(
                "Cannot use the embedding cache %s (%s), so the next run will embed these texts "
                "again. Delete the file, or set CMLP_CACHE_DIR to a writable directory",
                self._path,
                error,
            )


def _iter_chunks(texts: Sequence[str], indices: np.ndarray) -> Iterator[list[int]]:
    """Yield `indices` in chunks of texts that have similar lengths, and so form full batches."""
    max_character_count = _CHUNK_CHARACTER_COUNT * threads.get_thread_count()
    chunk: list[int] = []
    for index in sorted(indices.tolist(), key=lambda index: len(texts[index]), reverse=True):
        chunk.append(index)
        if len(chunk) * len(texts[chunk[0]]) >= max_character_count:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def embed_with_cache(model: TextModel, texts: Sequence[str]) -> np.ndarray:
    """Return the embeddings of distinct `texts`, shape (len(texts), dimension), and cache them."""
    cache = EmbeddingCache(model)
    embeddings = np.empty((len(texts), model.spec.dimension), np.float32)
    new_indices = np.flatnonzero(~cache.read_embeddings(texts, embeddings))
    cached_count = len(texts) - len(new_indices)
    log.info(f"Embedding {len(texts):,} distinct texts, of which {cached_count:,} are cached")
    with create_progress_bar(
        "embedding", len(texts), unit="text", initial_count=cached_count
    ) as progress:
        for indices in _iter_chunks(texts, new_indices):
            chunk_texts = [texts[index] for index in indices]
            embeddings[indices] = model.compute_embeddings(chunk_texts)
            cache.write_embeddings(chunk_texts, embeddings[indices])
            progress.update(len(indices))
    return embeddings


def precompute_embeddings(
    table_name: str,
    preprocessor: Preprocessor,
    columns: Mapping[str, pa.ChunkedArray],
    model: TextModel,
) -> Preprocessor:
    """Embed the texts of `columns`, and return a copy of `preprocessor` that looks them up.

    Raises:
        InputError: A cell is too long, or the features exceed the available memory.
    """
    index_by_text: dict[str, int] = {}
    value_count = 0
    for encoder in preprocessor.encoders:
        if isinstance(encoder, EmbeddingEncoder):
            column = columnar.decode_arrow_array(columns[encoder.name])
            value_count += len(column) * encoder.feature_count
            with locate_row_errors(table_name, range(len(column))):
                texts, _ = parse_distinct_cells(encoder.name, column, encoder.normalize_cell)
            for text in filter(None, texts):
                index_by_text.setdefault(text, len(index_by_text))
    # The embeddings, and two copies in CSR layout while the feature matrix is stacked.
    memory.require_memory(20 * value_count, f"Embedding the texts of {table_name}")
    embeddings = embed_with_cache(model, list(index_by_text))
    return preprocessor.replace_embed_function(
        lambda texts: embeddings[[index_by_text[text] for text in texts]]
    )
