"""The teacher "contrast": an MLP that trains with the paper's contrastive losses."""

from torch import Tensor

from cmlp_dgl.config import Config
from cmlp_dgl.training import defaults
from cmlp_dgl.training.loop import train_model
from cmlp_dgl.training.objectives import PaperObjective
from cmlp_dgl.training.student import create_student

from .base import TeacherContext


def predict_logits(context: TeacherContext) -> Tensor:
    """Train the paper's recipe with its default settings, and predict from features alone."""
    settings = defaults.resolve_student_settings(
        defaults.PAPER_STUDENT, context.profile, Config(seed=context.seed)
    )
    student = create_student(PaperObjective, context.training_data, settings)
    train_model(student.model, student.objective, student.schedule)
    return student.network.compute_logits(student.features, context.training_data.graph_nodes)
