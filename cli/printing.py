"""Format results as lines of text, and print them or their JSON form to stdout."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from cmlp_dgl.metrics import formatting

if TYPE_CHECKING:
    from runtime.tools.drift import Drift

STORED_METRICS_NOTE = "Measured in training, before any refit or change of the threshold:"

_MAX_DRIFT_LINE_COUNT = 20  # columns listed in the drift warning
_MIN_VERDICT_ROW_COUNT = 30  # on fewer rows, a bootstrap interval is too narrow


def print_result(result: dict[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    """Print `result` as one JSON object if `as_json`, and otherwise `lines`."""
    click.echo(json.dumps(result) if as_json else "\n".join(lines))


def warn_about_drift(drifts: Sequence["Drift"]) -> None:
    """Print the drifted columns, if there are any, to stderr."""
    if not drifts:
        return
    lines = ["Warning: these columns have drifted since training:"]
    lines += [f"  {drift}" for drift in drifts[:_MAX_DRIFT_LINE_COUNT]]
    if len(drifts) > _MAX_DRIFT_LINE_COUNT:
        lines.append(f"  and {len(drifts) - _MAX_DRIFT_LINE_COUNT} more")
    click.echo("\n".join(lines), err=True)


def format_table(rows: Sequence[Sequence[Any]]) -> list[str]:
    """Return one line per row, with left-aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def format_run_summary(metrics_by_split: dict[str, Any], purpose: str) -> list[str]:
    """Return the primary metrics of a run's headline splits, and the model's intended use."""
    lines = []
    for split in formatting.select_headline_splits(metrics_by_split, purpose):
        lines += _format_primary_metrics(split, metrics_by_split[split])
    return [*lines, formatting.PURPOSE_DESCRIPTIONS[purpose]]


def format_split_metrics(split: str, metrics: dict[str, Any]) -> list[str]:
    """Return one split's primary metrics, per-class metrics and calibration error.

    A regression has the width of its intervals instead.
    """
    if "interval_width" in metrics:
        note = f"Mean width of the 90% interval: {metrics['interval_width']:,.5g}"
        return [*_format_primary_metrics(split, metrics), note, ""]
    notes = [f"Calibration error: {metrics['calibration_error']:.2%}"]
    if unknown_count := metrics["unknown_labels"]:
        notes.append(f"Labels unknown to the model, counted as errors: {unknown_count:,}")
    header = ("class", "precision", "recall", "F1", "nodes")
    class_rows = [
        (row["class"], *(f"{row[key]:.1%}" for key in ("precision", "recall", "f1")), row["nodes"])
        for row in metrics["per_class"]
    ]
    class_table = format_table([header, *class_rows])
    return [*_format_primary_metrics(split, metrics), *class_table, "", *notes, ""]


def format_model_comparison(
    comparison: dict[str, Any], model_name: str, other_model_name: str
) -> list[str]:
    """Return the table for `Evaluation.comparison`."""
    rows = [("", model_name, other_model_name, "difference", "95% interval", "")]
    for difference in comparison["differences"]:
        metric = formatting.METRICS[difference["metric"]]
        bounds = difference["interval"]
        verdicts = ["worse", "better"][:: -1 if metric.is_error else 1]
        verdict = "not significant" if bounds[0] <= 0 <= bounds[1] else verdicts[bounds[0] > 0]
        rows.append(
            (
                metric.name,
                metric.format_value(difference["value"]),
                metric.format_value(difference["other"]),
                metric.format_bare(difference["difference"], "+", 2),
                " to ".join(metric.format_bare(bound, "+") for bound in bounds),
                verdict if comparison["rows"] >= _MIN_VERDICT_ROW_COUNT else "too few rows",
            )
        )
    split_description = formatting.SPLIT_DESCRIPTIONS[comparison["part"]]
    title = f"Both models, on the same {comparison['rows']:,} {split_description}"
    return [title, *format_table(rows)]


def _format_primary_metrics(split: str, metrics: dict[str, Any]) -> list[str]:
    table = format_table(formatting.format_metric_table(metrics))
    return [formatting.format_split_title(split, metrics), *(f"  {line}" for line in table), ""]
