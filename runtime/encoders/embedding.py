"""The encoder of a text column's sentence embeddings. `runtime.text` computes them."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ..errors import Argument, InputError
from . import values
from .base import Encoder
from .cells import parse_cells

MAX_TOKEN_COUNT = 8192  # of a text; attention needs memory in proportion to its square
POOLING_MODES = ("mean", "cls", "max", "lasttoken", "model")
# A token has about 5 characters. The margin is for runs of whitespace.
_MAX_CHARACTERS_PER_TOKEN = 32
_MAX_PROMPT_LENGTH = 2000  # characters
_MAX_DIMENSION = 65_536
_STORED_KEY_BY_FIELD = {
    "name": "name",
    "revision": "revision",
    "sha256": "sha256",
    "dimension": "dimension",
    "pooling": "pooling",
    "is_normalized": "normalize",
    "max_token_count": "max_tokens",
    "prompt": "prompt",
    "pools_prompt": "pool_prompt",
    "is_lowercased": "lowercase",
}

# Maps distinct, non-empty texts to float32 embeddings of shape (text_count, dimension).
type EmbedFunction = Callable[[Sequence[str]], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class TextModelSpec:
    """Identifies a pretrained text model, and fixes every option that its embeddings depend on.

    Attributes:
        name: Its name on the Hugging Face hub, or the last component of its directory's path.
        revision: Its commit on the hub, or None if it came from a directory.
        sha256: The checksum of its tokenizer and ONNX files.
        dimension: The length of an embedding.
        pooling: How token vectors become one vector. With "model", the ONNX graph does that.
        is_normalized: Whether an embedding has an L2 norm of 1.
        max_token_count: A longer text is truncated. The prompt and special tokens count.
        prompt: The prefix of every text.
        pools_prompt: Whether pooling includes the tokens of `prompt`.
        is_lowercased: Whether a text is lower-cased before it is tokenized.

    Raises:
        ValueError: A field has the wrong type or is out of range.
    """

    name: str
    revision: str | None
    sha256: str
    dimension: int
    pooling: str = "mean"
    is_normalized: bool = True
    max_token_count: int
    prompt: str = ""
    pools_prompt: bool = True
    is_lowercased: bool = False

    def __post_init__(self) -> None:
        # A hub name and its revision become a path in the hub's cache, and part of a message.
        name_pattern = r"\w[\w.-]*(/\w[\w.-]*)?" if self.revision else r".*"
        is_valid_by_field = {
            "name": self.name.isprintable() and re.fullmatch(name_pattern, self.name),
            "revision": self.revision is None or re.fullmatch("[0-9a-f]{40}", self.revision),
            "sha256": re.fullmatch("[0-9a-f]{64}", self.sha256),
            "dimension": type(self.dimension) is int and 0 < self.dimension <= _MAX_DIMENSION,
            "pooling": self.pooling in POOLING_MODES,
            "max_token_count": type(self.max_token_count) is int
            and 2 < self.max_token_count <= MAX_TOKEN_COUNT,
            "prompt": type(self.prompt) is str and len(self.prompt) <= _MAX_PROMPT_LENGTH,
        } | {
            name: type(getattr(self, name)) is bool
            for name in ("is_normalized", "pools_prompt", "is_lowercased")
        }
        for name, is_valid in is_valid_by_field.items():
            if not is_valid:
                raise ValueError(
                    f"the text model's {_STORED_KEY_BY_FIELD[name]} has the wrong type or is out "
                    f"of range: {getattr(self, name)!r:.60}"
                )

    @property
    def reference(self) -> str:
        """NAME@REVISION, or the name of a model from a directory."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the model file's keys."""
        return {key: getattr(self, name) for name, key in _STORED_KEY_BY_FIELD.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        if unknown_keys := stored.keys() - _STORED_KEY_BY_FIELD.values():
            raise ValueError(f"the text model has the unknown keys {sorted(unknown_keys)}")
        return cls(**{name: stored[key] for name, key in _STORED_KEY_BY_FIELD.items()})


@dataclass(frozen=True)
class EmbeddingEncoder(Encoder):
    """Encodes a cell as its sentence embedding. A missing cell is all zeros.

    Attributes:
        text_model: The pretrained model.
        embed_texts: Runs that model. It is not stored: training and `Predictor` set it.
    """

    kind = "embedding"

    text_model: TextModelSpec
    embed_texts: EmbedFunction | None = field(default=None, compare=False, repr=False)

    @classmethod
    def fit(cls, name: str, cells: list[Any], value_format: str = "") -> Self:
        raise TypeError("a pretrained encoder is not fitted: construct it from a TextModelSpec")

    @property
    def feature_count(self) -> int:
        return self.text_model.dimension

    @property
    def summary(self) -> str:
        return f"{self.kind} ({self.text_model.name})"

    def normalize_cell(self, cell: Any) -> str:
        """Return the text to embed, whichever file format `cell` was read from; "" if missing."""
        text = values.normalize_id(values.to_text(cell))
        if len(text) <= values.MAX_MARKER_LENGTH and text.lower() in values.MISSING_MARKERS:
            return ""
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
        text = text[: _MAX_CHARACTERS_PER_TOKEN * self.text_model.max_token_count]
        return text.encode(errors="replace").decode()  # a tokenizer rejects lone surrogates

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], list[float]]:
        return lambda cell: self._embed_rows([self.normalize_cell(cell)])[0].tolist()

    def parse_batch(self, cells: Sequence[Any], parser: Callable[[Any], Any]) -> np.ndarray:
        return self._embed_rows(parse_cells(self.name, cells, self.normalize_cell))

    def parse_column(self, column: Any, parser: Callable[[Any], Any]) -> np.ndarray:
        from .columnar.arrays import parse_distinct_cells

        texts, text_indices = parse_distinct_cells(self.name, column, self.normalize_cell)
        return self._embed_rows(texts)[text_indices]

    def _embed_rows(self, texts: list[str]) -> np.ndarray:
        """Return shape (len(texts), feature_count), embedding each distinct text once."""
        if self.embed_texts is None:
            raise InputError(
                f"column {self.name!r} needs the text model {self.text_model.name}, which is not "
                "loaded: pass the records to a Predictor, without ",
                Argument("text_model", False),
                parameter="text_model",
            )
        index_by_text = {"": 0}
        indices = [index_by_text.setdefault(text, len(index_by_text)) for text in texts]
        embeddings = np.zeros((len(index_by_text), self.feature_count), np.float32)
        embeddings[1:] = self.embed_texts(list(index_by_text)[1:])
        return embeddings[indices]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "kind": self.kind, "model": self.text_model.to_dict()}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Self:
        if unknown_keys := description.keys() - {"name", "kind", "model"}:
            raise ValueError(f"an {cls.kind} column has the unknown keys {sorted(unknown_keys)}")
        return cls(description["name"], TextModelSpec.from_dict(description["model"]))
