"""Search a recipe's hyperparameters for the best validation score, with Optuna."""

import logging
import math
import sqlite3
import statistics
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, cast

import optuna
import torch
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.exceptions import OptunaError
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from cmlp_dgl.config import Config, serialize_toml
from cmlp_dgl.contrastive.kernels import configure_torch_for_training
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.recipes.base import Recipe
from cmlp_dgl.recipes.plan import EDGE_LOSS_SETTINGS, TrainingPlan
from cmlp_dgl.training import loop
from runtime import InputError, atomic
from runtime.errors import Argument

log = logging.getLogger(__name__)

# The best trial's score is partly noise, so the top trials are retrained with unused seeds.
_FINALIST_COUNT = 3
_FINALIST_SEEDS = range(10**6, 10**6 + 2)
# Validations between reports to the pruner. A trial's score also averages this many of its last.
_VALIDATIONS_PER_REPORT = 4
# A range is searched on a log scale if high / low exceeds this. Dropout's, 0.1 to 0.7, is not.
_LOG_SCALE_RATIO_THRESHOLD = 7.1
# A trial's duration is estimated as the longest so far, decayed by this factor after each trial.
_TRIAL_DURATION_DECAY = 0.8


def _create_distribution(choices_or_range: list[Any] | tuple[float, float]) -> BaseDistribution:
    if isinstance(choices_or_range, list):
        return CategoricalDistribution(choices_or_range)
    low, high = choices_or_range
    return FloatDistribution(low, high, log=low > 0 and high / low > _LOG_SCALE_RATIO_THRESHOLD)


def _build_search_space(
    config: Config, excluded_names: Collection[str] = ()
) -> dict[str, BaseDistribution]:
    """Return the distribution of each setting that the recipe tunes and `config` leaves unset.

    Raises:
        InputError: There is no such setting outside `excluded_names`.
    """
    distributions = {
        setting.name: _create_distribution(space)
        for setting in fields(config)
        if (space := setting.metadata["spaces"][config.recipe])
        and setting.name not in excluded_names
    }
    unset_names = [name for name in distributions if getattr(config, name) is None]
    if not unset_names:
        raise InputError(
            f"every setting that tune searches is fixed: unset some of {', '.join(distributions)}"
        )
    return {name: distributions[name] for name in unset_names}


def _get_complete_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(states=[TrialState.COMPLETE])


def _find_nearest_value(value: float, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return min(distribution.choices, key=lambda choice: abs(cast(float, choice) - value))
    return min(max(value, distribution.low), distribution.high)


@contextmanager
def _open_study(path: Path, dataset: Dataset, config: Config) -> Iterator[optuna.Study]:
    """Yield the study in the SQLite file `path`, which is created if missing, and close it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)  # SQLite gives its journal the same mode
    with ExitStack() as exit_stack:
        try:
            # Connect directly: a database URL would misread a ?, % or # in `path`.
            connection = exit_stack.enter_context(closing(sqlite3.connect(path)))
            study = optuna.create_study(
                storage=optuna.storages.RDBStorage("sqlite://", {"creator": lambda: connection}),
                study_name="cmlp",
                direction="maximize",
                load_if_exists=True,
                pruner=optuna.pruners.MedianPruner(n_startup_trials=6, n_warmup_steps=12),
            )
            trial_count = len(study.trials)
        except (SQLAlchemyError, sqlite3.Error, OptunaError, ValueError) as error:
            raise InputError(
                f"cannot open the Optuna study in {path}: delete that file to start again"
            ) from error
        request = {
            "data": dataset.compute_fingerprint(),
            "settings": config.get_explicit_settings(),
        }
        # A failed search has no complete trial, and must not block the corrected command.
        if study.user_attrs.get("request", request) != request and _get_complete_trials(study):
            raise InputError(
                f"{path} holds a search on other data or settings: choose another output path",
                parameter="output_path",
            )
        study.set_user_attr("request", request)
        study.sampler = optuna.samplers.TPESampler(seed=(config.seed + trial_count) % 2**32)
        yield study


def _train_and_score(
    recipe: Recipe, hyperparameters: dict[str, Any], seed: int, trial: optuna.Trial | None = None
) -> float:
    """Train a student, and return the mean of its best and its final validation scores.

    The best score alone would reward noise. With a `trial`, this may raise `optuna.TrialPruned`.
    """
    config = recipe.config.apply_overrides({**hyperparameters, "seed": seed})
    student = recipe.create_student(recipe.resolve_settings(config))
    state = loop.TrainingState.from_model(student.model, student.schedule)
    scores = []
    for record in loop.train_incrementally(
        student.model, student.objective, student.schedule, state
    ):
        scores.append(record["score"])
        if trial and len(scores) % _VALIDATIONS_PER_REPORT == 0:
            trial.report(max(scores), len(scores))
            if trial.should_prune():
                raise optuna.TrialPruned
    return (max(scores) + statistics.mean(scores[-_VALIDATIONS_PER_REPORT:])) / 2


def _enqueue_default_trial(
    study: optuna.Study, recipe: Recipe, search_space: dict[str, BaseDistribution]
) -> None:
    """Make the next trial use the recipe's defaults, or their nearest values in `search_space`."""
    defaults = asdict(recipe.resolve_settings(recipe.config))
    study.enqueue_trial(
        {name: _find_nearest_value(defaults[name], search_space[name]) for name in search_space}
    )


def _run_trials(
    study: optuna.Study,
    recipe: Recipe,
    search_space: dict[str, BaseDistribution],
    deadline: float,
    max_trial_count: int | None,
) -> int:
    """Run at least one trial, and return how many ran.

    It stops early enough to retrain the finalists before `deadline`, a `time.monotonic()` value.
    """
    trial_count = 0
    estimated_trial_seconds = 0.0
    while True:
        trial = study.ask(search_space)
        start_time = time.monotonic()
        trial_count += 1
        try:
            score = _train_and_score(recipe, trial.params, trial.number, trial)
        except (optuna.TrialPruned, loop.DivergedError):
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, score)
            log.info(
                "Finished trial %d: score %.4f, best %.4f", trial.number, score, study.best_value
            )
        estimated_trial_seconds = max(
            _TRIAL_DURATION_DECAY * estimated_trial_seconds, time.monotonic() - start_time
        )
        required_seconds = estimated_trial_seconds * (1 + _FINALIST_COUNT * len(_FINALIST_SEEDS))
        if trial_count == max_trial_count or time.monotonic() + required_seconds >= deadline:
            return trial_count


