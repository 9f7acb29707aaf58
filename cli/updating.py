"""The command that adds rows, labels and events to a model file."""

from pathlib import Path
from typing import Any

import click

from . import options, printing, training_options


@click.command()
@options.model_argument
@click.option(
    "--nodes", type=options.PATH, multiple=True, help="New rows, with labels where they have them."
)
@click.option(
    "--labels", type=options.PATH, multiple=True, help="Rows that were added before their labels."
)
@options.single_option(
    "--id", "id_column", metavar="COLUMN", help="The rows' id column.  [default: as in training]"
)
@options.single_option(
    "--label", metavar="COLUMN", help="The rows' label column.  [default: as in training]"
)
@options.input_file_options
@training_options.make_setting_option("unlabelled")
@options.text_model_option
@click.option("-o", "--output", type=options.PATH, help="Output file.  [default: replace MODEL]")
@options.json_option
def update(
    model_path: Path,
    nodes: tuple[Path, ...],
    labels: tuple[Path, ...],
    id_column: str | None,
    label: str | None,
    text_model: str | None,
    output: Path | None,
    as_json: bool,
    **cli_options: Any,
) -> None:
    """Add new rows, labels and events to a model file, without retraining."""
    from cmlp_dgl.inference.update import update_model_file

    if not (nodes or labels or cli_options["table"]):
        raise click.UsageError("nothing to add: pass --nodes, --labels or --table")
    if cli_options["edges"] and not (nodes or labels):
        raise click.UsageError("--edges links the rows of --nodes or --labels: pass one of them")
    file_options = options.parse_input_file_options(cli_options) | {
        "id_column": id_column,
        "label_column": label,
        "label_settings": training_options.get_setting_overrides(cli_options),
    }
    output = output or model_path
    counts_by_path = update_model_file(
        model_path,
        output,
        nodes=nodes,
        labels=labels,
        file_options=file_options,
        text_model=text_model,
    )
    lines = [
        f"{path}: added {added:,} rows"
        + (f", and skipped {repeated:,} that the model already has." if repeated else ".")
        for path, (added, repeated) in counts_by_path
    ]
    inputs = [{"path": str(path), **counts._asdict()} for path, counts in counts_by_path]
    result = {"model": str(output), "inputs": inputs}
    printing.print_result(result, as_json, [*lines, f"Wrote {output}."])
