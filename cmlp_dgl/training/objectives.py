"""Training objectives: cross-entropy alone, or with the contrastive losses of Eq. 20.

loss = cross_entropy + alpha * edge_loss + beta * feature_loss + gamma * node_loss
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.contrastive.kernels import SparseMatrix, to_device
from cmlp_dgl.contrastive.losses import compute_walk_edge_loss, edge_loss, feature_loss, node_loss
from cmlp_dgl.contrastive.mlp import MLP
from cmlp_dgl.contrastive.positive_sampler import PositiveSampler

from .distributed import SINGLE_PROCESS, WorkerGroup
from .features import FeatureSource
from .gradients import CapturableLossSource, LossTerms
from .loop import MetricRecord
from .settings import Settings
from .training_data import TrainingData
from .validation import score_model

# The anchors' fraction of a distillation batch. More anchors cost time and improve nothing.
_ANCHOR_FRACTION = 1 / 8
# Input dropout is annealed linearly to 0 between these fractions of the run.
_ANNEALING_INTERVAL = (0.5, 0.9)

ValidationFunction = Callable[[MLP, FeatureSource], MetricRecord]
# The edge loss's weights: a matrix of shape (anchor_count, anchor_count) for exact positives, or
# an array of shape (anchor_count, walk_count) for sampled ones.
type _PairWeights = SparseMatrix | np.ndarray | Tensor


def _count_paired_nodes(pairs: _PairWeights) -> int:
    """Return the number of anchors and walk ends, which are the first nodes of a batch."""
    anchor_count, column_count = pairs.shape
    return column_count if isinstance(pairs, SparseMatrix) else anchor_count * (1 + column_count)


def _sample_batches(
    nodes: np.ndarray, step_count: int, rng: np.random.Generator, workers: WorkerGroup
) -> np.ndarray:
    """Shuffle `nodes` into batches, and return this worker's shards, shape (step_count, size).

    A few nodes are repeated so that all shards have the same size.
    """
    shard_size = math.ceil(len(nodes) / (step_count * workers.world_size))
    shards = np.resize(rng.permutation(nodes), (step_count, workers.world_size, shard_size))
    return shards[:, workers.rank]


@dataclass
class SupervisedObjective(CapturableLossSource):
    """An `Objective` that minimizes the cross-entropy of `nodes`.

    `targets`, shape (node_count, class_count), are soft labels that replace the true labels.
    Validation uses only nodes in the graph, because teachers predict no others.
    """

    model: MLP
    source: FeatureSource
    training_data: TrainingData
    nodes: np.ndarray
    targets: Tensor | None = None
    batch_size: int = 512

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.nodes) / self.batch_size)

    @property
    def can_capture(self) -> bool:
        return self.source.is_dense_on_device

    def iter_batches(self, rng: np.random.Generator, progress: float) -> Iterator[tuple[Any, ...]]:
        """Yield (nodes,) for each batch."""
        return zip(_sample_batches(self.nodes, self.steps_per_epoch, rng, SINGLE_PROCESS))

    def compute_losses(self, *batch: Any) -> LossTerms:
        """Return the batch's mean cross-entropy as "loss"."""
        (nodes,) = batch
        training_data = self.training_data
        targets = training_data.targets if self.targets is None else self.targets
        logits = self.model(self.source.get_batch(nodes))
        batch_targets = targets[to_device(nodes, training_data.device)]
        return {"loss": training_data.task.compute_mean_loss(logits, batch_targets)}

    def validate(self) -> MetricRecord:
        """Score the model on the validation nodes in the graph."""
        return score_model(
            self.model, self.source, self.training_data, self.training_data.val_nodes
        )