def _select_best_trial(study: optuna.Study, recipe: Recipe, new_trial_count: int) -> FrozenTrial:
    """Return the finalist that scores best when retrained or, after a short search, the top one."""
    complete_trials = _get_complete_trials(study)
    if not complete_trials:
        raise InputError(
            "no trial finished, because each diverged or was pruned: allow more time, or lower ",
            Argument("learning_rate"),
        )
    finalists = sorted(complete_trials, key=lambda trial: -(trial.value or 0))[:_FINALIST_COUNT]
    if new_trial_count <= _FINALIST_COUNT:
        return finalists[0]

    def score_finalist(trial: FrozenTrial) -> float:
        try:
            return sum(_train_and_score(recipe, trial.params, seed) for seed in _FINALIST_SEEDS)
        except loop.DivergedError:
            return -math.inf

    return max(finalists, key=score_finalist)


def tune_settings(
    dataset: Dataset,
    config: Config,
    output_path: Path,
    *,
    device: torch.device,
    time_budget_seconds: float,
    max_trial_count: int | None = None,
) -> dict[str, Any]:
    """Search for the best settings, and write them to `output_path` as a TOML config.

    The study is stored beside it, with the suffix ".study", and a repeated call continues it.

    Args:
        dataset: The data, whose validation nodes score the trials.
        config: The recipe, and the settings that stay fixed.
        output_path: The TOML file to write.
        device: The training device.
        time_budget_seconds: The approximate limit on this call. At least one trial runs.
        max_trial_count: The limit on the number of trials in this call.

    Returns:
        "config", the output path; "trials", the study's total trial count; and the best trial's
        "score" and "settings".

    Raises:
        InputError: `config` leaves nothing to search, the stored study is unreadable or is for
            other data or settings, or no trial finished.
    """
    search_space = _build_search_space(config)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    deadline = time.monotonic() + time_budget_seconds
    study_path = output_path.with_name(output_path.name + ".study")
    with _open_study(study_path, dataset, config) as study, configure_torch_for_training(device):
        recipe = TrainingPlan(dataset, config, device).create_recipe()
        if not recipe.resolve_settings(recipe.config).alpha:  # the edge loss is off
            search_space = _build_search_space(config, EDGE_LOSS_SETTINGS)
        if not _get_complete_trials(study):
            _enqueue_default_trial(study, recipe, search_space)
        new_trial_count = _run_trials(study, recipe, search_space, deadline, max_trial_count)
        best_trial = _select_best_trial(study, recipe, new_trial_count)
        trial_count = len(study.trials)

    fixed_settings = {
        name: value
        for name, value in config.get_explicit_settings().items()
        if value != getattr(Config(), name) or name == "recipe"
    }
    tuned_settings = {
        name: float(f"{value:.3g}") if isinstance(value, float) else value
        for name, value in best_trial.params.items()
    }
    comment = f"Chosen by cmlp tune on validation nodes, from {trial_count} trials."
    atomic.write_bytes(output_path, serialize_toml(fixed_settings | tuned_settings, comment))
    return {
        "config": str(output_path),
        "trials": trial_count,
        "score": best_trial.value,
        "settings": tuned_settings,
    }
