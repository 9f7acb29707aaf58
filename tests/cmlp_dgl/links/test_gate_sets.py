"""`add_gate_sets`, on examples whose correction is informative only with one channel."""

import numpy as np
import pytest

from cmlp_dgl.links.gate_sets import add_gate_sets
from cmlp_dgl.links.gates import GateExamples, fit_degree_gates
from cmlp_dgl.training.relations import RelationChannel
from cmlp_dgl.training.task import SingleLabelTask

ROW_COUNT = 600
TASK = SingleLabelTask()


def fit_gates(space_by_channel, informative_index, absent_row_count=0):
    """Return the default gates, those with gate sets, and the function that builds examples.

    The first `absent_row_count` rows lack the informative channel, and keep their correction.
    """
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(0, 2, (2, ROW_COUNT))
    labels = (rng.logistic(size=ROW_COUNT) < 2 * signal).astype(int)
    channels = [RelationChannel(name, index, None) for name, index in space_by_channel.items()]

    def build_examples(omitted_indices):
        has_links = np.ones((ROW_COUNT, len(channels)), bool)
        has_links[:absent_row_count, informative_index] = False
        terms = np.zeros((ROW_COUNT, 3, 2), np.float32)
        is_omitted = has_links[:, informative_index] & (informative_index in omitted_indices)
        terms[:, 1] = np.outer(np.where(is_omitted, noise, signal), [-1, 1])
        has_links[:, list(omitted_indices)] = False
        examples = GateExamples(
            np.arange(ROW_COUNT),
            np.zeros(ROW_COUNT, bool),
            has_links,
            has_links.sum(1),
            terms,
            np.eye(2, dtype=np.float32)[labels],
            np.ones(ROW_COUNT),
        )
        return examples.select_rows(has_links.any(1))

    examples = build_examples([])
    default_gates = fit_degree_gates(TASK, examples)
    gates, _ = add_gate_sets(TASK, default_gates, channels, examples, build_examples)
    return default_gates, gates, build_examples


@pytest.mark.parametrize("space_count", [2, 6])
def test_gate_sets_change_only_rows_that_lack_a_channel(space_count):
    informative_index = space_count - 1
    spaces = {f"column{index}": index for index in range(space_count)}
    default_gates, gates, build_examples = fit_gates(spaces, informative_index)
    complete = build_examples([])
    assert (gates.compute_logits(complete) == default_gates.compute_logits(complete)).all()
    incomplete = build_examples([informative_index])
    assert default_gates.compute_losses(TASK, incomplete).mean() > 1
    assert gates.compute_losses(TASK, incomplete).mean() < np.log(2) + 0.01


def test_informative_absence_keeps_the_default_gates():
    _, gates, _ = fit_gates({"shop": 0, "device": 1}, 1, absent_row_count=30)
    assert gates.selector.select_row_set((0,)) == 0


def test_links_without_any_edge_type_keep_the_default_gates():
    _, gates, _ = fit_gates({"node": 0, "cites": 0, "likes:out": 0}, 1)
    assert gates.selector.select_row_set((0, 2)) > 0
    assert gates.selector.select_row_set((0,)) == gates.selector.select_row_set((0, 1)) == 0
