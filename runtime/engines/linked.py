"""The link network, which corrects a row's base logits from the pooled vectors of its links.

With the tensors that docs/model-file.md lists under "links.":

    inputs = [base_logits, pooled features of each channel]
    [hidden, linear] = inputs @ input.weight + input.bias
    correction = ReLU(hidden + row_term) @ output.weight
    g = gates_by_set[gate_set, min(floor(log2(link_count)), bucket_count - 1)]
    logits = g[0] * base_logits + g[1] * correction + g[2] * linear + output.bias

`compute_pooled_features` defines the pooled features. `row_term` is the row's standardized features
times row.weight plus its bin activations times row.bins, or 0 without those tensors. An engine
returns [base_logits, row_term] as the output "linking". A row without links keeps its base logits.
"""

import sys
import weakref
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from ..links.pooling import compute_pooled_features, get_bucket_indices, pool_links
from ..links.resolver import LinkResolver, ResolvedLinks, RowLinks
from ..modelfile.links import COUNT_FEATURE_COUNT, LinkModel
from . import numpy_ops
from .forking import delay_fork
from .network import FoldedNetwork, OutputKind

_PARAMETER_NAMES = ("input.weight", "input.bias", "output.weight", "output.bias")
# A block ends with the row that reaches either count, to keep its gathered vectors in the cache.
_BLOCK_LINK_COUNT = 2**17
_BLOCK_ROW_COUNT = 4096


class LinkParameters(NamedTuple):
    """The link network's tensors `_PARAMETER_NAMES`, as NumPy arrays or torch tensors."""

    input_weight: Any
    input_bias: Any
    output_weight: Any
    output_bias: Any

    @classmethod
    def from_model(cls, links: LinkModel) -> Self:
        """Return the arrays of `links`."""
        return cls._make(links.tensors[name] for name in _PARAMETER_NAMES)


def run_link_network(
    parameters: LinkParameters, base_output: Any, pooled: Any, gates: Any
) -> tuple[Any, Any]:
    """Apply the module's formula, and return the input of its ReLU and the logits.

    `base_output` is an engine's output "linking", for each row or one for all rows. `pooled` and
    `gates` have each row's pooled features and g.
    """
    input_weight, input_bias, output_weight, output_bias = parameters
    hidden_width, class_count = output_weight.shape
    base_logits = base_output[:, :class_count]
    row_term = base_output[:, class_count:]
    projected = (
        base_logits @ input_weight[:class_count] + pooled @ input_weight[class_count:] + input_bias
    )
    projected[:, : row_term.shape[1]] += row_term
    hidden = projected[:, :hidden_width]
    correction = hidden.clip(min=0) @ output_weight
    linear = projected[:, hidden_width:]
    logits = (
        gates[:, :1] * base_logits
        + gates[:, 1:2] * correction
        + gates[:, 2:] * linear
        + output_bias
    )
    return hidden, logits


class BatchLinkHead:
    """Runs the link network on a batch: in NumPy for an array, or on a torch tensor's device.

    Attributes:
        links: Has the network's current weights. `resolver` has the current ids and vectors.
    """

    def __init__(self, links: LinkModel) -> None:
        self.resolver = LinkResolver(links)
        self._class_count = len(links.tensors["output.bias"])
        self.set_link_network(links)

    def set_link_network(self, links: LinkModel) -> None:
        """Use the weights of `links`, whose shapes are the same as before."""
        self.links = links
        self._parameters_by_device = {"host": LinkParameters.from_model(links)}

    def compute_logits(self, base_output: Any, links: ResolvedLinks) -> Any:
        """Return the logits with links, shape (row_count, class_count).

        Args:
            base_output: An engine's output "linking", as an array or a tensor. Its logits are
                overwritten, and the result is a view of them.
            links: The links of the same rows.
        """
        triples = links.stack_known_links()
        triples = triples[:, triples[0].argsort(kind="stable")]
        link_count = triples.shape[1]
        start = 0
        while start < link_count:
            last_row = min(
                triples[0, min(start + _BLOCK_LINK_COUNT, link_count) - 1],
                triples[0, start] + _BLOCK_ROW_COUNT,
            )
            stop = triples[0].searchsorted(last_row, "right")
            block = triples[:, start:stop]
            start = stop
            # Renumber the block's rows from 0, skipping those without links.
            row_indices, block[0] = np.unique(block[0], return_inverse=True)
            pooled = pool_links(self.links, self.resolver.vectors, block, len(row_indices))
            logits = self._compute_block(base_output[row_indices], pooled.features, pooled.gates)
            base_output[row_indices, : self._class_count] = logits
        return base_output[:, : self._class_count]

    @delay_fork
    def _compute_block(self, base_output: Any, pooled: Any, gates: Any) -> Any:
        """Return the logits of rows that all have links."""
        device = "host" if isinstance(base_output, np.ndarray) else base_output.device
        if device != "host":
            torch = sys.modules["torch"]
            # In float64, the caller's TF32 and autocast settings do not apply.
            if device not in self._parameters_by_device:
                self._parameters_by_device[device] = LinkParameters._make(
                    torch.tensor(parameter).to(device).double()
                    for parameter in self._parameters_by_device["host"]
                )
            pooled = torch.from_numpy(pooled).to(device).double()
            gates = torch.from_numpy(gates).to(device)
            base_output = base_output.double()
        _, logits = run_link_network(self._parameters_by_device[device], base_output, pooled, gates)
        return logits if device == "host" else logits.float()


