"""The ASGI application, called in this process."""

import asyncio
import gc
import hashlib
import json
import shutil
import threading
import time
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from fastapi import FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from runtime import ModelFileError, Predictor
from runtime.modelfile.head import Head
from runtime.serve import create_app, reloading
from runtime.serve.model import ServedModel, load_model
from tests.support import ROOT, make_random_model

FIXTURES = ROOT / "tests/fixtures"
LINKED_MODEL = FIXTURES / "format-3/model.safetensors"
HISTORY_MODEL = FIXTURES / "format-3/history.safetensors"
EXPECTED = json.loads((FIXTURES / "format-3/expected.json").read_text("utf-8"))
RECORD = EXPECTED["records"][0]
STORED_ID = "001"
HISTORY_RECORDS = json.loads((FIXTURES / "format-3/history.json").read_text("utf-8"))["records"]
FEATURES = np.random.default_rng(0).normal(size=(40, 12)).tolist()


async def call_app(app, path="/predict", body=None, *, method=None, headers=()):
    """Return the response. `body` is a JSON value, bytes, or an iterator of chunks."""
    method = method or ("GET" if body is None else "POST")
    if not hasattr(body, "__next__"):
        body = iter([body if isinstance(body, bytes) else json.dumps(body).encode()])
    messages = []

    async def receive():
        chunk = next(body, None)
        return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

    async def send(message):
        messages.append(message)

    scope = {"type": "http", "method": method, "path": path, "headers": headers}
    await app(scope | {"query_string": b""}, receive, send)
    start, end = messages
    headers = dict(start["headers"])
    is_json = headers[b"content-type"] == b"application/json"
    content = json.loads(end["body"]) if is_json else end["body"].decode()
    return SimpleNamespace(status=start["status"], headers=headers, content=content)


def send_request(*arguments, **options):
    return asyncio.run(call_app(*arguments, **options))


def get_metric(app, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(send_request(app, "/metrics").content)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def wait_for_health(app, **expected):
    deadline = time.monotonic() + 60
    while not expected.items() <= (health := send_request(app, "/health").content).items():
        assert time.monotonic() < deadline, health
        time.sleep(0.01)
    return health


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def assert_equals_predictor(app, path, rows, links=None):
    predictor = Predictor(path, "cpu")
    assert send_request(app, body={"rows": rows, "links": links}).content == {
        "labels": predictor.predict(rows, links).tolist(),
        "probabilities": predictor.predict_proba(rows, links).tolist(),
        "classes": predictor.classes,
    }


@pytest.fixture(scope="module")
def linked_app():
    return create_app(LINKED_MODEL)


@pytest.fixture(scope="module")
def history_app():
    return create_app(HISTORY_MODEL)


@pytest.fixture
def array_app(monkeypatch):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.01)
    make_random_model().save("arrays")
    return create_app("arrays", max_body_bytes=50_000, max_rows=50)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_predict_equals_predictor_for_records_of_every_format(version):
    path = FIXTURES / f"format-{version}/model.safetensors"
    expected = json.loads(path.with_name("expected.json").read_text("utf-8"))
    records = expected["records"]
    app = create_app(path)
    for rows in ([], records[:1], records, records * 100, [dict.fromkeys(records[0])]):
        assert_equals_predictor(app, path, rows)
    if links := expected.get("links"):
        assert_equals_predictor(app, path, records, links)
        assert_equals_predictor(app, path, records[:1], [{"node": [STORED_ID]}])
        assert_equals_predictor(app, path, [], [])


@pytest.mark.parametrize(
    "head",
    [Head(), Head(offsets=[0, 1.5, 0], label_noise=0.2), Head(kind="sigmoid", offsets=[0, 1, -1])],
)
def test_predict_equals_predictor_for_arrays_under_every_decision_rule(head):
    replace(make_random_model(), head=head, classes=[7, 2**60 + 1, 9]).save("model")
    app = create_app("model")
    for rows in ([], FEATURES[:1], FEATURES, [[True, 3] * 6]):
        assert_equals_predictor(app, "model", rows)


