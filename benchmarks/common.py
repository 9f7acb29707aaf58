"""Shared benchmark helpers: timing, peak memory, training runs and Markdown tables."""

import json
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RESULTS_DIRECTORY = Path(__file__).parent / "results"
PLANETOID_DATASETS = ("cora", "citeseer", "pubmed")
TEN_SPLIT_DATASETS = ("chameleon", "chameleon-filtered", "squirrel-filtered", "actor", "tolokers")
NAMED_DATASETS = (
    *PLANETOID_DATASETS,
    "amazon-photo",
    "amazon-computers",
    "coauthor-cs",
    "coauthor-physics",
    *TEN_SPLIT_DATASETS,
)
PAPER_DATASETS = (*PLANETOID_DATASETS, "chameleon")
_INTERLEAVED_ROUND_COUNT = 8  # a shared host is often slow for several rounds
_REPEAT_COUNT = 7  # timing loops that share one time budget
_THREAD_IDLE_SECONDS = 0.15  # lets other libraries' worker threads stop spinning
# A child process's peak RSS starts at its parent's, so a small launcher starts the measured one.
_LAUNCHER_CODE = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(exit_code)"""


class ProcessResult(NamedTuple):
    """A process's wall time, CPU time, peak RSS and standard output. Results sort by wall time."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    stdout: str


def get_seed_count(dataset_name: str) -> int:
    """Return 5, or 10 for a dataset with ten splits, because the seed selects the split."""
    return 10 if dataset_name in TEN_SPLIT_DATASETS else 5


def run_python(*arguments: Any) -> ProcessResult:
    """Run Python in a new process and measure it. Linux only. Exit if the process fails."""
    command = [sys.executable, "-S", "-c", _LAUNCHER_CODE, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    *output_lines, measurements = result.stdout.splitlines()
    seconds, cpu_seconds, peak_kilobytes = map(float, measurements.split())
    return ProcessResult(seconds, cpu_seconds, peak_kilobytes / 1024, "\n".join(output_lines))


def run_train_command(*flags: Any) -> tuple[ProcessResult, dict[str, Any]]:
    """Run `cmlp train`, and return its measurements and its metrics, including "history"."""
    with tempfile.TemporaryDirectory() as directory:
        process = run_python("-m", "cli", "train", *flags, "--out", directory)
        metrics = json.loads(Path(directory, "metrics.json").read_text())
        history = json.loads(Path(directory, "history.json").read_text())
    return process, metrics | {"history": history}


def train_with_seeds(data: Any, seeds: Iterable[int], **settings: Any) -> list[dict[str, Any]]:
    """Call `cmlp_dgl.fit` once per seed, and return each run's metrics, including "history".

    The metrics are computed by `Predictor`, on the model that an export copies.
    """
    import cmlp_dgl

    with tempfile.TemporaryDirectory() as directory:
        runs = (
            cmlp_dgl.fit(data, seed=seed, out=Path(directory, str(seed)), **settings)
            for seed in seeds
        )
        return [run.metrics | {"history": run.history} for run in runs]


def measure_seconds(function: Callable[[], Any], budget_seconds: float = 0.3) -> float:
    """Return the seconds per call of `function`, as the minimum over several timing loops."""
    time.sleep(_THREAD_IDLE_SECONDS)
    function()
    estimated_seconds = timeit.timeit(function, number=1)
    call_count = max(int(budget_seconds / _REPEAT_COUNT / estimated_seconds), 1)
    repeat_count = _REPEAT_COUNT if estimated_seconds < budget_seconds else 2
    return min(timeit.repeat(function, number=call_count, repeat=repeat_count)) / call_count


def measure_interleaved(*functions: Callable[[], Any], budget_seconds: float = 0.1) -> list[float]:
    """Return each function's seconds per call. Interleaving cancels changes in machine load."""
    rounds = [
        [measure_seconds(function, budget_seconds) for function in functions]
        for _ in range(_INTERLEAVED_ROUND_COUNT)
    ]
    return list(map(min, zip(*rounds, strict=True)))


def format_duration(seconds: float) -> str:
    """Return `seconds` in µs, ms or s, to three significant digits."""
    unit, factor = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * factor:.3g} {unit}"


def format_mean_percent(fractions: Sequence[float | None]) -> str:
    """Return "mean ± standard deviation" in percent, or "-" if the metric is None."""
    if fractions[0] is None:
        return "-"
    return f"{100 * np.mean(fractions):.2f} ± {100 * np.std(fractions):.2f}"


def print_header(*column_names: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells: Any) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
