"""Assemble a trained network, its links, calibration and decision rule into model files."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.inference import training_row_filter
from cmlp_dgl.links.fitting import FittedLinks
from cmlp_dgl.links.serialization import build_identity_link_model, build_link_model
from cmlp_dgl.metrics import conformal, decision_rule
from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training.network import TrainedNetwork
from cmlp_dgl.training.sample_sizes import STATISTICS_SAMPLE_SIZE
from cmlp_dgl.training.training_data import TrainingData
from runtime import Predictor
from runtime.modelfile.head import Head
from runtime.modelfile.model import ModelFile
from runtime.modelfile.regression_head import RegressionHead
from runtime.tools import histograms

from .base import TrainingResult
from .label_noise import LabelNoise, estimate_unknown_fraction, fit_label_noise, scale_links

# Bounds on the sample from which the drift statistics are computed. For a table, it is drawn from
# the rows that the vocabulary was fitted on.
_MAX_DRIFT_ROW_COUNT = 100_000
_MAX_DRIFT_VALUE_COUNT = 20_000_000  # non-zero feature values


@dataclass(frozen=True)
class AssembledModels:
    """A run's model files.

    Attributes:
        network: Computes the logits that both files give a row without links.
        base_model: The model without links.
        linked_model: The model with links, if the run has one.
    """

    network: TrainedNetwork
    base_model: ModelFile
    linked_model: ModelFile | None

    def add_row_filters(
        self, base_dataset: Dataset, linked_dataset: Dataset, training_data: TrainingData
    ) -> "AssembledModels":
        """Add the filters by which `evaluate` recognizes the rows that each file has seen.

        The two datasets differ only in their splits, which say what each file was trained on.
        """
        labels = training_data.encode_dataset_labels(base_dataset)

        def add_filter(model: ModelFile, dataset: Dataset) -> ModelFile:
            tensors = training_row_filter.build_filter(
                dataset, labels, len(model.classes), model.links
            )
            return replace(model, extra_tensors=model.extra_tensors | tensors)

        return replace(
            self,
            base_model=add_filter(self.base_model, base_dataset),
            linked_model=self.linked_model and add_filter(self.linked_model, linked_dataset),
        )

    def widen_intervals(
        self, dataset: Dataset, training_data: TrainingData, result: TrainingResult
    ) -> "AssembledModels":
        """Apply `conformal.widen_intervals` to each file, if it is a retrained regression."""
        if not (result.retraining_plan and isinstance(self.base_model.head, RegressionHead)):
            return self
        nodes = result.validation_nodes
        nodes = nodes[training_data.select_head_rows(nodes)]
        nodes = subsample_evenly(nodes, STATISTICS_SAMPLE_SIZE)
        predictor = Predictor(self.base_model, "cpu", backend="numpy", text_model=False)
        retrained_set = decision_rule.ValidationSet(
            predictor.compute_outputs(dataset.features[training_data.dataset_indices[nodes]]),
            training_data.get_labels(nodes),
        )

        def widen_model(model: ModelFile) -> ModelFile:
            assert isinstance(model.head, RegressionHead)
            return replace(model, head=conformal.widen_intervals(model.head, retrained_set))

        return replace(
            self,
            base_model=widen_model(self.base_model),
            linked_model=self.linked_model and widen_model(self.linked_model),
        )


def assemble_models(
    dataset: Dataset,
    training_data: TrainingData,
    result: TrainingResult,
    fitted_links: FittedLinks | None,
    *,
    has_links: bool,
) -> AssembledModels:
    """Fit the label noise, then each file's decision rule, and build the files.

    With `has_links` and no `fitted_links`, the linked model accepts links and ignores them.
    """
    task = training_data.task
    validations = [(result.validation_nodes, result.validation_logits)]
    if fitted_links:
        validations.append(fitted_links.validation)
    labeled_logits = [(logits, training_data.get_labels(nodes)) for nodes, logits in validations]
    # Recalibrating would change the labels of a decision rule that has offsets.
    if result.head and result.head.offsets:
        noise = LabelNoise(0.0, [1.0] * len(validations))
    else:
        noise = fit_label_noise(task, labeled_logits, estimate_unknown_fraction(training_data))

    def build_validation_set(
        nodes: np.ndarray, logits: np.ndarray, model_index: int
    ) -> decision_rule.ValidationSet:
        probabilities = noise.compute_probabilities(task, torch.tensor(logits), model_index)
        rows = training_data.select_head_rows(nodes)
        return decision_rule.ValidationSet(
            probabilities[rows], training_data.get_labels(nodes[rows])
        )

    def build_interval_set(links: FittedLinks) -> tuple[decision_rule.ValidationSet, np.ndarray]:
        val_nodes, _ = links.validation
        nodes, logits, band_keys = links.interval_examples
        rows = np.isin(nodes, val_nodes[training_data.select_head_rows(val_nodes)])
        probabilities = noise.compute_probabilities(task, torch.tensor(logits[rows]), 1)
        labels = training_data.get_labels(nodes[rows])
        return decision_rule.ValidationSet(probabilities, labels), band_keys[rows]

    base_set = build_validation_set(*validations[0], 0)
    network = result.network.scale_logits(noise.scales[0])
    base_model = replace(
        network.to_model_file([dataset.classes[index] for index in training_data.class_indices]),
        head=Head(label_noise=noise.rate),
        preprocessor=dataset.preprocessor,
        extra_tensors=_compute_drift_statistics(dataset, training_data),
    )
    prior = training_data.class_prior
    head = task.fit_head(base_set, prior)
    base_model = decision_rule.attach_head(base_model, head, base_set)
    if result.head:
        base_model = replace(base_model, head=replace(result.head, label_noise=noise.rate))
    linked_model = None
    if fitted_links:
        links = scale_links(build_link_model(fitted_links, dataset, network), *noise.scales)
        linked_set = build_validation_set(*fitted_links.validation, 1)
        if isinstance(head, RegressionHead):
            head = conformal.add_link_bands(head, *build_interval_set(fitted_links))
        else:
            head = decision_rule.fit_head(*linked_set, prior, base_set)
        linked_model = decision_rule.attach_head(replace(base_model, links=links), head, linked_set)
    elif has_links:
        linked_model = replace(base_model, links=build_identity_link_model(training_data, dataset))
    return AssembledModels(network, base_model, linked_model)


def _compute_drift_statistics(
    dataset: Dataset, training_data: TrainingData
) -> dict[str, np.ndarray]:
    """Return the reference statistics of `Predictor.drift`, from a sample of the graph's nodes."""
    rows = training_data.dataset_indices[: training_data.graph.node_count]
    values_per_row = training_data.scaling.density.sum() + 1
    max_row_count = min(_MAX_DRIFT_ROW_COUNT, int(_MAX_DRIFT_VALUE_COUNT / values_per_row) + 1)
    features = dataset.features[subsample_evenly(rows, max_row_count)]
    return histograms.compute_training_statistics(
        features, dataset.preprocessor, is_sparse=training_data.scaling.is_sparse
    )
