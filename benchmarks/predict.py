"""The CPU speed of `Predictor.predict_proba`, against ONNX Runtime with the same thread count."""

import math
import tempfile
import timeit
from functools import partial
from itertools import pairwise
from pathlib import Path

import click
import numpy as np
import scipy.sparse as sp

from runtime import Predictor
from runtime.engines.network import copy_aligned
from runtime.engines.threads import get_thread_count
from runtime.modelfile.model import ModelFile

from .common import (
    RESULTS_DIRECTORY,
    format_duration,
    measure_interleaved,
    measure_seconds,
    print_header,
    print_row,
    run_python,
)
from .peers import create_onnx_predictor, create_random_model

_CORA_WIDTHS = (1433, 256, 7)
_ARXIV_WIDTHS = (128, 768, 768, 40)
# The fraction of non-zero features, by layer widths from input to output.
_DENSITY_BY_WIDTHS = {
    (16, 256, 2): 1,
    (50, 128, 5): 1,
    (500, 64, 20): 1,
    (200, 256, 256, 23): 1,
    (500, 1024, 10): 1,
    _ARXIV_WIDTHS: 1,
    _CORA_WIDTHS: 0.013,
    (10_000, 256, 10): 0.003,
}
_BATCH_SIZES = (1, 4, 12, 100, 1000, 20_000)
_PEAK_BATCH_SIZES = (12, 100, 20_000)  # at which the fraction of the peak is printed
_MAX_BATCH_VALUE_COUNT = 2**26  # rows * features
_INT8_ROW_COUNT = 16_384


@click.group(help=__doc__)
def main() -> None:
    pass


def _measure_peak_flops() -> float:
    """Return the float32 operations per second of all threads, from one tile in the L1 cache."""
    import numba

    from runtime.engines.compiled import tiles

    input_count = 128
    repeat_count = 10_000
    stride = 4 * max(input_count, tiles.TILE_COLUMN_COUNT)  # bytes between the rows of x and out
    memory = copy_aligned(np.zeros((3, input_count * tiles.TILE_COLUMN_COUNT)))
    x, weights, out = (row.ctypes.data for row in memory)

    @numba.njit
    def repeat_tile() -> None:
        for _ in range(repeat_count):
            tiles.accumulate_six_rows(
                x, stride, 5, 0, input_count, weights, 4 * tiles.TILE_COLUMN_COUNT, out, stride
            )

    operation_count = repeat_count * 2 * 6 * input_count * tiles.TILE_COLUMN_COUNT
    return (
        get_thread_count() * operation_count / min(timeit.repeat(repeat_tile, number=1, repeat=200))
    )


