"""The GPU benchmarks. STAGES: train, device, host, start. The others need the models of train."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import scipy.sparse as sp
import torch

from cmlp_dgl import Run
from runtime import Predictor
from runtime.modelfile.model import ModelFile

from .common import (
    RESULTS_DIRECTORY,
    format_duration,
    format_mean_percent,
    measure_seconds,
    print_header,
    print_row,
    run_python,
)
from .peers import TorchNetwork, create_torch_predictor

_TRAINING_FLAGS = (
    ("ogbn-arxiv", "--hops", "3"),
    ("ogbn-arxiv", "--hops", "3", "--holdout", "0.2"),
    ("cora", "--hops", "3"),
    ("cora", "--holdout", "0.2"),
)
_DEVICE_ROW_COUNTS = (1, 256, 4096, 32_768, 1_000_000)
_HOST_ROW_COUNTS = (1, 256, 32_768, 1_000_000)
_SPARSE_ROW_COUNT = 100_000
_SPARSE_DENSITY = 0.013  # as in Cora
_CHECKED_ROW_COUNT = 20_000  # rows compared with the NumPy backend
_TIMING_SECONDS = 0.05  # time budget of one measurement
_AUTO_WARMUP_CALLS = 6  # device="auto" times each device three times
_FIRST_CALLS_CODE = """
import sys, time, numpy, torch
from runtime import Predictor
model = Predictor(sys.argv[1], "cuda")
for row_count in (1, 100_000):
    x = numpy.zeros((row_count, model.num_features), "f")
    start_time = time.perf_counter()
    model.predict_proba(x)
    print(time.perf_counter() - start_time)"""


def _get_model_path(index: int) -> Path:
    return RESULTS_DIRECTORY / f"gpu-{index}.safetensors"


def _load_models() -> Iterator[tuple[str, ModelFile]]:
    """Yield the row title and the model of each run of the stage "train"."""
    for index in range(len(_TRAINING_FLAGS)):
        model = ModelFile.load(_get_model_path(index))
        title = "→".join(map(str, model.widths))
        yield f"{title}, {model.bin_count} bins" if model.bin_count else title, model


def _sample_rows(model: ModelFile, row_count: int) -> torch.Tensor:
    """Return dense rows on the device, which are standard normal after the model's scaling."""
    shift = torch.tensor(model.tensors["input.shift"]).cuda()
    scale = torch.tensor(model.tensors["input.scale"]).cuda()
    standard_deviation = torch.where(scale > 0, 1 / scale, 0).float()
    return (
        torch.randn(row_count, len(scale), device="cuda")
        .mul_(standard_deviation)
        .add_(shift.float())
    )


def _time_call(function: Callable[[Any], Any], x: Any) -> float:
    """Return the seconds until the result of `function(x)` is complete, on the device of `x`."""
    if torch.is_tensor(x):
        return measure_seconds(lambda: (function(x), torch.cuda.synchronize()), _TIMING_SECONDS)
    return measure_seconds(lambda: function(x), _TIMING_SECONDS)


def _benchmark_training() -> None:
    """Print the time and accuracy of each training run, and export its model."""
    print_header("--dataset", "wall time", "in the graph", "new, without links", "new, with links")
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    for index, flags in enumerate(_TRAINING_FLAGS):
        with tempfile.TemporaryDirectory() as directory:
            process = run_python("-m", "cli", "train", "--dataset", *flags, "--out", directory)
            run = Run(directory)
            run.export(_get_model_path(index))
            metric_keys = ("test_accuracy", "new_node_accuracy", "linked_node_accuracy")
            scores = [format_mean_percent([run.metrics[key]]) for key in metric_keys]
        print_row(" ".join(flags), f"{process.seconds:.1f} s", *scores)


