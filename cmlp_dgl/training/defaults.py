"""The tables that map a `DatasetProfile` to default teachers and settings.

A regime is a named property of a dataset. A table's row applies if the dataset is in every regime
of its condition, where "!large" stands for not "large". Rows apply in order, so a later one
overrides an earlier one. Settings in the user's `Config` override them all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from cmlp_dgl.config import Config

from .loop import count_epochs
from .profile import DatasetProfile
from .settings import Settings, TeacherSettings

REGIMES: dict[str, Callable[[DatasetProfile], bool]] = {
    # Inverting a node_count² kernel matrix takes up to about a second.
    "small": lambda profile: profile.node_count <= 4000,
    "large": lambda profile: profile.is_large,  # from 50,000 nodes
    "graph": lambda profile: bool(profile.edge_count) or profile.is_heterogeneous,
    "heterogeneous": lambda profile: profile.is_heterogeneous,
    # Below this homophily, smoothing predictions over the graph does not improve them.
    "homophilous": lambda profile: profile.homophily >= 0.3,
    "bag_of_words": lambda profile: profile.is_bag_of_words,
    "single_label": lambda profile: profile.target_kind == "single-label",
    "regression": lambda profile: profile.target_kind == "regression",
    "many_classes": lambda profile: profile.class_count >= 10,
    "scarce_labels": lambda profile: profile.train_node_count <= 30 * profile.class_count,
    # The labels alone cannot constrain an MLP.
    "few_labels": lambda profile: profile.train_node_count <= 100 * profile.class_count,
    "many_labels": lambda profile: profile.train_node_count >= 4000,
    # Boosting grows one tree per class in each round, and three for a regression.
    "suits_trees": lambda profile: (
        profile.node_count <= 300_000
        and (
            profile.target_kind == "regression"
            or (profile.target_kind == "single-label" and profile.class_count <= 10)
        )
    ),
    "binnable": lambda profile: profile.binnable_feature_count > 0,
    "suits_fine_bins": lambda profile: (
        profile.binnable_feature_count <= 16 and profile.train_node_count >= 2000
    ),
    "suits_boosted_targets": lambda profile: (
        profile.target_kind == "single-label"
        and profile.feature_count - profile.embedding_feature_count <= 64
        and profile.class_count <= 6
        and profile.train_node_count >= 500
    ),
}


class Row:
    """Values for the datasets that meet `condition`. A callable value receives the profile."""

    def __init__(self, condition: str, **values: Any) -> None:
        self.condition = condition
        self.values = values


# fmt: off
# Whether each teacher runs by default.
TEACHERS = [
    Row("graph", far=True),
    Row("graph suits_trees", trees=True),
    Row("heterogeneous !suits_trees", relations=True),
    Row("graph !large", **{"cross-fit": True}),
    Row("graph !large homophilous scarce_labels single_label", spread=True),
    Row("graph small homophilous few_labels bag_of_words single_label", ridge=True, trees=False),
    # Only "trees" and "relations" read edge types and entities.
    Row("heterogeneous small homophilous few_labels bag_of_words single_label", relations=True),
]

# The fields of `TeacherSettings`.
TEACHER_SETTINGS = [
    Row("", width=128, dropout=0.5, input_dropout=0.1, learning_rate=0.005, weight_decay=1e-3,
        batch_size=512, step_count=200, min_epoch_count=10),
    Row("bag_of_words !large", input_dropout=0.5, min_epoch_count=40),
    # A number constrains the weights far more than a class does.
    Row("regression !bag_of_words !large", input_dropout=0.0, learning_rate=0.025),
    # A large graph has enough labels to need little regularization and few epochs.
    Row("large", dropout=0.3, weight_decay=1e-5, batch_size=1024, step_count=600,
        min_epoch_count=2),
]

# The student's tables hold the fields of `Settings` but `epochs`, which is the number that takes
# `step_count` steps over `nodes_per_epoch` nodes, from `min_epoch_count` to `max_epoch_count`.
_ANY_STUDENT = Row("", hops=2, depth=1, input_dropout=0.0, min_epoch_count=1,
                   max_epoch_count=math.inf, nodes_per_epoch=lambda profile: profile.node_count)
# `row_length` is clipped to the range that `Config` accepts.
_DISTILLED_STUDENT = Row("", gamma=0.05, tau=0.5,
                         row_length=lambda profile: min(max(profile.row_length, 1e-3), 1e4))

INDUCTIVE_STUDENT = [
    _ANY_STUDENT,
    _DISTILLED_STUDENT,
    # `patience` counts validations, whose intervals grow: 5 last about as long as all before them.
    # `trial_step_budget` limits the training of each candidate before one is selected.
    Row("", width=128, dropout=0.3, beta=0.5, learning_rate=0.01, weight_decay=0.5, patience=5,
        batch_size=384, step_count=600, min_epoch_count=12, trial_step_budget=math.inf,
        alpha=lambda profile: _scale_by_homophily(profile, 0.1),
        lasso=lambda profile: _compute_lasso(profile, 1)),
    Row("bag_of_words", input_dropout=0.3, learning_rate=0.003,
        lasso=lambda profile: _compute_lasso(profile, 1 / 6)),
    Row("large", batch_size=1024, step_count=1400, min_epoch_count=1, max_epoch_count=12,
        trial_step_budget=200),
    Row("large many_classes", width=256, step_count=6000),
]

TRANSDUCTIVE_STUDENT = [
    _ANY_STUDENT,
    _DISTILLED_STUDENT,
    # No early stopping: the last weights are closest to the teachers.
    Row("", width=256, depth=2, dropout=0.1, beta=0.05, learning_rate=0.003, weight_decay=0.05,
        patience=None, batch_size=512, step_count=800, min_epoch_count=30, max_epoch_count=150,
        alpha=lambda profile: _scale_by_homophily(profile, 0.3),
        nodes_per_epoch=lambda profile: (
            profile.unlabeled_node_count + count_labeled_nodes_per_epoch(profile))),
    Row("bag_of_words", depth=1, input_dropout=0.5, learning_rate=0.006, step_count=250,
        # The more of the nodes are training nodes, the slower it memorizes the others.
        min_epoch_count=lambda profile: round(
            30 + 50 * profile.train_node_count / profile.node_count)),
    # More capacity and fewer epochs, which need no dropout.
    Row("large", width=768, dropout=0.0, learning_rate=0.004, weight_decay=0.1, batch_size=2048,
        step_count=2000, min_epoch_count=5,
        alpha=lambda profile: _scale_by_homophily(profile, 0.1)),
    Row("large bag_of_words", width=256, step_count=2400),
]

# The paper states no hyperparameters. These were selected on validation nodes.
PAPER_STUDENT = [
    _ANY_STUDENT,
    Row("", width=256, dropout=0.2, alpha=1.0, beta=0.01, gamma=0.2, tau=1.0, learning_rate=0.002,
        weight_decay=1e-4, step_count=200, min_epoch_count=15,
        # An anchor's positives come from its batch, which should cover a tenth of the graph.
        batch_size=lambda profile: min(max(profile.node_count // 10, 1000), 2000),
        row_length=lambda profile: profile.row_length),
    # About the L2 norm of a citation dataset's rows after Graph-MLP's L1 normalization.
    Row("bag_of_words", row_length=0.2),
    Row("few_labels", alpha=10.0, gamma=2.0, weight_decay=0.01, dropout=0.35),
]

# The variants of the inductive student, by the setting that defines them. They are tried in order.
# Where bins help, finer bins and boosted targets usually help too, but by less than validation can
# detect. So they are all tried together.
VARIANTS = {
    "bins": [
        Row("binnable", bins=lambda profile: _limit_bin_count(profile, 16)),
        Row("binnable suits_fine_bins", bins=lambda profile: _limit_bin_count(profile, 96),
            lasso=0.0, input_dropout=0.1, weight_decay=0.1, beta=0.02),
        Row("binnable suits_boosted_targets !large", boosted=0.7),
    ],
    "depth": [Row("!bag_of_words", depth=2)],
}
# fmt: on
_MAX_TOTAL_BIN_COUNT = 1024  # over all features


def _limit_bin_count(profile: DatasetProfile, bins_per_feature: int) -> int:
    return min(bins_per_feature, _MAX_TOTAL_BIN_COUNT // profile.binnable_feature_count)


def _scale_by_homophily(profile: DatasetProfile, weight: float) -> float:
    """Return the edge loss's weight, which is `weight` at a homophily of 1."""
    return round(weight * max(profile.homophily, 0.0), 3)


