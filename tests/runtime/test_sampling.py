import numpy as np
import pytest

from runtime.sparse import MixedRows, SparseRows
from runtime.tools.sampling import sample_rows


@pytest.mark.parametrize("period", [2, 5, 10])
def test_sample_rows_is_ordered_and_covers_each_phase_of_a_period(period):
    sample = sample_rows(np.arange(10_000), 1000)
    assert (np.diff(sample) > 0).all()
    assert np.bincount(sample % period) == pytest.approx([1000 / period] * period, rel=0.05)


def test_sample_rows_selects_the_same_rows_in_every_layout():
    x = np.random.default_rng(0).integers(3, size=(50, 6))
    mixed = MixedRows(x[:, :2], SparseRows.from_dense(x * (np.arange(6) >= 2)))
    for rows in (SparseRows.from_dense(x), mixed):
        np.testing.assert_array_equal(sample_rows(rows, 7).toarray(), sample_rows(x, 7))
