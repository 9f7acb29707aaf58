"""The registry of encoders. A class in `ENCODERS` can be requested by kind, stored and served."""

from collections.abc import Mapping
from typing import Any

from . import boolean, category, code, date, duration, number, text, tokens, vector
from .base import Encoder
from .embedding import EmbeddingEncoder

ENCODERS: list[type[Encoder]] = [
    number.NumberEncoder,
    boolean.BooleanEncoder,
    date.DateEncoder,
    duration.DurationEncoder,
    category.CategoryEncoder,
    code.CodeEncoder,
    text.TextEncoder,
    tokens.TokensEncoder,
    vector.VectorEncoder,
]


def get_encoder_class(kind: str) -> type[Encoder]:
    """Return the class that is registered for `kind`. Raises `KeyError` if there is none."""
    return {encoder_class.kind: encoder_class for encoder_class in ENCODERS}[kind]


def deserialize_encoder(description: Mapping[str, Any]) -> Encoder:
    """Return the encoder, of any registered kind, whose `to_dict` gave `description`."""
    if description["kind"] == EmbeddingEncoder.kind:  # it needs a text model, not only its kind
        return EmbeddingEncoder.from_dict(description)
    return get_encoder_class(description["kind"]).from_dict(description)