class SingleRowLinkHead:
    """Runs the link network on one row in two matrix products, since call overhead dominates.

    Both products read one vector, `state`:

        [base_logits, hidden units, each channel's pooled vector, each channel's count features]

    Only the channels with links appear. The hidden units hold `row_term` for the first product,
    and their activations for the second. Biases and gates are folded into the two matrices.
    """

    def __init__(self, links: LinkModel, network: FoldedNetwork) -> None:
        self._links = links
        hidden_width, self._class_count = links.tensors["output.weight"].shape
        self._base_output_slice = slice(0, network.extra_column_count or self._class_count)
        self._hidden_slice = slice(self._class_count, self._class_count + hidden_width)
        self._zeros = np.zeros(hidden_width, np.float32)
        # Bound methods would form a cycle, which keeps a replaced model's vectors in memory.
        proxy = weakref.proxy(self)
        self._get_plan = lru_cache(maxsize=1024)(partial(type(self)._build_plan, proxy))
        self._get_weights = lru_cache(maxsize=64)(partial(type(self)._build_weights, proxy))
        self._decision_offsets = network.decision_offsets
        ops = numpy_ops.create_single_row_ops(1, self._class_count)
        self._to_probabilities = getattr(ops, network.activation)

    def _build_plan(self, channel_counts: tuple[int, ...]) -> tuple[Any, ...]:
        """Return (initial_state, pooling_steps, hidden_weight, logit_weight) for a row.

        `channel_counts` is as in `RowLinks`. `initial_state` has only its count features set. A
        pooling step is (pooling_weights, the slice of the row's vectors to pool, the slice of
        `state` to write).
        """
        channel_indices = channel_counts[::2]
        link_counts = channel_counts[1::2]
        vector_size = self._links.tensors["vectors"].shape[1]
        # Pooling the scalar 1 gives each channel's pooling weight, followed by its count features.
        unit_features = compute_pooled_features(
            np.ones((len(link_counts), 1)), np.array(link_counts)
        )
        pooling_steps = []
        link_offset = 0
        state_offset = self._hidden_slice.stop
        for link_count, pooling_weight in zip(link_counts, unit_features[:, 0], strict=True):
            link_slice = slice(link_offset, link_offset + link_count)
            state_slice = slice(state_offset, state_offset + vector_size)
            pooling_steps.append((np.full(link_count, pooling_weight), link_slice, state_slice))
            link_offset += link_count
            state_offset += vector_size
        total_link_count = sum(
            link_count
            for channel_index, link_count in zip(channel_indices, link_counts, strict=True)
            if channel_index in self._links.space_channel_indices
        )
        bucket_count = self._links.gates_by_set.shape[1]
        bucket = int(get_bucket_indices(np.array(total_link_count), bucket_count))
        count_features = unit_features[:, 1:].ravel()
        initial_state = np.concatenate([np.zeros(state_offset, np.float32), count_features])
        return initial_state, pooling_steps, *self._get_weights(channel_indices, bucket)

    def _build_weights(self, channel_indices: tuple[int, ...], bucket: int) -> list[np.ndarray]:
        """Return the matrices from `state` to the hidden units and to the logits."""
        class_count = self._class_count
        hidden_width = len(self._zeros)
        input_weight, input_bias, output_weight, output_bias = LinkParameters.from_model(
            self._links
        )
        set_index = self._links.gate_selector.select_row_set(channel_indices)
        base_gate, correction_gate, linear_gate = self._links.gates_by_set[set_index, bucket]
        weight_by_channel = input_weight[class_count:].reshape(
            len(self._links.channels), -1, hidden_width + class_count
        )
        vector_weights, count_weights = np.split(
            weight_by_channel[[*channel_indices]], [-COUNT_FEATURE_COUNT], axis=1
        )
        row_term_weight = np.eye(hidden_width, hidden_width + class_count, dtype=np.float32)
        projection = np.vstack(
            [input_weight[:class_count], row_term_weight, *vector_weights, *count_weights]
        )
        # The last channel's feature min(link_count, 1) is always 1, so its row carries the biases.
        projection[-COUNT_FEATURE_COUNT] += input_bias
        logit_weight = linear_gate * projection[:, hidden_width:]
        logit_weight[:class_count] += base_gate * np.eye(class_count, dtype=np.float32)
        logit_weight[self._hidden_slice] = correction_gate * output_weight
        logit_weight[-COUNT_FEATURE_COUNT] += output_bias
        return [np.asfortranarray(projection[:, :hidden_width]), np.asfortranarray(logit_weight)]

    def predict_row(
        self, base_output: np.ndarray, links: RowLinks, output: OutputKind
    ) -> np.ndarray:
        """Return the class index, shape (1,), for "labels", else probabilities, (1, class_count).

        `base_output` is an engine's output "linking" for one row.
        """
        channel_counts, vector_indices, vectors = links
        if channel_counts:
            initial_state, pooling_steps, hidden_weight, logit_weight = self._get_plan(
                channel_counts
            )
            state = initial_state.copy()
            vectors = vectors.take(vector_indices, 0)
            state[self._base_output_slice] = base_output
            for pooling_weights, link_slice, state_slice in pooling_steps:
                pooling_weights.dot(vectors[link_slice], state[state_slice])
            np.maximum(state.dot(hidden_weight), self._zeros, out=state[self._hidden_slice])
            logits = state.dot(logit_weight)
        else:
            logits = base_output[0, : self._class_count]
        if output == "labels":
            return (logits + self._decision_offsets).argmax(keepdims=True)
        return self._to_probabilities(logits)[None]
