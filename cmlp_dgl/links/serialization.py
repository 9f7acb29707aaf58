"""Convert fitted links to a model file's `LinkModel`, which is keyed by the dataset's ids.

The stored first layer has the link network's hidden units, followed by one linear unit per class,
which carries the weighted teacher columns.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.training.network import TrainedNetwork
from cmlp_dgl.training.training_data import TrainingData
from runtime.aggregation.columns import GROWTH_CODE_SCALE
from runtime.aggregation.encoders import VectorEncoder
from runtime.modelfile.links import (
    COUNT_FEATURE_COUNT,
    NODE_SPACE,
    Aggregation,
    IdSpace,
    LinkModel,
    PoolingChannel,
)

from .aggregator import NeighborAggregator
from .fitting import FittedLinks
from .quantization import MAX_VECTOR_SIZE, fit_quantizer

# A channel's rows of the first layer after those for its vector: one for the graph's growth since
# training (see `runtime.aggregation.columns.encode_vectors`), then those for the count features.
_EXTRA_ROW_COUNT = 1 + COUNT_FEATURE_COUNT


def build_link_model(
    fitted: FittedLinks, dataset: Dataset, base_network: TrainedNetwork
) -> LinkModel:
    """Quantize the vectors of `fitted.aggregator`, and lay out the weights as the file does.

    Args:
        fitted: The result of `fit_link_model`.
        dataset: Supplies the ids and edge types.
        base_network: Defines the layout of the link network's row features.
    """
    aggregator, candidate, gates, *_ = fitted
    parameters = {name: p.cpu().numpy() for name, p in candidate.network.state_dict().items()}
    hidden_count, class_count = parameters["output_weight"].shape
    widths = [
        len(aggregator.space_sums[channel.space_index].scaler.mean) + COUNT_FEATURE_COUNT
        for channel in aggregator.channels
    ]
    row_width = parameters["hidden.weight"].shape[1] - class_count - sum(widths)
    logit_weight, row_weight, *channel_weights, _ = np.split(
        parameters["hidden.weight"].T, np.cumsum([class_count, row_width, *widths])
    )
    encoders, channel_blocks = _quantize_channels(fitted, channel_weights)
    logit_weight = np.pad(logit_weight, ((0, 0), (0, class_count)))
    weights = {
        "input.weight": np.vstack([candidate.inputs.logit_weight @ logit_weight, *channel_blocks]),
        "input.bias": np.pad(parameters["hidden.bias"], (0, class_count))
        + candidate.inputs.logit_bias @ logit_weight,
        "output.weight": parameters["output_weight"],
        "output.bias": gates.bias,
        "gates": np.concatenate(gates.bucket_weights),
    }
    if row_width:
        weights["row.weight"], weights["row.bins"], bin_bias = base_network.split_input_weights(
            row_weight
        )
        weights["input.bias"][:hidden_count] += bin_bias
    model = assemble_link_model(aggregator, dataset, encoders, weights)
    return replace(model, gate_sets=gates.selector if gates.selector.set_count > 1 else None)


def _quantize_channels(
    fitted: FittedLinks, channel_weights: list[np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Factor the network's `channel_weights` into each space's encoder and each channel's block.

    A block is the channel's rows of the stored first layer, shape (vector_size + _EXTRA_ROW_COUNT,
    hidden_count + class_count).
    """
    aggregator, candidate, gates, *_ = fitted
    output_weight = candidate.network.output_weight.numpy(force=True)
    hidden_count, class_count = output_weight.shape
    # Row blocks by space, from the teacher columns to the linear units.
    teacher_weights = np.split(
        np.kron(
            gates.teacher_feature_weights[:, None].astype(np.float32),
            aggregator.training_data.task.build_centering_matrix(class_count),
        ),
        np.cumsum([len(sums.scaler.teacher_mean) for sums in aggregator.space_sums]),
    )
    # A unit's importance is its largest effect on the logits.
    _, correction_gate, linear_gate = gates.bucket_weights[0].max(0)
    hidden_importance = correction_gate * np.linalg.norm(output_weight, axis=1)
    blocks = np.zeros(
        (len(channel_weights), MAX_VECTOR_SIZE + _EXTRA_ROW_COUNT, hidden_count + class_count)
    )
    blocks[:, -_EXTRA_ROW_COUNT:, :hidden_count] = [
        [-weight[-1] / GROWTH_CODE_SCALE, *weight[-COUNT_FEATURE_COUNT:]]
        for weight in channel_weights
    ]
    encoders = []
    for space_index, space_sums in enumerate(aggregator.space_sums):
        channels = [i for i, c in enumerate(aggregator.channels) if c.space_index == space_index]
        hidden_weight = np.hstack([channel_weights[i][:-COUNT_FEATURE_COUNT] for i in channels])
        encoder, decoder = fit_quantizer(
            space_sums,
            block_diag(hidden_weight, teacher_weights[space_index]),
            np.r_[np.tile(hidden_importance, len(channels)), [linear_gate] * class_count],
        )
        encoders.append(encoder)
        blocks[channels, : len(decoder), :hidden_count] = np.hsplit(
            decoder[:, :-class_count], len(channels)
        )
        # Only the space's untyped channel feeds the linear units.
        blocks[space_index, : len(decoder), hidden_count:] = decoder[:, -class_count:]
    used_rows = np.r_[: max(encoder.shape[1] for encoder in encoders), -_EXTRA_ROW_COUNT:0]
    return encoders, blocks[:, used_rows]


