"""The default teachers and settings that a dataset's profile selects."""

from dataclasses import replace

import pytest

from cmlp_dgl import Config
from cmlp_dgl.teachers import registry
from cmlp_dgl.training import defaults
from cmlp_dgl.training.profile import DatasetProfile
from runtime.errors import InputError

CITATION_GRAPH = DatasetProfile(
    node_count=2700,
    edge_count=5000,
    is_heterogeneous=False,
    target_kind="single-label",
    feature_count=1400,
    class_count=7,
    train_node_count=140,
    homophily=0.8,
    is_bag_of_words=True,
    row_length=4.0,
)
TYPED_CITATION_GRAPH = replace(CITATION_GRAPH, is_heterogeneous=True)
NUMERIC_TABLE = replace(
    CITATION_GRAPH,
    node_count=12_000,
    feature_count=10,
    binnable_feature_count=10,
    class_count=2,
    train_node_count=7000,
    is_bag_of_words=False,
)
LARGE_GRAPH = replace(
    NUMERIC_TABLE,
    node_count=170_000,
    feature_count=128,
    binnable_feature_count=128,
    class_count=40,
    train_node_count=90_000,
)


@pytest.mark.parametrize(
    ("profile", "expected_names"),
    [
        (CITATION_GRAPH, "far spread cross-fit ridge"),
        (replace(CITATION_GRAPH, node_count=20_000), "far trees spread cross-fit"),
        (replace(CITATION_GRAPH, homophily=0.1), "far trees cross-fit"),
        (replace(CITATION_GRAPH, target_kind="multi-label"), "far cross-fit"),
        (TYPED_CITATION_GRAPH, "far relations spread cross-fit ridge"),
        (replace(TYPED_CITATION_GRAPH, homophily=0.1), "far trees cross-fit"),
        (NUMERIC_TABLE, "far trees cross-fit"),
        (replace(NUMERIC_TABLE, is_heterogeneous=True), "far trees cross-fit"),
        (replace(NUMERIC_TABLE, is_heterogeneous=True, class_count=30), "far relations cross-fit"),
        (replace(NUMERIC_TABLE, edge_count=0), ""),
        (LARGE_GRAPH, "far"),
    ],
)
def test_profile_selects_teachers(profile, expected_names):
    assert registry.select_teachers(None, profile) == expected_names.split()


@pytest.mark.parametrize(
    ("target_kind", "supported_name", "unsupported_name"),
    [("multi-label", "far", "trees"), ("regression", "trees", "ridge")],
)
def test_select_teachers_rejects_unsupported_target(target_kind, supported_name, unsupported_name):
    profile = replace(CITATION_GRAPH, target_kind=target_kind)
    assert registry.select_teachers(supported_name, profile) == [supported_name]
    with pytest.raises(InputError, match=f"'{unsupported_name}' .* a {target_kind} target"):
        registry.select_teachers(unsupported_name, profile)


@pytest.mark.parametrize(
    ("table", "profile", "expected"),
    [
        (
            defaults.INDUCTIVE_STUDENT,
            CITATION_GRAPH,
            {"width": 128, "input_dropout": 0.3, "learning_rate": 0.003},
        ),
        (
            defaults.INDUCTIVE_STUDENT,
            NUMERIC_TABLE,
            {"batch_size": 384, "input_dropout": 0, "learning_rate": 0.01},
        ),
        (defaults.INDUCTIVE_STUDENT, LARGE_GRAPH, {"width": 256, "batch_size": 1024, "epochs": 12}),
        (
            defaults.TRANSDUCTIVE_STUDENT,
            CITATION_GRAPH,
            {"width": 256, "depth": 1, "dropout": 0.1, "epochs": 42},
        ),
        (
            defaults.TRANSDUCTIVE_STUDENT,
            LARGE_GRAPH,
            {"width": 768, "depth": 2, "dropout": 0, "batch_size": 2048},
        ),
        (defaults.PAPER_STUDENT, CITATION_GRAPH, {"alpha": 10, "row_length": 0.2, "epochs": 67}),
        (defaults.PAPER_STUDENT, NUMERIC_TABLE, {"alpha": 1, "row_length": 4, "batch_size": 1200}),
    ],
)
def test_profile_selects_settings(table, profile, expected):
    settings = defaults.resolve_student_settings(table, profile, Config())
    assert {name: getattr(settings, name) for name in expected} == expected


def test_explicit_batch_size_keeps_step_budget():
    settings = defaults.resolve_student_settings(
        defaults.INDUCTIVE_STUDENT, CITATION_GRAPH, Config(batch_size=108)
    )
    assert (settings.batch_size, settings.epochs) == (108, 24)  # 600 steps, at 25 per epoch


def test_config_takes_precedence_over_overrides_and_table():
    settings = defaults.resolve_student_settings(
        defaults.INDUCTIVE_STUDENT, CITATION_GRAPH, Config(alpha=2), alpha=0.0, input_dropout=0.1
    )
    assert (settings.alpha, settings.input_dropout) == (2, 0.1)


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (CITATION_GRAPH, {"input_dropout": 0.5, "step_count": 200}),
        (NUMERIC_TABLE, {"input_dropout": 0.1, "step_count": 200}),
        (LARGE_GRAPH, {"input_dropout": 0.1, "step_count": 600}),
    ],
)
def test_profile_selects_teacher_settings(profile, expected):
    settings = defaults.resolve_teacher_settings(profile)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("profile", "config", "expected_settings"),
    [
        (CITATION_GRAPH, Config(), []),
        (NUMERIC_TABLE, Config(), [{"bins", "boosted"}, {"depth"}]),
        (NUMERIC_TABLE, Config(depth=1, boosted=0), [{"bins"}]),
        (LARGE_GRAPH, Config(), [{"bins"}, {"depth"}]),
        (LARGE_GRAPH, Config(bins=0), [{"depth"}]),
    ],
)
def test_profile_selects_variants(profile, config, expected_settings):
    variants = defaults.list_variants(profile, config).values()
    assert [
        set(variant) & {"bins", "boosted", "depth"} for variant in variants
    ] == expected_settings


def test_variant_limits_total_bin_count():
    assert defaults.list_variants(LARGE_GRAPH, Config(depth=1)) == {"bins 8": {"bins": 8}}
