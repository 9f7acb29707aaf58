"""Synthetic numeric tables with a graph, and new rows from the same distribution."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

_NEW_ROW_COUNT = 10_000
_MAX_INFORMATIVE_COLUMN_COUNT = 6  # for the structures "clusters" and "steps"


@dataclass(frozen=True)
class SyntheticTable:
    """A graph's arrays, and rows that are not in the graph."""

    features: np.ndarray
    labels: np.ndarray
    edges: np.ndarray
    split_masks: dict[str, np.ndarray] | None  # None: cmlp makes its 60/20/20 split
    new_features: np.ndarray
    new_labels: np.ndarray


@dataclass(frozen=True)
class TableDistribution:
    """The parameters of a synthetic table.

    Attributes:
        node_count: Rows in the graph.
        column_count: Numeric features.
        class_count: Classes, equally frequent unless `rare_class_fraction` is set.
        structure: "linear" is one Gaussian per class, "clusters" is four, and "steps" derives the
            label from thresholds on skewed columns.
        homophily: The fraction of edges drawn within a class. The others join random nodes.
        rare_class_fraction: The frequency of the last class.
        labels_per_class: If set, the table has a predefined split with this few training labels.
        signal: Scales the separation of the classes.
    """

    node_count: int
    column_count: int
    class_count: int = 2
    structure: Literal["linear", "clusters", "steps"] = "linear"
    homophily: float = 0.8
    rare_class_fraction: float | None = None
    labels_per_class: int | None = None
    signal: float = 1.0

    def sample_table(self, seed: int) -> SyntheticTable:
        """Sample a table. A class rarer than 1% gets six times as many new rows."""
        rng = np.random.default_rng([seed, self.node_count, self.column_count])
        new_row_count = _NEW_ROW_COUNT * (6 if (self.rare_class_fraction or 1) < 0.01 else 1)
        sample_rows = self._sample_step_rows if self.structure == "steps" else self._sample_mixture
        features, labels = sample_rows(self.node_count + new_row_count, rng)
        graph_labels = labels[: self.node_count]
        return SyntheticTable(
            features=features[: self.node_count],
            labels=graph_labels,
            edges=self._sample_edges(graph_labels, rng),
            split_masks=self._sample_split_masks(rng),
            new_features=features[self.node_count :],
            new_labels=labels[self.node_count :],
        )

    @property
    def _class_prior(self) -> np.ndarray:
        if not self.rare_class_fraction:
            return np.full(self.class_count, 1 / self.class_count)
        common_fraction = (1 - self.rare_class_fraction) / (self.class_count - 1)
        return np.append(np.full(self.class_count - 1, common_fraction), self.rare_class_fraction)

    @property
    def _informative_column_count(self) -> int:
        if self.structure == "linear":
            return self.column_count
        return min(self.column_count, _MAX_INFORMATIVE_COLUMN_COUNT)

    def _sample_step_rows(
        self, row_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return features, and labels whose logits are a sum of two-column threshold rules."""
        x = rng.normal(size=(row_count, self.column_count))
        logits = np.zeros((row_count, self.class_count))
        for _ in range(12):
            i, j = rng.integers(self._informative_column_count, size=2)
            rule = (x[:, i] > rng.normal() * 0.7) & (x[:, j] < rng.normal() * 0.7 + 0.7)
            class_effects = rng.normal(size=self.class_count)
            logits += np.outer(rule - rule.mean(), class_effects) * 1.3 * self.signal
        labels = (logits + np.log(self._class_prior) + rng.gumbel(size=logits.shape)).argmax(1)
        x[:, ::2] = np.exp(1.5 * x[:, ::2])
        return x.astype(np.float32), labels

    def _sample_mixture(
        self, row_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return features and labels from a Gaussian mixture."""
        x = rng.normal(size=(row_count, self.column_count))
        labels = rng.choice(self.class_count, row_count, p=self._class_prior)
        clusters_per_class, radius = (4, 2.2) if self.structure == "clusters" else (1, 1.1)
        dimension = self._informative_column_count
        centers = rng.normal(size=(self.class_count * clusters_per_class, dimension))
        centers -= centers.mean(0)
        centers *= radius * self.signal / np.sqrt(np.square(centers).sum(1).mean())
        clusters = labels * clusters_per_class + rng.integers(clusters_per_class, size=row_count)
        x[:, :dimension] += centers[clusters]
        return x.astype(np.float32), labels

    def _sample_edges(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return five edges per node, shape (2, edge_count)."""
        sources, targets = rng.integers(len(labels), size=(2, 5 * len(labels)))
        is_within_class = rng.random(len(sources)) < self.homophily
        for label in np.unique(labels):
            edge_mask = is_within_class & (labels[sources] == label)
            targets[edge_mask] = rng.choice(np.flatnonzero(labels == label), edge_mask.sum())
        return np.stack([sources, targets])

    def _sample_split_masks(self, rng: np.random.Generator) -> dict[str, np.ndarray] | None:
        if not self.labels_per_class:
            return None
        train_count = self.labels_per_class * self.class_count
        ranks = rng.permutation(self.node_count)
        train_mask = ranks < train_count
        test_mask = ranks >= 2.5 * train_count
        val_mask = ~train_mask & ~test_mask
        return {"train_mask": train_mask, "val_mask": val_mask, "test_mask": test_mask}


DISTRIBUTIONS = {
    "tiny-2": TableDistribution(300, 2, 3, "clusters"),
    "tiny-20": TableDistribution(300, 20, 3),
    "tiny-200": TableDistribution(300, 200, 2, homophily=0.5, signal=1.3),
    "small-none": TableDistribution(1000, 50, 4, homophily=0.0, signal=1.4),
    "small-steps": TableDistribution(1000, 10, 2, "steps", homophily=0.4),
    "wide": TableDistribution(3000, 200, 5, signal=1.5),
    "clusters": TableDistribution(3000, 20, 4, "clusters", homophily=0.5),
    "clusters-none": TableDistribution(3000, 8, 3, "clusters", homophily=0.0),
    "few-linear": TableDistribution(3000, 50, 4, labels_per_class=20, signal=1.5),
    "few-clusters": TableDistribution(3000, 10, 3, "clusters", labels_per_class=20),
    "few-none": TableDistribution(3000, 20, 3, homophily=0.0, labels_per_class=20, signal=1.4),
    "rare-8": TableDistribution(3000, 10, rare_class_fraction=0.08, signal=0.5),
    "rare-400": TableDistribution(20_000, 16, rare_class_fraction=0.0025, homophily=0.5),
    "big-steps": TableDistribution(10_000, 30, 3, "steps", homophily=0.3),
    "big-clusters": TableDistribution(30_000, 100, 5, "clusters"),
}
