"""The MLP on labels, and GLNN (Zhang et al., 2022): the same MLP on a GCN's probabilities."""

from cmlp_dgl.contrastive.mlp import MLP
from cmlp_dgl.training.loop import MetricRecord
from cmlp_dgl.training.objectives import SupervisedObjective
from cmlp_dgl.training.validation import score_model

from .base import Baseline, NetworkHyperparameters, TrainedBaseline
from .context import BaselineContext
from .trainer import NetworkTrainer


class _MlpObjective(SupervisedObjective):
    def validate(self) -> MetricRecord:
        """Score the model on all validation nodes, including those outside the graph."""
        return score_model(
            self.model, self.source, self.training_data, self.training_data.all_val_nodes
        )


def _train_mlp(
    context: BaselineContext,
    hyperparameters: NetworkHyperparameters,
    teacher: TrainedBaseline | None = None,
) -> TrainedBaseline:
    """Train on the training labels or, with `teacher`, on its probabilities for every node."""
    training_data = context.training_data
    trainer = NetworkTrainer(context, hyperparameters)
    model = MLP(
        trainer.features.feature_count,
        context.class_count,
        width=hyperparameters.width,
        depth=hyperparameters.depth,
        dropout=hyperparameters.dropout,
        layer_norm=context.is_large,
    )
    targets = None
    if teacher:
        targets = training_data.task.compute_probabilities(context.compute_teacher_logits(teacher))
    objective = _MlpObjective(
        model,
        trainer.features,
        training_data,
        nodes=training_data.graph_nodes if teacher else training_data.train_nodes,
        targets=targets,
        batch_size=2048 if context.is_large else 1024,
    )
    return trainer.train_mlp(model, objective)


MLP_BASELINE = Baseline(
    train=_train_mlp,
    grid=[
        NetworkHyperparameters(width=64, dropout=0.5, weight_decay=5e-4, row_length=0.25),
        NetworkHyperparameters(width=256, dropout=0.5, weight_decay=1e-3),
        NetworkHyperparameters(width=256, dropout=0.5, weight_decay=5e-5),
    ],
    large_graph_grid=[
        NetworkHyperparameters(
            width=256, dropout=0.3, weight_decay=0, learning_rate=0.003, step_count=2000, depth=2
        )
    ],
)
GLNN_BASELINE = Baseline(
    train=_train_mlp,
    grid=[
        NetworkHyperparameters(width=128, dropout=0.6, weight_decay=5e-4, step_count=500),
        NetworkHyperparameters(width=256, dropout=0.5, weight_decay=5e-5, step_count=500),
        NetworkHyperparameters(width=256, dropout=0.1, weight_decay=0, step_count=500),
    ],
    large_graph_grid=[
        NetworkHyperparameters(
            width=1024, dropout=0.2, weight_decay=0, learning_rate=0.002, step_count=8000, depth=2
        )
    ],
    teachers=["gcn"],
)
