"""Small datasets, models and reference implementations that several test modules share."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from click.testing import CliRunner

from cli.main import cli
from runtime.modelfile.model import NORM_EPSILON, HiddenLayer, ModelFile

ROOT = Path(__file__).parent.parent
SHOP_START = pd.Timestamp("2024-01-01")
FAST_SETTINGS = {"epochs": 12, "width": 32, "depth": 2, "bins": 0, "teachers": "near"}
FAST_FLAGS = [f"--{name}={value}" for name, value in FAST_SETTINGS.items()]


def run_cli(*arguments, expect_failure=False):
    """Run the command in this process. A failure must be a message, not a traceback."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code != 0) == expect_failure, result.output
    return result


def run_cli_json(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_onnx(path, features):
    """Return the probabilities of the ONNX file at `path`, with or without onnxruntime."""
    import onnx

    from cmlp_dgl.export.onnx_format import create_session

    (probabilities,) = create_session(onnx.load(path)).run(None, {"features": features})
    return probabilities


def make_random_model(features=12, width=16, classes=3, depth=1, seed=0, shift=1.0, extended=False):
    rng = np.random.default_rng(seed)
    tensors = {
        "input.shift": shift * rng.normal(size=features),
        "input.scale": rng.uniform(0.5, 2, features),
    }
    sizes = [features, *[width] * depth, classes]
    for i, name in enumerate([*(f"hidden.{i}" for i in range(depth)), "output"]):
        weight = rng.normal(size=sizes[i : i + 2]) / sizes[i] ** 0.5
        tensors[f"{name}.weight"] = weight.astype("f")
        for parameter in ("bias",) if name == "output" else ("bias", "gain", "offset"):
            tensors[f"{name}.{parameter}"] = rng.normal(0.3, 0.5, sizes[i + 1]).astype("f")
    if extended:  # with bins and a linear path
        start = rng.normal(size=5)
        tensors |= {
            "bins.feature": rng.integers(features, size=5),
            "bins.start": start,
            "bins.stop": start + rng.uniform(0.5, 2, 5),
            "bins.weight": rng.normal(size=(5, width)).astype("f"),
            "linear.weight": (
                rng.normal(size=(features, classes)) / features / max(shift, 1)
            ).astype("f"),
        }
    return ModelFile(
        bin_count=5 if extended else 0,
        has_linear_path=extended,
        tensors=tensors,
        layers=[HiddenLayer(width)] * depth,
        classes=[f"c{i}" for i in range(classes)],
    )


def compute_reference_logits(model, x):
    """Return embeddings and logits in float64, exactly as docs/model-file.md states them."""
    tensors = model.tensors
    h = x = (x - tensors["input.shift"]) * tensors["input.scale"]
    bin_contribution = 0
    if model.bin_count:
        bin_activations = (x[:, tensors["bins.feature"]] - tensors["bins.start"]) / (
            tensors["bins.stop"] - tensors["bins.start"]
        )
        bin_contribution = bin_activations.clip(0, 1) @ tensors["bins.weight"]
    for name in (f"hidden.{i}" for i in range(len(model.layers))):
        h = np.maximum(
            h @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"] + bin_contribution, 0
        )
        bin_contribution = 0  # bins feed only the first layer
        h = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + NORM_EPSILON)
        h = h * tensors[f"{name}.gain"] + tensors[f"{name}.offset"]
    logits = h @ tensors["output.weight"] + tensors["output.bias"]
    return h, logits + x @ tensors["linear.weight"] if model.has_linear_path else logits


def compute_reference_outputs(model, x):
    """Return embeddings and probabilities in float64."""
    h, logits = compute_reference_logits(model, x)
    odds = np.exp(logits)
    return h, odds / odds.sum(1, keepdims=True)


