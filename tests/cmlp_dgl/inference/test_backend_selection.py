"""The backend that a command uses for a model and an input file."""

from dataclasses import replace
from pathlib import Path

import pytest

from cmlp_dgl.inference.backend_selection import select_backend
from runtime.modelfile.model import ModelFile
from tests.support import make_random_model


def create_file(name, megabytes):
    with open(name, "wb") as file:
        file.truncate(megabytes * 2**20)
    return Path(name)


@pytest.mark.parametrize(
    ("name", "megabytes", "width", "expected"),
    [
        ("rows.npy", 30, 16, "numpy"),
        ("rows.npy", 30, 4096, "auto"),
        ("rows.npz", 1, 16, "numpy"),
        ("rows.npz", 30, 16, "auto"),
    ],
)
def test_backend_depends_on_input_size_width_and_sparsity(name, megabytes, width, expected):
    assert select_backend(make_random_model(width=width), create_file(name, megabytes)) == expected


def test_text_columns_select_compiled_backend_for_smaller_file(tables):
    model = ModelFile.load(tables.model)
    encoders = [e for e in model.preprocessor.encoders if e.kind not in ("text", "tokens")]
    without_text = replace(model, preprocessor=model.preprocessor.replace_encoders(encoders))
    path = create_file("rows.csv", 30)
    assert select_backend(model, path) == "auto"
    assert select_backend(without_text, path) == "numpy"


def test_backend_depends_on_total_size_of_directory():
    model = make_random_model(width=1024)
    assert select_backend(model, Path("parts")) == "numpy"
    Path("parts/day=1").mkdir(parents=True)
    create_file("parts/day=1/0.parquet", 2)
    assert select_backend(model, Path("parts")) == "numpy"
    create_file("parts/day=1/1.parquet", 2)
    assert select_backend(model, Path("parts")) == "auto"
