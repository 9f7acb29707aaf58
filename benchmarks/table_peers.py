"""The baselines of `benchmarks.tables`.

The Polars pipeline computes the predictions of a cmlp model, with code that is specific to the
benchmark's clean columns. The scikit-learn pipeline has the same columns and network size, and
reads whole words only.

python -m benchmarks.table_peers NAME PICKLE INPUT OUTPUT scores a Parquet or CSV file. Libraries
are imported inside functions, so that each baseline's process loads only its own.
"""

import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

WIDTH = 128
CLASSES = list("abcd")
_CHUNK_ROW_COUNT = 65_536  # rows encoded at a time
_MAX_ONNX_TOKEN_COUNT = 4096  # in one call, so that their gathered vectors stay in the cache
_SEPARATOR_BY_COLUMN = {"title": " ", "tags": "|"}  # the columns whose cells hold several tokens


def _find_columns(frame: Any, *prefixes: str) -> list[str]:
    return [name for name in frame.columns if name.startswith(prefixes)]


def _convert_to_days(frame: Any) -> Any:
    return frame.astype("datetime64[s]").astype("int64") / 86_400


def fit_scikit_learn(frame: Any) -> Any:
    """Return a pipeline of column transformers and an MLP, fitted for one epoch."""
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

    number_encoder = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    date_encoder = make_pipeline(FunctionTransformer(_convert_to_days), StandardScaler())
    transformer = make_column_transformer(
        (number_encoder, _find_columns(frame, "number")),
        ("passthrough", _find_columns(frame, "flag")),
        (date_encoder, _find_columns(frame, "day")),
        (OneHotEncoder(handle_unknown="ignore"), _find_columns(frame, "group")),
        *((CountVectorizer(binary=True), name) for name in _find_columns(frame, "title", "tags")),
    )
    return make_pipeline(transformer, MLPClassifier((WIDTH,), max_iter=1)).fit(frame, frame["kind"])


def predict_scikit_learn(pipeline: Any, frame: Any) -> np.ndarray:
    """Return the probabilities of a pandas `frame`."""
    starts = range(0, len(frame), _CHUNK_ROW_COUNT)
    return np.concatenate(
        [pipeline.predict_proba(frame[start : start + _CHUNK_ROW_COUNT]) for start in starts]
    )