def _measure_read_seconds(weight_count: int) -> float:
    """Return the time that the threads need only to read `weight_count` float32 values once."""
    import numba

    @numba.njit(fastmath=True)
    def sum_repeatedly(values: np.ndarray, repeat_count: int) -> None:
        for _ in range(repeat_count):
            total = np.float32(0)
            for i in range(len(values)):
                total += values[i]
            values[0] = total

    values = copy_aligned(np.zeros(weight_count // get_thread_count()))
    return min(timeit.repeat(partial(sum_repeatedly, values, 100), number=1, repeat=50)) / 100


def _measure_network(
    widths: tuple[int, ...], density: float, backend: str
) -> dict[int, list[float]]:
    """Return the seconds per call of cmlp and of ONNX Runtime, by batch size."""
    rng = np.random.default_rng(0)
    model = create_random_model(widths)
    predict = Predictor(model, "cpu", backend=backend).predict_proba
    predict_onnx = create_onnx_predictor(model, get_thread_count())
    seconds_by_size = {}
    for batch_size in _BATCH_SIZES:
        if batch_size * widths[0] > _MAX_BATCH_VALUE_COUNT:
            break
        dense_batch = rng.standard_normal((batch_size, widths[0]), np.float32)
        dense_batch *= rng.random(dense_batch.shape, np.float32) < density
        batch = dense_batch if density == 1 else sp.csr_matrix(dense_batch)
        np.testing.assert_allclose(predict(batch), predict_onnx(dense_batch), atol=1e-4)
        seconds_by_size[batch_size] = measure_interleaved(
            partial(predict, batch), partial(predict_onnx, dense_batch)
        )
    return seconds_by_size


@main.command("batches")
@click.option("--backend", default="auto")
def benchmark_batch_sizes(backend: str) -> None:
    """Print and plot the speedup over ONNX Runtime, which gets sparse rows as dense ones."""
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    peak_flops = _measure_peak_flops()
    peak_headers = (f"{size:,}: of {peak_flops / 1e9:.0f} GFLOPS" for size in _PEAK_BATCH_SIZES)
    size_headers = (f"{size:,}" for size in _BATCH_SIZES)
    print_header("layers", "one row", *size_headers, "reading the weights", *peak_headers)
    for widths, density in _DENSITY_BY_WIDTHS.items():
        seconds_by_size = _measure_network(widths, density, backend)
        speedups = [onnx_seconds / seconds for seconds, onnx_seconds in seconds_by_size.values()]
        cells = [f"{speedup:.2f}" for speedup in speedups]
        if density == 1:
            weight_count = sum(map(math.prod, pairwise(widths)))
            cells.append(format_duration(_measure_read_seconds(weight_count)))
            row_seconds = 2 * weight_count / peak_flops
            cells += [
                " / ".join(
                    f"{size * row_seconds / seconds:.0%}" for seconds in seconds_by_size[size]
                )
                for size in _PEAK_BATCH_SIZES
            ]
        title = "→".join(map(str, widths)) + (", sparse" if density < 1 else "")
        print_row(title, format_duration(seconds_by_size[1][0]), *cells)
        axes.plot(list(seconds_by_size), speedups, "o-" if density == 1 else "s--", label=title)
    axes.axhline(1, color="black", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="batch size", ylabel="speedup over ONNX Runtime")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_yticks(ticks, list(map(str, ticks)))
    figure.legend(loc="outside right center", fontsize="small")
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    figure.savefig(RESULTS_DIRECTORY / "latency.png", dpi=110)


@main.command("int8")
@click.argument("model_path", metavar="[MODEL]", type=click.Path(exists=True), required=False)
@click.argument("rows_path", metavar="[ROWS]", type=click.Path(exists=True), required=False)
def benchmark_int8(model_path: str | None, rows_path: str | None) -> None:
    """The int8 speedup over fp32 ONNX Runtime, on random networks or on MODEL and ROWS (.npy)."""
    if model_path and rows_path:
        cases = [(ModelFile.load(model_path), np.load(rows_path)[-_INT8_ROW_COUNT:].astype("f"))]
    else:
        rng = np.random.default_rng(0)
        cases = [
            (create_random_model(widths), rng.standard_normal((_INT8_ROW_COUNT, widths[0]), "f"))
            for widths in _DENSITY_BY_WIDTHS
            if len(widths) > 3
        ]
    print_header("layers", "cmlp int8", "label agreement", "ONNX Runtime int8", "label agreement")
    for model, batch in cases:
        predict_fp32 = create_onnx_predictor(model, get_thread_count())
        fp32_seconds = measure_seconds(partial(predict_fp32, batch))
        fp32_labels = predict_fp32(batch).argmax(1)
        cells = []
        for predict in (
            Predictor(model, precision="int8").predict_proba,
            create_onnx_predictor(model, get_thread_count(), use_int8=True),
        ):
            cells.append(f"{fp32_seconds / measure_seconds(partial(predict, batch)):.2f}×")
            cells.append(f"{np.mean(predict(batch).argmax(1) == fp32_labels):.2%}")
        print_row("→".join(map(str, model.widths)), *cells)


@main.command("start")
def benchmark_startup() -> None:
    """The time and memory from process start to the first prediction."""
    print_header("backend", "wall time", "peak memory")
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "model.safetensors"))
        create_random_model(_CORA_WIDTHS).save(path)
        for backend in ("numpy", "numba"):
            code = (
                "from runtime import Predictor; "
                f"Predictor({path!r}, backend={backend!r}).predict([1.0] * {_CORA_WIDTHS[0]})"
            )
            fastest = min(run_python("-c", code) for _ in range(5))
            print_row(backend, format_duration(fastest.seconds), f"{fastest.peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
