"""A value that occurs in one row does not reach a model file without links."""

import numpy as np
import pyarrow as pa

import cmlp_dgl
from runtime.modelfile.model import ModelFile


def test_export_without_links_stores_no_unique_term_or_number():
    row_count = 50
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % 2
    surnames = ["".join(rng.choice(list("abcdefghijklmnop"), 9)) for _ in range(row_count)]
    salaries = rng.normal(60_000 + 9000 * labels, 9000).round(2)
    columns = {
        "name": [f"Ann {surname}" for surname in surnames],
        "city": ["Ushuaia", *rng.choice(["Oslo", "Rome"], row_count - 1).tolist()],
        "salary": salaries,
        "bonus": [None] * (row_count - 1) + [98765.25],
        "label": labels,
    }
    settings = {"epochs": 2, "width": 8, "depth": 1, "bins": 48, "teachers": "none"}
    path = cmlp_dgl.fit(cmlp_dgl.Tables(pa.table(columns), label="label"), **settings).export()
    content = path.read_bytes()
    assert b"oslo" in content
    assert [text for text in [*surnames, "ushuaia", "98765"] if text.encode() in content] == []

    model = ModelFile.load(path)
    encoder = model.preprocessor.encoders[0]
    assert (encoder.name, encoder.log_scale) == ("salary", False)
    is_salary = model.tensors["bins.feature"] == 0
    assert is_salary.sum() >= 4
    bin_edges = np.r_[model.tensors["bins.start"][is_salary], model.tensors["bins.stop"][is_salary]]
    bin_edges = bin_edges / model.tensors["input.scale"][0] + model.tensors["input.shift"][0]
    stored_values = np.r_[bin_edges, model.extra_tensors["drift.edges"][0]]
    assert (
        np.abs(stored_values[:, None] * encoder.standard_deviation + encoder.mean - salaries).min()
        > 0.5
    )
