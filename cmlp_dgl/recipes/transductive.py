"""The default recipe with `holdout=0`: the student memorizes the teachers' predictions."""

import numpy as np

from cmlp_dgl.runs.directory import RunDirectory
from cmlp_dgl.training import defaults
from cmlp_dgl.training.distributed import SINGLE_PROCESS, WorkerGroup
from cmlp_dgl.training.loop import TrainingState
from cmlp_dgl.training.objectives import DistillationObjective
from cmlp_dgl.training.settings import Settings
from cmlp_dgl.training.student import Student, create_student

from .base import Recipe, TrainingResult
from .proxy_calibration import calibrate_for_new_nodes, select_final_student_nodes


class TransductiveRecipe(Recipe):
    """Distills the teachers on the graph's nodes, without model selection or early stopping."""

    settings_table = defaults.TRANSDUCTIVE_STUDENT

    def create_student(
        self,
        settings: Settings,
        workers: WorkerGroup = SINGLE_PROCESS,
        nodes: np.ndarray | None = None,
    ) -> Student:
        return create_student(
            DistillationObjective,
            self.training_data,
            settings,
            nodes=nodes,
            workers=workers,
            targets=self.compute_soft_labels(),
            max_labeled_count=defaults.count_labeled_nodes_per_epoch(self.profile),
            anneal_input_dropout=True,
        )

    def create_final_student(self, run_directory: RunDirectory, workers: WorkerGroup) -> Student:
        settings = self.resolve_settings(self.config)
        return self.create_student(settings, workers, select_final_student_nodes(self))

    def finalize_student(self, student: Student, state: TrainingState) -> TrainingResult:
        return calibrate_for_new_nodes(self, student)