@dataclass
class ContrastiveObjective(CapturableLossSource):
    """Base class of the objectives that add the contrastive losses to a cross-entropy.

    Attributes:
        nodes: The subset of the graph to train on, by default all of it. No other node is an anchor
            or a positive.
        validation_function: Scores the model. By default, `score_model`.
    """

    model: MLP
    source: FeatureSource
    training_data: TrainingData
    settings: Settings
    nodes: np.ndarray | None = None
    validation_function: ValidationFunction | None = None
    workers: WorkerGroup = SINGLE_PROCESS
    steps_per_epoch: int = field(init=False)

    @property
    def can_capture(self) -> bool:
        has_sparse_pairs = self._sampler is not None and self._sampler.mode == "exact"
        return self.source.is_dense_on_device and not has_sparse_pairs

    def get_graph_key(self) -> Hashable:
        return self.model.input_dropout

    def _initialize_sampling(self, anchors_per_batch: int) -> None:
        """Index `nodes` and, if the edge loss has any weight, create the positive sampler."""
        training_data = self.training_data
        settings = self.settings
        graph_nodes = training_data.graph_nodes
        self._node_mask = np.isin(graph_nodes, graph_nodes if self.nodes is None else self.nodes)
        is_labeled = np.isin(graph_nodes, training_data.train_nodes)
        self._labeled_nodes = graph_nodes[self._node_mask & is_labeled]
        self._unlabeled_nodes = graph_nodes[self._node_mask & ~is_labeled]
        self._sampler = None
        if settings.alpha:
            self._sampler = PositiveSampler(
                training_data.graph,
                settings.hops,
                mode=settings.positives,
                walks=settings.walks,
                batch_size=anchors_per_batch,
                device=training_data.device,
            )

    def validate(self) -> MetricRecord:
        """Score the model with `validation_function`."""
        if self.validation_function:
            return self.validation_function(self.model, self.source)
        return score_model(
            self.model, self.source, self.training_data, self.training_data.all_val_nodes
        )

    def _sample_positives(self, anchors: np.ndarray) -> Iterator[tuple[np.ndarray, _PairWeights]]:
        """Yield the nodes and pair weights for each row of `anchors`, (step_count, anchor_count).

        The nodes are the anchors, followed by the end nodes of any walks. One call to DGL samples
        the walks of all steps.
        """
        sampler = self._sampler
        if sampler is None:
            return ((batch, np.zeros((len(batch), 0), np.float32)) for batch in anchors)
        if sampler.mode == "exact":
            return (sampler.sample(batch) for batch in anchors)
        end_nodes, weights = sampler.sample_walks(anchors, self._node_mask)
        return zip(np.hstack([anchors, end_nodes.reshape(len(anchors), -1)]), weights, strict=True)

    def _add_contrastive_losses(
        self, cross_entropy: Tensor, h: Tensor, z: Tensor, pairs: _PairWeights
    ) -> LossTerms:
        """Return Eq. 20 as "loss", with its four unweighted terms. A term of weight 0 is skipped.

        `h` is the encoding before dropout, and `z` after. Their first rows belong to the nodes
        from `_sample_positives`.
        """
        settings = self.settings
        anchor_count = len(pairs)
        edge_term = feature_term = node_term = cross_entropy.new_zeros(())
        options: dict[str, Any] = {"tau": settings.tau, "negatives": settings.negatives}
        if isinstance(pairs, SparseMatrix):
            edge_term = edge_loss(z[: _count_paired_nodes(pairs)], pairs, **options)
        elif settings.alpha:
            paired_z = z[: _count_paired_nodes(pairs)]
            edge_term = compute_walk_edge_loss(paired_z, to_device(pairs, z.device), **options)
        if settings.beta:
            feature_term = feature_loss(z[:anchor_count], self.model.drop(h[:anchor_count]))
        if settings.gamma:
            node_term = node_loss(z[:anchor_count])
        loss = (
            cross_entropy
            + settings.alpha * edge_term
            + settings.beta * feature_term
            + settings.gamma * node_term
        )
        return {
            "loss": loss,
            "cross_entropy": cross_entropy,
            "edge": edge_term,
            "feature": feature_term,
            "node": node_term,
        }