def build_identity_link_model(training_data: TrainingData, dataset: Dataset) -> LinkModel:
    """Return a link model that knows the graph's ids, and leaves the base logits unchanged."""
    channels = training_data.relations.build_channels()
    aggregator = NeighborAggregator(training_data, channels, seed=0, component_count=0)
    class_count = len(training_data.class_indices)
    input_count = class_count + len(channels) * (1 + COUNT_FEATURE_COUNT)
    weights = {
        "input.weight": np.zeros((input_count, 1 + class_count)),
        "input.bias": np.zeros(1 + class_count),
        "output.weight": np.zeros((1, class_count)),
        "output.bias": np.zeros(class_count),
        "gates": np.array([[1, 0, 0]]),
    }
    encoders = [
        np.zeros((len(sums.scaler.mean) + len(sums.scaler.teacher_mean), 0))
        for sums in aggregator.space_sums
    ]
    return assemble_link_model(aggregator, dataset, encoders, weights)


def assemble_link_model(
    aggregator: NeighborAggregator,
    dataset: Dataset,
    encoder_weights: list[np.ndarray],
    weights: dict[str, np.ndarray],
) -> LinkModel:
    """Return the model with the network's `weights`, and each target's vector, sums and id."""
    entities_by_name = {entities.name: entities for entities in dataset.entities}
    tensors = {name: np.asarray(weight, np.float32) for name, weight in weights.items()}
    id_spaces = []
    start = 0
    for space_index, space in enumerate(aggregator.training_data.relations.spaces):
        entities = None if space.name == NODE_SPACE else entities_by_name[space.name]
        ids = entities.ids if entities else dataset.ids
        id_spaces.append(
            replace(
                _store_ids(tensors, space_index, ids, space.target_indices, start),
                name=space.name,
                is_record_column=entities is not None and entities.is_node_column,
                match_fraction=space.in_vocabulary_fraction,
            )
        )
        start += len(space.target_indices)
    node_space = None
    if id_spaces[0].name != NODE_SPACE:  # nodes have no vectors, and never send features again
        graph_rows = aggregator.training_data.dataset_indices[: len(aggregator.states)]
        node_space = _store_ids(tensors, len(id_spaces), dataset.ids, graph_rows, 0)
        label_states = aggregator.states[:, : 1 + len(aggregator.layout.class_prior)]
        tensors["state.nodes"] = label_states.astype(np.float16)
    tensors |= _build_vector_tensors(aggregator, encoder_weights)
    edge_types = dataset.edge_types
    return LinkModel(
        spaces=id_spaces,
        channels=[PoolingChannel(c.name, c.space_index) for c in aggregator.channels],
        edge_types=edge_types.names if edge_types else [],
        edge_type_column=edge_types.column if edge_types else None,
        graph_node_count=len(dataset.labels),
        tensors=tensors,
        aggregation=Aggregation(
            is_multilabel=aggregator.layout.is_multilabel,
            half_life=aggregator.half_life,
            node_space=node_space,
        ),
    )


def _build_vector_tensors(
    aggregator: NeighborAggregator, encoder_weights: list[np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the targets' quantized vectors, and the state from which updates recompute them."""
    all_sums = aggregator.space_sums
    encoder = VectorEncoder.stack([sums.scaler for sums in all_sums], encoder_weights)
    totals = np.array([[len(s.sums), *s.sums[:, :2].sum(0, np.float64)] for s in all_sums])
    space_by_vector = np.arange(len(all_sums)).repeat([len(sums.sums) for sums in all_sums])
    sums = np.concatenate([space_sums.sums for space_sums in all_sums])
    states = np.concatenate([space_sums.states for space_sums in all_sums])
    return {
        "vectors": encoder.encode(space_by_vector, sums, states),
        "state.sums": sums,
        "state.targets": states.astype(np.float16),
        "state.totals": totals,
        "state.fitted_totals": totals.copy(),
        "state.class_prior": aggregator.layout.class_prior,
        "state.label_basis": aggregator.layout.label_basis,
        "state.feature_weight": aggregator.projection.weight,
        "state.feature_bias": aggregator.projection.bias,
        "state.means": encoder.means,
        "state.scales": encoder.scales,
        "state.weights": encoder.weights,
    }


def _store_ids(
    tensors: dict[str, np.ndarray], space_index: int, ids: Any, indices: np.ndarray, start: int
) -> IdSpace:
    """Add a space to `tensors` in which `ids[indices]` have the rows from `start` on.

    `ids` is an Arrow array, or None if an id is its index. The result is named `NODE_SPACE`.
    """
    rows = np.arange(start, start + len(indices), dtype=np.int32)
    if ids is None:
        tensors[f"rows.{space_index}"] = np.full(indices.max() + 1, -1, np.int32)
        tensors[f"rows.{space_index}"][indices] = rows
    else:
        tensors[f"rows.{space_index}"] = rows
        tensors[f"ids.{space_index}"] = LinkModel.encode_ids(ids.take(indices).to_pylist())
    id_count = len(tensors[f"rows.{space_index}"])
    return IdSpace(name=NODE_SPACE, id_count=id_count, has_index_ids=ids is None)
