"""Train a neural baseline, and wrap it in the prediction functions of a `TrainedBaseline`."""

from collections.abc import Iterator
from functools import cache

import dgl
import numpy as np
import torch
from torch import Tensor, nn

from cmlp_dgl.training.features import NodeFeatures, compute_logits
from cmlp_dgl.training.loop import (
    MetricRecord,
    Objective,
    Schedule,
    count_epochs,
    get_best_record,
    seed_all,
    train_model,
)
from cmlp_dgl.training.validation import score_logits

from .base import NetworkHyperparameters, TrainedBaseline
from .context import BaselineContext

_VALIDATION_COUNT = 50  # in a run that does not stop early


class NetworkTrainer:
    """Trains one network with `hyperparameters`.

    The constructor seeds torch and DGL, so create the network after it.

    Attributes:
        features: The scaled input rows, indexed by node.
    """

    def __init__(self, context: BaselineContext, hyperparameters: NetworkHyperparameters) -> None:
        self.context = context
        self._hyperparameters = hyperparameters
        scaling = context.training_data.scaling
        if context.is_bag_of_words:
            scaling = scaling.rescale_to_row_length(hyperparameters.row_length)
        self.features = context.training_data.build_features(scaling)
        seed_all(context.seed)

    def _optimize_model(self, model: nn.Module, objective: Objective) -> float:
        """Train `model`, leave it in eval mode with its best weights, and return their score."""
        hyperparameters = self._hyperparameters
        schedule = Schedule(
            epochs=count_epochs(hyperparameters.step_count, objective.steps_per_epoch),
            learning_rate=hyperparameters.learning_rate,
            weight_decay=hyperparameters.weight_decay,
            seed=self.context.seed,
            max_validation_count=_VALIDATION_COUNT,
            patience=round(_VALIDATION_COUNT * hyperparameters.early_stopping_fraction),
            lr_decay_fraction=0.2,
        )
        history = train_model(model, objective, schedule)
        model.eval()
        return get_best_record(history)["score"]

    def _build_dataset_features(self) -> NodeFeatures:
        """Return the scaled input rows, indexed by dataset row."""
        raw_features = self.context.training_data.raw_features
        all_rows = np.arange(self.context.row_count)
        return NodeFeatures(raw_features, all_rows, self.features.scaling, self.features.device)

    def train_mlp(self, model: nn.Module, objective: Objective) -> TrainedBaseline:
        """Train a `model` that maps features to logits."""
        validation_score = self._optimize_model(model, objective)
        all_rows = np.arange(self.context.row_count)
        dataset_features = self._build_dataset_features()
        get_row = cache(lambda node: dataset_features.get_batch(all_rows[node : node + 1]))
        return TrainedBaseline(
            validation_score,
            lambda include_new_nodes: compute_logits(model, dataset_features, all_rows),
            torch.no_grad()(lambda node: model(get_row(node))),
        )

    def train_gnn(self, objective: "GnnObjective", hop_count: int | None) -> TrainedBaseline:
        """Train `objective.model`, which maps a graph and its features to logits.

        `hop_count` is the radius of a node's receptive field, or None if that is the whole graph.
        """
        context = self.context
        model = objective.model
        validation_score = self._optimize_model(model, objective)
        dataset_features = self._build_dataset_features()
        x = dataset_features.get_batch(np.arange(context.row_count))

        @torch.no_grad()
        def compute_gnn_logits(include_new_nodes: bool) -> Tensor:
            if include_new_nodes:
                return model(context.full_graph, x)
            logits = torch.zeros(context.row_count, context.class_count)
            logits[context.graph_rows] = model(objective.graph, objective.x)
            return logits

        @torch.no_grad()
        def predict_node(node: int) -> Tensor:
            if hop_count is None:
                return model(context.full_graph, x)[node]
            subgraph, (local_index,) = dgl.khop_in_subgraph(context.full_graph, node, hop_count)
            subgraph_x = dataset_features.get_batch(subgraph.ndata[dgl.NID].numpy())
            return model(subgraph, subgraph_x)[local_index]

        return TrainedBaseline(validation_score, compute_gnn_logits, predict_node)


class GnnObjective:
    """The full-batch cross-entropy of a GNN on the training graph."""

    steps_per_epoch = 1

    def __init__(self, model: nn.Module, trainer: NetworkTrainer) -> None:
        self.model = model
        self.training_data = trainer.context.training_data
        self.graph = trainer.context.training_graph
        self.x = trainer.features.get_batch(self.training_data.graph_nodes)
        self.train_nodes = self.training_data.train_nodes
        self.val_nodes = self.training_data.all_val_nodes
        self._validation_graph = trainer.context.validation_graph
        self._validation_x = self.x
        if self._validation_graph is not self.graph:
            nodes = np.arange(self._validation_graph.num_nodes())
            self._validation_x = trainer.features.get_batch(nodes)

    def compute_cross_entropy(self, logits: Tensor, nodes: np.ndarray) -> Tensor:
        """Return the mean loss of the labeled `nodes`. `logits` has a row for each graph node."""
        return self.training_data.task.compute_mean_loss(
            logits[nodes], self.training_data.targets[nodes]
        )

    def iter_batch_losses(
        self, rng: np.random.Generator, progress: float
    ) -> Iterator[dict[str, Tensor]]:
        """Yield the cross-entropy of `train_nodes` as "loss"."""
        logits = self.model(self.graph, self.x)
        yield {"loss": self.compute_cross_entropy(logits, self.train_nodes)}

    @torch.no_grad()
    def validate(self) -> MetricRecord:
        """Score the model on `val_nodes`."""
        logits = self.model.eval()(self._validation_graph, self._validation_x)
        return score_logits(logits[self.val_nodes], self.training_data, self.val_nodes)
