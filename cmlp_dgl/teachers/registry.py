"""The built-in teachers in training order, and the selection of those to run."""

from cmlp_dgl.support.name_lists import parse_name_list
from cmlp_dgl.training import defaults
from cmlp_dgl.training.profile import DatasetProfile
from runtime.errors import Argument, InputError

from . import appnp_self_training, contrastive, cross_fit, relational, ridge, sign, trees
from .base import Teacher

# A name is a value of `Config.teachers`. It also seeds the teacher's training.
TEACHERS: dict[str, Teacher] = {
    "near": sign.predict_logits,  # an alias of "far"
    "far": sign.predict_logits,
    "trees": trees.predict_logits,
    "relations": relational.predict_logits,
    "spread": appnp_self_training.predict_logits,
    "contrast": contrastive.predict_logits,
    "cross-fit": cross_fit.predict_logits,  # this and the next read earlier teachers' predictions
    "ridge": ridge.predict_logits,
}
_UNSUPPORTED_TEACHERS_BY_TARGET_KIND = {
    "single-label": set(),
    "multi-label": {"trees", "spread", "ridge"},
    "regression": {"spread", "ridge"},
}


def select_teachers(teacher_names: str | None, profile: DatasetProfile) -> list[str]:
    """Return the names of the teachers to run, in training order.

    Args:
        teacher_names: Comma-separated names, or "none". None selects the defaults for `profile`.
        profile: Summary statistics of the dataset.

    Raises:
        InputError: A name is unknown, or that teacher does not support the target.
    """
    if teacher_names is None:
        is_default = defaults.evaluate_table(defaults.TEACHERS, profile)
        return [name for name in TEACHERS if is_default.get(name)]
    requested_names = set(parse_name_list(teacher_names)) - {"none"}
    if unknown_names := requested_names - set(TEACHERS):
        raise InputError(
            f"unknown teacher {min(unknown_names)!r} in ",
            Argument("teachers"),
            f": expected any of {', '.join(TEACHERS)}",
            parameter="teachers",
            value=teacher_names,
        )
    target_kind = profile.target_kind
    if unsupported_names := requested_names & _UNSUPPORTED_TEACHERS_BY_TARGET_KIND[target_kind]:
        raise InputError(
            f"teacher {min(unsupported_names)!r} does not support a {target_kind} target: "
            "remove it from ",
            Argument("teachers"),
            parameter="teachers",
            value=teacher_names,
        )
    return [name for name in TEACHERS if name in requested_names]
