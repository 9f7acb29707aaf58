"""Prevent an output from overwriting an input."""

from collections.abc import Iterable
from pathlib import Path

from runtime import InputError


def check_no_input_overwritten(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Raise InputError if `output_path` is an input, or an existing file in an input directory.

    Symbolic and hard links to an input count as that input.
    """
    if not output_path.exists():
        return
    for path in filter(Path.exists, input_paths):
        if output_path.samefile(path) or output_path.resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"writing {output_path} would overwrite the input {path}: choose another output "
                "path",
                value=output_path,
            )
