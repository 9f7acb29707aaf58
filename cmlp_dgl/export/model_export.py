"""Export a run's model, after verifying that the file reproduces the trained model's outputs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmlp_dgl.metrics.decision_rule import describe_decision_rule
from cmlp_dgl.metrics.threshold_override import ThresholdOverride
from cmlp_dgl.runs.directory import LINKED_MODEL_FILE, SAMPLE_FILE, WEIGHTS_FILE, RunDirectory
from cmlp_dgl.runs.sample import VerificationSample
from cmlp_dgl.support.access import restrict_to_sources
from cmlp_dgl.support.overwrite import check_no_input_overwritten
from runtime import CmlpError, InputError, Predictor, atomic
from runtime.errors import Argument
from runtime.modelfile.links import LinkModel
from runtime.modelfile.model import ModelFile

# Bounds the absolute error of a probability. Rounding causes about 1e-6, and a defect far more.
_TOLERANCE = 1e-4


class ExportResult(NamedTuple):
    """What `cmlp export` prints about the written file."""

    max_error: float  # largest absolute difference from the trained model's probabilities
    input_description: str
    rule_description: str

    def to_dict(self) -> dict[str, float | str]:
        """Return the fields under the keys of `cmlp export --json`."""
        return {
            "difference": self.max_error,
            "input": self.input_description,
            "rule": self.rule_description,
        }


def export_model(
    run_directory: RunDirectory,
    path: Path,
    format: str | None = None,
    threshold_override: ThresholdOverride | None = None,
    links: bool = False,
) -> ExportResult:
    """Write the model of a finished run to `path`, atomically.

    An existing file is replaced only after the new one has reproduced the probabilities in the
    run's verification sample.

    Args:
        run_directory: The finished run.
        path: The output file.
        format: "safetensors" or "onnx". Defaults to ONNX if `path` ends in ".onnx".
        threshold_override: Replaces the stored decision rule.
        links: Whether to export the model that stores a vector for each node and entity id.

    Raises:
        InputError: The arguments conflict, `path` is an input of the run, or the run has no links.
        CmlpError: The written file fails the verification.
    """
    format = _resolve_format(path, format)
    check_no_input_overwritten(path, run_directory.list_protected_paths())
    has_links = links and (run_directory / LINKED_MODEL_FILE).exists()
    model_path = run_directory / (LINKED_MODEL_FILE if has_links else WEIGHTS_FILE)
    model = ModelFile.load(model_path)
    if links or model.history:
        _check_state_exportable(run_directory, model, format)
    sample = VerificationSample.load(run_directory / SAMPLE_FILE)
    if threshold_override:
        model = threshold_override.apply_to(model)
    # A run on in-memory data has owner-only permissions as a precaution. Its model without links
    # or a history stores no id, so it does not inherit them.
    stores_ids = links or model.history
    permission_sources = (
        [model_path] if stores_ids or run_directory.read_request().input_paths else []
    )
    with restrict_to_sources(path, permission_sources), atomic.replace_file(path) as temporary_path:
        if format == "onnx":
            from . import onnx_format

            temporary_path.write_bytes(onnx_format.serialize_to_onnx(model))
            probabilities = onnx_format.predict_probabilities(temporary_path, sample.features)
            errors = probabilities - sample.probabilities
            input_description = onnx_format.describe_input(model)
        else:
            temporary_path.write_bytes(model.to_bytes())
            predictor = Predictor(temporary_path, "cpu", backend="numpy", text_model=False)
            errors = _compute_errors(predictor, sample)
            input_description = _describe_input(predictor)
        max_error = float(np.abs(errors).max())
        if not max_error <= _TOLERANCE:  # also rejects NaN
            raise CmlpError(
                f"not writing {path}: its probabilities differ from the trained model's by "
                f"{max_error:.2g}, expected at most {_TOLERANCE:g}"
            )
    return ExportResult(max_error, input_description, describe_decision_rule(model))


def _resolve_format(path: Path, format: str | None) -> str:
    """Return `format`, or infer it from the suffix of `path`. Raise InputError if they conflict."""
    suffix = path.suffix.lower()
    format = format or ("onnx" if suffix == ".onnx" else "safetensors")
    if format not in ("safetensors", "onnx"):
        raise InputError(
            Argument("format"),
            f" must be 'safetensors' or 'onnx', got {format!r}",
            parameter="format",
            value=format,
        )
    if suffix in {".safetensors", ".onnx"} - {f".{format}"}:
        raise InputError(
            f"{path} has the extension of another format than ",
            Argument("format", format),
            f": change it to .{format}",
            parameter="format",
            value=format,
        )
    return format


def _check_state_exportable(run_directory: RunDirectory, model: ModelFile, format: str) -> None:
    """Raise InputError unless `model` has links or a history, and `format` can hold them."""
    if format == "onnx":
        raise InputError(
            "ONNX cannot look up ids: with ",
            "a history" if model.history else Argument("links", True),
            ", write a .safetensors file",
            parameter="format",
            value=format,
        )
    if not (model.links or model.history):
        raise InputError(
            f"{run_directory.path} has no links. Retrain with ",
            Argument("links", True),
            ", on a graph with edges or ",
            Argument("link_by"),
            ", and without ",
            Argument("teachers", "none"),
            parameter="links",
            value=True,
        )


def _compute_errors(predictor: Predictor, sample: VerificationSample) -> np.ndarray:
    """Return predicted minus stored probabilities: of rows without links, then rows with links."""
    errors = [predictor.compute_outputs(sample.features) - sample.probabilities]
    if predictor.model.links and sample.linked_probabilities is not None:
        errors.append(sample.predict_linked(predictor) - sample.linked_probabilities)
    return np.concatenate(errors)


def _describe_input(predictor: Predictor) -> str:
    """Return a phrase that says what `predictor` takes."""
    model = predictor.model
    history = predictor.state.history
    description = f"rows of {model.widths[0]} features, unscaled"
    if model.preprocessor:
        names = [*model.preprocessor.column_names, *(history.query_columns if history else [])]
        description = f"records with the columns {', '.join(dict.fromkeys(names))}"
    if model.links:
        description += f"; and links to {describe_links(model.links)}"
    return description


def describe_links(links: LinkModel) -> str:
    """Return a phrase with the size of each id space, and the keys of type-specific channels."""
    description = ", ".join(
        f"{space.id_count:,} values of the column {space.name}"
        if space.is_record_column
        else f"{space.id_count:,} {space.name} ids"
        for space in links.spaces
    )
    typed_channel_names = [
        repr(channel.name)
        for index, channel in enumerate(links.channels)
        if index not in links.space_channel_indices
    ]
    if typed_channel_names:
        description += f", preferably passed under the keys {', '.join(typed_channel_names)}"
    return description
