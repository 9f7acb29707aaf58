"""Training steps that replay a CUDA graph, against the same steps run eagerly."""

from dataclasses import replace

import pytest
import torch

from cmlp_dgl import Config
from cmlp_dgl.training import defaults, loop
from cmlp_dgl.training.bins import QuantileBins
from cmlp_dgl.training.objectives import DistillationObjective
from cmlp_dgl.training.profile import DatasetProfile
from cmlp_dgl.training.student import create_student
from tests.support import make_small_graph, make_training_data

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EPOCH_COUNT = 6


def train_student(interrupted_epoch=None):
    """Return the final weights. At `interrupted_epoch`, a new student resumes the checkpoint."""
    training_data = make_training_data(make_small_graph(90, 6))
    profile = DatasetProfile.from_training_data(training_data)
    training_data = replace(training_data, device=torch.device("cuda:0"))
    config = Config(epochs=EPOCH_COUNT, batch_size=30, width=16, input_dropout=0.3, alpha=1)
    settings = defaults.resolve_student_settings(defaults.PAPER_STUDENT, profile, config)
    features = training_data.build_features(training_data.scaling)
    checkpoint = None
    for last_epoch in filter(None, [interrupted_epoch, EPOCH_COUNT]):
        student = create_student(
            DistillationObjective,
            training_data,
            settings,
            features=features,
            bins=QuantileBins.fit(features, training_data.graph_nodes, 4),
            targets=torch.eye(3).repeat(30, 1).cuda(),
            anneal_input_dropout=True,
        )
        state = loop.TrainingState.from_model(student.model, student.schedule)
        if checkpoint:
            state.load_checkpoint(checkpoint)
        arguments = (student.model, student.objective, student.schedule, state)
        for record in loop.train_incrementally(*arguments):
            if record["epoch"] == last_epoch:
                break
        checkpoint = state.to_checkpoint()
    return checkpoint.tensors


def test_replayed_steps_equal_eager_steps(monkeypatch):
    replayed_graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replayed_graphs.append(graph) or replay(graph)
    )
    weights = train_student()
    assert len(replayed_graphs) >= 2 * EPOCH_COUNT
    assert len(set(replayed_graphs)) == 3  # one for each input dropout rate

    monkeypatch.setattr(DistillationObjective, "can_capture", False)
    torch.testing.assert_close(weights, train_student(), atol=1e-4, rtol=1e-3)


def test_resumed_run_equals_uninterrupted_run():
    torch.testing.assert_close(train_student(2), train_student(), atol=1e-4, rtol=1e-3)
