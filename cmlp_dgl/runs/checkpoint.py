"""Checkpoints of an unfinished run: the teacher ensemble, model selection and training state."""

from collections.abc import Iterable

from runtime import InputError
from runtime.modelfile import container
from runtime.modelfile.container import FileContent
from runtime.modelfile.versions import VersionedFormat

from .directory import RunDirectory

TEACHERS_FILE = "race.safetensors"
SELECTION_FILE = "selection.safetensors"
TRAINING_FILE = "checkpoint.safetensors"


def _migrate_from_1(content: FileContent) -> FileContent:
    """Name the training state's tensors, which format 1 numbered by group, then by parameter."""
    tensors, description = content
    groups = ("weights", "best", "first_moment", "second_moment")
    layer_parameters = ("weight", "bias", "gain", "offset")
    layer_count = len(tensors) // len(groups) // len(layer_parameters)
    names = [f"hidden.{i}.{name}" for i in range(layer_count) for name in layer_parameters]
    names += ["output.weight", "output.bias"]
    keys = [f"{group}/{name}" for group in groups for name in names]
    return FileContent({key: tensors[str(i)] for i, key in enumerate(keys)}, description)


def _migrate_from_2(content: FileContent) -> FileContent:
    """Return `content` unchanged: formats 2 and 3 store the same training state."""
    return content


_CHECKPOINT_FORMAT = VersionedFormat(3, {1: _migrate_from_1, 2: _migrate_from_2}, InputError)


def save_checkpoint(run_directory: RunDirectory, file_name: str, content: FileContent) -> None:
    """Write `content` atomically to the checkpoint `file_name`."""
    container.write_file(run_directory / file_name, _CHECKPOINT_FORMAT, *content)


def load_checkpoint(run_directory: RunDirectory, file_name: str) -> FileContent | None:
    """Return the checkpoint `file_name` in the current format, or None if it does not exist."""
    path = run_directory / file_name
    return container.read_file(path, _CHECKPOINT_FORMAT) if path.exists() else None


def delete_checkpoints(
    run_directory: RunDirectory,
    file_names: Iterable[str] = (TEACHERS_FILE, SELECTION_FILE, TRAINING_FILE),
) -> None:
    """Delete those of `file_names` that exist."""
    for file_name in file_names:
        (run_directory / file_name).unlink(missing_ok=True)