def _build_onnx_model(model: Any) -> bytes:
    """Return a `ModelFile` with one hidden layer and a linear path, without a one-hot matrix.

    The input "dense" has the scalar features. "tokens" has feature indices, padded with 0.
    """
    from onnx import TensorProto, helper, numpy_helper

    tensors = model.tensors
    dense_count = model.preprocessor.dense_feature_count
    weight = np.hstack([tensors["hidden.0.weight"], tensors["linear.weight"]])
    weight = weight * tensors["input.scale"][:, None]
    bias = np.pad(tensors["hidden.0.bias"], (0, len(CLASSES))) - tensors["input.shift"] @ weight
    embeddings = weight.copy()
    embeddings[0] = 0
    arrays = {
        "input_weight": weight[:dense_count],
        "embeddings": embeddings,
        "bias": bias[:WIDTH],
        "gain": tensors["hidden.0.gain"],
        "offset": tensors["hidden.0.offset"],
        "output_weight": tensors["output.weight"],
        "output_bias": tensors["output.bias"] + bias[WIDTH:],
    }
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    arrays |= {"axis": np.array([1]), "widths": np.array([WIDTH, len(CLASSES)])}
    nodes = [
        helper.make_node("Gather", ["embeddings", "tokens"], ["token_vectors"]),
        helper.make_node("ReduceSum", ["token_vectors", "axis"], ["token_sum"], keepdims=0),
        helper.make_node("Gemm", ["dense", "input_weight", "token_sum"], ["first_product"]),
        helper.make_node("Split", ["first_product", "widths"], ["product", "linear"], axis=1),
        helper.make_node("Add", ["product", "bias"], ["preactivations"]),
        helper.make_node("Relu", ["preactivations"], ["activations"]),
        helper.make_node("LayerNormalization", ["activations", "gain", "offset"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "output_weight", "output_bias"], ["mlp_logits"]),
        helper.make_node("Add", ["mlp_logits", "linear"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    inputs = [
        helper.make_tensor_value_info("dense", TensorProto.FLOAT, [None, None]),
        helper.make_tensor_value_info("tokens", TensorProto.INT32, [None, None]),
    ]
    output = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, [None, None])
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "baseline", inputs, [output], initializers)
    onnx_model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnx_model.SerializeToString()


def convert_to_polars(model: Any) -> dict[str, Any]:
    """Return the Polars pipeline of a `ModelFile`, as plain data that unpickles without cmlp."""
    preprocessor = model.preprocessor
    scalar_count = preprocessor.scalar_encoder_count
    term_encoders = preprocessor.encoders[scalar_count:]
    feature_offsets = preprocessor.feature_offsets[scalar_count:]
    return {
        "scalars": [
            (encoder.name, encoder.mean, encoder.standard_deviation, encoder.clip_bound)
            for encoder in preprocessor.encoders[:scalar_count]
        ],
        "periods": [
            (encoder.name, period)
            for encoder in preprocessor.encoders[:scalar_count]
            for period in encoder.periods
        ],
        "vocabularies": {
            encoder.name: (encoder.terms, offset)
            for encoder, offset in zip(term_encoders, feature_offsets, strict=True)
        },
        "onnx_model": _build_onnx_model(model),
    }


def _build_dense_expressions(pipeline: dict[str, Any]) -> list[Any]:
    """Return one Polars expression for each scalar feature, in the order of `ScalarTransform`."""
    import polars as pl

    def get_number(name: str) -> Any:
        return pl.col(name).to_physical().cast(pl.Float64)

    z_scores = [
        (get_number(name) - mean).clip(-bound, bound) / deviation
        for name, mean, deviation, bound in pipeline["scalars"]
    ]
    missing_indicators = [pl.col(name).is_null() for name, *_ in pipeline["scalars"]]
    angles = [
        (get_number(name) / period % 1 * math.tau).cast(pl.Float32)
        for name, period in pipeline["periods"]
    ]
    features = [
        *z_scores,
        *missing_indicators,
        *map(pl.Expr.sin, angles),
        *map(pl.Expr.cos, angles),
    ]
    return [
        feature.cast(pl.Float32).fill_null(0).alias(str(i)) for i, feature in enumerate(features)
    ]


def _look_up_tokens(tokens: Any, vocabulary: list[str], offset: int) -> np.ndarray:
    """Return `offset` plus the index in `vocabulary` of each cell of a frame, or 0 without one."""
    import polars as pl

    indices = pl.all().cast(pl.Enum(vocabulary), strict=False).to_physical().cast(pl.Int32)
    return tokens.select((indices + offset).fill_null(0)).to_numpy()


def _encode_terms(column: Any, vocabulary: list[str], offset: int, cache: dict) -> np.ndarray:
    """Return the distinct feature indices of each cell, padded with 0. `cache` is for subwords."""
    import polars as pl

    separator = _SEPARATOR_BY_COLUMN.get(column.name)
    if separator is None:
        return _look_up_tokens(column.to_frame(), vocabulary, offset)
    max_token_count = column.str.count_matches(separator, literal=True).max() + 1
    tokens = column.str.splitn(separator, max_token_count).struct.unnest()
    if column.name == "title":
        words = pl.concat(tokens).drop_nulls().unique().to_list()
        index_by_term = {term: index for index, term in enumerate(vocabulary, offset)}
        for word in set(words) - cache.keys():
            text = f"<{word}>"
            ngrams = [f"#{text[i : i + n]}" for n in (3, 4) for i in range(len(text) - n + 1)]
            cache[word] = [index_by_term.get(term, 0) for term in (word, *ngrams)]
        term_lists = [[], *map(cache.get, words)]
        terms_by_word = np.array(list(zip_longest(*term_lists, fillvalue=0)), np.int32).T.copy()
        indices = terms_by_word.take(_look_up_tokens(tokens, words, 1), 0).reshape(len(column), -1)
    else:
        indices = _look_up_tokens(tokens, vocabulary, offset).copy()
    indices.sort()
    indices[:, 1:] *= indices[:, 1:] != indices[:, :-1]
    return indices


def predict_polars(pipeline: dict[str, Any], frame: Any) -> np.ndarray:
    """Return the probabilities of a Polars `frame`, from the result of `convert_to_polars`.

    One thread for each core encodes and predicts chunks, which is faster than ONNX Runtime's own
    threads on batches that fit the cache.
    """
    import onnxruntime
    import polars as pl

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(pipeline["onnx_model"], options)
    dense_expressions = _build_dense_expressions(pipeline)
    subword_cache: dict[str, list[int]] = {}

    def predict_chunk(chunk: Any) -> np.ndarray:
        dense = chunk.select(dense_expressions).to_numpy(order="c")
        token_blocks = [
            _encode_terms(chunk[name], *vocabulary, subword_cache)
            for name, vocabulary in pipeline["vocabularies"].items()
        ]
        tokens = np.ascontiguousarray(np.hstack(token_blocks))
        batch_size = _MAX_ONNX_TOKEN_COUNT // tokens.shape[1]
        batches = (slice(start, start + batch_size) for start in range(0, len(dense), batch_size))
        return np.concatenate(
            [
                session.run(None, {"dense": dense[rows], "tokens": tokens[rows]})[0]
                for rows in batches
            ]
        )

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return np.concatenate(list(pool.map(predict_chunk, frame.iter_slices(_CHUNK_ROW_COUNT))))


def _score_with_polars(pipeline: Any, input_path: Path, output_path: str) -> None:
    import polars as pl

    if input_path.suffix == ".csv":
        rows = pl.scan_csv(input_path, try_parse_dates=True)
    else:
        rows = pl.scan_parquet(input_path)
    frame = rows.drop("kind").collect()
    probabilities = predict_polars(pipeline, frame)
    labels = probabilities.argmax(1)
    frame.select(
        "id",
        label=pl.Series(CLASSES).gather(labels),
        probability=probabilities[np.arange(len(labels)), labels],
    ).write_parquet(output_path)


def _score_with_scikit_learn(pipeline: Any, input_path: Path, output_path: str) -> None:
    import pandas as pd

    frame = pd.read_parquet(input_path)
    probabilities = predict_scikit_learn(pipeline, frame)
    labels = np.array(CLASSES)[probabilities.argmax(1)]
    frame[["id"]].assign(label=labels, probability=probabilities.max(1)).to_parquet(output_path)


def score_file(baseline_name: str, pickle_path: str, input_path: str, output_path: str) -> None:
    """Write each input row's id, label and probability, by the pipeline at `pickle_path`."""
    score = {"polars": _score_with_polars, "scikit_learn": _score_with_scikit_learn}[baseline_name]
    score(pickle.loads(Path(pickle_path).read_bytes()), Path(input_path), output_path)


if __name__ == "__main__":
    score_file(*sys.argv[1:])