def make_small_graph(node_count=300, feature_count=24, class_count=3, seed=0):
    """Return arrays with PyG's keys: weak features, and edges that mostly stay within a class."""
    rng = np.random.default_rng(seed)
    y = np.arange(node_count) % class_count
    x = (
        rng.normal(size=(node_count, feature_count))
        + 0.3 * rng.normal(size=(class_count, feature_count))[y]
    ).astype("f")
    source = rng.integers(node_count, size=4 * node_count)
    target = rng.integers(node_count // class_count, size=4 * node_count) * class_count + y[source]
    fold = rng.permutation(node_count) % 5
    masks = {"train_mask": fold == 0, "val_mask": fold == 1, "test_mask": fold > 1}
    return {"x": x, "y": y, "edge_index": np.stack([source, target]), **masks}


def make_numeric_table(node_count, class_prior, seed=0, column_count=12, signal=0.3):
    """Return a graph with weak features and homophily 1, and 5,000 new rows with their labels."""
    rng = np.random.default_rng(seed)
    y = rng.choice(len(class_prior), node_count + 5000, p=class_prior)
    x = (
        rng.normal(size=(len(y), column_count))
        + signal * rng.normal(size=(len(class_prior), column_count))[y]
    )
    source = rng.integers(node_count, size=5 * node_count)
    target = np.empty_like(source)
    for label in range(len(class_prior)):
        has_label = y[source] == label
        target[has_label] = rng.choice(np.flatnonzero(y[:node_count] == label), has_label.sum())
    arrays = {"x": x[:node_count], "y": y[:node_count], "edge_index": np.stack([source, target])}
    return arrays, x[node_count:], y[node_count:]


def save_arrays(path, arrays):
    np.savez(path, **arrays)
    return path


def make_training_data(arrays, **settings):
    import torch

    from cmlp_dgl import Config
    from cmlp_dgl.data import sources
    from cmlp_dgl.training.training_data import TrainingData

    dataset = sources.load_dataset(
        save_arrays("graph.npz", arrays), Config(**{"holdout": 0, **settings})
    )
    return TrainingData.from_dataset(dataset, torch.device("cpu"))


def load_weights(run):
    return ModelFile.load(Path(getattr(run, "path", run)) / "weights.safetensors").tensors


def has_same_weights(first, second):
    expected = load_weights(first)
    actual = load_weights(second)
    return expected.keys() == actual.keys() and all(
        np.array_equal(expected[name], actual[name]) for name in expected
    )


def make_page_records(record_count=150, seed=0):
    """Return records with every kind of column, and edges between their ids."""
    rng = np.random.default_rng(seed)
    page_types = ["company", "government", "tvshow"]
    words = [["Cafe", "Motors", "商店"], ["City", "Library", "市政府"], ["Show", "Live", "नाटक"]]
    records = []
    for i in range(record_count):
        topic = i % 3 if rng.random() < 0.8 else int(rng.integers(3))
        first_word, second_word = (rng.choice(words[topic]) for _ in range(2))
        records.append(
            {
                "id": f"{i:03}",
                "page_name": f"{first_word} {second_word} n{rng.integers(60)}",
                "rating": None if i % 7 == 0 else round(float(topic + rng.normal()), 2),
                "verified": bool(rng.random() < 0.3 + 0.2 * topic),
                "created": str(
                    np.datetime64("2010-01-01")
                    + np.timedelta64(365 * topic + rng.integers(1400), "D")
                ),
                "country": str(rng.choice(["DE", "FR", "JP", "BR"][topic:])),
                "tags": sorted(
                    {int(tag) for tag in rng.integers(6 * topic, 6 * topic + 12, size=4)}
                ),
                "vector": [round(float(v), 3) for v in rng.normal(0.3 * topic, size=4)],
                "page_type": page_types[i % 3],
            }
        )
    edges = [
        (i, (i + 3 * int(rng.integers(1, 20))) % record_count)
        for i in range(record_count)
        for _ in range(3)
    ]
    return records, [(f"{a:03}", f"{b:03}") for a, b in edges]


def make_shop(seed=0, customer_count=60):
    """An order is returned if its customer's recent views were of expensive products."""
    rng = np.random.default_rng(seed)

    def draw_times(count):
        return SHOP_START + pd.to_timedelta(np.sort(rng.integers(100 * 1440, size=count)), "min")

    products = pd.DataFrame({"product_id": range(40), "price": np.linspace(5, 15, 40)})
    phases = rng.uniform(0, 2 * np.pi, customer_count)

    def compute_taste(customers, times):
        return np.sin(phases[customers] + (times - SHOP_START) / pd.Timedelta(days=6))

    customers = rng.integers(customer_count, size=6000)
    times = draw_times(6000)
    chosen = np.clip(20 + 15 * compute_taste(customers, times) + rng.normal(0, 4, 6000), 0, 39)
    views = pd.DataFrame(
        {"customer_id": customers, "viewed_at": times, "product_id": np.array(chosen, int)}
    )
    customers = rng.integers(customer_count, size=1500)
    times = draw_times(1500)
    orders = pd.DataFrame(
        {
            "id": [f"o{index}" for index in range(1500)],
            "ordered_at": times,
            "customer_id": customers,
            "returned": np.where(
                compute_taste(customers, times) > rng.normal(0, 0.2, 1500), "yes", "no"
            ),
        }
    )
    return orders, views, products


def write_csv(path, rows, **dialect):
    """Write `rows`, which are lists or dicts with the same keys, and return `path`."""
    rows = [list(rows[0]), *(r.values() for r in rows)] if isinstance(rows[0], dict) else rows
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return path
