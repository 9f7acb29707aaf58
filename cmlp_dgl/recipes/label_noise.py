"""Calibrate for noisy labels, whose accuracy saturates below 1 however large the logits are.

No temperature can express that. The served probabilities are therefore

    (1 - rate) * softmax(scale * logits) + rate / class_count

where `rate` is the fraction of labels that are drawn uniformly at random. Rows of a class that is
absent from training count as such labels.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax
from torch import Tensor

from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training.task import LOGIT_SCALE_BOUNDS, Task
from cmlp_dgl.training.training_data import TrainingData
from runtime.modelfile.head import Head
from runtime.modelfile.links import LinkModel

# A lower rate changes no probability by 0.05, and is not worth an extra step in each prediction.
_MIN_RATE = 0.05
_MAX_RATE = 0.9
_MIN_LOG_LIKELIHOOD_RATIO = 3.0  # against temperature scaling: a significance level of about 1%
_MAX_LOGIT_COUNT = 50_000  # rows * classes, per validation set


class LabelNoise(NamedTuple):
    """The parameters of the module's formula: the noise rate, and one scale per validation set."""

    rate: float
    scales: list[float]

    def compute_probabilities(self, task: Task, logits: Tensor, set_index: int = 0) -> np.ndarray:
        """Apply the module's formula in float64, with the scale of validation set `set_index`."""
        probabilities = task.compute_probabilities(self.scales[set_index] * logits.cpu().double())
        return np.asarray(Head(label_noise=self.rate).add_label_noise(probabilities))


def _compute_losses(
    parameters: np.ndarray, validation_sets: Sequence[tuple[np.ndarray, np.ndarray]]
) -> list[np.ndarray]:
    """Return each set's cross-entropy per row. `parameters` is the rate, then each set's scale."""
    rate, *scales = parameters
    losses = []
    for scale, (logits, labels) in zip(scales, validation_sets, strict=True):
        label_probabilities = softmax(scale * logits, axis=1)[np.arange(len(labels)), labels]
        losses.append(-np.log((1 - rate) * label_probabilities + rate / logits.shape[1] + 1e-12))
    return losses


def estimate_unknown_fraction(training_data: TrainingData) -> float:
    """Estimate the fraction of new rows whose class is absent from training.

    This is the Good-Turing estimate: the fraction of labels whose class occurs exactly once.
    """
    labels = training_data.get_labels(np.flatnonzero(training_data.labels >= 0))
    return float(np.mean(training_data.target.compute_group_sizes(labels) == 1))


def fit_label_noise(
    task: Task,
    validation_sets: Sequence[tuple[np.ndarray, np.ndarray]],
    unknown_fraction: float = 0.0,
) -> LabelNoise:
    """Fit one noise rate, and a scale for each set of logits, by maximum likelihood.

    Args:
        task: Only exclusive classes have label noise.
        validation_sets: Pairs of logits, shape (row_count, class_count), and labels, shape
            (row_count,), such as those of a model without and with its links.
        unknown_fraction: Adds to the rate, because no validation row has an unknown class.

    Returns:
        The fit, if it is clearly better than a temperature for some set, and otherwise scales of 1.
    """
    no_noise = LabelNoise(0.0, [1.0] * len(validation_sets))
    if task.is_multilabel:
        return no_noise
    subsampled_sets = []
    for logits, labels in validation_sets:
        rows = subsample_evenly(np.arange(len(labels)), _MAX_LOGIT_COUNT // logits.shape[1] + 1)
        subsampled_sets.append((logits[rows].astype(np.float64), labels[rows]))

    def fit_parameters(max_rate: float) -> tuple[list[float], np.ndarray]:
        """Return the rate and the scales, and each set's summed loss."""
        parameters = minimize(
            lambda parameters: sum(map(np.mean, _compute_losses(parameters, subsampled_sets))),
            [max_rate / 4, *no_noise.scales],
            bounds=[(0, max_rate), *[LOGIT_SCALE_BOUNDS] * len(subsampled_sets)],
            options={"ftol": 1e-6},
        ).x
        losses = _compute_losses(parameters, subsampled_sets)
        return parameters.tolist(), np.array([row_losses.sum() for row_losses in losses])

    (rate, *scales), losses = fit_parameters(_MAX_RATE)
    if (fit_parameters(0)[1] - losses).max() < _MIN_LOG_LIKELIHOOD_RATIO:
        rate, scales = no_noise
    rate += (1 - rate) * unknown_fraction
    return LabelNoise(rate, scales) if rate >= _MIN_RATE else no_noise


def scale_links(links: LinkModel, base_scale: float, linked_scale: float) -> LinkModel:
    """Return a link model whose output logits are multiplied by `linked_scale`.

    It expects base logits that have been multiplied by `base_scale`.
    """
    class_count = len(links.tensors["output.bias"])
    input_weight = links.tensors["input.weight"].copy()
    input_weight[:class_count] /= base_scale
    gates = links.tensors["gates"] * linked_scale
    gates[:, 0] /= base_scale
    output_bias = links.tensors["output.bias"] * linked_scale
    scaled = {"input.weight": input_weight, "gates": gates, "output.bias": output_bias}
    return replace(links, tensors=links.tensors | scaled)
