"""`Config`, the single definition of every setting.

The CLI flags, TOML keys, presets, search spaces and docs/cli.md are all derived from its fields.
"""

import difflib
import json
import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import Field, asdict, dataclass, field, fields, replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from runtime.atomic import PathLike
from runtime.errors import InputError
from runtime.limits import MAX_HOP_COUNT

# Comma-separated strings, which Python callers may also pass as a number or a list.
LIST_SETTINGS = ("unlabelled", "as_class", "teachers", "embed_text")


def _define_setting(
    help_text: str,
    default: Any = None,
    *,
    bounds: tuple[float, float] = (0, math.inf),
    paper_space: Any = None,
    default_space: Any = None,
) -> Any:
    """Return a dataclass field with the metadata that validation, the CLI and tuning read.

    Args:
        help_text: The flag's help.
        default: The default value.
        bounds: The inclusive range of a numeric setting.
        paper_space: The search space in the paper recipe: a (low, high) range or a list of values.
        default_space: The search space in the default recipe.
    """
    spaces = {"paper": paper_space, "default": default_space}
    return field(default=default, metadata={"help": help_text, "bounds": bounds, "spaces": spaces})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Training settings. One that is None comes from the dataset's preset or is derived from data.

    Raises:
        InputError: A value has the wrong type or is out of range.
    """

    recipe: Literal["default", "paper"] = _define_setting(
        "default: distill graph teachers into the MLP, with the contrastive losses. paper: train "
        "with only the paper's loss (Eq. 20).",
        "default",
    )
    seed: int = _define_setting(
        "Random seed for the split, the weight initialization and all sampling.",
        0,
        bounds=(0, 2**63 - 1),
    )
    preset: bool = _define_setting(
        "With --recipe paper, use the tuned hyperparameters of a named dataset.", True
    )
    holdout: float | None = _define_setting(
        "Fraction of validation and test nodes removed from the training graph and evaluated as "
        "new nodes (inductive). 0 trains a transductive model. By default 0.2 (up to 0.75 of a "
        "small test split), and 0 on named benchmarks.",
        bounds=(0, 0.95),
    )
    train_share: float | None = _define_setting(
        "Fraction of labeled nodes in the training split, if the data has no predefined split.",
        bounds=(1e-6, 0.99),
    )
    val_share: float | None = _define_setting(
        "Fraction of labeled nodes in the validation split, if the data has no predefined split.",
        bounds=(1e-6, 0.99),
    )

    split_by: Literal["id", "class"] | None = _define_setting(
        "How to generate the split. id: by a hash of the node id, so a node keeps its split as the "
        "data grows. class: stratified sampling. By default id, or class on a named dataset."
    )
    task: Literal["classification", "regression"] | None = _define_setting(
        "Whether the label is a class or a number. By default classification, but a label that "
        "looks like a quantity is an error."
    )
    loss: Literal["mse", "mae"] | None = _define_setting(
        "The error that a regression's predictions minimize. mse, the default, predicts the mean, "
        "and mae the median."
    )
    multi_label: bool | None = _define_setting(
        "Multi-label classification: a cell lists a node's labels, as in a|b. By default, only if "
        "the labels are a matrix with more than one 1 in some row."
    )
    unlabelled: str | None = _define_setting(
        "Label values that mark an unlabeled node, such as unknown,-1."
    )
    as_class: str | None = _define_setting(
        "Label values to keep although they look like missing values, such as -1."
    )
    label_case: Literal["merge", "keep"] | None = _define_setting(
        "Whether labels that differ only in case are merged into one class. By default a rare "
        "variant is merged, and a frequent one is an error."
    )
    drop_dangling: bool | None = _define_setting(
        "Drop edges to ids that are not in the node table. By default such an id becomes an entity "
        "that connects the nodes linked to it."
    )
    embed_text: str | None = _define_setting(
        "Text columns that also get sentence embeddings from a pretrained model, as in title,body."
    )
    text_model: str | None = _define_setting(
        "The pretrained text model: a name on the Hugging Face hub, or a directory. It needs an "
        "ONNX file. By default Xenova/all-MiniLM-L6-v2."
    )

    width: int | None = _define_setting("Units in each hidden layer.", bounds=(2, 65_536))
    depth: int | None = _define_setting(
        "Number of hidden layers.", bounds=(1, 32), default_space=[1, 2]
    )
    dropout: float | None = _define_setting(
        "Dropout rate after each hidden layer.",
        bounds=(0, 0.95),
        paper_space=(0.1, 0.7),
        default_space=(0.0, 0.6),
    )
    input_dropout: float | None = _define_setting(
        "Dropout rate on the input features.", bounds=(0, 0.95), default_space=(0.0, 0.7)
    )
    row_length: float | None = _define_setting(
        "Typical L2 norm of a node's feature vector after scaling.",
        bounds=(1e-3, 1e4),
        paper_space=(0.08, 1.0),
    )

    hops: int | None = _define_setting(
        "Radius r of the neighborhood whose nodes are an anchor's positives, in hops.",
        bounds=(1, MAX_HOP_COUNT),
        paper_space=[2, 3],
        default_space=[1, 2, 3],
    )
    positives: Literal["auto", "exact", "sampled"] = _define_setting(
        "Take positives from the exact r-hop adjacency matrix, or sample them by random walks.",
        "auto",
    )
    walks: int = _define_setting(
        "Random walks per anchor node, when positives are sampled.", 2, bounds=(1, 256)
    )
    negatives: int = _define_setting(
        "Negative samples per batch, shared by its anchor nodes.", 128, bounds=(2, 65_536)
    )
    alpha: float | None = _define_setting(
        "Weight of the edge loss.", paper_space=(0.5, 100.0), default_space=(0.01, 3.0)
    )
    beta: float | None = _define_setting(
        "Weight of the feature loss.", paper_space=(0.001, 0.1), default_space=(0.01, 1.5)
    )
    gamma: float | None = _define_setting(
        "Weight of the node loss.", paper_space=(0.03, 15.0), default_space=(0.003, 1.0)
    )
    tau: float | None = _define_setting(
        "Temperature of the edge loss.", bounds=(0.03, 100), paper_space=(0.4, 3.0)
    )

    teachers: str | None = _define_setting(
        "Graph teachers for the default recipe, such as far,trees; or none. docs/method.md lists "
        "them."
    )
    bins: int | None = _define_setting(
        "Quantile bins in the piecewise-linear encoding of each numeric feature; 0 disables it. "
        "By default, selected by validation.",
        bounds=(0, 256),
    )
    boosted: float | None = _define_setting(
        "Weight, in the student's soft targets, of gradient-boosted trees fitted on the features. "
        "By default, selected by validation.",
        bounds=(0, 1),
    )
    links: bool | None = _define_setting(
        "Fit the link model that `export --links` needs. By default yes, except on a large graph "
        "with --holdout 0."
    )
    refit: bool | None = _define_setting(
        "After evaluation, put the held-out rows and the validation and test labels into the "
        "model. A predefined split keeps its test labels out. By default yes, except with "
        "--holdout 0."
    )

    epochs: int | None = _define_setting("Number of training epochs.", bounds=(1, 1e7))
    batch_size: int | None = _define_setting(
        "Nodes per batch, summed over all workers.", bounds=(2, 1e9)
    )
    learning_rate: float | None = _define_setting(
        "Adam's peak learning rate.",
        bounds=(1e-9, 1e30),
        paper_space=(5e-4, 0.006),
        default_space=(0.001, 0.02),
    )
    weight_decay: float | None = _define_setting(
        "Weight decay: an L2 penalty in the paper recipe, decoupled (AdamW) in the default recipe.",
        paper_space=(0.001, 0.05),
        default_space=(0.003, 2.0),
    )
    lasso: float | None = _define_setting(
        "Group lasso penalty on each feature's first-layer weights, which prunes uninformative "
        "features."
    )
    patience: int | None = _define_setting(
        "Early stopping: stop after this many validations without improvement.", bounds=(1, 1e9)
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.name in LIST_SETTINGS and isinstance(value, Real | list | tuple):
                value = ",".join(map(str, value if isinstance(value, Sequence) else [value]))
            value = str(value) if isinstance(value, Path) else value
            if value is not None or setting.default is not None:
                object.__setattr__(self, setting.name, _validate_setting(setting, value))

    @classmethod
    def from_overrides(
        cls, base: "Config | PathLike | None", settings: Mapping[str, Any]
    ) -> "Config":
        """Return `base`, a `Config`, a TOML file or the defaults, overridden by `settings`."""
        if not isinstance(base, Config):
            base = cls().apply_overrides(read_toml(Path(base)) if base else {})
        return base.apply_overrides(settings)

    @property
    def is_graph_disabled(self) -> bool:
        """Whether `teachers` is "none" or empty."""
        return self.teachers is not None and self.teachers.strip() in ("", "none")

    @property
    def is_regression(self) -> bool:
        """Whether `task` is "regression"."""
        return self.task == "regression"

    def apply_overrides(self, settings: Mapping[str, Any]) -> "Config":
        """Return a copy with `settings` applied. Raise InputError for an invalid name or value."""
        valid_names = [setting.name for setting in fields(self)]
        if unknown_names := settings.keys() - valid_names:
            name = min(unknown_names)
            suggestions = difflib.get_close_matches(name, valid_names, 1) or valid_names
            raise InputError(
                f"unknown setting {name!r}: did you mean {', '.join(suggestions)}?",
                parameter=name,
                value=settings[name],
            )
        return replace(self, **settings)

    def apply_defaults(self, settings: Mapping[str, Any]) -> "Config":
        """Return a copy in which `settings` fill only the fields that are None."""
        return self.apply_overrides(
            {name: value for name, value in settings.items() if getattr(self, name, None) is None}
        )

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the fields that are not None, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def get_setting_type(setting: Field[Any]) -> Any:
    """Return the type of a `Config` field without None, or a `Literal` field's tuple of choices."""
    value_type = setting.type
    if get_origin(value_type) is not Literal:
        value_type = (get_args(value_type) or (value_type,))[0]
    return get_args(value_type) if get_origin(value_type) is Literal else value_type


