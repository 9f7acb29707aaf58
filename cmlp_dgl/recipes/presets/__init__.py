"""Tuned settings of the paper recipe, in one NAME.paper.toml per named dataset."""

from pathlib import Path

from cmlp_dgl.config import Config, read_toml


def apply_preset(config: Config, dataset_name: str) -> Config:
    """Return `config` with its unset settings taken from the dataset's preset.

    `config` is returned unchanged if the dataset has no preset or `config.preset` is False.
    """
    presets = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}
    path = presets.get(f"{dataset_name}.{config.recipe}")
    return config.apply_defaults(read_toml(path)) if path and config.preset else config
