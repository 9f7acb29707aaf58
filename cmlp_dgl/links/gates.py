"""Degree-dependent weights of the base logits, the link network and the teacher features.

    logits = g[0] * base_logits + g[1] * correction + g[2] * Σ_k w[k] * teacher_features[k] + bias

where g = bucket_weights[gate_set, floor(log2(link_count))] and w = teacher_feature_weights. All are
fitted on validation nodes, whose labels are in no vector.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cmlp_dgl.training import stacking
from cmlp_dgl.training.task import Task
from runtime.links.pooling import get_bucket_indices
from runtime.modelfile.gate_sets import GateSelector, compute_band_keys

_BUCKET_COUNT = 8  # 1 link, 2 to 3, 4 to 7, ..., 128 or more
# The L2 penalty is added to the summed cross-entropy, so it is worth about that many nodes.
_L2_STRENGTH = 10.0
_REFIT_L2_STRENGTH = 2.0  # lower, since a gate may be far from its default


class GateExamples(NamedTuple):
    """The rows that gates are fitted on. The first four fields are those of `LinkExamples`.

    Attributes:
        logit_terms: The base logits, the correction, then the teacher features, centered, shape
            (row_count, 2 + teacher_feature_count, class_count).
        targets: One-hot labels, shape (row_count, class_count).
        row_weights: The weight of each row's loss.
    """

    nodes: np.ndarray
    has_edge_dropout: np.ndarray
    has_channel_links: np.ndarray
    link_counts: np.ndarray
    logit_terms: np.ndarray
    targets: np.ndarray
    row_weights: np.ndarray

    def select_rows(self, mask: np.ndarray) -> "GateExamples":
        """Return the rows in `mask`."""
        return GateExamples(*(field[mask] for field in self))

    def merge_terms(self, teacher_feature_weights: np.ndarray) -> np.ndarray:
        """Return the three terms that the gates multiply, shape (3, row_count, class_count)."""
        terms = self.logit_terms.swapaxes(0, 1)
        weights = teacher_feature_weights.astype(terms.dtype)
        return np.stack([*terms[:2], np.tensordot(weights, terms[2:], 1)])


class LinkedLogits(NamedTuple):
    """Logits with links, and for each of their rows its node and its interval's band key."""

    nodes: np.ndarray
    logits: np.ndarray
    band_keys: np.ndarray


@dataclass(frozen=True)
class DegreeGates:
    """The fitted parameters of the module's formula.

    Attributes:
        teacher_feature_weights: Shape (teacher_feature_count,).
        bucket_weights: Shape (gate_set_count, bucket_count, 3), non-negative.
        bias: Shape (class_count,).
        selector: Selects each row's gate set.
    """

    teacher_feature_weights: np.ndarray
    bucket_weights: np.ndarray
    bias: np.ndarray
    selector: GateSelector

    def compute_logits(self, examples: GateExamples) -> np.ndarray:
        """Return the gated logits, shape (row_count, class_count)."""
        set_indices = self.selector.select_sets(examples.has_channel_links)
        buckets = get_bucket_indices(examples.link_counts, _BUCKET_COUNT)
        terms = examples.merge_terms(self.teacher_feature_weights)
        logits = np.einsum("rk,krc->rc", self.bucket_weights[set_indices, buckets], terms)
        return np.asarray(logits + self.bias, terms.dtype)

    def compute_losses(self, task: Task, examples: GateExamples) -> np.ndarray:
        """Return each row's cross-entropy."""
        return stacking.compute_row_losses(task, self.compute_logits(examples), examples.targets)

    def compute_linked_logits(self, examples: GateExamples, set_indices: Any) -> LinkedLogits:
        """Return the gated logits, with the band keys of the gate sets `set_indices`."""
        band_keys = compute_band_keys(set_indices, examples.link_counts)
        return LinkedLogits(examples.nodes, self.compute_logits(examples), band_keys)


def fit_degree_gates(task: Task, examples: GateExamples) -> DegreeGates:
    """Fit one weight per term, and then the three gates of a single gate set."""
    weights = stacking.fit_stacking_model(
        task,
        examples.logit_terms.swapaxes(0, 1),
        examples.targets,
        prior_weights=np.pad([1, 0.5], (0, examples.logit_terms.shape[1] - 2)),
        l2_strength=_L2_STRENGTH,
        row_weights=examples.row_weights,
    ).weights
    bucket_weights, bias = _fit_bucket_weights(task, examples, weights[2:], np.r_[weights[:2], 1])
    selector = GateSelector.create_default(examples.has_channel_links.shape[1])
    return DegreeGates(weights[2:], bucket_weights, bias, selector)


def refit_bucket_weights(task: Task, gates: DegreeGates, examples: GateExamples) -> DegreeGates:
    """Return `gates`, which have a single gate set, with `bucket_weights` fitted on `examples`."""
    buckets = get_bucket_indices(examples.link_counts, _BUCKET_COUNT)
    prior_gates = gates.bucket_weights[0, buckets].mean(0)
    bucket_weights, _ = _fit_bucket_weights(
        task, examples, gates.teacher_feature_weights, prior_gates, gates.bias
    )
    return replace(gates, bucket_weights=bucket_weights)


def _fit_bucket_weights(
    task: Task,
    examples: GateExamples,
    teacher_feature_weights: np.ndarray,
    prior_gates: np.ndarray,
    fixed_bias: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return one gate set, whose gates are linear in 1 / √link_count, and the fitted bias."""
    is_refit = fixed_bias is not None
    terms = examples.merge_terms(teacher_feature_weights)
    buckets = get_bucket_indices(examples.link_counts, _BUCKET_COUNT)
    inverse_roots = 2 ** (-np.arange(_BUCKET_COUNT, dtype=np.float32) / 2)
    inverse_roots -= np.average(inverse_roots[buckets], weights=examples.row_weights)
    coefficients, bias = stacking.fit_stacking_model(
        task,
        np.concatenate([terms, terms * inverse_roots[buckets, None]]),
        examples.targets,
        prior_weights=np.pad(prior_gates, (0, 3)),
        l2_strength=_REFIT_L2_STRENGTH if is_refit else _L2_STRENGTH,
        row_weights=examples.row_weights,
        min_weight=np.repeat([0, -np.inf], 3),
        max_bias=0 if is_refit else np.inf,
        offset=0 if fixed_bias is None else fixed_bias,
    )
    return np.maximum(coefficients[:3] + np.outer(inverse_roots, coefficients[3:]), 0)[None], bias