def _validate_setting(setting: Field[Any], value: Any) -> Any:
    """Return `value` as the setting's type. Raise InputError for a wrong type or range."""
    value_type = get_setting_type(setting)
    if isinstance(value_type, tuple):
        if value in value_type:
            return value
        expected = "one of " + ", ".join(value_type)
    elif value_type in (bool, str):
        if isinstance(value, value_type):
            return value
        expected = "true or false" if value_type is bool else "a string"
    else:
        low, high = setting.metadata["bounds"]
        number_type: Any = Integral if value_type is int else Real
        is_number = isinstance(value, number_type) and not isinstance(value, bool)
        if is_number and low <= value <= high and value < math.inf:
            return value_type(value)
        expected = "an integer" if value_type is int else "a number"
        expected += f" from {low:g} to {high:g}" if high < math.inf else f" >= {low:g}"
    raise InputError(
        f"{setting.name} must be {expected}, got {value!r}", parameter=setting.name, value=value
    )


def read_toml(path: Path) -> dict[str, Any]:
    """Return the settings in a TOML file, with hyphens in keys replaced by underscores.

    Raises InputError if the file is unreadable or malformed.
    """
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read the settings in {path}: {error}", parameter="config", value=path
        ) from error
    settings.pop("imagined", None)  # a format-1 setting that has no replacement
    return {name.replace("-", "_"): value for name, value in settings.items()}


def serialize_toml(settings: Mapping[str, Any], comment: str = "") -> bytes:
    """Return scalar `settings` as UTF-8 TOML, after a line with `comment` if it is not empty."""
    # JSON would escape a character beyond U+FFFF as a surrogate pair, which TOML rejects.
    format_value = partial(json.dumps, ensure_ascii=False)
    lines = [f"{name} = {format_value(value)}\n" for name, value in settings.items()]
    return "".join([f"# {comment}\n", *lines] if comment else lines).encode(errors="replace")
