"""The command `evaluate`. On the CPU, it does not import torch."""

from pathlib import Path
from typing import Any

import click

from . import options, printing, training_options
from .prediction import create_predictor


@click.command()
@options.model_argument
@click.argument("data", required=False)
@options.single_option("--dataset", metavar="NAME_OR_PATH", help="The same as DATA.")
@options.single_option(
    "--label", metavar="COLUMN", help="The table's label column.  [default: as in training]"
)
@options.single_option(
    "--against",
    type=options.PATH,
    metavar="MODEL",
    help="Compare with this model, on the same rows.",
)
@options.input_file_options
@options.frozen_option
@training_options.make_setting_option("unlabelled")
@training_options.make_setting_option("as_class")
@options.data_dir_option
@options.text_model_option
@options.device_option
@options.json_option
def evaluate(
    model_path: Path,
    data: str | None,
    dataset: str | None,
    label: str | None,
    against: Path | None,
    data_dir: Path | None,
    text_model: str | None,
    device: str,
    as_json: bool,
    **cli_options: Any,
) -> None:
    """Evaluate a model file on labeled DATA, excluding its training rows."""
    from cmlp_dgl.inference.evaluation import evaluate_model
    from cmlp_dgl.inference.input_file import InputFile
    from runtime.modelfile.model import ModelFile

    if data and dataset and data != dataset:
        raise click.UsageError(f"pass either DATA or --dataset, got {data!r} and {dataset!r}")
    if not (source := data or dataset):
        raise click.UsageError("missing DATA: pass a labeled dataset, table or .npz file")
    file_options = options.parse_input_file_options(cli_options)
    input_file = InputFile(
        path=Path(source), label_column=label, is_frozen=cli_options["frozen"], **file_options
    )
    predictor = create_predictor(ModelFile.load(model_path), device, input_file.path, text_model)
    other_predictor = None
    if against:
        other_model = ModelFile.load(against)
        other_predictor = create_predictor(other_model, device, input_file.path, text_model)
    evaluation = evaluate_model(
        predictor,
        input_file,
        training_options.get_setting_overrides(cli_options),
        data_dir,
        other_predictor,
    )
    if not any(evaluation.metrics_by_split.values()):
        raise click.ClickException(f"{source} has no labeled rows to evaluate")
    lines = []
    if trained_row_count := evaluation.trained_row_count:
        lines.append(
            f"Excluded {trained_row_count:,} rows whose labels were used in training or updates.\n"
        )
    for split, metrics in evaluation.metrics_by_split.items():
        if split in evaluation.stored_splits:
            lines.append(printing.STORED_METRICS_NOTE)
        if metrics:
            lines += printing.format_split_metrics(split, metrics)
    if comparison := evaluation.comparison:
        lines += printing.format_model_comparison(comparison, str(model_path), str(against))
    printing.warn_about_drift(evaluation.drifts)
    result = {
        **evaluation.metrics_by_split,
        "trained_rows": trained_row_count,
        "measured_in_training": evaluation.stored_splits,
        "against": comparison,
        "drift": [drift.to_dict() for drift in evaluation.drifts],
    }
    printing.print_result(result, as_json, lines)
