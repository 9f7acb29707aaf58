"""Text embeddings: their effect on the accuracy on new nodes, and their speed.

DIRECTORY has CANE's Cora abstracts (data.txt) or MUSAE's Facebook pages (facebook_target.csv).
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd

from runtime import Predictor
from runtime.text.loading import load_named_model

from .common import format_mean_percent, print_header, print_row

_PEER_BATCH_SIZES = (8, 32, 128)  # one for each round; its default is 32
# Embeds the texts on stdin's first line with the batch size on each further line.
_PEER_CODE = """
import json, sys, time
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
texts = json.loads(input())
print(json.dumps(model.encode(texts[:32]).tolist()), flush=True)
for batch_size in sys.stdin:
    start_time = time.perf_counter()
    model.encode(texts, batch_size=int(batch_size))
    print(time.perf_counter() - start_time, flush=True)"""
_directories_argument = click.argument(
    "directories", metavar="DIRECTORY...", nargs=-1, type=click.Path(exists=True, path_type=Path)
)


def read_tables(directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the nodes, with the columns id, text and label, and the edges."""
    if (directory / "data.txt").exists():
        texts = (directory / "data.txt").read_text("utf-8").splitlines()
        labels = (directory / "group.txt").read_text("utf-8").splitlines()
        nodes = pd.DataFrame({"id": range(len(texts)), "text": texts, "label": labels})
        return nodes, pd.read_csv(directory / "graph.txt", sep="\t", names=["source", "target"])
    pages = pd.read_csv(directory / "facebook_target.csv", keep_default_na=False)
    nodes = pd.DataFrame(
        {"id": pages["id"], "text": pages["page_name"], "label": pages["page_type"]}
    )
    return nodes, pd.read_csv(directory / "facebook_edges.csv")


@click.group(help=__doc__)
def main() -> None:
    pass


def measure_accuracies(nodes: pd.DataFrame, edges: pd.DataFrame, seed: int) -> list[float]:
    """Return one seed's accuracies on the held-out test nodes, in the table's column order."""
    from sklearn.linear_model import LogisticRegression

    from cmlp_dgl import Config, Tables, fit
    from cmlp_dgl.data.sources import load_dataset
    from cmlp_dgl.data.splits import TEST, TRAIN, UNASSIGNED, VAL
    from runtime.encoders.schema import FeatureSchema

    dataset = load_dataset(Tables(nodes, edges, "label", embed_text="text"), Config(seed=seed))
    split = dataset.split
    labels = dataset.labels
    test_rows = split.get_nodes(TEST, is_new=True)
    schema = FeatureSchema.from_preprocessor(dataset.preprocessor, dataset.features.shape[1])
    embeddings = dataset.features[:, schema.embedding_mask].toarray()

    def score_regression(l2_strength: float, fit_rows: np.ndarray, rows: np.ndarray) -> float:
        model = LogisticRegression(alpha=l2_strength, max_iter=500)
        model.fit(embeddings[fit_rows], labels[fit_rows])
        return model.score(embeddings[rows], labels[rows])

    l2_strength = max(
        (1 / 0.3, 1, 1 / 3, 0.1, 1 / 30, 0.01),
        key=lambda value: score_regression(value, split.get_nodes(TRAIN), split.get_nodes(VAL)),
    )
    # As in cmlp's refit, the final model learns from every label but those that it is scored on.
    refit_rows = np.setdiff1d(np.flatnonzero(split.assignments != UNASSIGNED), test_rows)
    accuracies = [score_regression(l2_strength, refit_rows, test_rows)]
    linked_accuracies = []
    for embed_text in ((), "text"):
        with tempfile.TemporaryDirectory() as directory:
            tables = Tables(nodes, edges, "label", embed_text=embed_text)
            run = fit(tables, seed=seed, out=Path(directory, "run"))
            predictor = Predictor(run.export(Path(directory, "model.safetensors")), backend="numpy")
            predictions = predictor.predict(nodes.iloc[test_rows]).astype(str)
            accuracies.append(np.mean(predictions == nodes["label"].iloc[test_rows]))
            linked_accuracies.append(run.metrics["linked_node_accuracy"])
    return accuracies + linked_accuracies


@main.command("accuracy")
@_directories_argument
@click.option("--seeds", "seed_count", default=5)
def benchmark_accuracy(directories: tuple[Path, ...], seed_count: int) -> None:
    """The exported file on raw records, with default settings."""
    print_header(
        "dataset",
        "logistic on embeddings",
        "words",
        "words and embeddings",
        "with links: words",
        "words and embeddings",
    )
    for directory in directories:
        nodes, edges = read_tables(directory)
        accuracies = [measure_accuracies(nodes, edges, seed) for seed in range(seed_count)]
        print_row(directory.name, *map(format_mean_percent, zip(*accuracies, strict=True)))


@main.command("speed")
@_directories_argument
@click.option("--characters", "character_count", default=80_000, help="Total length of the texts.")
@click.option(
    "--peer-path",
    default="",
    help="A `pip install --target` directory with sentence-transformers, which may need another "
    "version of tokenizers.",
)
def benchmark_speed(directories: tuple[Path, ...], character_count: int, peer_path: str) -> None:
    """Distinct texts a second, as the best of interleaved rounds and of the peer's batch sizes."""
    model = load_named_model(None)
    print_header("dataset", "sentence-transformers", "cmlp", "ratio", "largest difference")
    for directory in directories:
        all_texts = read_tables(directory)[0]["text"].drop_duplicates()
        texts = all_texts[all_texts.str.len().cumsum() <= character_count].tolist()
        with subprocess.Popen(
            [sys.executable, "-c", _PEER_CODE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": peer_path},
        ) as peer:

            def call_peer(argument: object) -> object:
                print(json.dumps(argument), file=peer.stdin, flush=True)
                return json.loads(peer.stdout.readline())

            difference = np.abs(call_peer(texts) - model.compute_embeddings(texts[:32])).max()
            peer_seconds = []
            seconds = []
            for batch_size in _PEER_BATCH_SIZES:
                peer_seconds.append(call_peer(batch_size))
                start_time = time.perf_counter()
                model.compute_embeddings(texts)
                seconds.append(time.perf_counter() - start_time)
        rates = [len(texts) / min(peer_seconds), len(texts) / min(seconds)]
        cells = [f"{rate:.0f}" for rate in rates]
        print_row(directory.name, *cells, f"{rates[1] / rates[0]:.2f}", f"{difference:.1g}")


if __name__ == "__main__":
    main()
