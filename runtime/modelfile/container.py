"""The container of model files and checkpoints: safetensors, a JSON description and a checksum."""

import hashlib
import io
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from .. import atomic, limits
from ..errors import ModelFileError
from .versions import VersionedFormat

FileSource = atomic.PathLike | bytes | bytearray | memoryview
# What reading a description with a missing key, or a value of the wrong type, can raise.
MALFORMED_CONTENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError)

_METADATA_KEY = "cmlp"
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with its header's length, as a uint64
_CHECKSUM_PLACEHOLDER = "0" * 64
# The bytes before the checksum. The description is JSON in a JSON string, so quotes are escaped.
_CHECKSUM_PREFIX = rb'"cmlp":"{\"sha256\": \"'
_DTYPE_BY_NAME = {"BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)
}


class FileContent(NamedTuple):
    """A container's tensors by name, and its decoded JSON description."""

    tensors: dict[str, np.ndarray]
    description: dict[str, Any]


def _compute_checksum(file_bytes: bytes | memoryview, checksum_offset: int) -> bytes:
    """Return the file's SHA-256 in hexadecimal, reading the stored checksum as the placeholder."""
    view = memoryview(file_bytes)
    digest = hashlib.sha256(view[:checksum_offset])
    digest.update(_CHECKSUM_PLACEHOLDER.encode())
    digest.update(view[checksum_offset + len(_CHECKSUM_PLACEHOLDER) :])
    return digest.hexdigest().encode()


def check_keys(stored: Mapping[str, Any], *valid_keys: str) -> None:
    """Raise ValueError if `stored`, an object in a description, has a key not in `valid_keys`."""
    if unknown_keys := sorted(stored.keys() - valid_keys):
        raise ValueError(f"expected keys among {list(valid_keys)}, got {unknown_keys}")


def measure_header_bytes(value: Any) -> int:
    """Return the size of `value` as part of a description, which is JSON-encoded twice."""
    return len(json.dumps(json.dumps(value)))


def serialize_content(
    file_format: VersionedFormat[FileContent],
    tensors: Mapping[str, np.ndarray],
    description: Mapping[str, Any],
) -> bytes:
    """Return the bytes of a container, whose description gains the keys "sha256" and "format".

    Raises:
        InputError: The encoded description exceeds `limits.MAX_HEADER_BYTES`.
    """
    description_json = json.dumps(
        {"sha256": _CHECKSUM_PLACEHOLDER, "format": file_format.version, **description},
        allow_nan=False,
    )
    limits.check_limit(
        "bytes of class names and vocabulary",
        len(json.dumps(description_json)),
        limits.MAX_HEADER_BYTES,
    )
    # safetensors writes an array's buffer and ignores its strides.
    contiguous_tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    file_bytes = safetensors.numpy.save(
        contiguous_tensors, metadata={_METADATA_KEY: description_json}
    )
    offset = file_bytes.index(_CHECKSUM_PREFIX) + len(_CHECKSUM_PREFIX)
    checksum = _compute_checksum(file_bytes, offset)
    view = memoryview(file_bytes)
    return b"".join([view[:offset], checksum, view[offset + len(checksum) :]])


def write_file(
    path: atomic.PathLike,
    file_format: VersionedFormat[FileContent],
    tensors: Mapping[str, np.ndarray],
    description: Mapping[str, Any],
) -> None:
    """Write the result of `serialize_content` to `path` atomically."""
    atomic.write_bytes(path, serialize_content(file_format, tensors, description))


def describe_source(source: FileSource) -> object:
    """Return what error messages call `source`: its path, or a fixed phrase for bytes."""
    return source if isinstance(source, str | os.PathLike) else "the in-memory file"


def _get_tensor_views(specs: Mapping[str, Any], data: np.ndarray) -> dict[str, np.ndarray]:
    """Return the tensors that a header lists in `specs`, as views of the bytes after it, `data`.

    `safetensors.numpy.load` would copy them, which doubles the peak memory.

    Raises:
        ValueError: The tensors overlap or leave a gap.
    """
    tensors = {}
    stop = 0
    for name, spec in sorted(specs.items(), key=lambda item: item[1]["data_offsets"]):
        expected_start = stop
        start, stop = spec["data_offsets"]
        if not expected_start == start <= stop:
            raise ValueError(f"tensor {name!r} starts at byte {start}, expected {expected_start}")
        tensor = data[start:stop].view(_DTYPE_BY_NAME[spec["dtype"]]).reshape(spec["shape"])
        tensors[name] = tensor if tensor.flags.aligned else tensor.copy()
    return tensors


def read_file(source: FileSource, file_format: VersionedFormat[FileContent]) -> FileContent:
    """Read a container, verify its checksum and migrate it to `file_format.version`.

    All bytes come from one file handle, so a concurrent atomic replacement cannot mix two files.

    Args:
        source: A path, or the file's bytes.
        file_format: The current version and the migrations that lead to it.

    Returns:
        The migrated content. Its `description["format"]` is still the stored version.

    Raises:
        ModelFileError: The file is unreadable, not cmlp's, corrupt, malformed or too new.
    """
    source_name = describe_source(source)
    try:
        with (
            open(source, "rb")
            if isinstance(source, str | os.PathLike)
            else io.BytesIO(source) as file
        ):
            header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            header = file.read(header_length) if header_length <= limits.MAX_HEADER_BYTES else b""
            if _CHECKSUM_PREFIX not in header:
                raise ModelFileError(
                    f"{source_name} is not a cmlp model file, or its header is corrupt: "
                    "expected a safetensors file written by `cmlp export`, not an ONNX file"
                )
            # Unlike `bytes`, a large array gets huge pages, which are much faster to fill.
            buffer = np.empty(file.seek(0, os.SEEK_END), np.uint8)
            file.seek(0)
            file_bytes = buffer.data[: file.readinto(buffer.data)]
    except OSError as error:
        raise ModelFileError(f"cannot read {source_name}: {error.strerror}") from error
    offset = _HEADER_LENGTH_BYTES + header.index(_CHECKSUM_PREFIX) + len(_CHECKSUM_PREFIX)
    stored_checksum = file_bytes[offset : offset + len(_CHECKSUM_PLACEHOLDER)]
    if stored_checksum != _compute_checksum(file_bytes, offset):
        raise ModelFileError(
            f"{source_name} is truncated or altered (checksum mismatch): copy or export it again"
        )
    try:
        specs = json.loads(header)
        description = json.loads(specs.pop("__metadata__")[_METADATA_KEY])
        file_format.check_version(source_name, description["format"])
        tensors = _get_tensor_views(specs, buffer[_HEADER_LENGTH_BYTES + header_length :])
        return file_format.upgrade_content(FileContent(tensors, description), description["format"])
    except ModelFileError:
        raise
    except (*MALFORMED_CONTENT_ERRORS, RecursionError) as error:
        raise ModelFileError(f"{source_name} is malformed: {error}") from error
