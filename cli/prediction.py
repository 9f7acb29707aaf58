"""The command `predict`. On the CPU, it does not import torch."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import options, printing, process

if TYPE_CHECKING:
    from runtime import Predictor
    from runtime.modelfile.model import ModelFile

_MAX_CONTRIBUTION_COUNT = 1000  # each adds two columns to every row


def create_predictor(
    model: "ModelFile", device: str, input_path: Path, text_model: str | None
) -> "Predictor":
    """Return a predictor of `model`, with the backend that is fastest on `input_path`."""
    from cmlp_dgl.inference.backend_selection import select_backend
    from runtime import Predictor

    backend = select_backend(model, input_path)
    return Predictor(model, device, backend=backend, text_model=text_model)


def _check_output_path(output: Path, model_path: Path, table_paths: list[Path]) -> None:
    """Reject an `output` that would overwrite an input, or lie inside an input directory."""
    from cmlp_dgl.support.overwrite import check_no_input_overwritten

    check_no_input_overwritten(output, [model_path, *table_paths])
    for directory in filter(Path.is_dir, table_paths):
        if output.resolve().is_relative_to(directory.resolve()):
            raise click.UsageError(
                f"{output} would become a part of {directory}, an input: choose another --output"
            )


@click.command()
@options.model_argument
@click.argument("input_path", metavar="INPUT", type=options.PATH)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    help="Output file: .csv, .tsv, .parquet or .jsonl.  [default: CSV on stdout]",
)
@options.single_option(
    "--id", "id_column", metavar="COLUMN", help="The id column, or several, copied to the output."
)
@options.input_file_options
@options.frozen_option
@click.option(
    "--top-k", default=1, type=click.IntRange(1), help="Write the k highest-ranked labels."
)
@click.option("--probabilities", is_flag=True, help="Write every class's probability.")
@click.option(
    "--coverage",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="The probability that a regression's interval holds the label.  [default: 0.9]",
)
@click.option("--embeddings", is_flag=True, help="Write the last hidden layer's activations.")
@click.option(
    "--explain",
    "contribution_count",
    type=click.IntRange(1, _MAX_CONTRIBUTION_COUNT),
    metavar="K",
    help="Write the K features that contribute most to each prediction.",
)
@options.threshold_options
@options.text_model_option
@options.device_option
@options.json_option
def predict(
    model_path: Path,
    input_path: Path,
    output: Path | None,
    id_column: str | None,
    top_k: int,
    probabilities: bool,
    coverage: float | None,
    embeddings: bool,
    contribution_count: int | None,
    threshold: float | None,
    precision: float | None,
    positive: str | None,
    text_model: str | None,
    device: str,
    as_json: bool,
    **cli_options: Any,
) -> None:
    """Predict classes or numbers for the rows of a table, .npy or .npz file."""
    is_dedicated_process = click.get_current_context().obj is process.DEDICATED_PROCESS
    if is_dedicated_process:
        process.configure_for_prediction()
    from cmlp_dgl.data.tables import writing
    from cmlp_dgl.inference import batch_prediction
    from cmlp_dgl.inference.input_file import InputFile
    from cmlp_dgl.metrics.threshold_override import ThresholdOverride
    from cmlp_dgl.support.access import restrict_to_sources
    from runtime.modelfile.model import ModelFile

    file_options = options.parse_input_file_options(cli_options)
    input_file = InputFile(
        path=input_path, id_column=id_column, is_frozen=cli_options["frozen"], **file_options
    )
    table_paths = [input_path, *input_file.edges, *input_file.tables.values()]
    if output:
        _check_output_path(output, model_path, table_paths)
    elif as_json:
        raise click.UsageError("--json prints a summary, so the predictions need -o FILE")
    output_format = writing.get_output_format(output)
    override = ThresholdOverride(threshold=threshold, precision=precision, positive=positive)
    model = override.apply_to(ModelFile.load(model_path))
    predictor = create_predictor(model, device, input_path, text_model)
    drift_monitor = batch_prediction.ChunkDriftMonitor(predictor)
    chunks = batch_prediction.predict_chunks(
        predictor,
        input_file,
        include_embeddings=embeddings,
        contribution_count=contribution_count,
        coverage=coverage,
    )
    output_batches = batch_prediction.iter_output_batches(
        predictor,
        map(drift_monitor.add_chunk, chunks),
        top_k=top_k,
        include_probabilities=probabilities,
    )
    with restrict_to_sources(output, table_paths) if output else nullcontext():
        row_count = writing.write_batches(output_batches, output, output_format)
    drifts = drift_monitor.find_drift()
    printing.warn_about_drift(drifts)
    if output:
        result = {
            "output": str(output),
            "rows": row_count,
            "drift": [drift.to_dict() for drift in drifts],
        }
        printing.print_result(result, as_json, [f"Wrote {row_count:,} rows to {output}."])
    if is_dedicated_process:
        process.skip_teardown_and_exit()
