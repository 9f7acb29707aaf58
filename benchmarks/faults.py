"""Robustness checks that are too slow for the test suite: random kills, a soak test, fuzzers."""

import csv
import io
import json
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

from runtime import InputError, ModelFileError, Predictor
from runtime.modelfile import container
from runtime.modelfile.migrations import MODEL_FORMAT
from runtime.modelfile.model import ModelFile

from .common import run_python

_FIXTURE_DIRECTORY = Path(__file__).parent.parent / "tests/fixtures/format-1"
_MODEL_PATH = _FIXTURE_DIRECTORY / "model.safetensors"
_RECORDS = json.loads((_FIXTURE_DIRECTORY / "expected.json").read_text())["records"]
_EDGE_CASE_VALUES = [
    *(None, True, 0, -1, 10**400, 1e308, float("nan"), float("inf"), "", "\ud800", b"x", 1j),
    *([], {}, [[1]], {"a": 1}, datetime.min, datetime.max, Decimal("sNaN"), np.zeros((2, 2))),
]
# Random strings are concatenations of these.
_STRING_TOKENS = [
    *"0123456789,.-/:;|[](){}'\"%$eE +TZ\x00\n٣²政ǅ",
    "Mar",
    "pm",
    "1e999",
    "nan",
    "2024",
    "[" * 2000,
]
_LOAD_TIMEOUT_SECONDS = 5
_MAX_EXTRA_ADDRESS_SPACE_BYTES = 2**31


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("kills")
@click.option("--kills", "kill_count", default=20)
def check_resume_after_kills(kill_count: int) -> None:
    """Kill a run at a random time, resume it, and compare it with an uninterrupted run."""
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        command = ("-m", "cli", "train", "--dataset", "demo", "--teachers", "near,far", "--out")
        run_seconds = run_python(*command, "reference").seconds
        expected_bytes = Path("reference/weights.safetensors").read_bytes()
        kill_count_by_stage = Counter()
        for run_name in map(str, range(kill_count)):
            process = subprocess.Popen(
                [sys.executable, *command, run_name],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            time.sleep(random.uniform(0.3, 0.9) * run_seconds)  # imports take the first 30%
            process.send_signal(
                random.choice([signal.SIGKILL] * 2 + [signal.SIGTERM, signal.SIGINT])
            )
            process.wait()
            stage_files = ("metrics.json", "checkpoint.safetensors", "run.json")
            stage = next((name for name in stage_files if Path(run_name, name).exists()), "none")
            kill_count_by_stage[stage] += 1
            run_python(*command, run_name, "--resume")
            assert Path(run_name, "weights.safetensors").read_bytes() == expected_bytes, run_name
    print(
        f"{kill_count} kills, all resumed to identical weights. "
        f"Latest file at the time of the kill: {dict(kill_count_by_stage)}"
    )


@main.command("soak")
def run_soak_test() -> None:
    """Make 1M predictions from 8 threads, and then some from a forked child."""
    predictor = Predictor(_MODEL_PATH, "cpu")
    process = psutil.Process()
    expected = [predictor.predict_proba(record) for record in _RECORDS]

    def predict_repeatedly(iteration_count: int) -> None:
        for i in range(iteration_count):
            record = _RECORDS[i % len(_RECORDS)]
            unique_record = record | {"page_name": f"{record['page_name']} _{random.random()}_"}
            assert np.array_equal(predictor.predict_proba(record), expected[i % len(_RECORDS)])
            predictor.predict(unique_record)

    for round_number in range(1, 11):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(predict_repeatedly, [6250] * 8))
        print(f"{100_000 * round_number:,} calls: {process.memory_info().rss / 2**20:.1f} MB")
    if (child_pid := os.fork()) == 0:
        predict_repeatedly(1000)
        os._exit(0)
    assert os.waitpid(child_pid, 0)[1] == 0


def _generate_random_value() -> Any:
    if random.random() < 0.3:
        return random.choice(_EDGE_CASE_VALUES)
    if random.random() < 0.2:
        return [_generate_random_value() for _ in range(random.randrange(5))]
    return "".join(random.choices(_STRING_TOKENS, k=random.randrange(12)))


def _mutate_value(value: Any) -> Any:
    """Return a copy of `value` with one nested element edited, or a random replacement."""
    if isinstance(value, dict | list) and value and random.random() < 0.85:
        value = value.copy()
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _mutate_value(value[key])
        return value
    if isinstance(value, str) and random.random() < 0.6:
        index = random.randrange(len(value) + 1)
        return value[:index] + random.choice(_STRING_TOKENS) + value[index + random.randrange(3) :]
    return _generate_random_value()


def _run_fuzzer(
    seconds: float, run_case: Callable[[], None], expected_error: type[Exception]
) -> None:
    """Call `run_case` for `seconds`, and print how often each outcome occurred."""
    warnings.simplefilter("error")
    outcomes = Counter()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            run_case()
            outcomes["accepted"] += 1
        except expected_error:
            outcomes["rejected"] += 1
        except Exception as error:
            outcomes[f"FAULT {type(error).__name__}: {ascii(str(error))[:70]}"] += 1
    print(*(f"{count:,} {outcome}" for outcome, count in outcomes.most_common(20)), sep="\n")


