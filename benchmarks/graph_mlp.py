"""Graph-MLP as published (Hu et al. 2021): dense features, dense Â², 400 steps on 2,000 nodes.

python -m benchmarks.graph_mlp DATASET SEED prints its metrics as JSON.
"""

import json
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from cmlp_dgl import Config
from cmlp_dgl.data.graph import Graph
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.splits import TEST, TRAIN, VAL

_WIDTH = 256
_STEP_COUNT = 400
_BATCH_SIZE = 2000


def _create_encoder(feature_count: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(feature_count, _WIDTH),
        nn.GELU(),
        nn.LayerNorm(_WIDTH, 1e-6),
        nn.Dropout(0.6),
        nn.Linear(_WIDTH, _WIDTH),
    )


def main(dataset_name: str, seed: int) -> None:
    """Train, and print the accuracies at the best validation step and the training time."""
    dataset = load_dataset(dataset_name, Config())
    start_time = time.perf_counter()
    torch.manual_seed(seed)
    features = F.normalize(torch.tensor(dataset.features.toarray()), p=1)
    labels = torch.tensor(dataset.labels)
    train_nodes, val_nodes, test_nodes = map(dataset.split.get_nodes, (TRAIN, VAL, TEST))
    adjacency = torch.tensor(Graph(dataset.edges, len(labels)).normalized_adjacency.toarray())
    two_hop_adjacency = adjacency @ adjacency
    encoder = _create_encoder(features.shape[1])
    head = nn.Linear(_WIDTH, int(labels.max()) + 1)
    for layer in (encoder[0], encoder[-1]):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.normal_(layer.bias, std=1e-6)
    model = nn.Sequential(encoder, head)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=5e-3)
    contrastive_weight = 10 if dataset_name == "cora" else 1
    off_diagonal = 1 - torch.eye(_BATCH_SIZE)
    metrics = {"val_accuracy": 0.0, "test_accuracy": 0.0}
    for _ in range(_STEP_COUNT):
        batch = torch.randint(len(labels), (_BATCH_SIZE,))
        batch[: len(train_nodes)] = torch.from_numpy(train_nodes)
        model.train()
        z = encoder(features[batch])
        similarities = (2 * F.normalize(z) @ F.normalize(z).T * off_diagonal).exp()
        positive_sums = (similarities * two_hop_adjacency[batch][:, batch]).sum(1)
        contrastive_loss = -(positive_sums / similarities.sum(1) + 1e-8).log().mean()
        supervised_loss = F.cross_entropy(head(z[: len(train_nodes)]), labels[train_nodes])
        optimizer.zero_grad()
        (supervised_loss + contrastive_weight * contrastive_loss).backward()
        optimizer.step()
        with torch.no_grad():
            is_correct = (model.eval()(features).argmax(1) == labels).numpy()
        if np.mean(is_correct[val_nodes]) > metrics["val_accuracy"]:
            metrics["val_accuracy"] = np.mean(is_correct[val_nodes])
            metrics["test_accuracy"] = np.mean(is_correct[test_nodes])
    print(json.dumps(metrics | {"seconds": time.perf_counter() - start_time}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
