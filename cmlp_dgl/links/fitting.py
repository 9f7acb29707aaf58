"""Fit the link network and its gates to a base model and its teachers' probabilities."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cmlp_dgl.support import memory
from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training.relations import RelationChannel
from cmlp_dgl.training.training_data import TrainingData
from runtime.errors import Argument

from .aggregator import LinkExamples, NeighborAggregator
from .gate_sets import add_gate_sets
from .gates import DegreeGates, GateExamples, LinkedLogits, fit_degree_gates
from .selection import BaseInputs, Candidate, select_network

_COMPONENT_COUNT = 12  # reduced features for each node
_MAX_TRAIN_EXAMPLE_COUNT = 100_000
_MAX_VALIDATION_LOGIT_COUNT = 200_000  # examples * classes
# A request may list only some of a node's links. So each validation node, and one training node in
# this many, gets a second example with edge dropout.
_EDGE_DROPOUT_INTERVAL = 5
_MIN_VALIDATION_EXAMPLE_COUNT = 1000  # with edge dropout, for which a small set is repeated
_MAX_GATE_SET_NODE_COUNT = 20_000  # validation nodes for each further gate set


class FittedLinks(NamedTuple):
    """A fitted link model, before its vectors are quantized.

    Attributes:
        aggregator: Has exactly the channels and columns that the network reads.
        candidate: The network, which predicts the correction to the base logits.
        gates: Weight the base logits, the correction and the teacher features.
        validation: Validation nodes, and their logits with links.
        interval_examples: Those, and again for each further gate set. They calibrate a
            regression's intervals.
    """

    aggregator: NeighborAggregator
    candidate: Candidate
    gates: DegreeGates
    validation: tuple[np.ndarray, np.ndarray]
    interval_examples: LinkedLogits


def estimate_required_bytes(training_data: TrainingData) -> int:
    """Return a rough upper bound on the memory of `fit_link_model`.

    It counts the aggregator's messages and sums, the examples, and the stored first layer.
    """
    class_count = len(training_data.class_indices)
    column_count = 4 * class_count + 2 * min(training_data.raw_features.shape[1], 32)
    row_count = sum(
        training_data.graph.node_count + len(space.target_indices)
        for space in training_data.relations.spaces
    )
    row_count += 2 * min(len(training_data.train_nodes), _MAX_TRAIN_EXAMPLE_COUNT)
    row_count += 2 * max(
        len(_select_validation_nodes(training_data)), _MIN_VALIDATION_EXAMPLE_COUNT
    )
    return 4 * (2 * column_count * row_count + 16 * class_count**2)


def check_memory(training_data: TrainingData) -> None:
    """Raise InputError if `fit_link_model` would need more memory than is available."""
    if training_data.relations.spaces:
        memory.require_memory(
            estimate_required_bytes(training_data),
            "Fitting the link model",
            "Use a machine with more memory, or train with ",
            Argument("links", False),
        )


def fit_link_model(
    training_data: TrainingData,
    base_inputs: BaseInputs,
    teacher_probabilities: np.ndarray,
    seed: int,
) -> FittedLinks | None:
    """Train the link network on training nodes, and fit its gates on validation nodes.

    Args:
        training_data: The graph and its labels.
        base_inputs: From a base model that did not train on the validation nodes.
        teacher_probabilities: Shape (graph_node_count, class_count).
        seed: Seeds the folds, the edge dropout and the network.

    Returns:
        None if no training or no validation node has a link.
    """
    channels = training_data.relations.build_channels(by_edge_type=True, by_direction=True)
    aggregator = NeighborAggregator(
        training_data, channels, seed, teacher_probabilities, _COMPONENT_COUNT
    )
    train_nodes = subsample_evenly(training_data.train_nodes, _MAX_TRAIN_EXAMPLE_COUNT)
    train_examples = aggregator.transform(
        train_nodes, train_nodes[::_EDGE_DROPOUT_INTERVAL]
    ).drop_isolated()
    val_nodes = _select_validation_nodes(training_data)
    val_examples = _pool_validation_links(aggregator, val_nodes)
    if not len(train_examples.nodes) or val_examples.has_edge_dropout.all():
        return None
    candidate = select_network(aggregator, train_examples, val_examples, base_inputs, seed)
    del train_examples
    aggregator.channels = channels[: candidate.input_spec.channel_count]
    gate_examples = _build_gate_examples(candidate, val_examples, len(val_nodes))
    del val_examples
    gates, examples = _fit_gates(candidate, gate_examples, val_nodes)
    del gate_examples
    if not candidate.input_spec.use_node_features:
        aggregator = NeighborAggregator(
            training_data, aggregator.channels, seed, teacher_probabilities, component_count=0
        )
    validation = (val_nodes, examples.logits[: len(val_nodes)])
    return FittedLinks(aggregator, candidate, gates, validation, examples)


def _fit_gates(
    candidate: Candidate, examples: GateExamples, val_nodes: np.ndarray
) -> tuple[DegreeGates, LinkedLogits]:
    """Return the gates, and `FittedLinks.interval_examples`. `examples` are of `val_nodes`."""
    aggregator = candidate.inputs.aggregator
    task = aggregator.training_data.task
    sample = subsample_evenly(val_nodes, _MAX_GATE_SET_NODE_COUNT)

    def build_examples(omitted_indices: Iterable[int]) -> GateExamples:
        omitted_channels = [aggregator.channels[index] for index in omitted_indices]
        pooled = _pool_validation_links(aggregator, sample, omitted_channels)
        return _build_gate_examples(candidate, pooled, len(sample))

    gates = fit_degree_gates(task, examples)
    examples = examples.select_rows(~examples.has_edge_dropout)
    gates, logits_by_set = add_gate_sets(task, gates, aggregator.channels, examples, build_examples)
    set_indices = gates.selector.select_sets(examples.has_channel_links)
    # A node without links has no example, and keeps its base logits.
    logits = candidate.inputs.base_inputs.logits.copy()
    band_keys = np.zeros(len(logits), np.int64)
    linked = gates.compute_linked_logits(examples, set_indices)
    logits[linked.nodes] = linked.logits
    band_keys[linked.nodes] = linked.band_keys
    chunks = [(val_nodes, logits[val_nodes], band_keys[val_nodes]), *logits_by_set]
    return gates, LinkedLogits(*map(np.concatenate, zip(*chunks, strict=True)))


def _pool_validation_links(
    aggregator: NeighborAggregator,
    nodes: np.ndarray,
    omitted_channels: Sequence[RelationChannel] = (),
) -> LinkExamples:
    """Return the examples of `nodes` that have a link, without and with edge dropout."""
    repeats = np.resize(nodes, max(len(nodes), _MIN_VALIDATION_EXAMPLE_COUNT))
    return aggregator.transform(
        nodes, repeats, with_teacher_features=True, omitted_channels=omitted_channels
    ).drop_isolated()


def _build_gate_examples(
    candidate: Candidate, examples: LinkExamples, node_count: int
) -> GateExamples:
    """Run the network on the result of `_pool_validation_links` for `node_count` nodes."""
    training_data = candidate.inputs.aggregator.training_data
    base_logits = candidate.inputs.base_inputs.logits[examples.nodes]
    terms = np.hstack(
        [base_logits, candidate.compute_corrections(examples), examples.teacher_features]
    )
    class_count = base_logits.shape[1]
    terms = terms.reshape(len(terms), terms.shape[1] // class_count, class_count)
    repeat_weight = min(node_count / _MIN_VALIDATION_EXAMPLE_COUNT, 1)  # 1 for each node in total
    return GateExamples(
        examples.nodes,
        examples.has_edge_dropout,
        examples.has_channel_links[:, : candidate.input_spec.channel_count],
        examples.link_counts,
        training_data.task.center_logits(terms),
        training_data.get_one_hot_labels(examples.nodes),
        np.where(examples.has_edge_dropout, repeat_weight, 1),
    )


def _select_validation_nodes(training_data: TrainingData) -> np.ndarray:
    """Return the held-out validation nodes and then the others, up to a limit on their logits."""
    class_count = len(training_data.class_indices)
    max_count = max(_MAX_VALIDATION_LOGIT_COUNT // class_count, _MIN_VALIDATION_EXAMPLE_COUNT)
    new_nodes = subsample_evenly(training_data.new_val_nodes, max_count - 1)
    return np.append(
        subsample_evenly(training_data.val_nodes, max_count - len(new_nodes)), new_nodes
    )
