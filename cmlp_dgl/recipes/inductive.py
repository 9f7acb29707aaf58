"""The default recipe with held-out nodes: sized, early-stopped and calibrated for new nodes."""

import logging
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cmlp_dgl.runs import checkpoint
from cmlp_dgl.runs.directory import RunDirectory
from cmlp_dgl.training import defaults, stacking
from cmlp_dgl.training.bins import QuantileBins
from cmlp_dgl.training.blending import LinearBlender
from cmlp_dgl.training.distributed import SINGLE_PROCESS, WorkerGroup
from cmlp_dgl.training.early_stopping_set import EarlyStoppingSet
from cmlp_dgl.training.features import NodeFeatures
from cmlp_dgl.training.loop import TrainingState, count_epochs, train_partially
from cmlp_dgl.training.settings import Settings
from cmlp_dgl.training.student import Student, create_inductive_student
from runtime.modelfile.container import FileContent

from .base import Recipe, TrainingResult
from .retraining import RetrainingPlan, retrain_network

log = logging.getLogger(__name__)

_Z_THRESHOLD = 1.5  # standard errors by which a variant must reduce the loss
# A student that needed more steps is retrained from its trained weights, for only this many.
_MAX_RETRAINING_STEP_COUNT = 300


class _Trial(NamedTuple):
    """A candidate after its trial.

    Attributes:
        settings: Its hyperparameters.
        training_checkpoint: The training state, from which its full run continues.
        losses: Its blend's loss on each node of the early-stopping set.
        metrics: Its row of "candidates" in metrics.json.
    """

    settings: Settings
    training_checkpoint: FileContent
    losses: np.ndarray
    metrics: dict[str, Any]


class InductiveRecipe(Recipe):
    """Selects an MLP on the early-stopping set, and blends it with a logistic regression."""

    settings_table = defaults.INDUCTIVE_STUDENT

    @cached_property
    def _features(self) -> NodeFeatures:
        row_length = self.resolve_settings(self.config).row_length
        scaling = self.training_data.scaling.rescale_to_row_length(row_length)
        return self.training_data.build_features(scaling)

    @cached_property
    def _early_stopping_set(self) -> EarlyStoppingSet:
        return EarlyStoppingSet(self.training_data, self.compute_soft_labels(), self.config.seed)

    @cached_property
    def _blender(self) -> LinearBlender:
        return LinearBlender(self._features, self.compute_soft_labels(), self._early_stopping_set)

    def create_student(
        self,
        settings: Settings,
        workers: WorkerGroup = SINGLE_PROCESS,
        nodes: np.ndarray | None = None,
    ) -> Student:
        return create_inductive_student(
            self.training_data,
            self._features,
            self.compute_soft_labels(),
            settings,
            workers,
            nodes=self._early_stopping_set.student_train_nodes if nodes is None else nodes,
            bins=QuantileBins.fit(self._features, self.training_data.graph_nodes, settings.bins),
            validation_function=self._early_stopping_set.score_model,
        )

    def _run_trial(self, name: str, settings: Settings) -> _Trial:
        """Train a student for the trial's step budget, and evaluate its blend."""
        log.info('Training the candidate model "%s"', name)
        student = self.create_student(settings)
        default_values = defaults.evaluate_table(self.settings_table, self.profile)
        training_checkpoint = train_partially(
            student.model, student.objective, student.schedule, default_values["trial_step_budget"]
        )
        early_stopping_set = self._early_stopping_set
        network, _ = self._blender.blend_network(student.network)
        logits = network.compute_logits(self._features, early_stopping_set.nodes).cpu().numpy()
        metrics = {"model": name, **early_stopping_set.compute_validation_metrics(logits)}
        return _Trial(
            settings, training_checkpoint, early_stopping_set.compute_losses(logits), metrics
        )

    def _load_or_select_settings(self, run_directory: RunDirectory) -> dict[str, Any]:
        """Accept each variant that reduces the loss, and checkpoint the selected student.

        Returns:
            Its "settings", and the metrics of all "candidates". The keys are part of the checkpoint
            format.
        """
        if content := checkpoint.load_checkpoint(run_directory, checkpoint.SELECTION_FILE):
            return dict(content.description["selection"])
        best = self._run_trial("distilled MLP", self.resolve_settings(self.config))
        rows = [best.metrics]
        for name, overrides in defaults.list_variants(self.profile, self.config).items():
            trial = self._run_trial(
                f"{best.metrics['model']}, {name}", replace(best.settings, **overrides)
            )
            rows.append(trial.metrics)
            if stacking.is_significant_improvement(best.losses - trial.losses, _Z_THRESHOLD):
                best = trial
        log.info('Selected "%s" for new nodes, by validation loss', best.metrics["model"])
        selection = {
            "settings": asdict(best.settings),
            "candidates": [row | {"chosen": row is best.metrics} for row in rows],
        }
        checkpoint.save_checkpoint(
            run_directory, checkpoint.TRAINING_FILE, best.training_checkpoint
        )
        checkpoint.save_checkpoint(
            run_directory, checkpoint.SELECTION_FILE, FileContent({}, {"selection": selection})
        )
        return selection

    def create_final_student(self, run_directory: RunDirectory, workers: WorkerGroup) -> Student:
        selection = workers.run_on_leader(lambda: self._load_or_select_settings(run_directory))
        self.diagnostics["candidates"] = selection["candidates"]
        return self.create_student(Settings(**selection["settings"]), workers)

    def finalize_student(self, student: Student, state: TrainingState) -> TrainingResult:
        """Blend the student with the logistic regression, which also calibrates it."""
        assert self.teacher_logits is not None
        training_data = self.training_data
        network, temperature = self._blender.blend_network(student.network)
        validation_logits = network.compute_logits(self._features, training_data.all_val_nodes)
        epoch_count = state.get_selected_epoch(student.schedule)
        epoch_limit = count_epochs(_MAX_RETRAINING_STEP_COUNT, student.objective.steps_per_epoch)
        settings = replace(student.settings, epochs=min(epoch_count, epoch_limit), patience=None)
        plan = RetrainingPlan(settings, self._blender.l2_strength, epoch_count > epoch_limit)
        if not self.profile.is_large:  # else the early-stopping set adds too few nodes
            trained_nodes = self._early_stopping_set.student_train_nodes
            targets = self.compute_soft_labels()
            network = retrain_network(network, plan, training_data, targets, trained_nodes)
        return TrainingResult(
            network=network,
            temperature=temperature,
            graph_logits=self.teacher_logits,
            validation_nodes=training_data.all_val_nodes,
            validation_logits=validation_logits.cpu().numpy(),
            retraining_plan=plan,
        )
