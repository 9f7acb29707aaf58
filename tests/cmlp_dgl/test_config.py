"""`Config`: its list settings and its TOML form."""

from pathlib import Path

import pytest

from cmlp_dgl.config import LIST_SETTINGS, Config, serialize_toml


@pytest.mark.parametrize("name", LIST_SETTINGS)
def test_list_setting_accepts_a_list(name):
    assert getattr(Config(**{name: ["far", "trees"]}), name) == "far,trees"


@pytest.mark.parametrize("label", ["inconnu\u00e9", "\U0001f937", 'a "b"\\c\n'])
def test_serialize_toml_round_trips_any_label(label):
    config = Config(unlabelled=label, holdout=0.1, links=False)
    Path("config.toml").write_bytes(serialize_toml(config.get_explicit_settings(), "A comment."))
    assert Config.from_overrides("config.toml", {}) == config
