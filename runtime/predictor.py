"""`Predictor`, the runtime's public API: it converts inputs and passes them to an engine."""

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .atomic import PathLike
from .engines import dispatch, inputs, numpy_ops
from .engines.linked import BatchLinkHead
from .engines.network import OutputKind, fold_model
from .engines.records import map_record_blocks
from .errors import InputError
from .links.id_cells import parse_cell_ids
from .links.resolver import ResolvedLinks, RowLinks
from .modelfile.container import FileSource
from .modelfile.model import Label, ModelFile
from .modelfile.regression_head import DEFAULT_COVERAGE, Prediction, RegressionHead
from .state.model_state import ModelState
from .state.row_reader import make_no_links_error
from .tools.estimator import FrozenEstimatorMixin

if TYPE_CHECKING:
    from .explain.explainer import Explainer
    from .explain.results import Explanation
    from .history.history import UpdateCounts
    from .tools.drift import Drift


class Predictor(FrozenEstimatorMixin):
    """Serves one model file. It is thread-safe, and on the CPU also fork-safe.

    The argument `x` of every method holds unscaled features, as in the training data: a NumPy
    array, a SciPy sparse matrix or a torch tensor of shape (row_count, num_features). A model
    trained on tables takes a list of dicts or a data frame. One row or one dict is a batch of one.
    Results are NumPy arrays, except that a CUDA tensor gives tensors on its device.

    A file written by `cmlp export --links` also takes `links`: for each row, a list of the ids
    that it links to, or a dict of such lists by edge type. Unknown ids are ignored.

    >>> Predictor("model.safetensors").predict(x, links=[["p17", "p4"], []])

    Args:
        path: The model file's path or bytes.
        device: "cpu", a CUDA device, or "auto", which runs a CUDA tensor on its GPU and any other
            batch on the device that is faster for it.
        precision: "int8" requires Numba. "fp16" and "bf16" require a GPU.
        backend: "auto" compiles the network with Numba on the CPU and with Triton on a GPU, if
            they are installed. "numpy" compiles nothing.
        text_model: For a model with text embeddings, the directory of its text model, or its name
            on the Hugging Face hub to download it. By default it is read from the hub's cache, and
            only the default text model is downloaded. With False, `x` must be a feature matrix.
        fast: Has no effect.

    Attributes:
        classes: The class labels, in the column order of `predict_proba`. Empty for a regression.
        num_features: The number of input features.
        preparation: The `Preprocessor` of a model trained on tables, and otherwise None.

    Raises:
        ModelFileError: The file is missing or invalid.
        DeviceError: `device` is unavailable, or does not support `precision`.
        InputError: The text model is absent, or is not the one of training.
    """

    def __init__(
        self,
        path: FileSource | ModelFile,
        device: str = "auto",
        *,
        precision: Literal["fp32", "int8", "fp16", "bf16"] = "fp32",
        backend: Literal["auto", "numpy", "numba"] = "auto",
        text_model: PathLike | Literal[False] | None = None,
        fast: bool = False,
    ) -> None:
        model = path if isinstance(path, ModelFile) else ModelFile.load(path)
        if model.preprocessor and model.preprocessor.text_model and text_model is not False:
            from .text.loading import load_recorded_model

            embed_texts = load_recorded_model(model.preprocessor.text_model, text_model).embed_texts
            preprocessor = model.preprocessor.replace_embed_function(embed_texts)
            model = replace(model, preprocessor=preprocessor)
        self.model = model
        self._text_model = text_model
        if text_model and os.path.isdir(text_model):  # for unpickling in another working directory
            self._text_model = os.path.abspath(text_model)
        self._options = {"device": str(device), "precision": precision, "backend": backend}
        input_transform, network = fold_model(model)
        self.device, self._engine = dispatch.create_engine(
            input_transform, network, **self._options
        )
        self.head = model.head
        self._regression_head = model.head if isinstance(model.head, RegressionHead) else None
        self.classes = model.list_output_classes()
        self.num_features = model.widths[0]
        self.preparation = model.preprocessor
        self.training = model.training

        self._has_label_noise = model.head.label_noise > 0
        self._single_row_shape = (1, self.num_features)
        has_text_labels = any(isinstance(label, str) for label in model.classes)
        self._class_labels = np.array(model.classes, dtype=object if has_text_labels else None)
        self._decision_offsets = network.decision_offsets
        self._is_multilabel = model.head.is_multilabel

        self._link_head = BatchLinkHead(model.links) if model.links else None
        self.link_resolver = self._link_head.resolver if self._link_head else None
        self.state = ModelState(model, self._link_head, self._engine)
        self._reader = self.state.reader
        self._link_columns = self._reader.link_columns
        self._explainer: Explainer | None = None

    def __getstate__(self) -> tuple[bytes, dict[str, Any]]:
        """Pickle the model file and options. Unpickling selects the device and backend again."""
        options = self._options | {"text_model": self._text_model}
        return self.state.to_model_file().to_bytes(), options

    def __setstate__(self, state: tuple[bytes, dict[str, Any]]) -> None:
        model_bytes, options = state
        Predictor.__init__(self, model_bytes, **options)

    def predict(self, x: Any, links: Any = None) -> Any:
        """Return each row's label under the model's decision rule, shape (row_count,).

        Text labels are always a NumPy array. A multi-label model returns a NumPy array that holds
        a list of labels for each row, and a regression float64 numbers in the label's units.
        Raises `InputError` if `x` or `links` is invalid.
        """
        if self._regression_head:
            return self._regression_head.decide(self.compute_outputs(x, links))
        if self._is_multilabel:
            probabilities = self.compute_outputs(x, links)
            if not isinstance(probabilities, np.ndarray):
                probabilities = probabilities.cpu().numpy()
            label_masks = self.head.decide(probabilities)
            label_lists = (self._class_labels[mask].tolist() for mask in label_masks)
            return np.fromiter(label_lists, object, len(label_masks))
        if self._has_label_noise and self.head.offsets:  # the engines' logits exclude label noise
            probabilities = self.compute_outputs(x, links)
            is_numpy = isinstance(probabilities, np.ndarray)
            logits = np.log(probabilities) if is_numpy else probabilities.log()
            class_indices = self._convert_logits(logits, "labels")
        elif links is None and not self._link_columns:
            class_indices = self._run_network(x, "labels")
        else:
            class_indices, _ = self._run_with_links(x, links, "labels")
        if type(class_indices) is np.ndarray:
            return self._class_labels[class_indices]
        if self._class_labels.dtype == object:
            return self._class_labels[class_indices.cpu().numpy()]
        torch = sys.modules["torch"]
        return torch.as_tensor(self._class_labels, device=class_indices.device)[class_indices]

    def predict_proba(self, x: Any, links: Any = None) -> Any:
        """Return calibrated probabilities, shape (row_count, class_count), ordered as `classes`.

        Raises `InputError` if `x` or `links` is invalid, or the model is a regression.
        """
        if self._regression_head:
            raise InputError("a regression has no classes: call predict or predict_interval")
        return self.compute_outputs(x, links)

    def predict_interval(
        self, x: Any, links: Any = None, *, coverage: float = DEFAULT_COVERAGE
    ) -> tuple[Any, Any]:
        """Return a regression's lower and upper bounds, each of shape (row_count,).

        They are conformal: a fraction `coverage` of the rows that resemble the validation rows has
        its label between them, with links and without.

        Raises:
            InputError: An argument is invalid, or the model is a classifier.
        """
        _, lower_bounds, upper_bounds = self.predict_with_interval(x, links, coverage=coverage)
        return lower_bounds, upper_bounds

    def predict_with_interval(
        self, x: Any, links: Any = None, *, coverage: float = DEFAULT_COVERAGE
    ) -> Prediction:
        """Return the results of `predict` and `predict_interval`, from one pass of the network."""
        if not (calibrator := self.state.calibrator):
            raise InputError("only a regression has intervals: call predict_proba")
        head = calibrator.head
        if links is None and not self._link_columns:
            mass = head.get_interval_masses(coverage)[0]
            return head.compute_interval(self.compute_outputs(x), mass)
        probabilities, resolved_links = self._run_with_links(x, links, "probabilities")
        if isinstance(resolved_links, ResolvedLinks):
            band_keys = resolved_links.compute_band_keys()
        else:
            assert self.link_resolver is not None
            band_keys = self.link_resolver.compute_row_band_keys(resolved_links)
        return head.compute_interval(probabilities, head.get_row_masses(band_keys, coverage))

    def compute_outputs(self, x: Any, links: Any = None) -> Any:
        """Return the probabilities that `head` decodes: of classes, or of a regression's bins."""
        if links is None and not self._link_columns:
            probabilities = self._run_network(x, "probabilities")
        else:
            probabilities, _ = self._run_with_links(x, links, "probabilities")
        return self.head.add_label_noise(probabilities) if self._has_label_noise else probabilities

    def embed(self, x: Any) -> Any:
        """Return the last hidden layer (Z in the cMLPs paper), shape (row_count, hidden_width)."""
        return self._run_network(x, "embeddings")

    def explain_predictions(
        self, rows: Any, links: Any = None, top_k: int | None = 3, *, label: Label | None = None
    ) -> list["Explanation"]:
        """Return, for each row, what its columns, words, links and aggregates add to its logit.

        For a regression, that is what they add to its prediction, in the label's units.
        The method is DeepLIFT, which docs/explanations.md describes with its baseline. It runs on
        the CPU in float32, whatever `device` and `precision` are.

        Args:
            rows: As `x` of `predict`.
            links: As for `predict`.
            top_k: The number of contributions to list, largest magnitude first. None lists all.
            label: The class to explain. By default each row's predicted class or, in a multi-label
                model, its highest-ranked one.

        Raises:
            InputError: An argument is invalid.
        """
        return self.get_explainer().explain_rows(rows, links, top_k, label)

    def get_explainer(self) -> "Explainer":
        """Return the model's explainer, which is imported and created on first use."""
        if self._explainer is None:
            from .explain.explainer import Explainer

            self._explainer = Explainer(self.model, self.state)
        return self._explainer

    def drift(self, x: Any) -> list["Drift"]:
        """Return the columns in which `x` differs from the training data, largest drift first."""
        from .tools.drift import DriftMonitor

        monitor = DriftMonitor(self.model)
        if (records := self._reader.get_records(x)) is not None:
            map_record_blocks(self.preparation, self.num_features, records, monitor.add_rows)
            if self._link_columns:
                with self.state.lock:
                    resolved_links = self._reader.resolve_links(records, None, len(records))
                monitor.add_links(resolved_links)
        else:
            monitor.add_rows(self._reader.to_feature_matrix(x))
        return monitor.find_drift()

    def add_nodes(
        self, rows: Any, links: Any = None, *, labels: Any = None, ids: Any = None
    ) -> "UpdateCounts":
        """Add rows to the model's links and history, for later rows to see.

        In a model with links to nodes, labeled rows also refit the link network's output layer.
        In a regression they recalibrate the intervals. An update is atomic: a concurrent prediction
        sees all of it or none.

        Args:
            rows: As `x` of `predict`.
            links: As for `predict`. The rows may also link to each other.
            labels: A label or None for each row, or a multi-label matrix as in training. By
                default, the label column of the records that have it.
            ids: Each row's id. By default the id columns or, in a model trained without ids, the
                indices after the last node's.

        Returns:
            How many rows were added, and how many were skipped because they were added before.

        Raises:
            InputError: A row is invalid, or the model has no state. Nothing is then changed.
        """
        return self.state.get_updater().add_rows(rows, links, labels, ids, labels_only=False)

    def add_labels(
        self, rows: Any, links: Any = None, *, labels: Any = None, ids: Any = None
    ) -> "UpdateCounts":
        """As `add_nodes`, for the labels of rows that were added before. Pass `links` again."""
        return self.state.get_updater().add_rows(rows, links, labels, ids, labels_only=True)

    def add_events(self, table: str, events: Any) -> "UpdateCounts":
        """As `add_nodes`, for rows of a related table. In an attribute table, ids are replaced."""
        return self.state.get_updater().add_events(table, events)

    def save_model(self, path: PathLike) -> None:
        """Write the model, with every update so far, to `path` atomically."""
        self.state.to_model_file().save(path)

    def _run_with_links(
        self, x: Any, links: Any, output_kind: OutputKind
    ) -> tuple[Any, RowLinks | ResolvedLinks]:
        """Run the network and the link head on `x`, with `links` and the records' link columns.

        Returns the output, and the links as they were resolved for it.
        """
        resolver = self.link_resolver
        run_linked = self._engine.run_linked
        if resolver is None or self._link_head is None:
            raise make_no_links_error()
        with self.state.lock:
            if run_linked and (links is None or (type(links) is list and len(links) == 1)):
                # Fast path for a single row, the typical request to a service.
                linked_ids = links and links[0]
                features = x
                row_links = None
                is_dense = type(x) is np.ndarray
                if not is_dense and not hasattr(x, "indptr"):
                    features, row_links = self._encode_linked_record(x, linked_ids)
                elif x.shape == self._single_row_shape:
                    if not (is_dense and x.dtype.kind == "f"):
                        features = self._validate_matrix(x, output_kind)
                    if type(linked_ids) is list:
                        row_links = resolver.resolve_id_list(linked_ids)
                    else:
                        row_links = resolver.resolve_row(linked_ids)
                if row_links is not None:
                    return run_linked(features, row_links, output_kind), row_links
            network_output = self._run_network(x, "linking")
            if not isinstance(links, ResolvedLinks):
                links = self._reader.resolve_links(x, links, len(network_output))
            logits = self._link_head.compute_logits(network_output, links)
        return self._convert_logits(logits, output_kind), links

    def _encode_linked_record(self, x: Any, linked_ids: Any) -> tuple[Any, RowLinks | None]:
        """Return features and links if `x` is one dict with every link column, else (x, None)."""
        assert self.link_resolver is not None
        record = x[0] if type(x) is list and len(x) == 1 else x
        is_complete = type(record) is dict and all(map(record.__contains__, self._link_columns))
        if not is_complete or self.preparation is None:
            return x, None
        column_ids = [(name, parse_cell_ids(record[name])) for name in self._link_columns]
        return (
            self.preparation.transform_record(
                record, self.state.compute_history_features([record])
            ),
            self.link_resolver.resolve_row(linked_ids, column_ids),
        )

    def _convert_logits(self, logits: Any, output_kind: OutputKind) -> Any:
        """Return class indices or probabilities for `logits`, a NumPy array or a torch tensor."""
        is_numpy = isinstance(logits, np.ndarray)
        if output_kind == "labels":
            offsets = self._decision_offsets
            if not is_numpy:
                offsets = sys.modules["torch"].as_tensor(offsets, device=logits.device)
            return (logits + offsets).argmax(1)
        if is_numpy:
            return numpy_ops.ACTIVATIONS[self.head.activation](logits)
        return logits.sigmoid() if self.head.activation == "sigmoid" else logits.softmax(1)

    def _validate_matrix(self, x: Any, output_kind: OutputKind) -> Any:
        """Return `x` as the engine accepts it, with the checks that the engine does not make."""
        is_checked_by_engine = output_kind in self._engine.csr_checking_outputs
        if is_checked_by_engine and inputs.has_kernel_layout(x, self.num_features):
            return x
        return self._reader.to_feature_matrix(x)

    def _run_network(self, x: Any, output_kind: OutputKind) -> Any:
        """Run the engine on `x`, of any supported type, without the link head."""
        if type(x) is np.ndarray:
            if x.ndim != 2 or x.shape[1] != self.num_features or x.dtype.kind != "f":
                x = self._reader.to_feature_matrix(x)
        elif hasattr(x, "indptr"):
            x = self._validate_matrix(x, output_kind)
        elif hasattr(type(x), "is_cuda"):
            return self._run_tensor(x.detach() if x.requires_grad else x, output_kind)
        elif (records := self._reader.get_records(x)) is not None:
            run_engine = self._engine.run
            history = self.state.compute_history_features(records) if self.state.history else None
            outputs = map_record_blocks(
                self.preparation,
                self.num_features,
                records,
                lambda features: run_engine(features, output_kind),
                history,
            )
            return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
        else:
            x = self._reader.to_feature_matrix(x)
        return self._engine.run(x, output_kind)

    def _run_tensor(self, x: Any, output_kind: OutputKind) -> Any:
        """Run the engine on a torch tensor. Only a CUDA tensor gives a tensor, on its device."""
        if x.is_complex():
            raise InputError(
                f"expected rows of real numbers, got values of type {x.dtype}", parameter="x"
            )
        if x.layout is not sys.modules["torch"].strided and (x.is_cuda or x.ndim == 1):
            inputs.check_sparse_tensor(x)
        if x.ndim == 1:
            x = x.to_dense()[None] if len(x) else x.reshape(0, self.num_features)
        inputs.check_shape(x.shape, self.num_features)
        if x.is_cuda and self.device != "cpu":
            return self._engine.run(x, output_kind)
        output = self._engine.run(inputs.convert_tensor(x.cpu()), output_kind)
        return sys.modules["torch"].from_numpy(output).to(x.device) if x.is_cuda else output
