"""The OpenAPI description of the server, with the columns and classes of its current model."""

from typing import Any

from .model import REGRESSION_KEYS, ServedModel
from .request import MAX_TOP_K

type Schema = dict[str, Any]

_STRING = {"type": "string"}
_NUMBER = {"type": "number"}
_INTEGER = {"type": "integer"}
_LABEL = {"type": ["string", "number", "boolean"]}


def _make_array(item_schema: Schema, **keywords: Any) -> Schema:
    return {"type": "array", "items": item_schema, **keywords}


def _make_object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _make_nullable(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}


def _make_content(description: str, schema: Schema, media_type: str = "application/json") -> Schema:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def _make_get_operation(operation_id: str, response: Schema) -> Schema:
    return {"get": {"operationId": operation_id, "responses": {"200": response}}}


_ERROR = _make_object(error=_STRING, row=_make_nullable(_INTEGER))
_EXPLANATION = _make_object(
    label=_LABEL,
    baseline_logit=_NUMBER,
    logit=_NUMBER,
    contributions=_make_array(_make_object(feature=_STRING, value=_NUMBER)),
    remainder=_NUMBER,
)
_HEALTH = _make_object(
    status={"enum": ["ok", "stale"]}, sha256=_STRING, reload_error=_make_nullable(_STRING)
)
_MODEL = _make_object(
    sha256=_STRING,
    format=_INTEGER,
    task={"enum": ["classification", "regression"]},
    classes=_make_array(_LABEL),
    multi_label={"type": "boolean"},
    feature_count=_INTEGER,
    columns=_make_nullable({"type": "object", "additionalProperties": _STRING}),
    optional_columns=_make_array(_STRING),
    links=_make_nullable(
        _make_object(
            id_counts={"type": "object", "additionalProperties": _INTEGER},
            edge_types=_make_array(_STRING),
        )
    ),
    limits=_make_object(body_bytes=_INTEGER, rows=_INTEGER, cell_depth=_INTEGER),
)


def _build_request_schema(model: ServedModel, max_row_count: int) -> Schema:
    feature_count = model.predictor.num_features
    row = _make_array(
        {"type": ["number", "boolean"]}, minItems=feature_count, maxItems=feature_count
    )
    if columns := model.kind_by_column:
        record = {
            "type": "object",
            "properties": {
                name: {"description": f"Of kind {kind}, or null."} for name, kind in columns.items()
            },
            "required": [name for name in columns if name not in model.optional_columns],
        }
        row = {"anyOf": [record, row | {"description": "Preprocessed features."}]}
    links: Schema = {"type": "null", "description": "This model has no links."}
    if model.predictor.link_resolver:
        links = _make_nullable(_make_array({"type": ["array", "object", "null"]}))
        links["description"] = "For each row, its linked ids, or those by id space or edge type."
    explain = {"minimum": 1, "maximum": MAX_TOP_K, "description": "Contributions for each row."}
    coverage = {"exclusiveMinimum": 0, "exclusiveMaximum": 1, "description": "For a regression."}
    return {
        "type": "object",
        "properties": {
            "rows": _make_array(row, maxItems=max_row_count),
            "links": links,
            "explain": _make_nullable(_INTEGER | explain),
            "coverage": _make_nullable(_NUMBER | coverage),
        },
        "required": ["rows"],
        "additionalProperties": False,
        "examples": [{"rows": [model.make_example_row()]}],
    }


def _build_response_schema(model: ServedModel) -> Schema:
    schema = _make_object(
        labels=_make_array(_make_array(_LABEL) if model.predictor.head.is_multilabel else _LABEL),
        probabilities=_make_array(_make_array(_NUMBER)),
        classes=_make_array(_LABEL),
    )
    if model.predictor.head.kind == "regression":
        schema = _make_object(**dict.fromkeys(REGRESSION_KEYS, _make_array(_NUMBER)))
    schema["properties"]["explanations"] = _make_array(_EXPLANATION)
    return schema


def build_openapi(model: ServedModel, limits: dict[str, int], root_path: str) -> Schema:
    """Return the description of a server of `model`, with `limits` as in `GET /model`."""
    request = _make_content(
        f"At most {limits['body_bytes']:,} bytes. A cell may nest {limits['cell_depth']} levels.",
        _build_request_schema(model, limits["rows"]),
    )
    predict_operation = {
        "operationId": "predictRows",
        "description": (
            "Beyond the schema: all rows have one form, `links` has an entry for each row, a cell "
            "must parse as its column's kind, and a feature must not overflow the network."
        ),
        "requestBody": request | {"required": True},
        "responses": {
            "200": _make_content("One prediction for each row.", _build_response_schema(model)),
            "400": _make_content("The request is invalid. `row` counts from 0.", _ERROR),
            "413": _make_content("The body is too large.", _ERROR),
        },
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "cmlp", "version": model.sha256},
        "servers": [{"url": root_path}],
        "paths": {
            "/predict": {"post": predict_operation},
            "/health": _make_get_operation(
                "getHealth", _make_content("Whether the model is its file's newest.", _HEALTH)
            ),
            "/model": _make_get_operation(
                "getModel", _make_content("The model's inputs and outputs.", _MODEL)
            ),
            "/metrics": _make_get_operation(
                "getMetrics", _make_content("Prometheus metrics.", _STRING, "text/plain")
            ),
        },
    }
