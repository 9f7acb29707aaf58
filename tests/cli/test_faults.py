"""Interrupted, concurrent and distributed runs."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from cmlp_dgl import Run
from cmlp_dgl.runs.locking import lock_run_directory
from cmlp_dgl.runs.request import RunRequest
from runtime import atomic
from tests.support import (
    FAST_FLAGS,
    has_same_weights,
    make_small_graph,
    run_cli,
    run_cli_json,
    run_python,
    save_arrays,
)

LONG_TRAIN_COMMAND = (
    "train",
    "--dataset",
    "g.npz",
    "--epochs",
    "250",
    "--width",
    "32",
    "--teachers",
    "near",
)
LONG_TRAIN_COMMAND += ("--patience", "99", "--device", "cpu", "--holdout", "0", "--no-links")
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
TORCHRUN += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


@pytest.fixture(autouse=True)
def _save_graph(_isolate_test, monkeypatch):
    save_arrays("g.npz", make_small_graph())
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def start_until_checkpoint(*command):
    process = subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL)
    while not list(Path("runs").glob("*/checkpoint.safetensors")):
        assert process.poll() is None
        time.sleep(0.005)
    return process


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_run_resumes_to_identical_weights(stop_signal):
    process = start_until_checkpoint("-m", "cli", *LONG_TRAIN_COMMAND)
    process.send_signal(stop_signal)
    assert process.wait(60) != 0
    assert (
        "hops was unset and is now 3"
        in run_cli(*LONG_TRAIN_COMMAND, "--resume", "--hops", 3, expect_failure=True).stderr
    )
    assert "Resuming" in run_cli(*LONG_TRAIN_COMMAND, "--resume").stderr
    (resumed,) = Path("runs").iterdir()
    assert has_same_weights(resumed, run_cli_json(*LONG_TRAIN_COMMAND)["run"])


def test_run_resumes_after_disk_full_at_any_write(monkeypatch):
    command = ("train", "--dataset", "g.npz", *FAST_FLAGS, "--device", "cpu", "--no-links")
    expected = run_cli_json(*command)["run"]
    replace_file = atomic.replace_file
    names = (
        "run.json race selection checkpoint predictions weights sample split config history metrics"
    )
    for name in names.split():

        @contextlib.contextmanager
        def fail_with_disk_full(path, name=name):
            with replace_file(path) as scratch:
                yield scratch
                if Path(path).name.startswith(name):
                    raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(atomic, "replace_file", fail_with_disk_full)
            assert "--resume" in run_cli(*command, "--out", name, expect_failure=True).stderr
        assert has_same_weights(run_cli_json(*command, "--out", name, "--resume")["run"], expected)


def test_resume_rejects_changed_data():
    command = ("train", "--dataset", "g.npz", *FAST_FLAGS, "--out", "run", "--resume")
    assert run_cli_json(*command) == run_cli_json(*command)
    save_arrays("g.npz", make_small_graph() | {"x": make_small_graph(seed=1)["x"]})
    assert "the data's features changed" in run_cli(*command, expect_failure=True).stderr


def test_concurrent_runs_get_separate_directories():
    request = RunRequest(dataset_name="demo")
    with (
        lock_run_directory(None, request, False) as first,
        lock_run_directory(None, request, False) as second,
    ):
        assert first != second
        result = run_cli(
            "train", "--dataset", "g.npz", "--out", first.path, "--resume", expect_failure=True
        )
        assert "another run is using" in result.stderr
    assert (
        "is not empty"
        in run_cli("train", "--dataset", "g.npz", "--out", ".", expect_failure=True).stderr
    )


WORKER = """
import os, sys
from cli.main import cli
from cmlp_dgl.recipes import pipeline

fit = pipeline._train_student

def fit_and_record(student, *rest):
    state = fit(student, *rest)
    weights = b"".join(w.numpy().tobytes() for w in student.model.state_dict().values())
    open(f"rank{os.environ['RANK']}", "wb").write(weights)
    return state

pipeline._train_student = fit_and_record
cli(sys.argv[1:])
"""


def test_two_workers_agree_and_resume_after_one_is_killed():
    Path("worker.py").write_text(WORKER)
    job = start_until_checkpoint(*TORCHRUN, "worker.py", *LONG_TRAIN_COMMAND)
    os.kill(psutil.Process(job.pid).children()[-1].pid, signal.SIGKILL)
    assert job.wait(120) != 0
    resumed = json.loads(
        run_python(*TORCHRUN, "worker.py", *LONG_TRAIN_COMMAND, "--resume", "--json")
    )
    assert len(list(Path("runs").iterdir())) == 1
    assert Path("rank0").read_bytes() == Path("rank1").read_bytes()
    assert Run(resumed["run"]).request["hardware"]["workers"] == 2

    assert has_same_weights(
        resumed["run"],
        json.loads(run_python(*TORCHRUN, "-m", "cli", *LONG_TRAIN_COMMAND, "--json"))["run"],
    )
    assert resumed["test_accuracy"] == pytest.approx(
        run_cli_json(*LONG_TRAIN_COMMAND)["test_accuracy"], abs=0.05
    )


def test_two_workers_train_inductive_model():
    command = ("train", "--dataset", "g.npz", *FAST_FLAGS, "--device", "cpu")
    Path("worker.py").write_text(WORKER)
    result = json.loads(run_python(*TORCHRUN, "worker.py", *command, "--json"))
    assert Path("rank0").read_bytes() == Path("rank1").read_bytes()
    assert result["test_accuracy"] == pytest.approx(
        run_cli_json(*command)["test_accuracy"], abs=0.05
    )
