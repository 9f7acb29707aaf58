"""Fit separate gates for rows that lack an id space or edge type that most rows have.

The link network and the default gates expect such a channel, and are overconfident without it. So
each combination of absent channels gets a gate set, fitted on validation nodes without those links.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from cmlp_dgl.training import stacking
from cmlp_dgl.training.relations import RelationChannel
from cmlp_dgl.training.task import Task
from runtime.modelfile.gate_sets import GateSelector
from runtime.modelfile.links import IN_SUFFIX, OUT_SUFFIX

from .gates import DegreeGates, GateExamples, LinkedLogits, refit_bucket_weights

_MIN_LINKED_FRACTION = 0.9  # of the validation nodes, for a channel to get a bit
_MAX_BIT_COUNT = 4  # each doubles the number of fits
_MIN_ROW_COUNT = 10  # for a fit or a significance test
# A pattern keeps the default gates if they are better by this many standard errors on the
# validation nodes that have it. The absence is then informative, and the network has learned it.
_DEFAULT_GATES_Z_THRESHOLD = 1

# Returns the validation examples without the links of the channels with these indices.
type ExampleBuilder = Callable[[Iterable[int]], GateExamples]


def add_gate_sets(
    task: Task,
    gates: DegreeGates,
    channels: list[RelationChannel],
    val_examples: GateExamples,
    build_examples: ExampleBuilder,
) -> tuple[DegreeGates, list[LinkedLogits]]:
    """Return `gates` with further gate sets, and the validation logits under each of those.

    Args:
        task: Defines the loss.
        gates: The default gates, which do not change.
        channels: The channels that the link network reads.
        val_examples: The examples that have all their links.
        build_examples: Supplies the examples of each gate set.
    """
    bits = _assign_bits(task, gates, channels, val_examples, build_examples)
    selector = GateSelector(bits.tolist(), [0] * (bits.sum() + 1))
    gate_sets = [gates.bucket_weights[0]]
    logits_by_set = []
    for pattern in range(bits.sum()):
        examples = build_examples(np.flatnonzero(bits & ~pattern))
        examples, observed = (
            rows.select_rows(selector.compute_patterns(rows.has_channel_links) == pattern)
            for rows in (examples, val_examples)
        )
        if np.count_nonzero(~examples.has_edge_dropout) < _MIN_ROW_COUNT:
            continue
        refitted = refit_bucket_weights(task, gates, examples)
        if len(observed.nodes) >= _MIN_ROW_COUNT and stacking.is_significant_improvement(
            refitted.compute_losses(task, observed) - gates.compute_losses(task, observed),
            _DEFAULT_GATES_Z_THRESHOLD,
        ):
            continue
        selector.set_by_pattern[pattern] = len(gate_sets)
        examples = examples.select_rows(~examples.has_edge_dropout)
        logits_by_set.append(refitted.compute_linked_logits(examples, len(gate_sets)))
        gate_sets.append(refitted.bucket_weights[0])
    selector = _add_untyped_patterns(selector, channels)
    return replace(gates, bucket_weights=np.stack(gate_sets), selector=selector), logits_by_set


def _assign_bits(
    task: Task,
    gates: DegreeGates,
    channels: list[RelationChannel],
    val_examples: GateExamples,
    build_examples: ExampleBuilder,
) -> np.ndarray:
    """Return a distinct bit for each frequent space and edge type, and 0 for the other channels.

    If there are too many, those whose omission gives the highest loss get one.
    """
    is_frequent = val_examples.has_channel_links.mean(0) >= _MIN_LINKED_FRACTION
    is_frequent[0] &= any(channel.space_index for channel in channels)  # else no link remains
    indices = [
        index
        for index, channel in enumerate(channels)
        if is_frequent[index] and not channel.name.endswith((IN_SUFFIX, OUT_SUFFIX))
    ]
    if len(indices) > _MAX_BIT_COUNT:
        losses = [gates.compute_losses(task, build_examples([index])) for index in indices]
        order = np.argsort([-loss.sum() / max(len(loss), 1) for loss in losses])
        indices = np.take(indices, order[:_MAX_BIT_COUNT]).tolist()
    bits = np.zeros(len(channels), np.int64)
    bits[indices] = 2 ** np.arange(len(indices))
    return bits


def _add_untyped_patterns(selector: GateSelector, channels: list[RelationChannel]) -> GateSelector:
    """Return a selector for which links to nodes without any edge type lack no edge type.

    A further bit, shared by all typed channels, distinguishes them from links of another type.
    """
    bits = np.array(selector.channel_bits)
    is_typed = np.array([index != channel.space_index for index, channel in enumerate(channels)])
    if not (type_bits := bits[is_typed].sum()):
        return selector
    sets = selector.set_by_pattern
    node_bit = bits[0]
    untyped_sets = [
        sets[pattern if node_bit & ~pattern else pattern | type_bits]
        for pattern in range(len(sets))
    ]
    return GateSelector((bits + is_typed * len(sets)).tolist(), untyped_sets + sets)
