"""The time to predict one raw record and add it, in a model with three `--link-by` columns.

The model is trained on generated payments. A cell is the mean over later payments, in the best of a
few rounds, so it includes the steps that recompute every vector.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import click
import pandas as pd

import cmlp_dgl
from runtime import Predictor

from .common import format_duration, print_header, print_row
from .payments import generate_payments

_TRAINING_ROW_COUNT = 20_000
_RECORD_COUNT = 3000
_ROUND_COUNT = 3


def _train_model(payments: pd.DataFrame, directory: Path) -> Path:
    tables = cmlp_dgl.Tables(payments, label="fraud", link_by="card,device,ip", time="created")
    run = cmlp_dgl.fit(tables, epochs=2, out=directory / "run")
    return run.export(directory / "model.safetensors", links=True)


def _measure_seconds(model_path: Path, records: list[dict[str, Any]]) -> float:
    """Return the mean seconds to predict and add each of `records` but the first."""
    predictor = Predictor(model_path, "cpu")
    predictor.predict_proba(records[0])
    predictor.add_nodes(records[0])  # loads the kernels
    start_time = time.perf_counter()
    for record in records[1:]:
        predictor.predict_proba(record)
        predictor.add_nodes(record)
    return (time.perf_counter() - start_time) / (len(records) - 1)


@click.command(help=__doc__)
def main() -> None:
    payments = generate_payments(_TRAINING_ROW_COUNT + _RECORD_COUNT, seed=0)
    payments["created"] = payments["created"].astype(str)
    print_header("records", "with a label", "without")
    for name, table in (("with an id", payments), ("without", payments.drop(columns="id"))):
        with tempfile.TemporaryDirectory() as directory:
            model_path = _train_model(table[:_TRAINING_ROW_COUNT], Path(directory))
            later_rows = table[_TRAINING_ROW_COUNT:]
            cells = []
            for rows in (later_rows, later_rows.drop(columns="fraud")):
                records = rows.to_dict("records")
                seconds = min(_measure_seconds(model_path, records) for _ in range(_ROUND_COUNT))
                cells.append(format_duration(seconds))
        print_row(name, *cells)


if __name__ == "__main__":
    main()