def _benchmark_device_rows() -> None:
    """Print the speedup over eager fp32 torch, and more comparisons at the largest batch size."""
    size_titles = (f"{row_count:,}" for row_count in _DEVICE_ROW_COUNTS)
    print_header("layers", *size_titles, "vs torch.compile", "max error", "fp16", "bf16")
    for title, model in _load_models():
        predict_eager = create_torch_predictor(model, "cuda")
        predict = Predictor(model).predict_proba
        cells = []
        for row_count in _DEVICE_ROW_COUNTS:
            x = _sample_rows(model, row_count)
            eager_seconds = _time_call(predict_eager, x)
            seconds = _time_call(predict, x)
            cells.append(f"{eager_seconds / seconds:.2f} ({format_duration(seconds)})")
        compiled = torch.compile(TorchNetwork(model).cuda().eval(), dynamic=False)
        cells.append(f"{_time_call(torch.inference_mode()(compiled), x) / seconds:.2f}")
        checked_rows = x[:_CHECKED_ROW_COUNT].cpu().numpy()
        expected = Predictor(model, "cpu", backend="numpy").predict_proba(checked_rows)
        cells.append(f"{np.abs(predict(x)[: len(expected)].cpu().numpy() - expected).max():.0e}")
        for precision in ("fp16", "bf16"):
            predict = Predictor(model, precision=precision).predict_proba
            labels = predict(x)[: len(expected)].argmax(1).cpu().numpy()
            agreement = np.mean(labels == expected.argmax(1))
            cells.append(f"{eager_seconds / _time_call(predict, x):.1f} ({agreement:.2%})")
        print_row(title, *cells)


def _benchmark_host_rows() -> None:
    """Print each device's speedup over eager fp32 torch, which gets sparse rows as dense ones."""
    devices = ("cuda", "cpu", "auto")
    print_header("layers", "rows", "eager torch", *devices)
    for title, model in _load_models():
        predict_eager = create_torch_predictor(model, "cuda")
        predictors = [Predictor(model, device) for device in devices]
        cases = [(count, False) for count in _HOST_ROW_COUNTS]
        cases += [] if model.tensors["input.shift"].any() else [(_SPARSE_ROW_COUNT, True)]
        for row_count, is_sparse in cases:
            rows = _sample_rows(model, row_count)
            if is_sparse:
                rows *= torch.rand_like(rows) < _SPARSE_DENSITY
            dense = rows.cpu().numpy()
            x = sp.csr_matrix(dense) if is_sparse else dense
            for _ in range(_AUTO_WARMUP_CALLS):
                predictors[-1].predict_proba(x)
            eager_seconds = _time_call(partial(_predict_to_host, predict_eager), dense)
            speedups = (
                f"{eager_seconds / _time_call(predictor.predict_proba, x):.2f}"
                for predictor in predictors
            )
            print_row(
                title,
                f"{row_count:,}" + " sparse" * is_sparse,
                format_duration(eager_seconds),
                *speedups,
            )


def _predict_to_host(function: Callable[[Any], torch.Tensor], x: np.ndarray) -> torch.Tensor:
    return function(x).cpu()


def _benchmark_first_calls() -> None:
    """Print the time of the first small and the first large batch of the largest model."""
    print_header("Triton's cache", "first small batch", "first large batch")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TRITON_CACHE_DIR"] = directory
        for title in ("empty", "warm"):
            output = run_python("-c", _FIRST_CALLS_CODE, _get_model_path(0)).stdout
            print_row(title, *(format_duration(float(line)) for line in output.split()))
        del os.environ["TRITON_CACHE_DIR"]


_STAGES = {
    "train": _benchmark_training,
    "device": _benchmark_device_rows,
    "host": _benchmark_host_rows,
    "start": _benchmark_first_calls,
}


@click.command(help=__doc__)
@click.argument("stages", nargs=-1, type=click.Choice(list(_STAGES)))
def main(stages: tuple[str, ...]) -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device, and torch found none")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for stage in stages or _STAGES:
        _STAGES[stage]()


if __name__ == "__main__":
    main()
