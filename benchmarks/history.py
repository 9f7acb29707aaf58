"""Accuracy from raw related tables, through the exported file, beside LightGBM.

DIRECTORY holds f1/ (RelBench's rel-f1: seven tables, task_dnf and task_top3) and flights/
(flights, next_month, weather and planes), all Parquet. With fresh history a test row sees the
events before its own time. With frozen history it sees none after training. LightGBM gets the rows'
columns and every candidate aggregate, fresh. It stops early on the validation rows.
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.metrics import average_precision_score, roc_auc_score

import cmlp_dgl
from cmlp_dgl.config import Config
from cmlp_dgl.data.history.candidates import list_candidates
from cmlp_dgl.data.history.inputs import gather_history_inputs
from cmlp_dgl.data.regression_target import RegressionTarget
from cmlp_dgl.data.splits import TRAIN, VAL
from cmlp_dgl.data.tables.column_roles import read_node_table
from cmlp_dgl.data.tables.node_splitting import split_nodes
from runtime import Predictor
from runtime.encoders.labels import Labels
from runtime.encoders.numeric_labels import encode_numbers
from runtime.history.history import History
from runtime.history.replay import replay_history

from .common import format_mean_percent, print_header, print_row, run_python


class Task(NamedTuple):
    """Training's tables, the test rows, and the files of all related tables."""

    tables: cmlp_dgl.Tables
    test_rows: pd.DataFrame
    table_paths: list[Path]


def load_f1_task(directory: Path, name: str) -> Task:
    """The predefined split keeps everything from the first test row on out of the model file."""
    rows = pd.read_parquet(directory / "f1" / f"task_{name}.parquet")
    paths = sorted(path for path in directory.glob("f1/*.parquet") if "task_" not in path.name)
    tables = cmlp_dgl.Tables(rows, label="label", time="date", label_delay="30d", tables=paths)
    return Task(tables, rows[rows.split == "test"].drop(columns="split"), paths)


def load_flights_task(directory: Path) -> Task:
    """Train on May and June, with the weather until then, and test on July."""
    paths = [directory / "flights" / f"{name}.parquet" for name in ("weather", "planes")]
    flights = pd.read_parquet(directory / "flights" / "flights.parquet")
    weather = pd.read_parquet(paths[0])
    tables = cmlp_dgl.Tables(
        flights,
        label="late",
        time="departs",
        label_delay="2h",
        link_by="tailnum,origin",
        tables={"weather": weather[weather.observed <= flights.departs.max()], "planes": paths[1]},
    )
    return Task(tables, pd.read_parquet(directory / "flights" / "next_month.parquet"), paths)


def predict_with_cmlp(task: Task, seed: int) -> dict[str, np.ndarray]:
    """Return the test probabilities with fresh history, with frozen history, and without any."""
    with tempfile.TemporaryDirectory() as scratch:
        model, rows, output = (Path(scratch, n) for n in ("model", "rows.parquet", "out.parquet"))
        cmlp_dgl.fit(task.tables, seed=seed, out=Path(scratch, "run")).export(model)
        task.test_rows.to_parquet(rows)
        flags = [f"--table={path}" for path in task.table_paths]
        run_python("-m", "cli", "predict", model, rows, *flags, "--probabilities", "-o", output)
        predictions = {
            "cmlp, fresh": pd.read_parquet(output).p_1.to_numpy(),
            "cmlp, frozen": Predictor(model).predict_proba(task.test_rows)[:, 1],
        }
        plain_tables = replace(task.tables, tables={}, label_delay=None)
        run = cmlp_dgl.fit(plain_tables, seed=seed, teachers="none", out=Path(scratch, "plain"))
        probabilities = Predictor(run.export(model)).predict_proba(task.test_rows)
        return predictions | {"cmlp, no history": probabilities[:, 1]}


def predict_with_lightgbm(
    task: Task, seed_count: int, config: Config, objective: str
) -> list[np.ndarray]:
    """Return the test predictions for each seed, after a refit on every non-test row."""
    spec = task.tables
    table = read_node_table(spec, config)
    graph = split_nodes(table, spec, config)
    table = table.fit_labels(graph.split.get_nodes(TRAIN))
    inputs = gather_history_inputs(table, spec, graph.split, graph.times, table.link_names)
    is_known = spec.nodes[spec.time] < task.test_rows[spec.time].min()
    assignments = graph.split.assignments[is_known]
    rows = pd.concat([spec.nodes[is_known][task.test_rows.columns], task.test_rows])
    labels = rows.pop(spec.label).to_numpy()
    targets = labels
    if isinstance(table.target, RegressionTarget):
        targets = encode_numbers(labels, table.target.edges)
    aggregates = replay_history(
        History(list_candidates(inputs).spec),
        rows,
        rows,
        Labels(np.ones(len(rows), bool), targets),
        {path.stem: pa.table(pd.read_parquet(path)) for path in task.table_paths},
    )
    times = rows.pop(spec.time).dt
    own_columns = rows.select_dtypes("number").assign(
        hour=times.hour + times.minute / 60,
        weekday=times.day_of_week,
        **{
            name: column.astype("category")
            for name, column in rows.select_dtypes(exclude="number").items()
            if column.nunique() < 1000
        },
    )
    x = pd.concat(
        [own_columns.reset_index(drop=True), pd.DataFrame(aggregates).add_prefix("f")], axis=1
    )
    train_rows, val_rows = (np.flatnonzero(assignments == split_id) for split_id in (TRAIN, VAL))
    val_rows = val_rows[graph.split.new_node_mask[is_known][val_rows]]
    known_count = len(assignments)
    predictions = []
    for seed in range(seed_count):
        parameters = {"objective": objective, "learning_rate": 0.03, "feature_fraction": 0.3}
        parameters |= {"num_leaves": 15, "max_bin": 63, "seed": seed, "verbose": -1}
        train_set = lightgbm.Dataset(x.iloc[train_rows], labels[train_rows])
        val_set = train_set.create_valid(x.iloc[val_rows], labels[val_rows])
        stopping = lightgbm.early_stopping(50, verbose=False)
        booster = lightgbm.train(parameters, train_set, 2000, [val_set], callbacks=[stopping])
        known_set = lightgbm.Dataset(x[:known_count], labels[:known_count])
        booster = lightgbm.train(parameters, known_set, booster.best_iteration)
        predictions.append(np.asarray(booster.predict(x[known_count:])))
    return predictions


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", "seed_count", default=3)
def main(directory: Path, seed_count: int) -> None:
    tasks = {f"rel-f1 {name}": load_f1_task(directory, name) for name in ("dnf", "top3")}
    print_header("data", "model", "ROC AUC", "average precision")
    for name, task in (tasks | {"flights": load_flights_task(directory)}).items():
        runs_by_model = defaultdict(list)
        for seed in range(seed_count):
            for model_name, probabilities in predict_with_cmlp(task, seed).items():
                runs_by_model[model_name].append(probabilities)
        runs_by_model["LightGBM, fresh"] = predict_with_lightgbm(
            task, seed_count, Config(), "binary"
        )
        labels = task.test_rows[task.tables.label]
        for model_name, runs in runs_by_model.items():
            cells = (
                format_mean_percent([metric(labels, probabilities) for probabilities in runs])
                for metric in (roc_auc_score, average_precision_score)
            )
            print_row(name, model_name, *cells)


if __name__ == "__main__":
    main()
