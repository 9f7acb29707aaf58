import numpy as np

from cmlp_dgl import Config
from cmlp_dgl.data.target import EncodedLabels, MultilabelTarget
from cmlp_dgl.metrics.label_encoding import LabelEncoder


def test_encode_node_labels_merges_case_variants_of_one_class():
    label_matrix = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1]], bool)
    labels = EncodedLabels(np.arange(3), ["Drama", "drama", "War"], MultilabelTarget(label_matrix))
    actual = LabelEncoder(["Drama", "War"], Config()).encode_node_labels(labels)
    assert actual.tolist() == [[True, False], [True, False], [False, True]]
