"""Next month's flight delays, from the exported file, with and without the refit.

DIRECTORY holds flights.parquet (May and June 2013) and next_month.parquet (July), derived from
nycflights13 (Wickham). LightGBM reads the same columns. Its round count is selected on the newest
fifth of the rows, and it is then refitted on all of them.
"""

import tempfile
from pathlib import Path

import click
import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

import cmlp_dgl
from runtime import Predictor

from .common import format_mean_percent, print_header, print_row


def _predict_with_lightgbm(flights: pd.DataFrame, later: pd.DataFrame, seed: int) -> np.ndarray:
    table = pd.concat([flights, later], ignore_index=True)
    x = table.drop(columns=["id", "departs", "late"])
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number").columns, "category"))
    x["hour"] = table.departs.dt.hour + table.departs.dt.minute / 60
    x["weekday"] = table.departs.dt.day_of_week
    cutoff = int(0.8 * len(flights))
    best_auc = 0.0
    # Columns with thousands of categories can overfit, so validation may leave them out.
    for columns in (x.columns, x.columns[x.nunique() < 1000].union(["hour"])):
        parameters = {"objective": "binary", "metric": "auc", "learning_rate": 0.03}
        parameters |= {"feature_fraction": 0.7, "seed": seed, "verbose": -1}
        train_set = lightgbm.Dataset(x[columns][:cutoff], table.late[:cutoff])
        val_set = train_set.create_valid(x[columns][cutoff : len(flights)], flights.late[cutoff:])
        stopping = lightgbm.early_stopping(50, verbose=False)
        booster = lightgbm.train(parameters, train_set, 1000, [val_set], callbacks=[stopping])
        if (auc := booster.best_score["valid_0"]["auc"]) > best_auc:
            best_auc = auc
            full_set = lightgbm.Dataset(x[columns][: len(flights)], flights.late)
            booster = lightgbm.train(parameters, full_set, booster.best_iteration)
            probabilities = booster.predict(x[columns][len(flights) :])
    return np.asarray(probabilities)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", "seed_count", default=3)
def main(directory: Path, seed_count: int) -> None:
    flights = pd.read_parquet(directory / "flights.parquet").sort_values("departs")
    later = pd.read_parquet(directory / "next_month.parquet")
    tables = cmlp_dgl.Tables(flights, label="late", time="departs", link_by="tailnum,origin")
    predictions: dict[str, list[np.ndarray]] = {}
    for seed in range(seed_count):
        predictions.setdefault("LightGBM", []).append(_predict_with_lightgbm(flights, later, seed))
        for refit in (False, True):
            with tempfile.TemporaryDirectory() as scratch:
                run = cmlp_dgl.fit(tables, seed=seed, refit=refit, out=Path(scratch, "run"))
                for links in (False, True):
                    predictor = Predictor(run.export(Path(scratch, "model"), links=links))
                    name = f"cmlp{' with links' * links}{'' if refit else ', --no-refit'}"
                    predictions.setdefault(name, []).append(predictor.predict_proba(later)[:, 1])
    print_header("model", "ROC AUC", "average precision")
    for name, runs in predictions.items():
        cells = (
            format_mean_percent([metric(later.late, probabilities) for probabilities in runs])
            for metric in (roc_auc_score, average_precision_score)
        )
        print_row(name, *cells)


if __name__ == "__main__":
    main()
