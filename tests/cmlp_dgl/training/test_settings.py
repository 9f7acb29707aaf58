"""`Settings`: its agreement with `Config`."""

from dataclasses import fields

from cmlp_dgl import Config
from cmlp_dgl.training.settings import Settings


def test_every_settings_field_is_a_config_field():
    assert {field.name for field in fields(Settings)} <= {field.name for field in fields(Config)}
