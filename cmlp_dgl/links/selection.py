"""Train the candidate link networks of docs/links.md, and select one on validation examples."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cmlp_dgl.training import stacking
from cmlp_dgl.training.features import FeatureSource, get_dense_batch

from . import boosting
from .aggregator import LinkExamples, LinkInputSpec, NeighborAggregator
from .network import LinkNetwork, train_link_network

# The reduction in validation loss, in standard errors, that typed channels must achieve.
_TYPED_CHANNELS_Z_THRESHOLD = 2


@dataclass(frozen=True)
class BaseInputs:
    """The link network's inputs that do not depend on links.

    Attributes:
        logits: The base model's logits for all nodes of `TrainingData`, shape (node_count,
            class_count).
        feature_source: The nodes' features, or None if they are too wide. A link's effect may
            depend on a feature that is uninformative by itself.
    """

    logits: np.ndarray
    feature_source: FeatureSource | None


@dataclass(frozen=True)
class InputBuilder:
    """Builds a link network's inputs: [normalized base logits, row features, pooled columns].

    Attributes:
        aggregator: The source of the examples.
        base_inputs: The source of the logits and the row features.
        logit_weight: Centers the base logits, and scales them to at most unit variance.
        logit_bias: Makes their mean 0.
    """

    aggregator: NeighborAggregator
    base_inputs: BaseInputs
    logit_weight: np.ndarray
    logit_bias: np.ndarray

    @classmethod
    def fit(
        cls, aggregator: NeighborAggregator, base_inputs: BaseInputs, nodes: np.ndarray
    ) -> Self:
        """Return the builder that normalizes the base logits of `nodes`."""
        logits = base_inputs.logits[nodes]
        logit_weight = aggregator.training_data.task.build_centering_matrix(logits.shape[1])
        logit_weight /= max((logits @ logit_weight).std(), 1)
        return cls(aggregator, base_inputs, logit_weight, -logits.mean(0) @ logit_weight)

    def build_inputs(self, examples: LinkExamples, input_spec: LinkInputSpec) -> np.ndarray:
        """Return a row for each example, with the columns that `input_spec` selects."""
        blocks = [self.base_inputs.logits[examples.nodes] @ self.logit_weight + self.logit_bias]
        if input_spec.use_node_features and self.base_inputs.feature_source:
            blocks.append(get_dense_batch(self.base_inputs.feature_source, examples.nodes))
        columns = self.aggregator.get_column_indices(input_spec)
        return np.hstack([*blocks, examples.pooled_features.take(columns, 1)])


@dataclass(frozen=True)
class Candidate:
    """A trained link network, and the inputs that it reads."""

    network: LinkNetwork
    input_spec: LinkInputSpec
    inputs: InputBuilder

    def compute_corrections(self, examples: LinkExamples) -> np.ndarray:
        """Return the network's output, shape (example_count, class_count)."""
        return self.network.compute_correction(self.inputs.build_inputs(examples, self.input_spec))

    def compute_losses(self, examples: LinkExamples) -> np.ndarray:
        """Return each example's cross-entropy, with the corrections and without gates."""
        training_data = self.inputs.aggregator.training_data
        logits = self.inputs.base_inputs.logits[examples.nodes] + self.compute_corrections(examples)
        targets = training_data.get_one_hot_labels(examples.nodes)
        return stacking.compute_row_losses(training_data.task, logits, targets)


def select_network(
    aggregator: NeighborAggregator,
    train_examples: LinkExamples,
    val_examples: LinkExamples,
    base_inputs: BaseInputs,
    seed: int,
) -> Candidate:
    """Return the best candidate. Both sets of examples are out of fold, from `aggregator`."""
    inputs = InputBuilder.fit(aggregator, base_inputs, train_examples.nodes)
    # With few labels or a rare class, the many node-feature columns are mostly noise.
    input_spec = LinkInputSpec(len(aggregator.channels), use_node_features=False)
    best = _train_candidate(inputs, input_spec, train_examples, seed)
    untyped_spec = replace(input_spec, channel_count=len(aggregator.space_sums))
    untyped = Candidate(best.network.copy_untyped(), untyped_spec, inputs)
    reductions = untyped.compute_losses(val_examples) - best.compute_losses(val_examples)
    if not stacking.is_significant_improvement(reductions, _TYPED_CHANNELS_Z_THRESHOLD):
        best = untyped
    input_spec = replace(best.input_spec, use_node_features=True)
    candidates = [best, _train_candidate(inputs, input_spec, train_examples, seed)]
    return min(candidates, key=lambda candidate: candidate.compute_losses(val_examples).mean())


def _train_candidate(
    inputs: InputBuilder, input_spec: LinkInputSpec, examples: LinkExamples, seed: int
) -> Candidate:
    """Train a network on the labels or, if it reads row features, on any boosted targets."""
    aggregator = inputs.aggregator
    training_data = aggregator.training_data
    base_logits = inputs.base_inputs.logits[examples.nodes]
    columns = aggregator.get_column_indices(input_spec)
    targets = None
    if input_spec.use_node_features and inputs.base_inputs.feature_source:
        tree_inputs = [
            base_logits @ inputs.logit_weight,
            aggregator.node_features[examples.nodes],
            examples.pooled_features[:, columns],
        ]
        targets = boosting.compute_boosted_targets(
            training_data, examples.nodes, np.hstack(tree_inputs), seed
        )
    if targets is None:
        targets = training_data.targets[examples.nodes].cpu().numpy()
    untyped_spec = replace(input_spec, channel_count=len(aggregator.space_sums))
    typed_column_count = len(columns) - len(aggregator.get_column_indices(untyped_spec))
    features = inputs.build_inputs(examples, input_spec)
    network = train_link_network(
        training_data, features, base_logits, targets, typed_column_count, seed
    )
    return Candidate(network, input_spec, inputs)
