"""The baselines, by the name that selects them, in the order of `compare`'s tables."""

from . import e2gnn, gnn, graph_mlp, ltd, mlp, nodeformer, tabular, tuned_gnn
from .base import Baseline

BASELINES: dict[str, Baseline] = {
    "logistic": tabular.LOGISTIC_BASELINE,
    "linear": tabular.LINEAR_BASELINE,
    "lightgbm": tabular.LIGHTGBM_BASELINE,
    "lightgbm-links": tabular.LINKED_LIGHTGBM_BASELINE,
    "mlp": mlp.MLP_BASELINE,
    "gcn": gnn.GCN_BASELINE,
    "gat": gnn.GAT_BASELINE,
    "appnp": gnn.APPNP_BASELINE,
    "sage": gnn.SAGE_BASELINE,
    "sgc": gnn.SGC_BASELINE,
    "tuned-gnn": tuned_gnn.TUNED_GNN_BASELINE,
    "nodeformer": nodeformer.NODEFORMER_BASELINE,
    "ltd": ltd.LTD_BASELINE,
    "graph-mlp": graph_mlp.GRAPH_MLP_BASELINE,
    "glnn": mlp.GLNN_BASELINE,
    "e2gnn": e2gnn.E2GNN_BASELINE,
}
