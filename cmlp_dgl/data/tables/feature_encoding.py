"""Encode every row of a node table as features, with fitted encoders."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from cmlp_dgl.data.dataset import Features
from cmlp_dgl.support import memory
from runtime.encoders import columnar
from runtime.encoders.preprocessor import Preprocessor
from runtime.engines import threads

from .cell_errors import locate_row_errors


def encode_features(
    table_name: str,
    preprocessor: Preprocessor,
    columns: Mapping[str, pa.ChunkedArray],
    row_count: int,
    history: np.ndarray | None = None,
) -> Features:
    """Apply `preprocessor` to `columns`, giving a dense or CSR (row_count, feature_count) matrix.

    `history` has the rows' history features, if `preprocessor` names any.

    Raises:
        InputError: A cell cannot be parsed, or the features exceed the available memory.
    """
    memory.require_memory(
        8 * row_count * preprocessor.dense_feature_count, f"Preparing {table_name}"
    )
    chunk_row_count = preprocessor.chunk_row_count

    def encode_chunk(start: int) -> Features:
        chunk = [columns[name].slice(start, chunk_row_count) for name in preprocessor.column_names]
        chunk_history = None if history is None else history[start : start + chunk_row_count]
        with locate_row_errors(table_name, range(start, row_count)):
            features = columnar.transform(preprocessor, chunk, chunk_history)
        if isinstance(features, np.ndarray):
            return features
        sparse_rows = features.to_sparse_rows()
        matrix = sp.csr_matrix(
            (sparse_rows.data, sparse_rows.indices, sparse_rows.indptr), features.shape
        )
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return matrix

    chunks = list(threads.map_parallel(encode_chunk, range(0, row_count, chunk_row_count)))
    return sp.vstack(chunks, format="csr") if sp.issparse(chunks[0]) else np.concatenate(chunks)
