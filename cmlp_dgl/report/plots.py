"""The report's plots. Each `plot_*` function returns a PNG data URI.

Class and column names are not drawn here but in the HTML, because the browser has their fonts.
"""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.manifold import TSNE

from cmlp_dgl.metrics.formatting import METRICS
from runtime.modelfile.regression_head import DEFAULT_COVERAGE

_LOSS_KEYS = ("loss", "cross_entropy", "edge", "feature", "node")  # in a history record
_LEGEND_BY_SPLIT = {"val": "in the graph", "val_new_node": "new nodes"}
_UNKNOWN_CLASS_COLOR = "#cccccc"


def choose_class_colors(class_count: int) -> list[str]:
    """Return one hex color per class. Colors repeat after 60 classes."""
    names = ["tab10"] if class_count <= 10 else ["tab20", "tab20b", "tab20c"]
    palette = [to_hex(colormaps[name](i)) for name in names for i in range(colormaps[name].N)]
    return [palette[i % len(palette)] for i in range(class_count)]


def color_by_class(labels: np.ndarray, class_colors: list[str]) -> list[str]:
    """Return each row's color from `choose_class_colors`, or gray if its class index has none."""
    return [
        class_colors[label] if 0 <= label < len(class_colors) else _UNKNOWN_CLASS_COLOR
        for label in labels
    ]


def color_by_rank(numbers: np.ndarray) -> list[str]:
    """Return each row's color, from dark for the lowest of `numbers` to light for the highest."""
    ranks = np.sort(numbers).searchsorted(numbers) / len(numbers)
    return list(map(to_hex, colormaps["viridis"](ranks)))


def plot_history(records: list[dict[str, float]], best_epoch: float) -> str:
    """Plot each loss term and the validation metric by epoch, with a line at `best_epoch`."""
    figure = Figure((9, 4.8), layout="constrained")
    *loss_axes, metric_axes = figure.subplots(2, 3).ravel()
    epochs = [record["epoch"] for record in records]
    for axes, key in zip(loss_axes, _LOSS_KEYS, strict=True):
        axes.plot(epochs, [record[key] for record in records], ".-")
        axes.set_title("total loss" if key == "loss" else key.replace("_", "-"))
    metric_name = "r2" if "val_r2" in records[0] else "accuracy"
    for split, legend in _LEGEND_BY_SPLIT.items():
        if (key := f"{split}_{metric_name}") in records[0]:
            metric_axes.plot(epochs, [record[key] for record in records], ".-", label=legend)
    metric_axes.set_title(f"validation {METRICS[metric_name].name}")
    if metric_name == "accuracy":
        metric_axes.yaxis.set_major_formatter(PercentFormatter(1))
    metric_axes.legend()
    for axes in (*loss_axes, metric_axes):
        axes.axvline(best_epoch, color="grey", linestyle=":")
    figure.supxlabel("epoch", size="medium")
    return _encode_figure(figure)


def plot_calibration(metrics_by_legend: dict[str, dict[str, Any]]) -> str:
    """Plot a reliability diagram, with one curve for each split's "calibration" bins."""
    figure = Figure((5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for legend, metrics in metrics_by_legend.items():
        bins = metrics["calibration"]
        confidences, accuracies, bin_sizes = (
            np.array([calibration_bin[key] for calibration_bin in bins])
            for key in ("confidence", "accuracy", "nodes")
        )
        axes.plot(confidences, accuracies, linewidth=1, label=legend)
        axes.scatter(confidences, accuracies, s=8 + 150 * bin_sizes / bin_sizes.sum())
    axes.set(xlabel="predicted probability", ylabel="accuracy")
    figure.legend(loc="outside lower center")
    return _encode_figure(figure)


def plot_regression_calibration(metrics_by_legend: dict[str, dict[str, Any]]) -> str:
    """Plot the mean label and the intervals' coverage against each decile's mean prediction."""
    figure = Figure((9, 4.5), layout="constrained")
    label_axes, coverage_axes = figure.subplots(1, 2)
    for legend, metrics in metrics_by_legend.items():
        predictions, labels, coverages = (
            [decile[key] for decile in metrics["calibration"]]
            for key in ("prediction", "label", "coverage")
        )
        label_axes.plot(predictions, labels, ".-", label=legend)
        coverage_axes.plot(predictions, coverages, ".-")
    label_axes.axline((labels[0], labels[0]), slope=1, color="grey", linestyle=":")
    label_axes.set(xlabel="prediction", ylabel="mean label")
    coverage_axes.axhline(DEFAULT_COVERAGE, color="grey", linestyle=":")
    coverage_axes.set(xlabel="prediction", ylabel="interval coverage")
    coverage_axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center")
    return _encode_figure(figure)


def plot_precision_recall(metrics_by_legend: dict[str, dict[str, Any]]) -> str:
    """Plot each split's precision-recall curve.

    A dot marks the decision rule's operating point, and a dotted line the precision of a random
    classifier.
    """
    figure = Figure((5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for legend, metrics in metrics_by_legend.items():
        precisions, recalls = np.array(metrics["precision_recall"]).T
        (line,) = axes.step([0, *recalls], [precisions[0], *precisions], where="pre", label=legend)
        color = line.get_color()
        operating_point = next(
            row for row in metrics["per_class"] if row["class"] == metrics["positive"]
        )
        axes.scatter(operating_point["recall"], operating_point["precision"], color=color)
        axes.axhline(metrics["positives"] / metrics["nodes"], color=color, linestyle=":")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    figure.legend(loc="outside lower center")
    return _encode_figure(figure)


def plot_embeddings(embeddings: np.ndarray, point_colors: list[str]) -> str:
    """Plot a t-SNE (van der Maaten and Hinton, 2008) projection, as in the cMLPs paper's Fig. 4.

    With at most 10 rows, or constant embeddings, the first two dimensions are plotted instead.

    Args:
        embeddings: The last hidden layer, shape (row_count, hidden_width).
        point_colors: One for each row.
    """
    points = embeddings[:, :2]
    if len(embeddings) > 10 and np.ptp(embeddings, axis=0).any():
        tsne = TSNE(perplexity=min(30, len(embeddings) // 3), max_iter=500, random_state=0)
        points = tsne.fit_transform(embeddings)
    figure = Figure((7.5, 6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=10, c=point_colors)
    axes.set_axis_off()
    return _encode_figure(figure)


def _encode_figure(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
