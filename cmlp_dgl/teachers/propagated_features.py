"""Features, labels and predictions, propagated over several hops as input for the teachers.

A *feature block* is a float16 tensor of shape (graph_node_count, column_count). Propagating X over
k hops gives Âᵏ X, where Â is the normalized adjacency matrix, as in SIGN (Frasca et al. 2020).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cmlp_dgl.contrastive.kernels import to_device
from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training.sample_sizes import STATISTICS_SAMPLE_SIZE
from cmlp_dgl.training.training_data import TrainingData

from .pca import compute_principal_components

_MEMORY_BUDGET_BYTES = 650 * 2**20  # for the six feature blocks of a large graph
_MAX_BLOCK_WIDTH = 128  # columns
_FOLD_COUNT = 8  # of the training nodes, in `propagate_labels`
_FEATURE_HOPS = (0, 1, 2, 4)
_LABEL_HOPS = (1, 2)
_COLUMN_CHUNK_BYTES = 2**27  # float32 data that is propagated at a time


@dataclass
class ConcatenatedRows:
    """A `FeatureSource` that concatenates the columns of `feature_blocks`, in float32."""

    feature_blocks: list[Tensor]
    device: torch.device
    is_dense_on_device = True

    def __post_init__(self) -> None:
        self.feature_count = sum(block.shape[1] for block in self.feature_blocks)

    def get_batch(self, nodes: np.ndarray) -> Tensor:
        index = to_device(nodes, self.device)
        return torch.cat([block.index_select(0, index) for block in self.feature_blocks], 1).float()


def iter_column_slices(matrix: Tensor) -> Iterator[slice]:
    """Yield column slices of `matrix` that are small enough to propagate in float32."""
    column_count = max(_COLUMN_CHUNK_BYTES // (4 * len(matrix)), 8)
    return (slice(start, start + column_count) for start in range(0, matrix.shape[1], column_count))


def compute_block_width(training_data: TrainingData) -> int:
    """Return the maximum column count of a feature block under `_MEMORY_BUDGET_BYTES`."""
    return min(
        max(_MEMORY_BUDGET_BYTES // (2 * 6 * training_data.graph.node_count), 16), _MAX_BLOCK_WIDTH
    )


def _propagate(
    training_data: TrainingData, initial_values: Tensor, hop_counts: tuple[int, ...]
) -> list[Tensor]:
    """Return Âᵏ @ initial_values for each k in `hop_counts`."""
    feature_blocks = [torch.empty_like(initial_values) for _ in hop_counts]
    for columns in iter_column_slices(initial_values):
        h = initial_values[:, columns].float()
        for hop in range(max(hop_counts) + 1):
            h = training_data.normalized_adjacency.multiply(h) if hop else h
            if hop in hop_counts:
                feature_blocks[hop_counts.index(hop)][:, columns] = h
    return feature_blocks


def _standardize_columns(feature_block: Tensor) -> Tensor:
    """Scale each column to zero mean and unit variance, in place."""
    for columns in iter_column_slices(feature_block):
        chunk = feature_block[:, columns].float()
        feature_block[:, columns] = chunk.sub_(chunk.mean(0)).div_(
            chunk.std(0, correction=0) + 1e-6
        )
    return feature_block


def propagate_features(training_data: TrainingData, feature_only_logits: Tensor) -> list[Tensor]:
    """Return the features' principal components, propagated over 0, 1, 2 and 4 hops.

    If memory allows only a few columns, `feature_only_logits` are more informative, and replace
    the features. A block has standardized columns or, for a bag of words, rows of equal norm.
    """
    block_width = compute_block_width(training_data)
    if block_width < min(training_data.raw_features.shape[1], _MAX_BLOCK_WIDTH):
        logits = feature_only_logits - feature_only_logits.mean(1, keepdim=True)
        sample = subsample_evenly(logits, STATISTICS_SAMPLE_SIZE).float()
        basis = torch.pca_lowrank(sample, min(block_width, logits.shape[1]))[2]
        feature_blocks = _propagate(training_data, logits @ basis.half(), _FEATURE_HOPS)
        return list(map(_standardize_columns, feature_blocks))
    components = compute_principal_components(training_data, block_width)
    feature_blocks = _propagate(
        training_data, to_device(components, training_data.device), _FEATURE_HOPS
    )
    if not training_data.scaling.is_bag_of_words:
        return list(map(_standardize_columns, feature_blocks))
    for block in feature_blocks:
        F.normalize(block, eps=1e-4, out=block).mul_(block.shape[1] ** 0.5 / 2)
    return feature_blocks


def propagate_predictions(training_data: TrainingData, log_probabilities: Tensor) -> list[Tensor]:
    """Return a prediction's probabilities propagated over 0 to 8 hops, and logits over 0 to 2."""
    probabilities = training_data.task.compute_probabilities(log_probabilities)
    logits = training_data.task.center_logits(log_probabilities.clamp(-5, 5))
    feature_blocks = _propagate(
        training_data, 3 * (probabilities - probabilities.mean(0)), (0, 1, 2, 4, 8)
    )
    logit_blocks = _propagate(training_data, logits, (0, 1, 2))
    return feature_blocks + list(map(_standardize_columns, logit_blocks))


def propagate_labels(training_data: TrainingData) -> list[Tensor]:
    """Return the distribution of training labels at 1 and 2 hops, then the log degree.

    To avoid target leakage, a training node sees only the labels of the other folds. Classes beyond
    the block width are encoded by a random projection.
    """
    class_count = len(training_data.class_indices)
    node_count = training_data.graph.node_count
    device = training_data.device
    block_width = compute_block_width(training_data)
    if class_count <= block_width:
        class_codes = torch.eye(class_count)
    else:
        class_codes = F.normalize(torch.randn(class_count, block_width))
    # The appended column counts the labels.
    class_codes = F.pad(class_codes, (0, 1), value=1.0).to(device).half()
    train_nodes = to_device(training_data.train_nodes, device)
    folds = torch.randperm(len(train_nodes), device=device) % _FOLD_COUNT
    pseudo_count = max(0.1 * len(train_nodes) / node_count, 1e-4)

    def propagate_from(labeled_nodes: Tensor) -> list[Tensor]:
        initial_values = class_codes.new_zeros(node_count, class_codes.shape[1])
        labels = training_data.targets[labeled_nodes]
        initial_values[labeled_nodes] = training_data.task.sum_class_codes(class_codes, labels)
        initial_values[labeled_nodes, -1] = 1
        return [
            sums[:, :-1].div_(sums[:, -1:] + pseudo_count)
            for sums in _propagate(training_data, initial_values, _LABEL_HOPS)
        ]

    feature_blocks = propagate_from(train_nodes)
    for fold in range(_FOLD_COUNT):
        nodes = train_nodes[folds == fold]
        out_of_fold_blocks = propagate_from(train_nodes[folds != fold])
        for block, out_of_fold_block in zip(feature_blocks, out_of_fold_blocks, strict=True):
            block[nodes] = out_of_fold_block[nodes]
    feature_blocks = [block.sub_(block.mean(0)).mul_(3) for block in feature_blocks]
    log_degrees = to_device(np.log(training_data.graph.degrees), device)[:, None]
    return [*feature_blocks, _standardize_columns(log_degrees).half()]
