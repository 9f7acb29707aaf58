"""Check before training that a dataset's names and vocabularies fit in a model file's header."""

from collections import Counter

from cmlp_dgl.data.dataset import Dataset
from runtime import InputError, limits
from runtime.errors import Argument
from runtime.modelfile.container import measure_header_bytes

# Header bytes for what training adds: settings, metrics, the tensor index and the class offsets.
_RESERVED_BYTES = 2**20


def check_header_size(dataset: Dataset) -> None:
    """Raise InputError, naming the largest contributor, if the header would exceed its limit."""
    # (byte count, description with advice, the argument that completes the advice)
    contributors: list[tuple[int, str, Argument]] = [
        (measure_header_bytes(dataset.classes), "the class names: check ", Argument("label"))
    ]
    if dataset.edge_types:
        # Each name is stored once as an edge type, and up to three times as a channel.
        byte_count = 4 * measure_header_bytes(dataset.edge_types.names)
        contributors.append((byte_count, "the edge types: check ", Argument("edge_type")))
    bytes_by_column: Counter[str] = Counter()
    for encoder in dataset.preprocessor.encoders if dataset.preprocessor else []:
        bytes_by_column[encoder.name] += measure_header_bytes(encoder.to_dict())
    contributors += [
        (byte_count, f"column {name!r}: exclude it with ", Argument("columns", {name: "ignore"}))
        for name, byte_count in bytes_by_column.items()
    ]
    total_bytes = sum(byte_count for byte_count, _, _ in contributors)
    max_bytes = limits.MAX_HEADER_BYTES - _RESERVED_BYTES
    if total_bytes > max_bytes:
        byte_count, description, argument = max(contributors, key=lambda item: item[0])
        raise InputError(
            f"{dataset.name}: class names and vocabularies take {total_bytes:,} bytes, and a model "
            f"file holds at most {max_bytes:,}. The largest contributor, {byte_count:,} bytes, is "
            f"{description}",
            argument,
            parameter=argument.parameter,
        )
