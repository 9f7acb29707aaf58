"""A run's first two steps: validate its inputs, then train the teachers and create its recipe."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch

from cmlp_dgl.config import Config
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.runs import checkpoint
from cmlp_dgl.runs.directory import RunDirectory
from cmlp_dgl.support import memory
from cmlp_dgl.teachers import ensemble, registry
from cmlp_dgl.teachers.propagated_features import compute_block_width
from cmlp_dgl.training import defaults, validation
from cmlp_dgl.training.distributed import SINGLE_PROCESS, WorkerGroup
from cmlp_dgl.training.profile import DatasetProfile
from cmlp_dgl.training.training_data import TrainingData
from runtime.errors import Argument, InputError
from runtime.modelfile.container import FileContent

from .base import Recipe
from .inductive import InductiveRecipe
from .paper import PaperRecipe
from .presets import apply_preset
from .transductive import TransductiveRecipe

log = logging.getLogger(__name__)

EDGE_LOSS_SETTINGS = ("alpha", "hops", "tau", "positives", "walks", "negatives")


class TrainingPlan:
    """The validated inputs of a run, before anything has been trained.

    Attributes:
        dataset: The data, without its graph if `config` disables that.
        training_data: The graph, features and labels, on `device`.
        profile: Summary statistics of `training_data`.
        config: The user's settings, completed by the default teachers or the paper's preset.

    Raises:
        InputError: A teacher is unknown, a setting would have no effect, or training would not fit
            in memory.
    """

    def __init__(self, dataset: Dataset, config: Config, device: torch.device) -> None:
        self.dataset = dataset.copy_without_graph() if config.is_graph_disabled else dataset
        self.training_data = TrainingData.from_dataset(self.dataset, device)
        self.profile = DatasetProfile.from_training_data(self.training_data)
        self._recipe_type: type[Recipe] = PaperRecipe
        self._teacher_names: list[str] = []
        if config.recipe == "paper":
            self.config = apply_preset(config, dataset.name)
        else:
            has_new_nodes = bool(dataset.split.holdout_fraction)
            self._recipe_type = InductiveRecipe if has_new_nodes else TransductiveRecipe
            self._teacher_names = registry.select_teachers(config.teachers, self.profile)
            self.config = replace(config, teachers=",".join(self._teacher_names) or config.teachers)
        self._check_memory()
        self._check_settings()

    def create_recipe(
        self, run_directory: RunDirectory | None = None, workers: WorkerGroup = SINGLE_PROCESS
    ) -> Recipe:
        """Train the teachers, if the recipe has any, and return the recipe.

        Their predictions are loaded from a checkpoint in `run_directory`, or else saved there.
        """
        inputs = (self.training_data, self.profile, self.config)
        if self._recipe_type is PaperRecipe:
            return PaperRecipe(*inputs)
        tensors, description = workers.run_on_leader(
            lambda: self._load_or_train_ensemble(run_directory)
        )
        diagnostics = {"graph_helps": description["graph_helps"], "race": description["table"]}
        teacher_logits = torch.from_numpy(tensors["log_probabilities"])
        return self._recipe_type(*inputs, teacher_logits, diagnostics)

    def _load_or_train_ensemble(self, run_directory: RunDirectory | None) -> FileContent:
        if run_directory and (
            content := checkpoint.load_checkpoint(run_directory, checkpoint.TEACHERS_FILE)
        ):
            log.info("Loading the teachers' predictions from %s", run_directory.path)
            return content
        content = ensemble.train_ensemble(
            self.training_data, self.profile, self._teacher_names, self.config.seed
        )
        if run_directory:
            checkpoint.save_checkpoint(run_directory, checkpoint.TEACHERS_FILE, content)
        return content

    def _check_settings(self) -> None:
        """Raise InputError if `config` specifies a setting that would have no effect."""
        if self.config.positives == "exact":
            self._reject_settings(
                ["walks"], Argument("positives", "exact"), " samples no random walks"
            )
        if self._recipe_type is PaperRecipe:
            paper_argument = Argument("recipe", "paper")
            if self.training_data.external_logits is not None:
                raise InputError(
                    paper_argument,
                    " has no teachers, so ",
                    Argument("teacher"),
                    " would have no effect: omit it",
                    parameter="teacher",
                )
            self._reject_settings(
                ["teachers", "bins", "boosted"],
                paper_argument,
                " has no teachers, bins or boosted trees",
            )
        if self.config.is_graph_disabled:
            self._reject_settings(
                EDGE_LOSS_SETTINGS, Argument("teachers", "none"), " trains without the graph"
            )
        if self._recipe_type is TransductiveRecipe:
            self._reject_settings(
                ["bins", "boosted"], Argument("holdout", 0), " only memorizes the graph's nodes"
            )

    def _reject_settings(self, setting_names: Iterable[str], *reason: str | Argument) -> None:
        """Raise InputError, citing `reason`, if any of `setting_names` differs from its default."""
        # `alpha` is only rejected without the graph, where a run's config.toml has it as 0.
        default_settings = defaults.resolve_student_settings(
            self._recipe_type.settings_table, self.profile, Config(), alpha=0.0
        )
        for name in setting_names:
            value = getattr(self.config, name)
            if value not in (None, getattr(default_settings, name, None)):
                raise InputError(
                    *reason,
                    ", so ",
                    Argument(name, value),
                    " would have no effect: omit it",
                    parameter=name,
                    value=value,
                )

    def _estimate_teacher_float_count(self) -> int:
        """Count the predictions, feature blocks and stacking inputs, with empirical factors."""
        profile = self.profile
        teacher_count = len(self._teacher_names)
        validation_node_count = len(
            validation.subsample_nodes(self.training_data, self.training_data.all_val_nodes)
        )
        propagated_width = 3 * compute_block_width(self.training_data) if teacher_count else 0
        chunk_copy_count = 4 if profile.is_large or not teacher_count else 24
        logit_row_count = (
            (7 + 2 * teacher_count) * profile.node_count
            + chunk_copy_count * min(profile.node_count, 4096)
            + (20 + 10 * teacher_count) * validation_node_count
        )
        return logit_row_count * profile.class_count + propagated_width * profile.node_count

    def _check_memory(self) -> None:
        """Raise InputError if the estimated peak memory of training exceeds what is available."""
        profile = self.profile
        settings = defaults.resolve_student_settings(
            self._recipe_type.settings_table, profile, self.config
        )
        weight_count = settings.width * (
            profile.feature_count + (settings.depth - 1) * settings.width + profile.class_count
        )
        row_count = min(settings.batch_size, profile.node_count) * (1 + settings.walks)
        activations_per_row = settings.width * (6 * settings.depth + 8) + 4 * settings.negatives
        float_count = (
            8 * weight_count  # with gradients, Adam's moments, average, best weights and checkpoint
            + row_count * activations_per_row
            + 4 * self.training_data.graph.adjacency.nnz
            + (0 if self._recipe_type is PaperRecipe else self._estimate_teacher_float_count())
        )
        memory.require_memory(
            4 * float_count,
            "Training",
            "Lower ",
            Argument("width"),
            ", ",
            Argument("depth"),
            " or ",
            Argument("batch_size"),
            ", or use fewer classes or ",
            Argument("teachers"),
        )
