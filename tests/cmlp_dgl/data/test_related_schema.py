"""`infer_schema` on small databases: keys, joins, times, corrections and errors."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data.related.inference import infer_schema
from cmlp_dgl.data.related.schema import ColumnPath
from cmlp_dgl.data.tables.column_roles import read_node_table
from runtime import InputError

ROW_COUNT = 240
ROW_IDS = np.arange(1, ROW_COUNT + 1)
IDS = np.arange(1, 41)


def draw_values(values, seed=0):
    return np.random.default_rng(seed).choice(values, ROW_COUNT)


def make_codes(prefix, numbers=IDS):
    return [f"{prefix}{number:03}" for number in numbers]


def make_times(start="2022-01-01", count=ROW_COUNT):
    return pd.date_range(start, periods=count, freq="25h")


def make_frame(**columns):
    return pd.DataFrame(columns)


def make_rows(**columns):
    return make_frame(**columns, date=make_times(), y=ROW_IDS % 2)


def infer(rows, tables, time="date", **options):
    spec = Tables(rows, label="y", tables=tables, **options)
    return infer_schema(read_node_table(spec, Config()), time, spec)


def format_path(path):
    return ".".join([*(table for _, table in path.joins), path.column])


def get_keys(schema, name):
    return {tuple(map(format_path, key)) for key in schema.event_tables[name].keys}


ROWS = make_rows(customer_id=draw_values(IDS))
CUSTOMERS = make_frame(id=IDS, signup=make_times("2015-01-01", 40), device_id=IDS % 9)
ORDERS = make_frame(id=ROW_IDS, customer_id=draw_values(IDS, 1), created_at=make_times())
ORDER_LINES = make_frame(order_id=draw_values(ROW_IDS), product_id=draw_values(IDS, 2), price=1.5)
PRODUCTS = make_frame(id=IDS, created_at=make_times("2015-01-01", 40), size=IDS)


@pytest.mark.parametrize("file_format", ["frame", "csv"])
def test_retail_database_is_inferred(file_format, tmp_path):
    tables = {"customers": CUSTOMERS, "orders": ORDERS, "lines": ORDER_LINES, "products": PRODUCTS}
    if file_format == "csv":
        tables["orders"] = ORDERS.assign(customer_id=ORDERS.customer_id.where(ROW_IDS > 3))
        for name, table in tables.items():
            table.to_csv(tmp_path / f"{name}.csv", sep=";", date_format="%d.%m.%Y %H:%M")
        tables = [tmp_path / f"{name}.csv" for name in tables]
    schema = infer(ROWS, tables)
    assert schema.row_joins == (("customer_id", "customers"),)
    assert list(schema.attribute_tables) == ["customers", "orders", "products"]
    assert list(schema.event_tables) == ["orders", "lines"]
    assert get_keys(schema, "orders") == {("customer_id", "customer_id")}
    assert get_keys(schema, "lines") == {("customer_id", "orders.customer_id")}
    lines = schema.event_tables["lines"]
    assert lines.time == ColumnPath("created_at", (("order_id", "orders"),))
    assert lines.table.joins == (("order_id", "orders"), ("product_id", "products"))
    assert lines.table.id_columns - {"column 1"} == {"order_id", "product_id"}


def test_node_id_joins_by_file_name(tmp_path):
    make_rows(id=ROW_IDS).to_csv(tmp_path / "customers.csv", index=False)
    schema = infer(tmp_path / "customers.csv", {"orders": ORDERS})
    assert get_keys(schema, "orders") == {("id", "customer_id")}


def test_second_join_reaches_attributes_and_events():
    devices = make_frame(device_id=np.arange(9), model=list("aabbccdde"))
    alerts = make_frame(deviceId=draw_values(9), raised=make_times())
    schema = infer(ROWS, {"customers": CUSTOMERS, "devices": devices, "alerts": alerts})
    assert schema.attribute_tables["customers"].joins == (("device_id", "devices"),)
    assert get_keys(schema, "alerts") == {("customers.device_id", "deviceId")}


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (("sender_account_id", "ReceiverAccountID"), IDS),
        (("sender", "receiver_id"), IDS),
        (("debited", "credited"), make_codes("AC")),
        (("debited", "credited"), 10**9 + 7919 * IDS),
    ],
)
def test_two_columns_join_one_table(names, ids):
    rows = make_rows(**{name: draw_values(ids, seed) for seed, name in enumerate(names)})
    logins = make_frame(account_id=draw_values(ids), at=make_times())
    schema = infer(rows, {"accounts": make_frame(id=ids, age=IDS), "logins": logins})
    assert schema.row_joins == tuple((name, "accounts") for name in names)
    assert get_keys(schema, "logins") == {(name, "account_id") for name in names}


def test_referenced_unique_column_is_the_primary_key():
    airports = make_frame(id=IDS, iata=make_codes("A"))
    schema = infer(make_rows(origin=draw_values(make_codes("A"))), {"airports": airports})
    assert schema.attribute_tables["airports"].primary_key == "iata"


@pytest.mark.parametrize("name", ["store_id", "products", "num_products", "quantity", "id"])
def test_small_integers_do_not_join_by_value(name):
    rows = make_rows(**{name: ROW_IDS if name == "id" else draw_values(IDS)})
    with pytest.raises(InputError, match="products does not join the node table"):
        infer(rows, {"products": PRODUCTS})


def test_shared_property_is_not_a_key():
    shared = {"status": draw_values(["open", "paid"]), "hour": ROW_IDS % 24, "type_id": ROW_IDS % 3}
    orders = ORDERS.assign(**shared, country=draw_values(["DE", "FR"]))
    rows = ROWS.assign(**shared, country=orders.country)
    assert get_keys(infer(rows, {"orders": orders}), "orders") == {("customer_id", "customer_id")}
    with pytest.raises(InputError, match="log does not join"):
        infer(rows, {"log": make_frame(**shared, at=make_times())})


def test_category_is_the_key_of_a_table_without_another():
    codes = draw_values(["EWR", "JFK", "LGA"])
    weather = make_frame(observed=make_times(), airport=codes, wind=ROW_IDS)
    schema = infer(make_rows(origin=codes, dest=codes[::-1]), {"weather": weather})
    assert get_keys(schema, "weather") == {("origin", "airport"), ("dest", "airport")}


def test_property_is_the_key_of_a_panel():
    rates = make_frame(currency=["EUR", "USD"] * 120, day=make_times(count=120).repeat(2), rate=1.1)
    schema = infer(make_rows(currency=draw_values(["EUR", "USD"])), {"rates": rates})
    assert get_keys(schema, "rates") == {("currency", "currency")}


def test_roles_join_a_key_without_an_attribute_table():
    ends = {"sender_id": draw_values(IDS), "receiver_id": draw_values(IDS, 1)}
    tables = {"transfers": make_frame(**ends, at=make_times())}
    assert get_keys(infer(ROWS, tables), "transfers") == {("customer_id", end) for end in ends}
    with pytest.raises(InputError, match="several columns may be its key"):
        infer(ROWS.assign(store_id=draw_values(IDS, 2)), tables)


def test_duplicate_primary_key_is_reported():
    tables = {"customers": pd.concat([CUSTOMERS, CUSTOMERS[2:3].assign(device_id=0)])}
    with pytest.raises(InputError, match=r"customers\.id has 1 duplicate ids, such as '3'"):
        infer(ROWS, tables)


@pytest.mark.parametrize(
    ("id_name", "table_key", "row_count"),
    [
        ("id", {}, ROW_COUNT),
        ("event_id", {}, ROW_COUNT),
        ("id", {"orders": "none"}, ROW_COUNT + 50),
        ("invoice_id", {}, ROW_COUNT + 50),
    ],
)
def test_copied_rows_are_skipped_if_they_repeat_the_table_id(id_name, table_key, row_count):
    orders = pd.concat([ORDERS, ORDERS[100:150]]).rename(columns={"id": id_name})
    table = infer(ROWS, {"orders": orders}, table_key=table_key).event_tables["orders"].table
    assert len(table.columns[id_name]) == row_count
    assert table.primary_key == (id_name if row_count == ROW_COUNT else None)


@pytest.mark.parametrize("delay", ["10D", "0D"])
@pytest.mark.parametrize("step", [1, 5])
def test_unique_table_dated_after_its_rows_holds_events(delay, step):
    refunds = make_frame(payment_id=ROW_IDS, refunded=make_times() + pd.Timedelta(delay))[::step]
    schema = infer(make_rows(payment_id=ROW_IDS), {"refunds": refunds})
    is_attribute = delay == "0D" and step == 1
    assert list(schema.attribute_tables) == (["refunds"] if is_attribute else [])
    assert list(schema.event_tables) == ([] if is_attribute else ["refunds"])


def test_event_does_not_join_a_later_table():
    returns = make_frame(order_id=ROW_IDS, returned=make_times("2022-02-01"))[::4]
    schema = infer(ROWS, {"lines": ORDER_LINES, "orders": ORDERS, "returns": returns})
    assert format_path(schema.event_tables["lines"].time) == "orders.created_at"
    assert schema.event_tables["lines"].table.joins == (("order_id", "orders"),)
    assert schema.event_tables["orders"].table.joins == ()
    assert get_keys(schema, "returns") == {("customer_id", "orders.customer_id")}


def test_later_date_of_an_attribute_table_is_ignored():
    later_times = make_times("2024-01-01", 40)
    customers = CUSTOMERS.assign(last_login=later_times, card_expiry=later_times)
    schema = infer(ROWS, {"customers": customers}, columns={"customers.device_id": "category"})
    table = schema.attribute_tables["customers"]
    assert table.kind_overrides == {"last_login": "ignore", "device_id": "category"}
    assert table.id_columns == {"id"}


def test_multiple_event_times_require_table_time():
    tables = {"orders": ORDERS.assign(shipped=make_times("2022-01-05")), "lines": ORDER_LINES}
    with pytest.raises(InputError, match=r"'orders': 'created_at'.* or .*'orders': 'shipped'"):
        infer(ROWS, tables)
    schema = infer(ROWS, tables, table_time={"orders": "shipped"})
    times = [format_path(events.time) for events in schema.event_tables.values()]
    assert times == ["shipped", "orders.shipped"]


def test_events_without_time_must_be_declared_static():
    likes = make_frame(customer_id=draw_values(IDS), product_id=draw_values(IDS, 1))
    customers = CUSTOMERS.rename(columns={"signup": "created_at"})
    tables = {"likes": likes, "products": PRODUCTS, "customers": customers}
    with pytest.raises(InputError, match=r"may hold a row's future.*'likes': 'none'"):
        infer(ROWS, tables)
    assert infer(ROWS, tables, table_time={"likes": "none"}).event_tables["likes"].time is None
    assert infer(ROWS, tables, time=None).event_tables["likes"].time is None


def test_dated_events_require_a_row_time():
    with pytest.raises(InputError, match="the node table has no time"):
        infer(ROWS, {"orders": ORDERS}, time=None)


def test_numeric_time_is_detected_by_name():
    events = make_frame(customer_id=draw_values(IDS), amount=ROW_IDS, step=ROW_IDS // 3)
    schema = infer(ROWS.assign(step=ROW_IDS // 3), {"events": events}, time="step")
    assert schema.event_tables["events"].time == ColumnPath("step")


@pytest.mark.parametrize("name", ["step", "Year", "time_step"])
def test_numeric_time_shared_with_events_requires_a_row_time(name):
    rows = make_frame(customer_id=draw_values(IDS), y=ROW_IDS % 2, **{name: ROW_IDS // 9})
    tables = {"visits": make_frame(customer_id=draw_values(IDS, 1), **{name: ROW_IDS // 9})}
    with pytest.raises(InputError, match=f"time='{name}'"):
        infer(rows, tables, time=None)
    schema = infer(rows, tables, time=None, table_time={"visits": "none"})
    assert schema.event_tables["visits"].time is None


def test_ambiguous_join_requires_join():
    parties = make_frame(id=make_codes("P"), size=IDS % 3)
    rows = make_rows(party=draw_values(parties.id), agent=draw_values(parties.id, 1))
    tables = {"buyers": parties, "sellers": parties}
    with pytest.raises(InputError, match=r"nodes\.party may refer .*buyers\.id.*sellers\.id"):
        infer(rows, tables)
    schema = infer(rows, tables, join={"nodes.party": "buyers.id", "nodes.agent": "sellers.id"})
    assert schema.row_joins == (("party", "buyers"), ("agent", "sellers"))


def test_join_none_removes_a_key():
    rows = ROWS.assign(store_id=draw_values(IDS, 3))
    orders = ORDERS.assign(store_id=draw_values(IDS, 4))
    schema = infer(rows, {"orders": orders}, join={"orders.store_id": "none"})
    assert get_keys(schema, "orders") == {("customer_id", "customer_id")}


def test_unjoined_table_error_names_the_cause():
    with pytest.raises(InputError, match=r"join=\{'orders.customer_id': 'nodes.id'\}"):
        infer(make_rows(id=ROW_IDS), {"orders": ORDERS.assign(customer_id=draw_values(ROW_IDS))})
    with pytest.raises(InputError, match=r"such as 'C0+(\d+)', and nodes.customer_id such as '\1'"):
        infer(ROWS, {"orders": ORDERS.assign(customer_id=make_codes("C", ORDERS.customer_id))})


def test_zero_padded_ids_join_their_integers():
    schema = infer(ROWS, {"orders": ORDERS.assign(customer_id=make_codes("", ORDERS.customer_id))})
    assert get_keys(schema, "orders") == {("customer_id", "customer_id")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"join": {"customer_id": "orders.id"}}, "TABLE is one of nodes, orders"),
        ({"join": {"nodes.y": "orders.id"}}, "missing column 'y'"),
        ({"join": {"nodes.date": "orders.id"}}, "with ids in common"),
        ({"table_key": {"orders": "customer_id"}}, "must name a unique column"),
        ({"table_time": {"sales": "none"}}, "no related table is named 'sales'"),
        ({"table_time": {"orders": "nodes.date"}}, "dates in orders"),
        ({"table_time": {"orders": "id"}}, "dates in orders"),
        ({"columns": {"orders.total": "ignore"}}, "missing column 'total'"),
    ],
)
def test_invalid_correction_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        infer(ROWS, {"orders": ORDERS}, **options)
