"""The content of a model file, with the validation that runs on every save and load."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .. import atomic, limits
from ..atomic import PathLike
from ..encoders.preprocessor import Preprocessor
from ..errors import ModelFileError
from . import container
from .head import Head
from .link_validation import validate_links
from .links import LinkModel
from .migrations import MODEL_FORMAT
from .regression_head import RegressionHead

Label = str | int | float | bool
NORM_EPSILON = 1e-5  # added to the variance in LayerNorm

_LINK_TENSOR_PREFIX = "links."
_HISTORY_TENSOR_PREFIX = "history."
_FLOAT64_TENSOR_NAMES = ("input.shift", "input.scale", "bins.start", "bins.stop")
# Exclusive bounds on the magnitude of a stored value. A larger one can only come from a diverged
# run, and its square may overflow.
_MAX_FLOAT64_VALUE = 1e150
_MAX_WEIGHT = 1e6
_MIN_BIN_WIDTH = 1e-9  # exclusive, in units of the standardized feature


@dataclass(frozen=True)
class HiddenLayer:
    """The shape of one hidden layer, LayerNorm(ReLU(x W + b))."""

    width: int

    def to_dict(self) -> dict[str, Any]:
        """Return the layer under the model file's keys."""
        return {"width": self.width}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "HiddenLayer":
        """Invert `to_dict`."""
        container.check_keys(stored, "width")
        return cls(stored["width"])


