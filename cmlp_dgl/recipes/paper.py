"""The cMLPs paper's recipe: one MLP, trained with the objective of its Eq. 20."""

import numpy as np

from cmlp_dgl.training import defaults, validation
from cmlp_dgl.training.distributed import SINGLE_PROCESS, WorkerGroup
from cmlp_dgl.training.loop import TrainingState
from cmlp_dgl.training.objectives import PaperObjective
from cmlp_dgl.training.settings import Settings
from cmlp_dgl.training.student import Student, create_student

from .base import TrainingResult
from .transductive import TransductiveRecipe

# With fewer held-out validation nodes, those in the graph calibrate the model too.
_MIN_CALIBRATION_NODE_COUNT = 40


class PaperRecipe(TransductiveRecipe):
    """Trains the student directly on the labels and the contrastive losses, without teachers."""

    settings_table = defaults.PAPER_STUDENT

    def create_student(
        self,
        settings: Settings,
        workers: WorkerGroup = SINGLE_PROCESS,
        nodes: np.ndarray | None = None,
    ) -> Student:
        return create_student(
            PaperObjective, self.training_data, settings, nodes=nodes, workers=workers
        )

    def finalize_student(self, student: Student, state: TrainingState) -> TrainingResult:
        training_data = self.training_data
        nodes = training_data.new_val_nodes
        if not len(nodes):
            return super().finalize_student(student, state)
        if len(nodes) < _MIN_CALIBRATION_NODE_COUNT:
            nodes = training_data.all_val_nodes
        logits = student.network.compute_logits(student.features, nodes)
        temperature = validation.fit_temperature(logits, training_data, nodes)
        network = student.network.scale_logits(1 / temperature)
        validation_logits = network.compute_logits(student.features, training_data.all_val_nodes)
        return TrainingResult(
            network=network,
            temperature=temperature,
            graph_logits=network.compute_logits(student.features, training_data.graph_nodes),
            validation_nodes=training_data.all_val_nodes,
            validation_logits=validation_logits.cpu().numpy(),
        )
