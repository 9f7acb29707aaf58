"""Read a text model's options from the configuration files of sentence-transformers."""

import json
from pathlib import Path
from typing import Any

from ..encoders.embedding import MAX_TOKEN_COUNT, POOLING_MODES

_DEFAULT_MAX_TOKEN_COUNT = 512
_POOLING_BY_LEGACY_KEY = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def read_options(directory: Path, *, has_pooled_output: bool) -> dict[str, Any]:
    """Return the fields of `TextModelSpec` that the model's configuration sets.

    A model without modules.json keeps the defaults: mean pooling, and normalization.

    Args:
        directory: The model's files.
        has_pooled_output: Whether the ONNX graph includes the modules after the transformer.

    Raises:
        ValueError: A file is malformed, or the model has a module that is not supported.
    """
    transformer = _read_json(directory / "sentence_bert_config.json")
    prompts = _read_json(directory / "config_sentence_transformers.json")
    options = {
        "max_token_count": min(
            transformer.get("max_seq_length") or _read_length_limit(directory), MAX_TOKEN_COUNT
        ),
        "is_lowercased": bool(transformer.get("do_lower_case")),
        "prompt": (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or "",
    }
    if has_pooled_output:
        return options | {"pooling": "model", "is_normalized": False}
    modules = _read_json(directory / "modules.json")
    path_by_type = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if other_types := path_by_type.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"its {min(other_types)} module is not part of its ONNX file")
    if "Pooling" in path_by_type:
        pooling = json.loads((directory / path_by_type["Pooling"] / "config.json").read_bytes())
        options["pooling"] = _get_pooling_mode(pooling)
        options["pools_prompt"] = bool(pooling.get("include_prompt", True))
        options["is_normalized"] = "Normalize" in path_by_type
    return options


def _read_json(path: Path) -> Any:
    """Return the content of `path`, or an empty dict if it does not exist."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _read_length_limit(directory: Path) -> int:
    """Return the number of tokens that both the tokenizer and the position embeddings allow."""
    limits = [
        _read_json(directory / "tokenizer_config.json").get("model_max_length"),
        _read_json(directory / "config.json").get("max_position_embeddings"),
    ]
    # A tokenizer without a limit stores 1e30.
    valid_limits = [int(limit) for limit in limits if limit and 0 < limit < 1e9]
    return min(valid_limits, default=_DEFAULT_MAX_TOKEN_COUNT)


def _get_pooling_mode(pooling: dict[str, Any]) -> str:
    legacy_modes = [mode for key, mode in _POOLING_BY_LEGACY_KEY.items() if pooling.get(key)]
    modes = pooling.get("pooling_mode") or legacy_modes or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in POOLING_MODES:
        raise ValueError(f"its pooling mode is {mode}, expected mean, cls, max or lasttoken")
    return mode
