"""The speed of training on a generated event table, and of updating the exported file.

Customers buy products, and a row asks whether a customer churns. There is one row and one customer
for every 10 and 20 sales. Polars computes the same decayed sums of one batch, with its join.
"""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import polars as pl

import cmlp_dgl
from runtime import Predictor
from runtime.history.aggregator import RECENCY
from runtime.history.derived import DerivedValue, Excess, Measurement, Residual
from runtime.history.events import HALF_LIFE_RATIO
from runtime.history.fields import Field
from runtime.history.spec import SourceSpec

from .common import format_duration, print_header, print_row, run_python

_DAY_MILLISECONDS = 86_400_000
_DAY_COUNT = 360
_PRODUCT_COUNT = 5000
_BULK_EVENT_COUNT = 1_000_000
_RECORD_COUNT = 5000
_ROUND_COUNT = 3


def generate_tables(
    event_count: int, customer_count: int, first_day: int = 0, day_count: int = _DAY_COUNT
) -> dict[str, pl.DataFrame]:
    """Return sales, products and rows. A customer's satisfaction drifts, and shows in the sales."""
    rng = np.random.default_rng(first_day)
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, customer_count)

    def draw_events(count: int) -> tuple[dict[str, pl.Series], np.ndarray]:
        customers = (customer_count * rng.random(count) ** 2).astype(int)
        days = first_day + np.sort(rng.uniform(0, day_count, count))
        times = pl.Series(((19_000 + days) * _DAY_MILLISECONDS).astype(int)).cast(pl.Datetime("ms"))
        columns = {"customer_id": "c" + pl.Series(customers).cast(pl.String), "time": times}
        return columns, np.sin(phases[customers] + days / 60)

    prices = np.linspace(1, 200, _PRODUCT_COUNT).round(2)
    products = pl.DataFrame({"product_id": np.arange(_PRODUCT_COUNT), "price": prices})
    columns, satisfaction = draw_events(event_count)
    noise = rng.normal(size=(3, event_count))
    product_positions = (0.5 + 0.15 * satisfaction + 0.15 * noise[0]).clip(0, 0.999)
    sales = pl.DataFrame(
        {
            "sale_id": first_day * 10**9 + np.arange(event_count),
            **columns,
            "product_id": (_PRODUCT_COUNT * product_positions).astype(int),
            "quantity": rng.poisson(2, event_count),
            "rating": (3 + satisfaction + noise[1]).round().clip(1, 5),
            "channel": pl.Series(["store", "web", "app"]).gather(
                np.digitize(noise[2], [-0.5, 0.5])
            ),
        }
    )
    row_count = event_count // 10
    columns, satisfaction = draw_events(row_count)
    amounts = rng.lognormal(3, 1, row_count).round(2)
    churned = rng.logistic(size=row_count) > 2 * satisfaction + 0.3 * np.log(amounts)
    rows = {"id": first_day * 10**9 + np.arange(row_count), **columns, "amount": amounts}
    return {"sales": sales, "products": products, "rows": pl.DataFrame(rows | {"churned": churned})}


def _build_expression(value: Field | DerivedValue) -> pl.Expr:
    """Return one of a source's values in Polars, without its standardization."""
    match value:
        case Measurement(number, indicator):
            return _build_expression(number) * _build_expression(indicator)
        case Residual(number, reference, slope):
            return _build_expression(number) - slope * _build_expression(reference)
        case Excess(number, threshold):
            return (_build_expression(number) - threshold).clip(0)
    return pl.col(value.column) == value.term if value.kind == "term" else pl.col(value.column)


def aggregate_with_polars(tables: dict[str, pl.DataFrame], source: SourceSpec) -> pl.DataFrame:
    """Return each customer's sums of `source` in this batch. They are not merged into a state."""
    values = [pl.lit(1.0), *map(_build_expression, source.values)]
    sums = {
        (aggregate.level, value_index)
        for aggregate in source.aggregates
        if aggregate.value_index != RECENCY
        for value_index in (0, aggregate.value_index)
    }
    age = (pl.col("time").max().over("customer_id") - pl.col("time")).cast(pl.Int64)
    weights = {
        f"w{level}": (age * (-np.log(2) * HALF_LIFE_RATIO ** (level - 1) / source.half_life)).exp()
        if level
        else (age == 0).cast(pl.Float64)
        for level, _ in sums
    }
    products = {f"s{level}_{index}": pl.col(f"w{level}") * values[index] for level, index in sums}
    sales = tables["sales"].lazy().join(tables["products"].lazy(), on="product_id")
    grouped = sales.with_columns(**weights).with_columns(**products).group_by("customer_id")
    return grouped.agg(pl.col("time").max(), *(pl.col(name).sum() for name in products)).collect()


def measure_updates(model_path: Path, customer_count: int) -> None:
    """Print the rates of bulk and single-record updates: the best of a few rounds."""
    model = Predictor(model_path, "cpu")
    source = next(s for s in model.state.history.spec.sources if s.name == "sales")
    seconds: dict[str, list[float]] = {"cmlp": [], "polars": [], "record": [], "event": []}
    for round_index in range(_ROUND_COUNT):
        first_day = _DAY_COUNT + 20 * round_index
        tables = generate_tables(_BULK_EVENT_COUNT, customer_count, first_day, 10)
        start_time = time.perf_counter()
        model.add_events("sales", tables["sales"])
        seconds["cmlp"].append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
        aggregate_with_polars(tables, source)
        seconds["polars"].append(time.perf_counter() - start_time)

        tables = generate_tables(10 * _RECORD_COUNT, customer_count, first_day + 10, 10)
        records = tables["rows"].to_dicts()
        start_time = time.perf_counter()
        for record in records:
            model.predict_proba(record)
            model.add_nodes(record)
        seconds["record"].append((time.perf_counter() - start_time) / len(records))
        events = tables["sales"][:_RECORD_COUNT].to_dicts()
        start_time = time.perf_counter()
        for event in events:
            model.add_events("sales", event)
        seconds["event"].append((time.perf_counter() - start_time) / len(events))
    print_row(
        "events added in bulk, per second", f"{_BULK_EVENT_COUNT / min(seconds['cmlp']):,.0f}"
    )
    print_row("the same sums in Polars", f"{_BULK_EVENT_COUNT / min(seconds['polars']):,.0f}")
    print_row("one record predicted and added", format_duration(min(seconds["record"])))
    print_row("one event added", format_duration(min(seconds["event"])))


@click.command(help=__doc__)
@click.option("--events", "event_count", default=1_000_000)
def main(event_count: int) -> None:
    customer_count = event_count // 20
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        for name, table in generate_tables(event_count, customer_count).items():
            table.write_parquet(directory / f"{name}.parquet")
        flags = [f"--nodes={directory}/rows.parquet", "--label=churned", "--label-delay=1d"]
        flags += [f"--table={directory}/{name}.parquet" for name in ("sales", "products")]
        training = run_python("-m", "cli", "train", *flags, "--out", directory / "run")
        model_path = cmlp_dgl.Run(directory / "run").export(directory / "model.safetensors")
        print_header(f"{event_count:,} events", "")
        print_row("training", f"{training.seconds:.0f} s, {training.peak_megabytes:,.0f} MB")
        print_row("model file", f"{model_path.stat().st_size / 1e6:.1f} MB")
        measure_updates(model_path, customer_count)


if __name__ == "__main__":
    main()
