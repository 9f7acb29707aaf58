"""Refit the link network's output layer on the labeled nodes that updates add.

The *output layer* is all that is linear in the logits: the linear units' weights, "output.weight"
and "output.bias". An added node is an *example* that the network has not seen: the layer's inputs
just before the node is added, and its label. The model keeps an evenly spaced sample of the
examples. Whenever their count reaches a *step*, the trained layer gets a new correction, fitted on
the sample up to that step. Neither depends on how the nodes were batched.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..engines.linked import LinkParameters, run_link_network
from ..links.pooling import pool_links
from ..modelfile.head import Head
from ..modelfile.links import COUNT_FEATURE_COUNT, LinkModel
from .batches import NodeBatch
from .columns import GROWTH_CODE_SCALE
from .linear_fit import fit_linear_correction
from .replay import replay_links
from .store import LinkStore

# A step is a multiple of 128 with at most 4 significant bits, so large steps are 6 to 12% apart.
_MIN_STEP_BIT_COUNT = 7
_SIGNIFICANT_BIT_COUNT = 4
_MAX_SAMPLE_SIZE = 4096
_MAX_SAMPLE_VALUE_COUNT = 2**21
# The more labels the network was trained on, the more examples it takes to change it.
_PENALTY_PER_TRAINING_LABEL = 0.2
_MIN_PENALTY = 50.0
# Added to each input's variance, so that one that barely varies in the sample is not amplified.
_VARIANCE_FLOOR = 0.01
_GROWTH_COLUMN = -1 - COUNT_FEATURE_COUNT  # of a channel's pooled features


class _RawExamples(NamedTuple):
    """Examples before pooling, which is deferred because it is much faster for many at once."""

    ordinals: np.ndarray
    base_output: np.ndarray
    labels: np.ndarray
    links: np.ndarray  # as `replay_links` returns
    vectors: np.ndarray


class LearningState(NamedTuple):
    """The immutable state of `LinkLearner`.

    Attributes:
        example_count: The number of examples so far. An example's *ordinal* is its index in them.
        sample: The tensor "state.examples", up to the last step or load.
        raw_examples: The later examples of the sample.
        weights: The link network's tensors that differ from the loaded model's.
    """

    example_count: int
    sample: np.ndarray
    raw_examples: tuple[_RawExamples, ...]
    weights: dict[str, np.ndarray]


class LinkLearner:
    """Learns from the nodes that are added to `store`, which holds `links` and has node targets.

    Attributes:
        state: The caller replaces it by the result of `prepare_state`.
    """

    def __init__(self, links: LinkModel, store: LinkStore, head: Head) -> None:
        tensors = links.tensors
        self._links = links
        self._store = store
        self._head = head
        self._hidden_width, self._class_count = tensors["output.weight"].shape
        output_layer = np.vstack(
            [
                tensors["input.weight"][:, self._hidden_width :],
                tensors["output.weight"],
                tensors["output.bias"],
            ]
        )
        self._fitted_layer = tensors.get("state.output_layer", output_layer)
        fitted_tensors = tensors | self._build_weights(self._fitted_layer)
        self._fitted_parameters = LinkParameters.from_model(replace(links, tensors=fitted_tensors))
        node_count, link_count, labeled_link_count = store.fitted_totals[store.node_space_index]
        training_label_count = node_count * labeled_link_count / max(link_count, 1)
        self._penalty = max(_PENALTY_PER_TRAINING_LABEL * training_label_count, _MIN_PENALTY)
        empty_sample = np.zeros((0, links.example_size), np.float32)
        self._max_sample_size = min(_MAX_SAMPLE_SIZE, _MAX_SAMPLE_VALUE_COUNT // links.example_size)
        self.state = LearningState(
            example_count=int(tensors.get("state.example_count", np.zeros(1)).item()),
            sample=tensors.get("state.examples", empty_sample),
            raw_examples=(),
            weights={},
        )

    def prepare_state(self, batch: NodeBatch, base_output: np.ndarray) -> LearningState:
        """Return the state after `batch`, whose rows have the engine's "linking" `base_output`."""
        old_count, sample, raw_examples, weights = self.state
        row_indices = (batch.is_new & batch.is_labeled).nonzero()[0]
        count = old_count + len(row_indices)
        step, stride = self._find_step(count)
        first_sampled = -old_count % stride  # the first example whose ordinal `stride` divides
        row_indices = row_indices[first_sampled::stride]
        if len(row_indices):
            examples = _RawExamples(
                np.arange(old_count + first_sampled, count, stride),
                base_output[row_indices],
                batch.labels[row_indices],
                *replay_links(self._store, batch, row_indices),
            )
            raw_examples += (examples,)
        if step > old_count:
            old_stride = self._find_step(old_count)[1]
            sample = self._append_examples(sample[:: stride // old_stride], raw_examples, stride)
            raw_examples = ()
            correction = self._fit_correction(sample[: math.ceil(step / stride)])
            weights = self._build_weights(self._fitted_layer + correction)
        return LearningState(count, sample, raw_examples, weights)

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Return the link model's tensors that the examples have added or changed."""
        count, sample, raw_examples, weights = self.state
        if not count:
            return {}
        return weights | {
            "state.examples": self._append_examples(sample, raw_examples, 1),
            "state.example_count": np.array([count], np.int64),
            "state.output_layer": self._fitted_layer,
        }

    def _find_step(self, example_count: int) -> tuple[int, int]:
        """Return the last step up to `example_count`, and the stride of the sample's ordinals."""
        shift = max(example_count.bit_length() - _SIGNIFICANT_BIT_COUNT, _MIN_STEP_BIT_COUNT)
        step = example_count >> shift << shift
        return step, 1 << (step // self._max_sample_size).bit_length()

    def _build_weights(self, output_layer: np.ndarray) -> dict[str, np.ndarray]:
        """Return the tensors that `output_layer`, laid out as "state.output_layer", is part of."""
        input_weight = self._links.tensors["input.weight"].copy()
        linear_weight, output_weight, (output_bias,) = np.vsplit(
            output_layer.astype(np.float32), [len(input_weight), -1]
        )
        input_weight[:, self._hidden_width :] = linear_weight
        return {
            "input.weight": input_weight,
            "output.weight": output_weight,
            "output.bias": output_bias,
        }

    def _append_examples(
        self, sample: np.ndarray, raw_examples: tuple[_RawExamples, ...], stride: int
    ) -> np.ndarray:
        """Return `sample`, followed by the `raw_examples` whose ordinal `stride` divides."""
        if not raw_examples:
            return np.ascontiguousarray(sample)
        model = self._links
        ordinal_chunks, output_chunks, label_chunks, link_chunks, vector_chunks = zip(
            *raw_examples, strict=True
        )
        base_output = np.concatenate(output_chunks)
        links = np.concatenate(link_chunks, 1)
        row_offsets = np.cumsum([0, *map(len, ordinal_chunks[:-1])])
        links[0] += row_offsets.repeat(list(map(len, vector_chunks)))
        # A row's links to one id must share a vector, to be recognized as duplicates.
        _, first_links, links[2] = np.unique(
            links[2] * len(base_output) + links[0], return_index=True, return_inverse=True
        )
        vectors = np.concatenate(vector_chunks)[first_links]
        pooled, _, link_counts, gates = pool_links(model, vectors, links, len(base_output))
        hidden, logits = run_link_network(self._fitted_parameters, base_output, pooled, gates)
        pooled = pooled.reshape(len(pooled), len(model.channels), -1)
        columns = [
            link_counts[:, None],
            logits,
            np.concatenate(label_chunks),
            gates[:, 2:] * base_output[:, : self._class_count],
            gates[:, 2:] * pooled[:, model.space_channel_indices].reshape(len(pooled), -1),
            gates[:, 1:2] * hidden.clip(min=0),
        ]
        examples = np.hstack(columns, dtype=np.float32)
        return np.vstack([sample, examples[np.concatenate(ordinal_chunks) % stride == 0]])

    def _fit_correction(self, sample: np.ndarray) -> np.ndarray:
        """Return the change in the output layer that fits the rows of `sample` that have links."""
        class_count = self._class_count
        channel_indices = self._links.space_channel_indices
        correction = np.zeros(self._fitted_layer.shape)
        sample = sample[sample[:, 0] > 0, 1:].astype(np.float64)
        if not len(sample):
            return correction
        logits, labels, inputs = np.hsplit(sample, [class_count, 2 * class_count])
        # As in the trained network, the growth is only subtracted from the log link count.
        pooled_slice = slice(class_count, -self._hidden_width)
        pooled = inputs[:, pooled_slice].reshape(len(inputs), len(channel_indices), -1)
        pooled[..., -1] -= pooled[..., _GROWTH_COLUMN] / GROWTH_CODE_SCALE
        pooled[..., _GROWTH_COLUMN] = 0
        mean = inputs.mean(0)
        scale = (inputs.var(0) + _VARIANCE_FLOOR) ** -0.5
        weight = scale[:, None] * fit_linear_correction(
            self._head, (inputs - mean) * scale, logits, labels, self._penalty
        )
        layer_weight = correction[:-1]
        layer_weight[:class_count] = weight[:class_count]
        layer_weight[-self._hidden_width :] = weight[-self._hidden_width :]
        channel_weights = layer_weight[pooled_slice].reshape(-1, pooled.shape[2], class_count)
        channel_weights[channel_indices] = weight[pooled_slice].reshape(*pooled.shape[1:], -1)
        channel_weights[:, _GROWTH_COLUMN] = -channel_weights[:, -1] / GROWTH_CODE_SCALE
        correction[-1] = -mean @ weight
        return correction
