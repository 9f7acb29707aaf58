"""Select and format metrics for the CLI and the HTML report. Only the standard library is used.

`metrics` is what a scorer's `compute_metrics` returns for one evaluation split, and
`metrics_by_split` is the "scores" object of metrics.json.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

_MAX_FIXED_POINT_NUMBER = 1e15  # larger numbers keep their exponent

SPLIT_DESCRIPTIONS = {
    "new_node": "new test nodes, unseen in training",
    "linked_node": "new test nodes, with their links (export --links)",
    "predictions": "test nodes in the graph, from predictions.parquet",
    "test": "test nodes in the graph, from the model",
    "val_new_node": "new validation nodes",
    "val_linked_node": "new validation nodes, with their links",
    "val_predictions": "validation nodes in the graph, from predictions.parquet",
    "val": "validation nodes in the graph, from the model",
    "labelled": "labeled rows",
}


class Metric(NamedTuple):
    """How to present a metric.

    Attributes:
        name: Its name in tables.
        format_spec: Formats a value, as for `format`.
        is_error: Whether a lower value is better.
    """

    name: str
    format_spec: str = ".2%"
    is_error: bool = False

    def format_value(self, value: float, sign: str = "") -> str:
        """Return `value` as text, without an exponent for an amount such as a house's price."""
        text = format(value, sign + self.format_spec)
        if "e+" in text and abs(value) < _MAX_FIXED_POINT_NUMBER:
            return f"{value:{sign},.0f}"
        return text

    def format_bare(self, value: float, sign: str = "", decimal_count: int = 1) -> str:
        """Like `format_value`, but a percentage has `decimal_count` decimals and no % sign."""
        if self.format_spec.endswith("%"):
            return f"{100 * value:{sign}.{decimal_count}f}"
        return self.format_value(value, sign)

    def format_interval(self, bounds: Sequence[float]) -> str:
        """Return a confidence interval as text. A percentage has one decimal."""
        metric = self._replace(format_spec=self.format_spec.replace("2%", "1%"))
        return " to ".join(map(metric.format_value, bounds))


METRICS = {
    "average_precision": Metric("average precision"),
    "roc_auc": Metric("ROC AUC"),
    "micro_f1": Metric("micro F1"),
    "macro_f1": Metric("macro F1"),
    "accuracy": Metric("accuracy"),
    "r2": Metric("R²", ".3f"),
    "mae": Metric("MAE", ",.5g", is_error=True),
    "rmse": Metric("RMSE", ",.5g", is_error=True),
    "coverage": Metric("interval coverage"),
}
SUMMARY_METRICS = ("accuracy", "r2", "mae")  # also at the top level of metrics.json
# By the value of "purpose" in metrics.json.
PURPOSE_DESCRIPTIONS = {
    "new nodes": "The model is calibrated for new nodes. The run's predictions.parquet holds the "
    "teachers' predictions for the nodes of the training graph.",
    "graph": "The model is transductive: it memorizes its training graph. These metrics are for "
    "the nodes of that graph, whose predictions are in the run's predictions.parquet.",
}


def select_headline_splits(metrics_by_split: Mapping[str, Any], purpose: str) -> list[str]:
    """Return the splits to show first: those of test nodes, or else those of validation nodes."""
    for in_graph_split, *splits in (
        ("test", "new_node", "linked_node", "predictions"),
        ("val", "val_new_node", "val_linked_node", "val_predictions"),
    ):
        if purpose == "graph":
            splits.insert(0, in_graph_split)
        if scored_splits := [split for split in splits if metrics_by_split.get(split)]:
            return scored_splits
    return []


def summarize_metrics(metrics_by_split: Mapping[str, Any]) -> dict[str, Any]:
    """Keep of each non-empty split what `format_split_title` and `format_metric_table` read."""
    summary_keys = ("nodes", "positive", "positives", "leading")
    return {
        split: {key: metrics[key] for key in summary_keys if key in metrics}
        for split, metrics in metrics_by_split.items()
        if metrics
    }


def flatten_summary_metrics(metrics_by_split: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `SUMMARY_METRICS` that the task has, under keys such as "test_accuracy"."""
    return {
        f"{split}_{name}": metrics and metrics[name]
        for split, metrics in metrics_by_split.items()
        for name in SUMMARY_METRICS
        if name in metrics_by_split["val"]
    }


def format_split_title(split: str, metrics: Mapping[str, Any]) -> str:
    """Return a title such as "1,200 labeled rows, 31 of class 'fraud'"."""
    node_count_prefix = f"{metrics['nodes']:,} " if metrics["nodes"] else ""
    return f"{node_count_prefix}{SPLIT_DESCRIPTIONS[split]}{format_positive_count(metrics)}"


def format_positive_count(metrics: Mapping[str, Any]) -> str:
    """Return a title's suffix with the size of the positive class, or "" unless it is binary."""
    if "positive" not in metrics:
        return ""
    if not metrics["positives"]:
        return f"; none has the class {metrics['positive']!r}, so these metrics do not measure it"
    return f", {metrics['positives']:,} of class {metrics['positive']!r}"


def name_baseline(metric_names: Collection[str]) -> str:
    """Return the name of the trivial model that the primary metrics are compared with."""
    return "constant baseline" if "r2" in metric_names else "majority-class baseline"


def format_metric_table(metrics: Mapping[str, Any]) -> list[tuple[str, str, str, str]]:
    """Return a header, and a row for each primary metric.

    The last two cells are empty for format 1, which stores neither intervals nor baselines.
    """
    summaries = metrics["leading"]
    baseline_name = name_baseline([summary["metric"] for summary in summaries])
    rows = [("", "score", "95% interval", baseline_name)]
    for summary in summaries:
        metric = METRICS[summary["metric"]]
        baseline = summary["baseline"]
        rows.append(
            (
                metric.name,
                metric.format_value(summary["value"]),
                metric.format_interval(summary["interval"] or ()),
                "" if baseline is None else metric.format_value(baseline),
            )
        )
    return rows
