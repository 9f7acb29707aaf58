"""Load the text model that the user names for training, or the one that a model file records."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from weakref import WeakValueDictionary

import numpy as np

from ..atomic import PathLike
from ..encoders.embedding import TextModelSpec
from ..errors import Argument, CmlpError, InputError
from . import configuration, files
from .files import TOKENIZER_FILE, TextModelFiles
from .model import TextModel
from .session import TransformerSession

# The ONNX export of sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), with that model's options.
DEFAULT_SPEC = TextModelSpec(
    name="Xenova/all-MiniLM-L6-v2",
    revision="751bff37182d3f1213fa05d7196b954e230abad9",
    sha256="51aa60daa2ad08f8f1c08b1542668838830f533dd7eda5d650dc23e4d7466f91",
    dimension=384,
    max_token_count=256,
)

# Predictors share a model, such as a server's before and after a reload.
_model_by_spec: WeakValueDictionary[TextModelSpec, TextModel] = WeakValueDictionary()


def check_installed() -> None:
    """Raise `CmlpError`, with the install command, unless the `text` extra is installed."""
    names = ("onnxruntime", "tokenizers", "huggingface_hub")
    missing_names = [name for name in names if not find_spec(name)]
    if "tokenizers" not in missing_names and version("tokenizers").startswith("0."):
        missing_names.append("tokenizers 1.0 or later")
    if not missing_names:
        return
    advice = (
        'in cmlp\'s checkout, run `pip install ".[text]"`, or `pip install "./runtime[text]"` for '
        "the runtime alone"
    )
    if "onnxruntime" in missing_names and sys.version_info >= (3, 15):
        advice = f"onnxruntime has no build for Python 3.15, so use Python 3.14. Then, {advice}"
    raise CmlpError(f"text embeddings need {', '.join(missing_names)}: {advice}")


def load_named_model(source: PathLike | None) -> TextModel:
    """Return the model `source` with the options of its configuration files.

    Args:
        source: A directory, a hub name with an optional "@REVISION", or None for the default.

    Raises:
        CmlpError: The `text` extra is not installed.
        InputError: The model cannot be found, downloaded or run.
    """
    check_installed()
    source = os.fspath(source or DEFAULT_SPEC.name)
    model_files = files.find_files(source, DEFAULT_SPEC)
    sha256 = model_files.compute_checksum()
    with _report_model_errors(source):
        if sha256 == DEFAULT_SPEC.sha256:
            return _load_model(DEFAULT_SPEC, model_files)
        session = _create_session(model_files)
        options = configuration.read_options(
            model_files.directory, has_pooled_output=session.has_pooled_output
        )
        spec = TextModelSpec(
            name=model_files.name,
            revision=model_files.revision,
            sha256=sha256,
            dimension=session.run(np.zeros((1, 2), np.int64)).shape[-1],
            **options,
        )
        model = _load_model(spec, model_files, session)
        model.compute_embeddings(["a " * spec.max_token_count])  # fails if the limit is too high
        return model


def load_recorded_model(spec: TextModelSpec, source: PathLike | None) -> TextModel:
    """Return the model that has the checksum of `spec`, with the options of `spec`.

    `spec` comes from a model file, which may be untrusted. So its name is never opened as a path,
    and of the models that it can name, only the default is downloaded.

    Args:
        spec: The model of training.
        source: As for `load_named_model`. None looks `spec` up in the hub's cache.

    Raises:
        CmlpError: The `text` extra is not installed.
        InputError: The model is absent, or is another one.
    """
    check_installed()
    source = os.fspath(source or (spec.name if spec == DEFAULT_SPEC else ""))
    if source:
        model_files = files.find_files(source, spec)
    elif cached_files := files.find_cached_files(spec):
        model_files = cached_files
    else:
        advice: list[str | Argument] = [", or download it with ", Argument("text_model", spec.name)]
        raise InputError(
            f"this model needs the text model {spec.name!r}, which is not in the Hugging Face "
            "cache: pass its directory as ",
            Argument("text_model"),
            *(advice if spec.revision else []),
            parameter="text_model",
        )
    source = source or spec.name
    if (sha256 := model_files.compute_checksum()) != spec.sha256:
        raise files.make_model_error(
            source,
            f"is not the text model of training: its checksum is {sha256[:12]}, expected "
            f"{spec.sha256[:12]}, that of {spec.reference}",
        )
    with _report_model_errors(source):
        return _load_model(spec, model_files)


def _create_session(model_files: TextModelFiles) -> TransformerSession:
    assert model_files.onnx_path is not None
    return TransformerSession(model_files.onnx_path)


def _load_model(
    spec: TextModelSpec, model_files: TextModelFiles, session: TransformerSession | None = None
) -> TextModel:
    """Return the loaded model of `spec`, or load it and check that it embeds a text."""
    if (model := _model_by_spec.get(spec)) is None:
        tokenizer_path = model_files.directory / TOKENIZER_FILE
        model = TextModel(spec, tokenizer_path, session or _create_session(model_files))
        if not np.isfinite(model.compute_embeddings(["a text"])).all():
            raise ValueError("its output is not finite")
        _model_by_spec[spec] = model
    return model


@contextmanager
def _report_model_errors(source: str) -> Iterator[None]:
    """Convert the errors of a malformed model. ONNX Runtime's derive directly from `Exception`."""
    try:
        yield
    except Exception as error:
        problem = f"cannot be used as a text model: {files.summarize_error(error)}"
        raise files.make_model_error(source, problem) from error
