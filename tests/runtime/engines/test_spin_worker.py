"""Short batches that are split between the calling thread and the spin worker."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import InputError, Predictor
from runtime.engines import threads
from runtime.engines.compiled import kernels
from runtime.engines.compiled.spin_worker import spin_worker
from tests.support import compute_reference_outputs, make_random_model, run_python

FEATURES = np.random.default_rng(0).normal(size=(301, 64)).astype(np.float32)
SHUTDOWN_PROGRAM = """
import threading
import numpy as np
from runtime import Predictor
from runtime.engines import threads

threads._get_pool_size = lambda: 2
predict = Predictor("model.safetensors", "cpu").predict
x = np.ones((50_000, 64), np.float32)

def predict_after_main_thread():
    threading.main_thread().join()
    print(len(predict(x)), len(predict(x[:1000])))

def predict_forever():
    while True:
        predict(x[:500])

threading.Thread(target=predict_forever, daemon=True).start()
predict(x)
threading.Thread(target=predict_after_main_thread).start()
"""


@pytest.fixture
def predictor(monkeypatch):
    monkeypatch.setattr(threads, "_get_pool_size", lambda: 2)
    return Predictor(make_random_model(64, 128, depth=2), "cpu", backend="numba")


@pytest.mark.parametrize("has_worker", [False, True])
@pytest.mark.parametrize("row_count", [1, 2, 5, 7, 41])
def test_shared_batch_matches_reference(monkeypatch, has_worker, row_count):
    """Few rows split the columns, and more the rows. Without a worker, the caller does both."""
    mailbox = np.zeros(kernels.MAILBOX_SHAPE, np.int64)
    monkeypatch.setattr(threads, "_get_pool_size", lambda: 2)
    monkeypatch.setattr(spin_worker, "acquire_mailbox", lambda max_idle_seconds: mailbox)
    monkeypatch.setattr(spin_worker, "release_mailbox", lambda mailbox: None)
    model = make_random_model(350, 390, depth=3, extended=True)
    predict = Predictor(model, "cpu", backend="numba").predict_proba
    batches = np.random.default_rng(0).normal(size=(30, row_count, 350))
    stop = threading.Event()

    def serve_until_stopped():
        while has_worker and not stop.is_set():
            kernels.serve_tasks(mailbox)

    worker = threading.Thread(target=serve_until_stopped)
    worker.start()
    try:
        actual = np.vstack(list(map(predict, batches)))
    finally:
        stop.set()
        worker.join()
    assert mailbox.any()
    _, expected = compute_reference_outputs(model, np.vstack(batches))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_mailbox_is_lent_to_one_caller_and_only_after_a_short_pause():
    mailbox = spin_worker.acquire_mailbox(math.inf)
    second_mailbox = spin_worker.acquire_mailbox(math.inf)
    spin_worker.release_mailbox(mailbox)
    assert mailbox is not None
    assert second_mailbox is None
    assert spin_worker.acquire_mailbox(-1) is None


def test_split_batches_match_single_rows_with_concurrent_callers(predictor):
    expected = np.vstack([predictor.predict_proba(row) for row in FEATURES])

    def check_batch(row_count):
        for _ in range(100):
            probabilities = predictor.predict_proba(FEATURES[:row_count])
            np.testing.assert_allclose(probabilities, expected[:row_count], atol=1e-6)

    check_batch(101)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check_batch, (101, 200, 301)))


@pytest.mark.parametrize(("invalid_rows", "expected_row"), [([290], 290), ([7, 290], 7)])
def test_split_batch_reports_first_invalid_row(predictor, invalid_rows, expected_row):
    x = FEATURES.copy()
    x[invalid_rows, 1] = np.nan
    for _ in range(20):
        with pytest.raises(InputError, match=f"row {expected_row}: feature 1 is NaN"):
            predictor.predict(x)


def test_predict_works_after_main_thread_ends():
    make_random_model(64, 128).save("model.safetensors")
    assert run_python("-c", SHUTDOWN_PROGRAM).split() == ["50000", "1000"]
