"""Forking while another thread predicts with NumPy."""

import os

from tests.support import make_random_model, run_python

PROGRAM = """
import faulthandler, os, threading
import numpy as np
from runtime import Predictor

faulthandler.dump_traceback_later(120, exit=True)
predictor = Predictor("model.safetensors", "cpu", backend="numpy")
x = np.random.default_rng(0).random((500, 256), np.float32)
expected = predictor.predict(x).tolist()
stop = threading.Event()

def predict_until_stopped():
    while not stop.is_set():
        predictor.predict(x)

thread = threading.Thread(target=predict_until_stopped)
thread.start()
for _ in range(10):
    stop.wait(0.01)
    if not (process_id := os.fork()):
        os._exit(predictor.predict(x).tolist() != expected)
    print(os.waitpid(process_id, 0)[1])
stop.set()
"""


def test_fork_succeeds_while_another_thread_is_in_blas():
    make_random_model(256, 256).save("model.safetensors")
    thread_counts = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    assert run_python("-c", PROGRAM, env=os.environ | thread_counts).split() == ["0"] * 10