def test_predict_equals_predictor_with_a_history(history_app):
    assert_equals_predictor(history_app, HISTORY_MODEL, HISTORY_RECORDS)
    assert_equals_predictor(history_app, HISTORY_MODEL, HISTORY_RECORDS[:1])


@pytest.mark.parametrize("large_id", [2**53 + 1, 2**70 + 1])
def test_large_integer_id_keeps_its_digits(large_id):
    predictor = Predictor(LINKED_MODEL)
    predictor.add_nodes([RECORD | {"id": large_id}], [[STORED_ID]])
    predictor.save_model("model")
    app = create_app("model")
    body = {"rows": [RECORD] * 2, "links": [[large_id], [large_id - 1]]}
    linked, unlinked = send_request(app, body=body).content["probabilities"]
    assert linked != unlinked
    assert_equals_predictor(app, "model", body["rows"], body["links"])


def test_explanations_equal_predictor(linked_app):
    rows = EXPECTED["records"]
    links = EXPECTED["links"]
    content = send_request(linked_app, body={"rows": rows, "links": links, "explain": 2}).content
    expected = Predictor(LINKED_MODEL, "cpu").explain_predictions(rows, links, top_k=2)
    assert content["explanations"] == [explanation.to_dict() for explanation in expected]
    schemas = json.dumps(send_request(linked_app, "/openapi.json").content)
    assert json.dumps(list(content["explanations"][0])) in schemas


def encode_second_record(column, cell):
    body = json.dumps({"rows": [RECORD, RECORD | {column: "CELL"}]})
    return body.encode().replace(b'"CELL"', cell)


@pytest.mark.parametrize(
    ("body", "expected_row", "expected_message"),
    [
        (b"", None, "not valid JSON"),
        (b"rating=3", None, 'expected {"rows": [...]}'),
        ({"rows": [0.5, 1]}, 0, "for one row, pass"),
        ({"rows": [{}]}, 0, "null in JSON"),
        (b'{"rows": [{"a": "NaN"}', None, "not valid JSON"),
        (b'{"\xff": 1}', None, ""),
        ([RECORD], None, 'expected {"rows": [...]}'),
        ({"rows": RECORD}, None, "Expected `array`, got `object`"),
        ({"rows": [], "link": []}, None, "unknown field `link`"),
        ({"rows": [], "explain": 0}, None, "explain"),
        (b'{"rows": ' + b"[" * 10**6, None, "nested too deeply"),
        ({"rows": [RECORD, 5]}, 1, "Expected `object`, got `int`"),
        ({"rows": [RECORD, {"rating": 1}]}, 1, "missing column 'created'"),
        (encode_second_record("rating", b'"high"'), 1, "column 'rating': 'high' is not a number"),
        (encode_second_record("rating", b"NaN"), 1, "column 'rating': the number is NaN"),
        (encode_second_record("vector", b"[-Infinity]"), 1, "column 'vector': the number is NaN"),
        (encode_second_record("country", b'"\xff"'), 1, "column 'country'"),
        (encode_second_record("tags", b"[" * 6 + b"]" * 6), 1, "column 'tags': a cell may nest"),
        ({"rows": [RECORD], "links": []}, None, "an entry for each of the 1 rows"),
        ({"rows": [RECORD] * 2, "links": [[], "a"]}, 1, "must be a list of ids"),
        ({"rows": [RECORD], "links": [{"shop": [1]}]}, None, "unknown id space"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_records_get_400_with_location(linked_app, body, expected_row, expected_message):
    response = send_request(linked_app, body=body)
    assert (response.status, response.content["row"]) == (400, expected_row)
    assert expected_message in response.content["error"]


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ([1.0], "row 1: expected 12 features, got 1"),
        ([0, 0, None] + [0] * 9, "row 1: feature 2: Expected"),
        ([0, "1"] + [0] * 10, "row 1: feature 1: Expected"),
        ([0, float("nan")] + [0] * 10, "row 1: feature 1: the number is NaN"),
        ([0, 1e300] + [0] * 10, "row 1: feature 1 is"),
        ({"a": 1}, "row 1: Expected `array`, got `object`"),
    ],
)
def test_invalid_array_gets_400_with_location(array_app, row, expected_message):
    response = send_request(array_app, body={"rows": [FEATURES[0], row]})
    assert response.status == 400 and response.content["error"].startswith(expected_message)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(10**400),
    lambda items: st.lists(items) | st.dictionaries(st.sampled_from(["node", "a"]), items),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.data(), JSON_VALUES, st.integers(1, 2))
