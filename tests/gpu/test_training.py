"""Every branch of training on a GPU, real or fake."""

import numpy as np
import pandas as pd
import pytest
import torch

import cmlp_dgl
from cmlp_dgl.recipes import pipeline
from cmlp_dgl.recipes.paper import PaperRecipe
from cmlp_dgl.teachers import appnp_self_training, cross_fit, registry
from cmlp_dgl.training import blending, defaults, profile
from runtime import DeviceError, Predictor
from tests.support import make_page_records, make_small_graph, save_arrays

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:using torch operations"),
]
FAST_CUDA_SETTINGS = {"device": "cuda", "epochs": 2, "width": 8}
GRAPH = make_small_graph(90, 6)


@pytest.fixture(autouse=True)
def _limit_training_steps(monkeypatch):
    """The fake device is slow, and one step shows a tensor on the wrong device."""
    teacher_row = defaults.Row("", step_count=4, min_epoch_count=1)
    monkeypatch.setattr(defaults, "TEACHER_SETTINGS", [*defaults.TEACHER_SETTINGS, teacher_row])
    paper_row = defaults.Row("", step_count=2, min_epoch_count=2)
    monkeypatch.setattr(defaults, "PAPER_STUDENT", [*defaults.PAPER_STUDENT, paper_row])
    monkeypatch.setattr(PaperRecipe, "settings_table", defaults.PAPER_STUDENT)
    monkeypatch.setattr("cmlp_dgl.links.network._MAX_EPOCH_COUNT", 2)
    monkeypatch.setattr(appnp_self_training, "_STEP_COUNT", 10)
    monkeypatch.setitem(cross_fit._FOLD_SETTINGS, "step_count", 2)
    monkeypatch.setattr(blending, "_LINEAR_L2_STRENGTHS", np.array([300.0, 30.0]))


def check_gpu_matches_cpu(run, x, links=None):
    path = run.export(links=links is not None)
    on_cpu, on_gpu = (Predictor(path, device).predict_proba(x, links) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)
    return Predictor(path, "cuda")


def test_training_on_arrays_runs_every_teacher_and_links():
    teachers = ",".join(registry.TEACHERS)
    external_probabilities = np.eye(3)[GRAPH["y"]]
    run = cmlp_dgl.fit(
        save_arrays("g.npz", GRAPH),
        teachers=teachers,
        teacher=external_probabilities,
        boosted=0.5,
        **FAST_CUDA_SETTINGS,
    )
    links = [[3, 6], [], [1]]
    predictor = check_gpu_matches_cpu(run, GRAPH["x"][:3], links)
    x = torch.tensor(GRAPH["x"][:3]).cuda()
    assert predictor.predict_proba(x).is_cuda and predictor.predict(x, links).is_cuda


def test_training_on_sparse_multilabel_table_with_entities():
    records, _ = make_page_records(90)
    table = pd.DataFrame(records).drop(columns="page_type")
    tables = cmlp_dgl.Tables(table, label="tags", link_by="country")
    run = cmlp_dgl.fit(tables, multi_label=True, bins=4, **FAST_CUDA_SETTINGS)
    check_gpu_matches_cpu(run, records[:5], [None] * 5)


def test_regression_trains_with_trees_and_links():
    data = save_arrays("g.npz", GRAPH | {"y": GRAPH["x"][:, 0]})
    settings = FAST_CUDA_SETTINGS | {"teachers": "far,trees", "boosted": 0.5}
    model = cmlp_dgl.fit(data, task="regression", **settings).export(links=True)
    links = [[0, 1]] * len(GRAPH["x"])
    actual = Predictor(model, "cuda").predict_interval(torch.tensor(GRAPH["x"]).cuda(), links)
    expected = Predictor(model, "cpu").predict_interval(GRAPH["x"], links)
    np.testing.assert_allclose(torch.stack(actual).cpu().numpy(), expected, atol=1e-2)


@pytest.mark.parametrize(
    "settings",
    [
        {"holdout": 0, "teachers": "spread,contrast,ridge"},
        {"recipe": "paper", "positives": "exact"},
        {"recipe": "paper", "positives": "sampled", "input_dropout": 0.2},
    ],
)
def test_transductive_and_paper_recipes_train_on_sparse_features(settings):
    x = (np.random.default_rng(0).random((90, 200)) < 0.05).astype("f")
    check_gpu_matches_cpu(
        cmlp_dgl.fit(save_arrays("g.npz", GRAPH | {"x": x}), **FAST_CUDA_SETTINGS, **settings), x
    )


def test_training_keeps_oversized_features_on_host(monkeypatch):
    monkeypatch.setattr(profile, "LARGE_GRAPH_MIN_NODE_COUNT", 10)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (64, 64))
    check_gpu_matches_cpu(
        cmlp_dgl.fit(save_arrays("g.npz", GRAPH), **FAST_CUDA_SETTINGS), GRAPH["x"]
    )


def test_run_trained_with_tf32_exports(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    run = cmlp_dgl.fit(
        save_arrays("g.npz", GRAPH), recipe="paper", device="cuda", learning_rate=0.1
    )
    assert run.export().exists()


def test_out_of_memory_raises_device_error(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(pipeline, "_train_student", fail)
    with pytest.raises(DeviceError, match="out of memory"):
        cmlp_dgl.fit(save_arrays("g.npz", GRAPH), recipe="paper", **FAST_CUDA_SETTINGS)
