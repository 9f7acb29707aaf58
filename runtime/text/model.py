"""`TextModel`: tokenizes texts, runs the transformer, and pools its output."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b
from itertools import batched
from pathlib import Path

import numpy as np

from ..encoders.embedding import TextModelSpec
from ..engines import threads
from ..engines.forking import delay_fork
from .session import TransformerSession

_BATCH_TOKEN_COUNT = 384  # larger batches are no faster, and balance worse over the threads
_MAX_CACHED_VALUE_COUNT = 2**23  # 32 MB of recent embeddings


def hash_text(text: str) -> bytes:
    """Return the key of `text` in a cache of embeddings."""
    return blake2b(text.encode(), digest_size=16).digest()


class TextModel:
    """Computes sentence embeddings on the CPU. It is thread-safe and fork-safe.

    A batch holds only texts with the same number of tokens, so no time is spent on padding and no
    embedding depends on the other texts. Each thread runs whole batches.
    """

    def __init__(
        self, spec: TextModelSpec, tokenizer_path: Path, session: TransformerSession
    ) -> None:
        from tokenizers import Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(str(tokenizer_path))
        tokenizer.padding = None
        tokenizer.truncation = Truncation(spec.max_token_count)
        self.spec = spec
        self._tokenizer = tokenizer.compile()
        self._session = session
        self._embedding_by_key: dict[bytes, np.ndarray] = {}
        self._first_pooled_index = 0
        if spec.prompt and not spec.pools_prompt:
            prompt_ids = self._tokenize_text("")
            has_end_token = self._tokenizer.encode("").ids[-1:] == [prompt_ids[-1]]
            self._first_pooled_index = len(prompt_ids) - has_end_token

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return `compute_embeddings(texts)`, reusing the results of recent calls."""
        cache = self._embedding_by_key
        keys = list(map(hash_text, texts))
        embeddings = np.empty((len(texts), self.spec.dimension), np.float32)
        new_indices = []
        for index, key in enumerate(keys):
            if (embedding := cache.get(key)) is None:
                new_indices.append(index)
            else:
                embeddings[index] = embedding
        if new_indices:
            embeddings[new_indices] = self.compute_embeddings([texts[i] for i in new_indices])
            if len(cache) * self.spec.dimension > _MAX_CACHED_VALUE_COUNT:
                cache.clear()
            cache.update({keys[index]: embeddings[index].copy() for index in new_indices})
        return embeddings

    def compute_embeddings(self, texts: Sequence[str]) -> np.ndarray:
        """Return float32 embeddings, shape (len(texts), dimension). A text without tokens has 0."""
        token_ids = list(map(self._tokenize_text, texts))
        indices_by_length = defaultdict(list)
        for index, ids in enumerate(token_ids):
            if len(ids) > self._first_pooled_index:
                indices_by_length[len(ids)].append(index)
        token_budget = 0 if self._session.is_batch_dependent else _BATCH_TOKEN_COUNT
        batches = [
            list(batch)
            for length, indices in sorted(indices_by_length.items(), reverse=True)
            for batch in batched(indices, max(token_budget // length, 1))
        ]
        embeddings = np.zeros((len(texts), self.spec.dimension), np.float32)

        def embed_batch(indices: list[int]) -> None:
            embeddings[indices] = self._embed_tokens(np.array([token_ids[i] for i in indices]))

        threads.run_parallel(embed_batch, batches, allow_nesting=True)
        return embeddings

    @delay_fork
    def _tokenize_text(self, text: str) -> np.ndarray:
        text = self.spec.prompt + text
        return np.array(
            self._tokenizer.encode(text.lower() if self.spec.is_lowercased else text).ids
        )

    @delay_fork
    def _embed_tokens(self, token_ids: np.ndarray) -> np.ndarray:
        """Map shape (text_count, token_count) to (text_count, dimension)."""
        vectors = self._session.run(token_ids)
        match self.spec.pooling:
            case "mean":
                vectors = vectors[:, self._first_pooled_index :].mean(1)
            case "max":
                vectors = vectors[:, self._first_pooled_index :].max(1)
            case "cls":
                vectors = vectors[:, self._first_pooled_index]
            case "lasttoken":
                vectors = vectors[:, -1]
        if self.spec.is_normalized:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors
