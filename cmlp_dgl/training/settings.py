"""The fully resolved hyperparameters of the student and of the teachers."""

from dataclasses import dataclass
from typing import Literal

from cmlp_dgl.config import Config


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field has the name and meaning of a `Config` field, and is never left to be derived.

    Checkpoints and config.toml store these names. `patience=None` disables early stopping.
    """

    seed: int = Config.seed
    width: int
    depth: int
    dropout: float
    input_dropout: float
    row_length: float
    hops: int
    positives: Literal["auto", "exact", "sampled"] = Config.positives
    walks: int = Config.walks
    negatives: int = Config.negatives
    alpha: float
    beta: float
    gamma: float
    tau: float
    bins: int = 0
    boosted: float = 0.0
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    lasso: float = 0.0
    patience: int | None = 15


@dataclass(frozen=True, kw_only=True)
class TeacherSettings:
    """The hyperparameters of the teachers' MLP, in `teachers/classifier.py`."""

    width: int
    dropout: float
    input_dropout: float
    learning_rate: float
    weight_decay: float
    batch_size: int
    step_count: int
    min_epoch_count: int