def test_any_json_cell_or_link_gets_200_or_400(linked_app, history_app, data, value, row_count):
    for app, record in ((linked_app, RECORD), (history_app, HISTORY_RECORDS[0])):
        row = record | {data.draw(st.sampled_from(sorted(record))): value}
        for body in ({"rows": [row]}, {"rows": [record], "links": [value]}):
            body = {key: items * row_count for key, items in body.items()}
            assert send_request(app, body=body).status in (200, 400)


def test_byte_order_mark_is_ignored(array_app):
    body = json.dumps({"rows": FEATURES[:1]}).encode("utf-8-sig")
    assert send_request(array_app, body=body).status == 200


def test_request_over_a_limit_is_rejected_before_it_is_decoded(array_app):
    response = send_request(array_app, body={"rows": [[]] * 51})
    assert response.status == 400 and "at most 50 rows, got 51" in response.content["error"]
    chunks = iter([b" " * 30_000] * 5)
    headers = [(b"content-length", b"150000")]
    assert send_request(array_app, body=chunks, headers=headers).status == 413
    response = send_request(array_app, body=chunks)
    assert response.status == 413 and "50,000 bytes" in response.content["error"]
    assert len(list(chunks)) == 3


def test_row_limit_is_lower_with_many_classes():
    make_random_model(classes=1000).save("model")
    assert send_request(create_app("model"), "/model").content["limits"]["rows"] == 2000


def test_wrong_path_or_method_gets_json_error_and_no_new_label(array_app):
    assert send_request(array_app, "/secret").status == 404
    response = send_request(array_app, "/predict")
    assert (response.status, response.headers[b"allow"]) == (405, b"POST")
    assert send_request(array_app, "/health", method="SECRET").status == 405
    assert "secret" not in send_request(array_app, "/metrics").content.lower()


def test_log_has_no_cell_value(linked_app, monkeypatch, caplog):
    body = {"rows": [RECORD | {"rating": "private"}]}
    assert send_request(linked_app, body=body).status == 400
    monkeypatch.setattr(Predictor, "predict_proba", lambda _, x, links: float(x[0]["rating"]))
    response = send_request(linked_app, body=body)
    assert response.status == 500
    assert "unexpected ValueError" in caplog.text and "predict_rows" in caplog.text
    assert "private" not in caplog.text + response.content["error"]


def test_model_describes_inputs_without_ids(linked_app, history_app):
    description = send_request(linked_app, "/model").content
    assert description["sha256"] == hash_file(LINKED_MODEL)
    assert description["columns"]["rating"] == "number"
    assert description["links"]["id_counts"]["node"] > 0
    assert f'"{STORED_ID}"' not in json.dumps(description)
    columns = send_request(history_app, "/model").content["columns"]
    assert (columns["customer_id"], columns["ordered_at"]) == ("id", "time")


def test_openapi_matches_responses_and_has_a_valid_example(array_app, linked_app, history_app):
    for app in (array_app, linked_app, history_app):
        paths = send_request(app, "/openapi.json").content["paths"]
        request = paths["/predict"]["post"]["requestBody"]["content"]["application/json"]
        for path in ("/predict", "/health", "/model"):
            (operation,) = paths[path].values()
            schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
            body = request["schema"]["examples"][0] if path == "/predict" else None
            assert list(send_request(app, path, body).content) == schema["required"]


def test_metrics_count_requests_rows_errors_and_unknown_ids():
    app = create_app(shutil.copy(LINKED_MODEL, "counted.safetensors"))
    send_request(app, body={"rows": [RECORD], "links": [[STORED_ID, "new"]]})
    send_request(app, body={"rows": [RECORD] * 2, "links": [["new"], [STORED_ID, "newer"]]})
    send_request(app, body=b"{")
    for name, labels, expected in [
        ("cmlp_request_duration_seconds_count", {"endpoint": "/predict"}, 3),
        ("cmlp_request_errors_total", {"status": "400"}, 1),
        ("cmlp_predicted_rows_total", {}, 3),
        ("cmlp_link_ids_total", {"space": "node"}, 5),
        ("cmlp_unknown_link_ids_total", {"space": "node"}, 3),
    ]:
        assert get_metric(app, name, model="counted", **labels) == expected, name


