"""DeepLIFT through the link network.

The baseline has no links, but the network's gates make its output jump at the first link. So the
difference is taken in two steps, through a reference: the baseline with as many links as the row,
each to an average id, whose vector is 0. The step to the reference is `LINK_COUNT_NAME`'s
contribution. The step from there to the row is split among its features and its links.
"""

from typing import NamedTuple, Self

import numpy as np

from ..encoders import values
from ..engines import linked
from ..links.id_index import UNKNOWN_INDEX
from ..links.pooling import mark_first, pool_links
from ..links.resolver import ResolvedLinks
from ..modelfile.links import COUNT_FEATURE_COUNT, IN_SUFFIX, OUT_SUFFIX, LinkModel
from .deeplift import compute_relu_multipliers

LINK_COUNT_NAME = "number of known links"

_IDENTITY_GATES = np.array([1, 0, 0], np.float32)  # for a row without links


class NamedLinks(NamedTuple):
    """A batch's distinct links to known ids, sorted by row.

    Attributes:
        indices: Shape (4, link_count): each link's row, channel, vector, and index in `names`.
        names: Such as "device: d17".
        vectors: `LinkResolver.vectors`.
    """

    indices: np.ndarray
    names: list[str]
    vectors: np.ndarray

    @classmethod
    def from_resolved(cls, links: ResolvedLinks, vectors: np.ndarray) -> Self:
        """Name each link by its id space or edge type, without a direction, and its id."""
        names: list[str] = []
        chunks = [np.empty((4, 0), np.int64)]
        for group in links.groups:
            chunk = np.empty((4, len(group.ids)), np.int64)
            chunk[0] = group.row_indices
            chunk[2] = group.vector_indices
            chunk[3] = np.arange(len(names), len(names) + len(group.ids))
            prefix = group.link_name.removesuffix(OUT_SUFFIX).removesuffix(IN_SUFFIX)
            names += [f"{prefix}: {values.to_text(link_id)}" for link_id in group.ids]
            for channel_index in group.channel_indices:
                chunk[1] = channel_index
                chunks.append(chunk.compress(chunk[2] != UNKNOWN_INDEX, 1))
        indices = np.concatenate(chunks, 1)
        indices = indices.take(np.lexsort(indices[2::-1]), 1)
        is_first = mark_first(indices[0]) | mark_first(indices[1]) | mark_first(indices[2])
        return cls(indices.compress(is_first, 1), names, vectors)

    def select_rows(self, start: int, stop: int) -> "NamedLinks | None":
        """Return the links of the rows from `start` to `stop`, renumbered from 0, or None."""
        first, last = self.indices[0].searchsorted([start, stop])
        indices = self.indices[:, first:last].copy()
        indices[0] -= start
        return NamedLinks(indices, self.names, self.vectors) if last > first else None


class LinkPass:
    """One block's forward pass through the link network, which `run_backward` continues.

    Args:
        model: The link model.
        links: The block's links.
        base_output: The base network's output "linking", shape (row_count, output_count).
        baseline_output: That of the baseline, shape (1, output_count).

    Attributes:
        logits: The logits with links, shape (row_count, class_count).
    """

    def __init__(
        self,
        model: LinkModel,
        links: NamedLinks,
        base_output: np.ndarray,
        baseline_output: np.ndarray,
    ) -> None:
        row_count = len(base_output)
        channel_count = len(model.channels)
        self._links = links
        self._output_count = base_output.shape[1]
        self._parameters = parameters = linked.LinkParameters.from_model(model)
        class_count = len(parameters.output_bias)
        pooled, self._link_counts, total_counts, gates = pool_links(
            model, links.vectors, links.indices[:3], row_count
        )
        has_links = total_counts[:, None] > 0
        self._gates = np.where(has_links, gates, _IDENTITY_GATES)

        def run_network(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            hidden, logits = linked.run_link_network(parameters, output, pooled, self._gates)
            return hidden, np.where(has_links, logits, output[:, :class_count])

        hidden, self.logits = run_network(base_output)
        pooled.reshape(row_count, channel_count, -1)[..., :-COUNT_FEATURE_COUNT] = 0
        reference_hidden, reference_logits = run_network(baseline_output)
        self._relu_multipliers = compute_relu_multipliers(hidden, reference_hidden)
        self._reference_differences = reference_logits - baseline_output[:, :class_count]

    def run_backward(self, multipliers: np.ndarray) -> tuple[np.ndarray, list[dict[str, float]]]:
        """Return the multipliers of `base_output`, and each row's link contributions by name.

        `multipliers` are those of `logits`.
        """
        class_count = multipliers.shape[1]
        gates = self._gates
        hidden_multipliers = (gates[:, 1:2] * multipliers).dot(self._parameters.output_weight.T)
        hidden_multipliers *= self._relu_multipliers
        unit_multipliers = np.concatenate([hidden_multipliers, gates[:, 2:] * multipliers], 1)
        input_multipliers = unit_multipliers.dot(self._parameters.input_weight.T)
        logit_multipliers = gates[:, :1] * multipliers + input_multipliers[:, :class_count]
        output_multipliers = np.concatenate([logit_multipliers, hidden_multipliers], 1)

        row_indices, channel_indices, vector_indices, name_indices = self._links.indices
        pooled_multipliers = input_multipliers[:, class_count:].reshape(
            *self._link_counts.shape, -1
        )
        link_values = np.vecdot(
            pooled_multipliers[row_indices, channel_indices, :-COUNT_FEATURE_COUNT],
            self._links.vectors.take(vector_indices, 0),
        )
        link_values /= self._link_counts[row_indices, channel_indices] + 1  # as in pooling
        count_values = np.vecdot(multipliers, self._reference_differences)
        values_by_row = [{LINK_COUNT_NAME: value} for value in count_values.tolist()]
        for row_index, name_index, value in zip(
            row_indices.tolist(), name_indices.tolist(), link_values.tolist(), strict=True
        ):
            value_by_name = values_by_row[row_index]
            name = self._links.names[name_index]
            value_by_name[name] = value_by_name.get(name, 0.0) + value
        return output_multipliers[:, : self._output_count], values_by_row