@main.command("fuzz-records")
@click.option("--seconds", default=600.0)
def fuzz_records(seconds: float) -> None:
    """A mutated record must get finite probabilities or raise InputError."""
    predictor = Predictor(_MODEL_PATH, "cpu")

    def run_case() -> None:
        batch = [_mutate_value(record) for record in random.sample(_RECORDS, random.randint(1, 2))]
        assert np.isfinite(predictor.predict_proba(batch)).all()

    _run_fuzzer(seconds, run_case, InputError)


@main.command("fuzz-model")
@click.option("--seconds", default=600.0)
@click.option(
    "--model", "model_path", default=_MODEL_PATH, type=click.Path(exists=True, path_type=Path)
)
def fuzz_model(seconds: float, model_path: Path) -> None:
    """Altered bytes must not load. Altered content with a valid checksum must work or raise."""
    original_bytes = model_path.read_bytes()
    tensors, description = container.read_file(model_path, MODEL_FORMAT)
    del description["sha256"]

    def load_mutated_bytes() -> None:
        start = random.randrange(len(original_bytes))
        mutated_bytes = (
            original_bytes[:start]
            + random.randbytes(random.randrange(9))
            + original_bytes[start + random.randrange(9) :]
        )
        mutated_path.write_bytes(mutated_bytes)
        ModelFile.load(mutated_path)
        assert mutated_bytes == original_bytes

    def load_mutated_content() -> None:
        name = random.choice(list(tensors))
        tensor = tensors[name]
        with np.errstate(invalid="ignore"):
            variants = [tensor[:-1], tensor.T, tensor.astype("i"), tensor * 1e30, tensor.sum()]
        mutated_tensors = tensors | {name: random.choice([*[tensor] * 3, *variants, tensor[:0]])}
        try:
            container.write_file(
                mutated_path, MODEL_FORMAT, mutated_tensors, _mutate_value(description)
            )
        except (ValueError, TypeError):
            return  # the description is not serializable as JSON
        predictor = Predictor(mutated_path, "cpu")
        try:
            assert np.isfinite(predictor.predict_proba(_RECORDS[:2])).all()
        except InputError:
            return

    def run_case() -> None:
        if random.random() < 0.4:
            load_mutated_bytes()
        else:
            load_mutated_content()

    with tempfile.TemporaryDirectory() as directory:
        mutated_path = Path(directory, "model.safetensors")
        _run_fuzzer(seconds, run_case, ModelFileError)


def _write_mutated_csv(file_name: str, rows: list[list[Any]]) -> None:
    """Write `rows` with a random delimiter, after mutating some columns and then the raw text."""
    for _ in range(random.randrange(3)):
        column_index = random.randrange(len(rows[0]))
        mutation_rate = random.random()
        repeated_value = _generate_random_value()
        if isinstance(repeated_value, str):
            repeated_value *= random.choice([1, 1, 50, 3000])
        for row in rows[1:]:
            if random.random() < mutation_rate:
                mutated_value = _mutate_value(row[column_index])
                row[column_index] = random.choice([repeated_value, mutated_value])
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=random.choice(",,;\t| ")).writerows(rows)
    text = buffer.getvalue()
    while random.random() < 0.3:
        text = str(_mutate_value(text))
    Path(file_name).write_bytes(text.encode(errors="replace"))


@main.command("fuzz-tables")
@click.option("--seconds", default=600.0)
def fuzz_tables(seconds: float) -> None:
    """Corrupt node and edge files must load or raise InputError, within 5 s and 2 GB extra."""
    from cmlp_dgl import Config, Tables
    from cmlp_dgl.data.sources import load_dataset

    def raise_timeout(*_: Any) -> None:
        raise RuntimeError(f"loading took more than {_LOAD_TIMEOUT_SECONDS} s")

    def run_case() -> None:
        node_rows = [[*_RECORDS[0], "key"]]
        node_rows += [[*_RECORDS[i % len(_RECORDS)].values(), i] for i in range(24)]
        edge_rows = [["source", "target"], *([i, i // 2] for i in range(24))]
        edge_rows = edge_rows[random.randrange(2) :]  # with or without the header
        _write_mutated_csv("nodes.csv", node_rows)
        _write_mutated_csv("edges.csv", edge_rows)
        signal.alarm(_LOAD_TIMEOUT_SECONDS)
        try:
            load_dataset(Tables("nodes.csv", "edges.csv", "page_type", id="key"), Config())
        finally:
            signal.alarm(0)

    logging.disable()
    signal.signal(signal.SIGALRM, raise_timeout)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        _run_fuzzer(2, run_case, InputError)  # loads libraries and starts threads before the limit
        max_bytes = psutil.Process().memory_info().vms + _MAX_EXTRA_ADDRESS_SPACE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
        _run_fuzzer(seconds, run_case, InputError)


if __name__ == "__main__":
    main()