def test_reload_keeps_old_model_until_file_is_valid(array_app):
    shutil.copy("arrays", "first")
    path = Path("arrays").absolute()
    path.write_bytes(b"truncated")
    assert "arrays" in wait_for_health(array_app, status="stale")["reload_error"]
    assert_equals_predictor(array_app, "first", FEATURES)
    path.unlink()
    wait_for_health(array_app, reload_error=f"cannot read {path}: No such file or directory")
    assert_equals_predictor(array_app, "first", FEATURES)
    assert get_metric(array_app, "cmlp_model_stale", model="arrays") == 1
    assert get_metric(array_app, "cmlp_model_reloads_total", model="arrays", result="failure") > 0

    make_random_model(seed=1).save("arrays")
    wait_for_health(array_app, status="ok", sha256=hash_file("arrays"), reload_error=None)
    assert_equals_predictor(array_app, "arrays", FEATURES)
    response = send_request(array_app, body={"rows": []})
    assert response.headers[b"x-model-sha256"].decode() == hash_file("arrays")


def test_failed_reload_is_retried_although_the_file_is_unchanged(array_app, monkeypatch):
    monkeypatch.setattr(reloading, "RETRY_SECONDS", 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(ServedModel, "warm_up", Mock(side_effect=MemoryError))
        make_random_model(seed=1).save("arrays")
        wait_for_health(array_app, reload_error="MemoryError")
    wait_for_health(array_app, status="ok", sha256=hash_file("arrays"))


def test_requests_are_answered_during_a_reload(array_app, monkeypatch):
    shutil.copy("arrays", "first")
    barrier = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(ServedModel, "warm_up", lambda _: [barrier.wait(), barrier.wait()])
    make_random_model(seed=1).save("arrays")
    barrier.wait()
    assert_equals_predictor(array_app, "first", FEATURES[:1])
    barrier.wait()
    wait_for_health(array_app, sha256=hash_file("arrays"))


def test_replaced_model_is_freed_without_the_cycle_collector():
    model = load_model(LINKED_MODEL, "auto")
    model.predict_rows([RECORD], [[STORED_ID]], top_k=1, coverage=None)
    components = (model.predictor, model.predictor.model, model.predictor.link_resolver.vectors)
    references = list(map(weakref.ref, components))
    gc.collect()  # a first compilation leaves frames in cycles
    del model, components
    assert all(reference() is None for reference in references)


def test_large_request_does_not_block_other_requests(array_app, monkeypatch):
    may_finish = threading.Event()
    predict_proba = Predictor.predict_proba

    def predict_slowly(predictor, rows, links):
        assert len(rows) == 1 or may_finish.wait(60)
        return predict_proba(predictor, rows, links)

    async def send_requests():
        large_request = asyncio.create_task(call_app(array_app, body={"rows": FEATURES}))
        await asyncio.sleep(0)
        assert (await call_app(array_app, "/health")).status == 200
        assert (await call_app(array_app, body={"rows": FEATURES[:1]})).status == 200
        may_finish.set()
        assert (await large_request).status == 200

    monkeypatch.setattr(Predictor, "predict_proba", predict_slowly)
    asyncio.run(send_requests())


def test_app_predicts_and_reloads_when_mounted_under_a_prefix(array_app):
    api = FastAPI()
    api.mount("/v1/model", array_app)
    make_random_model(classes=4).save("arrays")
    wait_for_health(array_app, sha256=hash_file("arrays"))
    assert len(send_request(api, "/v1/model/predict", {"rows": []}).content["classes"]) == 4
    assert send_request(api, "/v1/model/model").status == 200
    assert send_request(api, "/v1/model/openapi.json").content["servers"] == [{"url": "/v1/model"}]


def test_create_app_rejects_a_missing_file():
    with pytest.raises(ModelFileError, match="cannot read"):
        create_app("missing")
