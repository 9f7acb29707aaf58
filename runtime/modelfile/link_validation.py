"""Check a `LinkModel`'s tensors when a file is read or written, because kernels do not."""

from typing import Any

import numpy as np

from .links import COUNT_FEATURE_COUNT, NODE_SPACE, STORED_ID_SEPARATOR, Aggregation, LinkModel

_MAX_WEIGHT = 1e6  # exclusive bound on the magnitude of a float32 tensor's values


def validate_links(links: LinkModel, feature_count: int, bin_count: int, class_count: int) -> None:
    """Check the tensors against each other and against the base network's sizes.

    Raises:
        ValueError: A tensor has the wrong dtype, shape or values.
        KeyError: A tensor, or the channel of a space, is missing.
    """
    vector_size = links.tensors["vectors"].shape[1]
    hidden_width = len(links.tensors["output.weight"])
    input_count = class_count + len(links.channels) * (vector_size + COUNT_FEATURE_COUNT)
    expected_specs: dict[str, tuple[Any, ...]] = {  # (dtype, *shape)
        "vectors": (np.int8, len(links.tensors["vectors"]), vector_size),
        "input.weight": (np.float32, input_count, hidden_width + class_count),
        "input.bias": (np.float32, hidden_width + class_count),
        "output.weight": (np.float32, hidden_width, class_count),
        "gates": (np.float32, max(len(links.tensors["gates"]), 1), 3),
        "output.bias": (np.float32, class_count),
    }
    if links.uses_row_features:
        expected_specs["row.weight"] = (np.float32, feature_count, hidden_width)
        expected_specs["row.bins"] = (np.float32, bin_count, hidden_width)
    if links.aggregation:
        expected_specs |= _build_state_specs(links, links.aggregation, feature_count, class_count)
    for name, spec in expected_specs.items():
        tensor = links.tensors[name]
        if (tensor.dtype, *tensor.shape) != spec:
            raise ValueError(
                f"expected links.{name} to be {np.dtype(spec[0])} of shape {spec[1:]}, got "
                f"{tensor.dtype} of shape {tensor.shape}"
            )
        is_weight = tensor.dtype == np.float32 and not name.startswith("state.")
        if is_weight and not (np.abs(tensor) < _MAX_WEIGHT).all():
            raise ValueError(f"links.{name} contains NaN or a magnitude of {_MAX_WEIGHT:g} or more")
    links.gate_selector.validate(len(links.channels), len(links.tensors["gates"]))
    _validate_spaces(links)
    links.build_routes()


def _build_state_specs(
    links: LinkModel, aggregation: Aggregation, feature_count: int, class_count: int
) -> dict[str, tuple[Any, ...]]:
    """Return the (dtype, *shape) of each "state." tensor."""
    vector_count, vector_size = links.tensors["vectors"].shape
    component_count = len(links.tensors["state.feature_bias"])
    code_size = links.tensors["state.label_basis"].shape[-1]
    recent_size = 0 if aggregation.half_life is None else 1 + code_size
    state_size = 1 + class_count + component_count
    message_size = state_size + 1 + code_size + recent_size
    # The observed and the teacher columns of the widest space.
    column_count = message_size + 2 * class_count
    if any(space.name == NODE_SPACE for space in links.spaces):
        column_count += state_size + code_size - recent_size
    space_count = len(links.spaces)
    specs = {
        "sums": (np.float32, vector_count, message_size),
        "targets": (np.float16, vector_count, state_size),
        "feature_weight": (np.float64, feature_count, component_count),
        "feature_bias": (np.float64, component_count),
        "class_prior": (np.float32, class_count),
        "label_basis": (np.float32, class_count, code_size),
        "means": (np.float32, space_count, column_count),
        "scales": (np.float32, space_count, column_count),
        "weights": (np.float32, space_count, column_count, max(vector_size, 1)),
        "totals": (np.float64, space_count, 3),
        "fitted_totals": (np.float64, space_count, 3),
    }
    if aggregation.node_space:
        specs["nodes"] = (np.float16, len(links.tensors["state.nodes"]), 1 + class_count)
    if "state.batch_digests" in links.tensors:
        specs["batch_digests"] = (np.int64, links.tensors["state.batch_digests"].size)
    if "state.examples" in links.tensors:
        specs["examples"] = (np.float32, len(links.tensors["state.examples"]), links.example_size)
        specs["example_count"] = (np.int64, 1)
        input_count = len(links.tensors["input.weight"]) + len(links.tensors["output.weight"])
        specs["output_layer"] = (np.float32, input_count + 1, class_count)
    return {f"state.{name}": spec for name, spec in specs.items()}


def _validate_spaces(links: LinkModel) -> None:
    """Raise ValueError unless each id is stored, and refers to a row that exists."""
    vector_count = len(links.tensors["vectors"])
    id_counts = [space.id_count for space in links.spaces]
    if min(id_counts, default=0) < 0:
        raise ValueError(f"an id space has a negative id count: {id_counts}")
    names = [space.name for space in links.stored_spaces]
    if links.aggregation and names.count(NODE_SPACE) != 1:
        raise ValueError(f"expected one id space named {NODE_SPACE!r}, got {names}")
    if "rows.0" not in links.tensors and sum(id_counts) != vector_count:
        raise ValueError(f"expected {sum(id_counts)} rows in links.vectors, got {vector_count}")
    for space_index, space in enumerate(links.stored_spaces):
        indices = links.get_vector_indices(space_index)
        is_linked = space_index < len(links.spaces)
        row_count = vector_count if is_linked else len(links.tensors["state.nodes"])
        if (indices.dtype, indices.shape) != (np.int32, (space.id_count,)) or not (
            indices.min(initial=0) >= -1 and indices.max(initial=-1) < row_count
        ):
            raise ValueError(
                f"expected links.rows.{space_index} to hold {space.id_count} int32 values from "
                f"-1 to {row_count - 1}"
            )
        if not space.has_index_ids:
            text = links.tensors[f"ids.{space_index}"].tobytes().decode()
            separator_count = text.count(STORED_ID_SEPARATOR)
            if separator_count != max(space.id_count - 1, 0):
                raise ValueError(
                    f"expected {space.id_count} ids in the id space {space.name!r}, one per "
                    f"vector, got {separator_count + 1}"
                )
