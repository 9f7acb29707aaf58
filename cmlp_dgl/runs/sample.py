"""A sample of nodes with the trained model's outputs, against which an export is verified."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime import InputError, Predictor
from runtime.modelfile import container
from runtime.modelfile.versions import VersionedFormat
from runtime.sparse import SparseRows

_SAMPLE_FORMAT: VersionedFormat[container.FileContent] = VersionedFormat(1, {}, InputError)
_MAX_LINKED_ROW_COUNT = 200  # sample rows that get random links


class VerificationSample(NamedTuple):
    """The content of a run's sample.safetensors.

    Attributes:
        features: Unscaled features, shape (row_count, feature_count).
        probabilities: The trained model's outputs, shape (row_count, class_count).
        labels: The rows' encoded labels.
        links: Linked ids by relation name, for the first rows. None before run format 3, and for
            a model without links.
        linked_probabilities: The outputs with `links`, shape (len(links), class_count).
    """

    features: SparseRows
    probabilities: np.ndarray
    labels: np.ndarray
    links: list[dict[str, list[Any]]] | None = None
    linked_probabilities: np.ndarray | None = None

    def add_random_links(self, predictor: Predictor) -> "VerificationSample":
        """Return a copy with random links and `predictor`'s outputs for them.

        The links cover every relation and degree gate. `predictor` must have a link model.
        """
        model_links = predictor.model.links
        assert model_links is not None
        ids_by_space: list[Any] = [
            range(space.id_count) if space.has_index_ids else model_links.decode_ids(index)
            for index, space in enumerate(model_links.spaces)
        ]
        routes = [
            (name, ids_by_space[space_index])
            for name, (space_index, _) in model_links.build_routes().items()
            if ids_by_space[space_index]
        ]
        rng = np.random.default_rng(0)
        links = []
        for row_index in range(min(len(self.labels), _MAX_LINKED_ROW_COUNT) if routes else 0):
            name, ids = routes[row_index % len(routes)]
            bucket = int(rng.integers(model_links.gates_by_set.shape[1]))
            link_count = min(1 << bucket, len(ids))
            links.append({name: [ids[i] for i in rng.choice(len(ids), link_count, replace=False)]})
        sample = self._replace(links=links)
        return sample._replace(linked_probabilities=sample.predict_linked(predictor))

    def predict_linked(self, predictor: Predictor) -> np.ndarray:
        """Return `predictor`'s probabilities, shape (len(links), class_count), with `links`."""
        links = self.links or []
        return np.asarray(predictor.compute_outputs(self.features[0 : len(links)], links))

    def save(self, path: Path) -> None:
        """Write the sample to `path` atomically."""
        x = self.features
        tensors = {"data": x.data, "indices": x.indices, "indptr": x.indptr}
        tensors |= {"probabilities": self.probabilities, "labels": self.labels}
        if self.linked_probabilities is not None:
            tensors["linked_probabilities"] = self.linked_probabilities
        container.write_file(path, _SAMPLE_FORMAT, tensors, {"shape": x.shape, "links": self.links})

    @classmethod
    def load(cls, path: Path) -> "VerificationSample":
        """Read the sample at `path`. Raise InputError if it is missing or corrupt."""
        tensors, description = container.read_file(path, _SAMPLE_FORMAT)
        shape: Any = tuple(description["shape"])
        return cls(
            SparseRows(tensors["data"], tensors["indices"], tensors["indptr"], shape),
            tensors["probabilities"],
            tensors["labels"],
            description.get("links"),
            tensors.get("linked_probabilities"),
        )
