"""The commands that export or describe a run or a model file. None of them imports torch."""

import stat
from pathlib import Path
from typing import Any

import click

from cmlp_dgl import Run
from cmlp_dgl.runs.directory import LINKED_MODEL_FILE, RunDirectory

from . import options, printing

_run_argument = click.argument("run_path", metavar="[RUN]", type=options.PATH, required=False)


def _open_run(run_path: Path | None) -> RunDirectory:
    """Return the finished run at `run_path` or, if that is None, the latest finished run."""
    return RunDirectory.open_finished(run_path) if run_path else RunDirectory.find_latest()


@click.command()
@_run_argument
@click.option(
    "-o", "--output", type=options.PATH, help="Output file.  [default: model.safetensors or .onnx]"
)
@click.option(
    "--format",
    type=click.Choice(["safetensors", "onnx"]),
    help="Output format.  [default: by the extension of --output]",
)
@click.option("--links", is_flag=True, help="Include a vector for each node and entity id.")
@options.threshold_options
@options.json_option
def export(
    run_path: Path | None,
    output: Path | None,
    format: str | None,
    links: bool,
    as_json: bool,
    **threshold_options: Any,
) -> None:
    """Write the model file of RUN, or of the latest finished run."""
    from cmlp_dgl.export.model_export import export_model
    from cmlp_dgl.metrics.threshold_override import ThresholdOverride

    run_directory = _open_run(run_path)
    path = output or Path(f"model.{format or 'safetensors'}")
    export_result = export_model(
        run_directory, path, format, ThresholdOverride(**threshold_options), links
    )
    lines = [
        f"Wrote {path} from {run_directory.path}.",
        f"Its outputs are within {export_result.max_error:.1g} of the trained model's.",
        f"Its input is {export_result.input_description}.",
        f"It predicts {export_result.rule_description}.",
    ]
    if not (mode := path.stat().st_mode & 0o777) & stat.S_IROTH:
        lines.append(f"Its mode is {mode:o}: use chmod or chgrp if another user will serve it.")
    if not links and (run_directory / LINKED_MODEL_FILE).exists():
        lines.append("With --links, it would also use the ids that a new row links to.")
    result = {"model": str(path), "run": str(run_directory.path), **export_result.to_dict()}
    printing.print_result(result, as_json, lines)


@click.command()
@_run_argument
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    help="Output file.  [default: report.html in the run directory]",
)
@options.json_option
def report(run_path: Path | None, output: Path | None, as_json: bool) -> None:
    """Write an HTML report of RUN, or of the latest finished run."""
    path = Run(_open_run(run_path).path).report(output)
    printing.print_result({"report": str(path)}, as_json, [f"Wrote {path}."])


@click.command()
@options.model_argument
@options.json_option
def info(model_path: Path, as_json: bool) -> None:
    """Describe a model file."""
    from cmlp_dgl.export.model_export import describe_links
    from cmlp_dgl.metrics.decision_rule import describe_decision_rule
    from runtime.modelfile.model import ModelFile

    model = ModelFile.load(model_path)
    kind_by_column = model.preprocessor.kind_by_column if model.preprocessor else None
    history_names = model.preprocessor.history_feature_names if model.preprocessor else []
    text_model = model.preprocessor.text_model if model.preprocessor else None
    classes = model.list_output_classes()
    rule_description = describe_decision_rule(model)
    settings = model.training.get("config", {})
    rows = [
        ("format", model.stored_format),
        ("layers", " -> ".join(map(str, model.widths))),
        *([("classes", ", ".join(map(str, classes)))] if classes else []),
        ("predicts", rule_description),
        (
            "input",
            "records" if model.preprocessor else f"rows of {model.widths[0]} unscaled features",
        ),
        *((f"  {name}", kind) for name, kind in (kind_by_column or {}).items()),
        *([("text model", text_model.reference)] if text_model else []),
        ("links", describe_links(model.links) if model.links else "none"),
        ("history", f"{len(history_names)} features" if history_names else "none"),
        *(("", name) for name in history_names),
        ("trained on", model.training.get("dataset")),
        ("settings", " ".join(f"{name}={value}" for name, value in settings.items())),
    ]
    lines = printing.format_table(rows)
    if "purpose" in model.training:
        lines += ["", printing.STORED_METRICS_NOTE]
        lines += printing.format_run_summary(model.training["scores"], model.training["purpose"])
    result = {
        "format": model.stored_format,
        "layers": model.widths,
        "classes": classes,
        "columns": kind_by_column,
        "text_model": text_model.to_dict() if text_model else None,
        "rule": rule_description,
        "links": model.links.to_dict() if model.links else None,
        "history": history_names,
        "training": model.training,
    }
    printing.print_result(result, as_json, lines)
