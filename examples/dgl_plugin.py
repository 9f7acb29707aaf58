"""cmlp as a DGL plugin: `fit` on a DGLGraph, then its sampler and losses in a custom loop."""

import cmlp_dgl  # before dgl, which it makes importable on current torch

# isort: split
import warnings

import dgl
import torch
import torch.nn.functional as F

from runtime import Predictor

warnings.filterwarnings("ignore", "Dataloader CPU affinity")  # DGL repeats it every epoch

# Two communities with noisy features, and a label for one node in ten.
torch.manual_seed(0)
labels = torch.arange(600) % 2
sources = torch.randint(600, (3000,))
targets = 2 * torch.randint(300, (3000,)) + labels[sources]
graph = dgl.graph((sources, targets), num_nodes=600)
features = torch.randn(600, 32) + 0.4 * labels[:, None]
graph.ndata["feat"] = features
graph.ndata["label"] = torch.where(torch.arange(600) < 60, labels, -1)

run = cmlp_dgl.fit(graph, hops=3, epochs=30, holdout=0)  # transductive: no held-out nodes
predictor = Predictor(run.export("model.safetensors"))
print("fit:", (predictor.predict(features) == labels.numpy()).mean())

network = cmlp_dgl.MLP(32, 2, width=64, dropout=0.2)
sampler = cmlp_dgl.PositiveSampler(graph, hops=2, batch_size=256)
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
loader = dgl.dataloading.DataLoader(graph, graph.nodes(), sampler, batch_size=256, shuffle=True)
for _ in range(20):
    for nodes, positive_pairs in loader:
        hidden = network.encode(features[nodes])
        z = network.drop(hidden)
        loss = (
            F.cross_entropy(network(features[:60]), labels[:60])
            + 3.0 * cmlp_dgl.edge_loss(z, positive_pairs, tau=0.5)
            + 0.1 * cmlp_dgl.feature_loss(z, network.drop(hidden))
            + 0.1 * cmlp_dgl.node_loss(z)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
predictor = Predictor(network.export("custom.safetensors"))
print("custom loop:", (predictor.predict(features) == labels.numpy()).mean())
