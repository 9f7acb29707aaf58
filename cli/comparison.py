"""Format the tables that `cmlp compare` prints."""

from typing import Any

from cmlp_dgl.metrics.formatting import METRICS, format_positive_count, name_baseline

from .printing import format_table

_TITLE_BY_SPLIT = {"new_node": "new test nodes", "test": "test nodes in the graph"}
# The default method has a second set of predictions for each split: (row name, its split key).
_EXTRA_ROW_BY_SPLIT = {
    "new_node": ("default, with links", "linked_node"),
    "test": ("predictions.parquet", "predictions"),
}
_MAX_METRIC_COUNT = 2  # metric columns per table
VALIDATION_LABELS_NOTE = (
    "* Also trains on two thirds of the validation labels, which the others use only to select "
    "and calibrate."
)


def format_method_comparison(result: dict[str, Any], seed_count: int) -> list[str]:
    """Return the lines for a result of `compare_methods`: metrics by split, then timings."""
    method_results = result["methods"]
    lines = []
    for split, split_summary in result["parts"].items():
        lines += _format_split_table(split, split_summary, method_results, seed_count)
    timing_header = ("method", "needs graph", "training", "one node", "all nodes")
    timing_rows = [
        (
            format_method_name(method_result),
            "yes" if method_result["needs_graph"] else "no",
            f"{method_result['train_seconds']:.1f} s",
            f"{1000 * method_result['one_node_seconds']:.3f} ms",
            f"{1000 * method_result['all_nodes_seconds']:.2f} ms",
        )
        for method_result in method_results
    ]
    is_regression = any("r2" in summary["baselines"] for summary in result["parts"].values())
    unit = "Errors in the label's units" if is_regression else "In %"
    statistic = f"mean ± standard deviation over {seed_count} seeds, and one run's"
    if seed_count == 1:
        statistic = "one run, and its"
    lines += [
        *format_table([timing_header, *timing_rows]),
        "",
        f"{unit}: {statistic} 95% interval.",
        "A GNN's latency for one node includes fetching its neighbors.",
    ]
    if any(method_result["trains_on_validation_labels"] for method_result in method_results):
        lines.append(VALIDATION_LABELS_NOTE)
    return lines


def format_method_name(method_result: dict[str, Any]) -> str:
    """Return the method's name, with an asterisk if `VALIDATION_LABELS_NOTE` applies to it."""
    return method_result["method"] + ("*" if method_result["trains_on_validation_labels"] else "")


def _format_split_table(
    split: str, split_summary: dict[str, Any], method_results: list[dict[str, Any]], seed_count: int
) -> list[str]:
    baselines = split_summary["baselines"]
    metrics = list(baselines)[:_MAX_METRIC_COUNT]

    def format_row(name: str, method_result: dict[str, Any], split_key: str) -> list[str]:
        cells = (_format_cell(method_result, split_key, metric, seed_count) for metric in metrics)
        return [name, *cells]

    rows = [
        ["method", *(METRICS[metric].name for metric in metrics)],
        [name_baseline(metrics), *(METRICS[name].format_bare(baselines[name]) for name in metrics)],
    ]
    for method_result in method_results:
        rows.append(format_row(format_method_name(method_result), method_result, split))
        if method_result["method"] == "default":
            extra_name, extra_split = _EXTRA_ROW_BY_SPLIT[split]
            rows.append(format_row(extra_name, method_result, extra_split))
    title = f"{split_summary['nodes']:,} {_TITLE_BY_SPLIT[split]}"
    title += " with the first seed" if seed_count > 1 else ""
    return [title + format_positive_count(split_summary), *format_table(rows), ""]


def _format_cell(
    method_result: dict[str, Any], split: str, metric_name: str, seed_count: int
) -> str:
    """Return "mean ± standard deviation (interval)", or "-" if the metric has no value."""
    key = f"{split}_{metric_name}"
    if method_result.get(key) is None:
        return "-"
    numbers = (method_result[key + suffix] for suffix in ("", "_sd", "_low", "_high"))
    mean, deviation, low, high = map(METRICS[metric_name].format_bare, numbers)
    return mean + (f" ± {deviation}" if seed_count > 1 else "") + f" ({low} to {high})"