@dataclass(kw_only=True)
class PaperObjective(ContrastiveObjective):
    """Eq. 20 with the cross-entropy on the true labels. Every sampled node is an anchor.

    Where labels are scarce, they are oversampled, as in Graph-MLP (Hu et al., 2021): each batch
    starts with the training nodes, which fill half of it if there are enough.
    """

    def __post_init__(self) -> None:
        self._initialize_sampling(self.settings.batch_size // self.workers.world_size)
        self._node_count = int(self._node_mask.sum())
        self.steps_per_epoch = math.ceil(self._node_count / self.settings.batch_size)

    def iter_batches(self, rng: np.random.Generator, progress: float) -> Iterator[tuple[Any, ...]]:
        """Yield (nodes, pair weights, labeled nodes) for independently sampled batches."""
        train_nodes = self._labeled_nodes
        world_size = self.workers.world_size
        anchor_count = max(min(self.settings.batch_size, self._node_count) // world_size, 2)
        labeled_count = max(anchor_count // 2, anchor_count * len(train_nodes) // self._node_count)
        labeled_count = min(labeled_count, len(train_nodes))
        unlabeled_count = min(anchor_count - labeled_count, len(self._unlabeled_nodes))
        rng = rng.spawn(world_size)[self.workers.rank]
        strata = ((train_nodes, labeled_count), (self._unlabeled_nodes, unlabeled_count))
        anchors = [
            np.concatenate([rng.choice(nodes, count, replace=False) for nodes, count in strata])
            for _ in range(self.steps_per_epoch)
        ]
        for nodes, pairs in self._sample_positives(np.stack(anchors)):
            yield nodes, pairs, nodes[:labeled_count]

    def compute_losses(self, *batch: Any) -> LossTerms:
        """Return the terms of Eq. 20."""
        nodes, pairs, labeled_nodes = batch
        h = self.model.encode(self.source.get_batch(nodes))
        z = self.model.drop(h)
        labels = self.training_data.targets[to_device(labeled_nodes, z.device)]
        logits = self.model.output(z[: len(labels)])
        cross_entropy = self.training_data.task.compute_mean_loss(logits, labels)
        return self._add_contrastive_losses(cross_entropy, h, z, pairs)


@dataclass(kw_only=True)
class DistillationObjective(ContrastiveObjective):
    """Eq. 20 with the cross-entropy on every node, against the teachers' soft labels.

    Attributes:
        targets: The soft labels, shape (node_count, class_count).
        max_labeled_count: An epoch covers at most this many randomly sampled training nodes, and
            every other node of `nodes`.
        anneal_input_dropout: Whether input dropout falls to 0 late in the run. Dropout helps the
            model generalize, and removing it lets the model memorize `targets`.
    """

    targets: Tensor
    max_labeled_count: int | None = None
    anneal_input_dropout: bool = False

    def __post_init__(self) -> None:
        # The anchors are too few to have positives among themselves. 0 makes "auto" sample walks.
        self._initialize_sampling(anchors_per_batch=0)
        nodes_per_epoch = len(self._unlabeled_nodes) + len(
            self._labeled_nodes[: self.max_labeled_count]
        )
        self.steps_per_epoch = math.ceil(nodes_per_epoch / self.settings.batch_size)

    def iter_batches(self, rng: np.random.Generator, progress: float) -> Iterator[tuple[Any, ...]]:
        """Yield (nodes, pair weights). The nodes are the anchors, the walk ends and the others."""
        labeled_nodes = rng.permutation(self._labeled_nodes)[: self.max_labeled_count]
        if self.anneal_input_dropout:
            dropout_factor = float(np.interp(progress, _ANNEALING_INTERVAL, (1, 0)))
            self.model.input_dropout = self.settings.input_dropout * dropout_factor
        epoch_nodes = np.concatenate([self._unlabeled_nodes, labeled_nodes])
        batches = _sample_batches(epoch_nodes, self.steps_per_epoch, rng, self.workers)
        anchor_count = max(int(batches.shape[1] * _ANCHOR_FRACTION), 2)
        anchors, non_anchors = np.hsplit(batches, [anchor_count])
        for (paired_nodes, pairs), other_nodes in zip(
            self._sample_positives(anchors), non_anchors, strict=True
        ):
            yield np.concatenate([paired_nodes, other_nodes]), pairs

    def compute_losses(self, *batch: Any) -> LossTerms:
        """Return the terms of Eq. 20."""
        nodes, pairs = batch
        h = self.model.encode(self.source.get_batch(nodes))
        z = self.model.drop(h)
        targets = self.targets.index_select(0, to_device(nodes, z.device)).float()
        losses = self.training_data.task.compute_row_losses(self.model.output(z), targets)
        # The walk ends are omitted: walks favor hubs, whose classes would be overweighted.
        other_losses = losses[_count_paired_nodes(pairs) :]
        cross_entropy = torch.cat([losses[: len(pairs)], other_losses]).mean()
        return self._add_contrastive_losses(cross_entropy, h, z, pairs)
