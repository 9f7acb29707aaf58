"""Find a text model's files in a directory, in the Hugging Face cache, or on the hub."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from ..encoders.embedding import TextModelSpec
from ..errors import Argument, InputError

TOKENIZER_FILE = "tokenizer.json"
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_EXTERNAL_DATA_SUFFIXES = ("_data", ".data")  # of the weights that an ONNX file stores beside it
# No weights in another format, and no code.
_DOWNLOAD_PATTERNS = [
    TOKENIZER_FILE,
    "modules.json",
    "*config*.json",
    *(name + suffix for name in _ONNX_FILES for suffix in ("", *_EXTERNAL_DATA_SUFFIXES)),
]
_HUB_NAME_PATTERN = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
_MAX_TIMEOUT_SECONDS = 86_400


class TextModelFiles(NamedTuple):
    """The directory of a text model, with its `name` and `revision` as in `TextModelSpec`."""

    directory: Path
    name: str
    revision: str | None

    @property
    def onnx_path(self) -> Path | None:
        """The ONNX file, or None if there is none."""
        return next(filter(Path.is_file, (self.directory / name for name in _ONNX_FILES)), None)

    @property
    def is_complete(self) -> bool:
        """Whether the ONNX file and the tokenizer exist."""
        return self.onnx_path is not None and (self.directory / TOKENIZER_FILE).is_file()

    def compute_checksum(self) -> str:
        """Return the SHA-256 of the SHA-256 digests of the tokenizer and the ONNX files."""
        suffixes = ("", *_EXTERNAL_DATA_SUFFIXES)
        onnx_paths = (Path(f"{self.onnx_path}{suffix}") for suffix in suffixes)
        hasher = hashlib.sha256()
        for path in filter(Path.is_file, [self.directory / TOKENIZER_FILE, *onnx_paths]):
            with path.open("rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
        return hasher.hexdigest()


def find_files(source: str, spec: TextModelSpec) -> TextModelFiles:
    """Return the files of a model that the user named, and download them if necessary.

    Args:
        source: A directory, or a hub name with an optional "@REVISION".
        spec: If `source` is its name, its revision is used instead of the main branch.

    Raises:
        InputError: The model does not exist, cannot be downloaded, or has no ONNX file.
    """
    directory = Path(source).expanduser()
    if directory.is_dir():
        files = TextModelFiles(directory, directory.resolve().name, None)
    elif source in (spec.name, spec.reference) and spec.revision:
        files = find_cached_files(spec) or _download_files(spec.name, spec.revision)
    elif (match := _HUB_NAME_PATTERN.fullmatch(source)) and not directory.exists():
        files = _download_files(match["name"], match["revision"])
    else:
        raise make_model_error(source, "is neither a directory nor a name on the Hugging Face hub")
    if not files.is_complete:
        missing_file = TOKENIZER_FILE if files.onnx_path else " or ".join(_ONNX_FILES)
        raise make_model_error(
            source,
            f"has no {missing_file}. cmlp runs a text model with ONNX Runtime: choose one that has "
            "an ONNX file, or convert it with `optimum-cli export onnx --model NAME DIRECTORY`",
        )
    return files


def find_cached_files(spec: TextModelSpec) -> TextModelFiles | None:
    """Return the files of `spec` if the hub's cache has them, without network access."""
    from huggingface_hub import try_to_load_from_cache

    path = spec.revision and try_to_load_from_cache(
        spec.name, TOKENIZER_FILE, revision=spec.revision
    )
    if not (path and isinstance(path, str)):
        return None
    files = TextModelFiles(Path(path).parent, spec.name, spec.revision)
    return files if files.is_complete else None


def _download_files(name: str, revision: str | None) -> TextModelFiles:
    """Download the files that the hub's cache lacks. If the hub is unreachable, use the cache."""
    from huggingface_hub import constants, snapshot_download

    # Setups for a caching proxy set it to years, which overflows in the HTTP client's `select`.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        directory = snapshot_download(name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS)
    except Exception as error:  # the hub's errors and its HTTP client's have no common base class
        raise make_model_error(
            name,
            f"cannot be downloaded from the Hugging Face hub ({summarize_error(error)}). Check the "
            "name and the connection, or pass a directory that has the model's files",
        ) from error
    return TextModelFiles(Path(directory), name, Path(directory).name)


def make_model_error(source: str, problem: str) -> InputError:
    """Return the error that the text model `source` has `problem`, such as "has no tokenizer"."""
    return InputError(
        Argument("text_model", source), f" {problem}", parameter="text_model", value=source
    )


def summarize_error(error: Exception) -> str:
    """Return the first line of a library's error message, or the name of its type."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
