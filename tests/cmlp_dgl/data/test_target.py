"""The two `TargetSpec` classes agree on labels that both can represent."""

import numpy as np
import pytest

from cmlp_dgl.data.target import SINGLE_LABEL, MultilabelTarget

LABELS = np.array([2, 0, 2, 3])
MATRIX = LABELS[:, None] == np.arange(4)


@pytest.mark.parametrize("target", [SINGLE_LABEL, MultilabelTarget(MATRIX)])
def test_target_counts_and_renumbers_classes(target):
    assert target.count_classes(target.get_values(LABELS)).tolist() == [1, 0, 2, 1]
    assert target.find_classes(LABELS, np.arange(3)).tolist() == [0, 2]
    values = target.map_classes(LABELS, np.array([1, -1, 0, -2]), 2)
    assert target.to_indicators(values, 2).tolist() == [[1, 0], [0, 1], [1, 0], [0, 0]]


def test_select_rows_clears_the_labels_outside_labeled_mask():
    target = MultilabelTarget(MATRIX).select_rows(np.array([1, 3]), np.array([True, False]))
    assert target.label_matrix.tolist() == [[1, 0, 0, 0], [0, 0, 0, 0]]
