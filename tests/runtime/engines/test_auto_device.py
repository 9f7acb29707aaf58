"""`AutoDeviceEngine`'s choice of device, with fake engines that advance a fake clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from runtime import DeviceError
from runtime.engines import auto_device
from runtime.engines.network import fold_model
from tests.support import make_random_model

LARGE_BATCH = np.zeros((20_000, 12), np.float32)


@pytest.fixture
def fake_machine(monkeypatch):
    """`seconds` has each device's time for a call; None means out of memory."""
    fake_machine = SimpleNamespace(clock=0.0, seconds={}, calls=[])

    def create_engine(device):
        def run(x, output):
            if fake_machine.seconds[device] is None:
                raise DeviceError("out of memory")
            fake_machine.calls.append(device)
            fake_machine.clock += fake_machine.seconds[device]

        return SimpleNamespace(run=run, run_linked=None)

    monkeypatch.setattr(auto_device, "perf_counter", lambda: fake_machine.clock)
    monkeypatch.setattr(auto_device, "_is_cuda_started", lambda: True)
    monkeypatch.setattr(auto_device.devices, "resolve_device", lambda device: "cuda:0")
    network = fold_model(make_random_model())[1]
    engine = auto_device.AutoDeviceEngine(create_engine("cpu"), create_engine, network)

    def run_batches(batch_count, x=LARGE_BATCH):
        start_time = fake_machine.clock
        for _ in range(batch_count):
            engine.run(x, "labels")
        return fake_machine.clock - start_time

    fake_machine.run_batches = run_batches
    return fake_machine


@pytest.mark.parametrize("gpu_seconds", [0.2, 0.9, 4.0])
def test_total_time_is_within_10_percent_of_the_faster_device(fake_machine, gpu_seconds):
    fake_machine.seconds = {"cpu": 1.0, "cuda:0": gpu_seconds}
    assert fake_machine.run_batches(200) < 1.1 * 200 * min(gpu_seconds, 1.0)


def test_engine_switches_to_device_that_becomes_faster(fake_machine):
    fake_machine.seconds = {"cpu": 1.0, "cuda:0": 2.0}
    fake_machine.run_batches(10)
    fake_machine.seconds["cuda:0"] = 0.5
    fake_machine.run_batches(120)
    assert fake_machine.calls[-10:].count("cuda:0") >= 9


def test_small_batches_stay_on_the_cpu(fake_machine):
    fake_machine.seconds = {"cpu": 1.0, "cuda:0": 0.1}
    fake_machine.run_batches(10, LARGE_BATCH[:100])
    assert set(fake_machine.calls) == {"cpu"}


def test_cuda_starts_only_after_the_cpu_spent_the_startup_time(fake_machine, monkeypatch):
    monkeypatch.setattr(auto_device, "_is_cuda_started", lambda: False)
    fake_machine.seconds = {"cpu": 1.0, "cuda:0": 0.1}
    fake_machine.run_batches(10)
    assert fake_machine.calls == ["cpu"] * 5 + ["cuda:0"] * 5


def test_engine_falls_back_to_cpu_if_gpu_is_out_of_memory(fake_machine):
    fake_machine.seconds = {"cpu": 1.0, "cuda:0": None}
    fake_machine.run_batches(4)
    assert fake_machine.calls == ["cpu"] * 4