class StoredHistory(NamedTuple):
    """The results of `HistorySpec.to_dict` and `History.to_tensors`, which also validate them."""

    description: dict[str, Any]
    tensors: dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """A trained model as it is stored. docs/model-file.md specifies the format.

    Attributes:
        tensors: The network's tensors by name. A weight has shape (input_count, output_count).
        layers: The hidden layers, from the input to the output.
        classes: The label of each output. In a regression, they only describe the bins.
        bin_count: The bins of the piecewise-linear encoding, an extra input of the first layer.
        has_linear_path: Whether a linear map of the features is added to the logits.
        head: The output activation and decision rule.
        preprocessor: Converts records to features. None for a model trained on arrays.
        links: The link model, if the file was exported with one.
        history: The aggregates of related tables and earlier rows, if the model reads any.
        extra_tensors: Tensors of any name, shape and dtype that the network does not use.
        training: Metadata: the dataset's name and digests, scores, settings and library versions.
        stored_format: The format version of the file that was loaded.
    """

    tensors: dict[str, np.ndarray]
    layers: list[HiddenLayer]
    classes: list[Label]
    bin_count: int = 0
    has_linear_path: bool = False
    head: Head = field(default_factory=Head)
    preprocessor: Preprocessor | None = None
    links: LinkModel | None = None
    history: StoredHistory | None = None
    extra_tensors: dict[str, np.ndarray] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    stored_format: int = MODEL_FORMAT.version

    @property
    def widths(self) -> list[int]:
        """The feature count, the width of each hidden layer, and the class count."""
        hidden_widths = [layer.width for layer in self.layers]
        return [len(self.tensors["input.scale"]), *hidden_widths, len(self.classes)]

    def list_output_classes(self) -> list[Label]:
        """Return the classes that a user sees, of which a regression has none."""
        return [] if isinstance(self.head, RegressionHead) else self.classes

    def _compute_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        widths = self.widths
        shapes: dict[str, tuple[int, ...]] = {
            "input.shift": (widths[0],),
            "input.scale": (widths[0],),
            "output.weight": (widths[-2], widths[-1]),
            "output.bias": (widths[-1],),
        }
        for i, layer in enumerate(self.layers):
            shapes[f"hidden.{i}.weight"] = (widths[i], layer.width)
            shapes |= {f"hidden.{i}.{name}": (layer.width,) for name in ("bias", "gain", "offset")}
        if self.bin_count:
            shapes |= {f"bins.{name}": (self.bin_count,) for name in ("feature", "start", "stop")}
            shapes["bins.weight"] = (self.bin_count, widths[1])
        if self.has_linear_path:
            shapes["linear.weight"] = (widths[0], widths[-1])
        return shapes

    def validate(self) -> None:
        """Raise ValueError if the fields are inconsistent, or a tensor's values are invalid."""
        _check_shapes(self.tensors, self._compute_expected_shapes())
        widths = self.widths
        if not self.layers or not all(widths):
            raise ValueError(
                f"expected at least one hidden layer and no empty layer, got the widths {widths}"
            )
        for name, tensor in self.tensors.items():
            _check_values(name, tensor)
        if self.bin_count:
            _check_bins(self.tensors)
        if duplicate_names := self.extra_tensors.keys() & self.tensors.keys():
            raise ValueError(
                f"the extra tensor {min(duplicate_names)} has the name of a network tensor"
            )
        self.head.validate(len(self.classes))
        if self.links:
            validate_links(self.links, widths[0], self.bin_count, len(self.classes))
        limits.check_limit("classes", len(self.classes), limits.MAX_CLASS_COUNT)
        if not isinstance(self.classes, list) or not all(
            isinstance(label, Label) for label in self.classes
        ):
            raise ValueError(
                f"expected classes to be a list of strings, numbers or booleans, got "
                f"{self.classes!r:.80}"
            )
        if self.preprocessor is not None and self.preprocessor.feature_count != widths[0]:
            raise ValueError(
                f"the first layer expects {widths[0]} features, but the columns encode to "
                f"{self.preprocessor.feature_count}"
            )

    def save(self, path: PathLike) -> None:
        """Write the model to `path` atomically. Raises ModelFileError if `validate` fails."""
        try:
            self.validate()
        except ValueError as error:
            raise ModelFileError(f"not writing {path}: {error}") from error
        atomic.write_bytes(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the model file's bytes in the current format, without validating the model."""
        description = {
            "classes": self.classes,
            "layers": [layer.to_dict() for layer in self.layers],
            "bins": self.bin_count,
            "linear": self.has_linear_path,
            "head": self.head.to_dict(),
            "extras": sorted(self.extra_tensors),
            "preparation": self.preprocessor.to_dict() if self.preprocessor else None,
            "links": self.links.to_dict() if self.links else None,
            "training": self.training,
        }
        tensors = self.tensors | self.extra_tensors
        if self.links:
            for name, tensor in self.links.tensors.items():
                tensors[_LINK_TENSOR_PREFIX + name] = tensor
        if self.history:
            description["history"] = self.history.description
            for name, tensor in self.history.tensors.items():
                tensors[_HISTORY_TENSOR_PREFIX + name] = tensor
        return container.serialize_content(MODEL_FORMAT, tensors, description)

    @classmethod
    def load(cls, source: container.FileSource) -> "ModelFile":
        """Read, migrate and validate a model file, from its path or its bytes.

        Raises:
            ModelFileError: The file is unreadable, corrupt, invalid or from a newer release.
        """
        tensors, description = container.read_file(source, MODEL_FORMAT)
        try:
            stored_preprocessor = description["preparation"]
            stored_links = description["links"]
            extra_tensors = {name: tensors.pop(name) for name in description["extras"]}
            link_tensors = _pop_tensors(tensors, _LINK_TENSOR_PREFIX)
            history = None
            if "history" in description:
                history_tensors = _pop_tensors(tensors, _HISTORY_TENSOR_PREFIX)
                history = StoredHistory(description["history"], history_tensors)
            preprocessor = None
            if stored_preprocessor is not None:
                preprocessor = Preprocessor.from_dict(stored_preprocessor)
            is_regression = dict(description["head"]).get("kind") == "regression"
            model = cls(
                tensors=tensors,
                layers=[HiddenLayer.from_dict(layer) for layer in description["layers"]],
                classes=description["classes"],
                bin_count=description["bins"],
                has_linear_path=description["linear"],
                head=(RegressionHead if is_regression else Head).from_dict(description["head"]),
                preprocessor=preprocessor,
                links=stored_links and LinkModel.from_dict(stored_links, link_tensors),
                history=history,
                extra_tensors=extra_tensors,
                training=dict(description["training"]),
                stored_format=description["format"],
            )
            model.validate()
        except container.MALFORMED_CONTENT_ERRORS as error:
            source_name = container.describe_source(source)
            raise ModelFileError(f"{source_name} is not a valid model file: {error}") from error
        return model


def _pop_tensors(tensors: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Remove the tensors whose names start with `prefix`, and return them without it."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _check_shapes(
    tensors: dict[str, np.ndarray], expected_shapes: dict[str, tuple[int, ...]]
) -> None:
    """Raise ValueError for the first tensor that is missing, unexpected or of the wrong shape."""
    for name in sorted(tensors.keys() | expected_shapes.keys()):
        shape = tensors[name].shape if name in tensors else "no tensor"
        expected_shape = expected_shapes.get(name, "no tensor")
        if shape != expected_shape:
            raise ValueError(
                f"the tensors do not form a network: for {name}, expected {expected_shape}, "
                f"got {shape}"
            )


def _check_values(name: str, tensor: np.ndarray) -> None:
    """Raise ValueError if a network tensor has the wrong dtype, NaN or too large a value."""
    dtype: type[np.generic] = np.float64 if name in _FLOAT64_TENSOR_NAMES else np.float32
    if name == "bins.feature":
        dtype = np.int64
    if tensor.dtype != dtype:
        raise ValueError(f"expected {name} to be {np.dtype(dtype)}, got {tensor.dtype}")
    bound = _MAX_WEIGHT if dtype is np.float32 else _MAX_FLOAT64_VALUE
    if not -bound < tensor.min() <= tensor.max() < bound:
        raise ValueError(
            f"{name} contains NaN or a magnitude of {bound:g} or more, as after diverged training"
        )


def _check_bins(tensors: dict[str, np.ndarray]) -> None:
    """Raise ValueError if a bin is empty, or refers to a missing or unused feature."""
    feature_indices = tensors["bins.feature"]
    scale = tensors["input.scale"]
    is_in_range = 0 <= feature_indices.min() <= feature_indices.max() < len(scale)
    if not (is_in_range and (scale[feature_indices] > 0).all()):
        raise ValueError(
            f"expected bins.feature to hold indices from 0 to {len(scale) - 1} at which "
            "input.scale > 0"
        )
    starts = tensors["bins.start"]
    widths = tensors["bins.stop"] - starts
    if not ((widths > _MIN_BIN_WIDTH) & (np.abs(starts) < _MAX_WEIGHT)).all():
        raise ValueError(
            f"expected bins.stop - bins.start > {_MIN_BIN_WIDTH:g} and "
            f"abs(bins.start) < {_MAX_WEIGHT:g} for every bin"
        )
