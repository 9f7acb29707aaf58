"""Collect a run's metrics and plots, and render them with the template page.html."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cmlp_dgl.inference.feature_importance import (
    compute_class_contributions,
    compute_column_importance,
)
from cmlp_dgl.metrics import formatting
from cmlp_dgl.metrics.decision_rule import describe_decision_rule
from cmlp_dgl.runs.directory import EVALUATED_MODEL_FILE, SAMPLE_FILE, WEIGHTS_FILE, RunDirectory
from cmlp_dgl.runs.sample import VerificationSample
from cmlp_dgl.support.access import restrict_to_sources
from cmlp_dgl.support.overwrite import check_no_input_overwritten
from runtime import Predictor, atomic
from runtime.modelfile.model import ModelFile

from . import plots

_CONTRIBUTION_COUNT = 8  # features that are listed for each class


def write_report(run_directory: RunDirectory, path: Path) -> Path:
    """Write the HTML report of a finished run to `path`, atomically, and return `path`.

    Raises:
        InputError: `path` is an input or a protected file of the run.
    """
    check_no_input_overwritten(path, run_directory.list_protected_paths())
    model = ModelFile.load(run_directory / WEIGHTS_FILE)
    # The refitted weights have trained on the sample, so they would overrate noisy columns.
    evaluated_path = run_directory / EVALUATED_MODEL_FILE
    predictor = Predictor(
        evaluated_path if evaluated_path.exists() else model,
        "cpu",
        backend="numpy",
        text_model=False,
    )
    sample = VerificationSample.load(run_directory / SAMPLE_FILE)
    run_metrics = run_directory.read_metrics()
    purpose = run_metrics["purpose"]
    metrics_by_split = {
        split: metrics for split, metrics in run_metrics["scores"].items() if metrics
    }
    headline_metrics = {
        split: metrics_by_split[split]
        for split in formatting.select_headline_splits(metrics_by_split, purpose)
    }
    metrics_by_legend = {
        formatting.SPLIT_DESCRIPTIONS[split]: metrics for split, metrics in headline_metrics.items()
    }
    is_regression = predictor.head.kind == "regression"
    plot_task = _plot_regression if is_regression else _plot_classification
    html = _load_template().render(
        training=model.training,
        classes=predictor.classes,
        formatting=formatting,
        purpose=purpose,
        is_regression=is_regression,
        decision_rule=describe_decision_rule(model),
        candidates=run_metrics["candidates"],
        metrics_by_split=metrics_by_split,
        headline_metrics=headline_metrics,
        teachers=run_metrics["race"],
        validation_metric="r2" if is_regression else "accuracy",
        column_importances=compute_column_importance(predictor, sample),
        class_contributions=compute_class_contributions(predictor, sample, _CONTRIBUTION_COUNT),
        link_importances=run_metrics.get("link_reliance", []),
        sample_size=len(sample.labels),
        history_plot=plots.plot_history(run_directory.read_history(), run_metrics["best_epoch"]),
        **plot_task(predictor, sample, metrics_by_legend),
    )
    with restrict_to_sources(path, [run_directory / SAMPLE_FILE]):
        atomic.write_bytes(path, html.encode(errors="replace"))
    return path


def _plot_classification(
    predictor: Predictor, sample: VerificationSample, metrics_by_legend: dict[str, Any]
) -> dict[str, Any]:
    """Return the template's variables for a classifier's plots."""
    class_colors = plots.choose_class_colors(len(predictor.classes))
    point_colors = plots.color_by_class(_select_first_labels(sample.labels), class_colors)
    binary_metrics = {
        legend: metrics
        for legend, metrics in metrics_by_legend.items()
        if "precision_recall" in metrics
    }
    return {
        "class_colors": class_colors,
        "calibration_plot": plots.plot_calibration(metrics_by_legend),
        "precision_recall_plot": binary_metrics and plots.plot_precision_recall(binary_metrics),
        "embedding_plot": plots.plot_embeddings(predictor.embed(sample.features), point_colors),
    }


def _plot_regression(
    predictor: Predictor, sample: VerificationSample, metrics_by_legend: dict[str, Any]
) -> dict[str, Any]:
    """Return the template's variables for a regression's plots."""
    point_colors = plots.color_by_rank(sample.labels)
    return {
        "calibration_plot": plots.plot_regression_calibration(metrics_by_legend),
        "precision_recall_plot": "",
        "embedding_plot": plots.plot_embeddings(predictor.embed(sample.features), point_colors),
    }


def _load_template() -> jinja2.Template:
    """Return page.html, which escapes every value that it inserts."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": _format_percent,
        "metric": _format_metric,
        "thousands": "{:,}".format,
    }
    return environment.get_template("page.html")


def _format_percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.1%}"


def _format_metric(value: float | None, name: str) -> str:
    metric = formatting.METRICS[name]
    return "–" if value is None else metric.format_interval([value])


def _select_first_labels(labels: np.ndarray) -> np.ndarray:
    """Return one class index per row. Of a multi-label mask: the first label, or -1 for none."""
    return labels if labels.ndim == 1 else np.where(labels.any(1), labels.argmax(1), -1)