def _compute_lasso(profile: DatasetProfile, factor: float) -> float:
    """Return a penalty that falls with the node count, and is reduced below 20 features."""
    lasso = min(10 / profile.node_count**0.5, 0.2)
    return float(round(lasso * (min(profile.feature_count / 20, 1) * factor), 5))


def count_labeled_nodes_per_epoch(profile: DatasetProfile) -> int:
    """Return how many training nodes a transductive student samples in each epoch.

    On a large graph, all of them would take capacity from the nodes that need a prediction.
    """
    return min(profile.train_node_count, max(profile.unlabeled_node_count // 8, 10_000))


def is_in_regimes(profile: DatasetProfile, condition: str) -> bool:
    """Return whether `profile` meets `condition`, such as "large !bag_of_words"."""
    return all(
        REGIMES[term.removeprefix("!")](profile) != term.startswith("!")
        for term in condition.split()
    )


def evaluate_table(table: Sequence[Row], profile: DatasetProfile) -> dict[str, Any]:
    """Return the values of the rows that apply to `profile`, each from the last row to set it."""
    return {
        name: value(profile) if callable(value) else value
        for row in table
        if is_in_regimes(profile, row.condition)
        for name, value in row.values.items()
    }


def resolve_teacher_settings(profile: DatasetProfile, **overrides: Any) -> TeacherSettings:
    """Return the settings of a teacher's MLP: those of `overrides`, else of `TEACHER_SETTINGS`."""
    return TeacherSettings(**evaluate_table(TEACHER_SETTINGS, profile) | overrides)


def resolve_student_settings(
    table: Sequence[Row], profile: DatasetProfile, config: Config, **overrides: Any
) -> Settings:
    """Return a student's settings: those of `config`, else of `overrides`, else of `table`."""
    values = evaluate_table(table, profile) | overrides | config.get_explicit_settings()
    batch_count = math.ceil(values["nodes_per_epoch"] / values["batch_size"])
    epoch_count = count_epochs(values["step_count"], batch_count, values["min_epoch_count"])
    values.setdefault("epochs", min(epoch_count, values["max_epoch_count"]))
    return Settings(
        **{field.name: values[field.name] for field in fields(Settings) if field.name in values}
    )


def list_variants(profile: DatasetProfile, config: Config) -> dict[str, dict[str, Any]]:
    """Return the overrides of each variant to try, by a name such as "depth 2".

    No override changes a setting that `config` specifies. A variant is omitted if `config`
    specifies the setting that defines it.
    """
    explicit_settings = config.get_explicit_settings()
    variants = {}
    for setting_name, table in VARIANTS.items():
        overrides = {
            name: value
            for name, value in evaluate_table(table, profile).items()
            if name not in explicit_settings
        }
        if setting_name in overrides:
            variants[f"{setting_name} {overrides[setting_name]}"] = overrides
    return variants
