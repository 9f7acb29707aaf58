"""The keys of rows do not depend on their batch, or on how their cells are written."""

from types import SimpleNamespace

import numpy as np

from runtime.sparse import MixedRows, SparseRows
from runtime.state.row_keys import compute_content_keys, compute_row_digests


def test_digest_of_a_single_row_equals_its_digest_in_a_batch():
    features = np.random.default_rng(0).normal(size=(4, 9))
    features[0, :3] = [0.5 / 1024, -1.5 / 1024, -0.0]  # ties, which round to even
    sparse_rows = SparseRows.from_dense((features * (np.arange(9) > 5)).astype("f"))
    options = {"rounded": True, "ignored_features": (slice(3, 5),)}
    expected = compute_row_digests(features, **options)
    for rows in (features, MixedRows(features[:, :6].astype("f"), sparse_rows)):
        digests = [compute_row_digests(rows[i : i + 1], **options) for i in range(4)]
        np.testing.assert_array_equal(np.concatenate(digests), expected)


def test_content_key_is_equal_exactly_for_equivalent_link_cells():
    cards = ["07", 7, "7.0", ["7"], "NA", None, "d1"]
    devices = ["d1", "d1", " d1", '["d1"]', "d1", "d1", None]
    model = SimpleNamespace(preprocessor=None)
    keys = compute_content_keys(model, np.zeros((len(cards), 1)), [cards, devices]).tolist()
    assert list(map(keys.index, keys)) == [0, 0, 0, 0, 4, 4, 6]
