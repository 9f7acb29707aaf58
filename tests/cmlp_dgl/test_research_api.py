"""The API for a researcher's own code: `MLP`, `PositiveSampler` and external teachers."""

import dgl
import numpy as np
import pandas as pd
import pytest
import torch

import cmlp_dgl
from runtime import InputError, Predictor
from tests.support import FAST_FLAGS, FAST_SETTINGS, make_small_graph, run_cli_json, save_arrays


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mlp_export_matches_torch_probabilities(dtype):
    mlp = cmlp_dgl.MLP(10, 3, depth=2).to(dtype)
    x = torch.randn(50, 10, dtype=dtype)
    for parameter in mlp.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    predictor = Predictor(mlp.export("m.safetensors", classes=np.array(["a", "b", "c"])))
    expected = mlp.eval()(x).softmax(1).detach().numpy()
    np.testing.assert_allclose(predictor.predict_proba(x), expected, atol=1e-5)
    assert predictor.classes == ["a", "b", "c"]
    with pytest.raises(InputError, match="3 different labels"):
        mlp.export("m.safetensors", classes="ab")


@pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
@pytest.mark.parametrize("mode", ["exact", "sampled"])
def test_positive_sampler_works_in_dgl_data_loader(mode):
    graph = dgl.rand_graph(100, 500)
    sampler = cmlp_dgl.PositiveSampler(graph, 2, mode=mode)
    batches = list(dgl.dataloading.DataLoader(graph, graph.nodes(), sampler, batch_size=40))
    assert torch.cat([nodes[: len(pairs)] for nodes, pairs in batches]).tolist() == list(range(100))
    nodes, pairs = batches[0]
    assert cmlp_dgl.edge_loss(torch.randn(len(nodes), 4), pairs) > 0


def test_accurate_external_teacher_gets_largest_ensemble_weight():
    arrays = make_small_graph()
    path = save_arrays("g.npz", arrays | {"edge_index": np.array([[0], [1]])})
    probabilities = torch.tensor(np.eye(3)[arrays["y"]] * 0.85 + 0.05)
    baseline_metrics = cmlp_dgl.fit(path, **FAST_SETTINGS).metrics
    metrics = cmlp_dgl.fit(path, teacher=probabilities, **FAST_SETTINGS).metrics
    assert max(metrics["race"], key=lambda row: row["weight"])["teacher"].startswith("own")
    assert metrics["predictions_accuracy"] > 0.99 > baseline_metrics["predictions_accuracy"]
    with pytest.raises(InputError, match=r"expected \(300, 3\)"):
        cmlp_dgl.fit(path, teacher=probabilities[:, :2])


def test_external_teacher_table_is_matched_by_id_and_class_name(tables):
    labels = pd.DataFrame(tables.records).set_index("id").page_type
    (0.1 + 0.7 * pd.get_dummies(labels)).iloc[::-1, ::-1].to_csv("gnn.csv")
    data_flags = ("--nodes", tables.nodes, "--edges", tables.edges, "--label", "page_type")
    run_path = run_cli_json("train", *data_flags, *FAST_FLAGS, "--teacher", "gnn.csv")["run"]
    teacher_rows = cmlp_dgl.Run(run_path).metrics["race"]
    (external_row,) = (row for row in teacher_rows if row["teacher"] == "own")
    assert external_row["val_accuracy"] == 1


def test_fit_names_tables_for_a_misplaced_table_parameter():
    with pytest.raises(InputError, match=r"Tables\(\.\.\., link_by="):
        cmlp_dgl.fit("demo", link_by="card")
