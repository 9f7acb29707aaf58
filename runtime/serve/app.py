"""`PredictionApp`, the ASGI application: routing, limits and error responses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from msgspec.json import encode as encode_json

from ..atomic import PathLike
from ..errors import InputError
from . import metrics
from .model import ServedModel
from .openapi import build_openapi
from .reloading import ModelReloader, format_bug
from .request import MAX_CELL_DEPTH, Request, parse_request

logger = logging.getLogger(__package__)

type Message = MutableMapping[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]

_METHODS_BY_ENDPOINT = {
    "/predict": ("POST",),
    **dict.fromkeys(["/health", "/model", "/metrics", "/openapi.json"], ("GET", "HEAD")),
}
_UNKNOWN_ENDPOINT = "unknown"
_JSON_HEADER = (b"content-type", b"application/json")
_MAX_PROBABILITY_COUNT = 2_000_000  # of a response: rows times classes
_MAX_ERROR_LENGTH = 2000  # characters; a message may quote a key of the request
# A request within both bounds takes about a millisecond at most, and runs on the event loop, unless
# the model embeds text.
_MAX_INLINE_BYTES = 32 * 2**10
_MAX_INLINE_ROW_COUNT = 16
_THREAD_COUNT = 4  # for other requests; each thread competes with the event loop for the GIL


class _BodySizeError(InputError):
    """The request body exceeds its limit."""


class _Response(NamedTuple):
    status: int
    body: bytes
    headers: tuple[tuple[bytes, bytes], ...] = (_JSON_HEADER,)


def _make_error_response(status: int, message: str, row: int | None = None) -> _Response:
    return _Response(status, encode_json({"error": message[:_MAX_ERROR_LENGTH], "row": row}))


class PredictionApp:
    """The ASGI application that `create_app` returns. docs/server.md describes its endpoints."""

    def __init__(
        self,
        path: PathLike,
        max_body_bytes: int,
        max_rows: int,
        backend: str,
        text_model: PathLike | None,
    ) -> None:
        self._max_body_bytes = max_body_bytes
        self._max_rows = max_rows
        self._metrics = metrics.ModelMetrics(Path(path).stem)
        self._reloader = ModelReloader(Path(path).absolute(), backend, text_model, self._metrics)
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "cmlp-request")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for event in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{event}.complete"})
        if scope["type"] != "http":
            return
        start_time = perf_counter()
        endpoint = _find_endpoint(scope)
        try:
            status, body, headers = await self._handle_request(endpoint, scope, receive)
        except ConnectionAbortedError:
            return
        except InputError as error:
            status = 413 if isinstance(error, _BodySizeError) else 400
            _, body, headers = _make_error_response(status, str(error), error.row)
        except Exception as error:
            logger.error("%s failed: %s", endpoint, format_bug(error))
            status, body, headers = _make_error_response(500, "internal error: see the server log")
        self._metrics.record_request(endpoint, status, perf_counter() - start_time)
        all_headers = [*headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": all_headers})
        await send({"type": "http.response.body", "body": body})

    async def _handle_request(self, endpoint: str, scope: Message, receive: Receive) -> _Response:
        self._reloader.ensure_polling()
        if endpoint == _UNKNOWN_ENDPOINT:
            return _make_error_response(404, f"expected a path among {[*_METHODS_BY_ENDPOINT]}")
        if scope["method"] not in (methods := _METHODS_BY_ENDPOINT[endpoint]):
            response = _make_error_response(405, f"expected {methods[0]}, got {scope['method']}")
            return response._replace(
                headers=(_JSON_HEADER, (b"allow", ", ".join(methods).encode()))
            )
        if endpoint == "/predict":
            return await self._predict_body(await self._read_body(scope, receive))
        if endpoint == "/metrics":
            headers = ((b"content-type", metrics.CONTENT_TYPE),)
            return _Response(200, metrics.render_metrics(), headers)
        model = self._reloader.model
        content: dict[str, Any]
        if endpoint == "/health":
            error = self._reloader.error
            status = "stale" if error else "ok"
            content = {"status": status, "sha256": model.sha256, "reload_error": error}
        elif endpoint == "/model":
            content = model.describe() | {"limits": self._get_limits(model)}
        else:
            root_path = scope.get("root_path") or "/"
            content = build_openapi(model, self._get_limits(model), root_path)
        return _Response(200, encode_json(content))

    def _get_max_row_count(self, model: ServedModel) -> int:
        return min(self._max_rows, _MAX_PROBABILITY_COUNT // len(model.predictor.model.classes))

    def _get_limits(self, model: ServedModel) -> dict[str, int]:
        return {
            "body_bytes": self._max_body_bytes,
            "rows": self._get_max_row_count(model),
            "cell_depth": MAX_CELL_DEPTH,
        }

    async def _read_body(self, scope: Message, receive: Receive) -> bytes:
        """Return the body. Raises `_BodySizeError` as soon as it is known to exceed the limit."""
        for name, value in scope["headers"]:
            if name == b"content-length" and value.isdigit():
                self._check_body_size(int(value))
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            body += message.get("body", b"")
            self._check_body_size(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            raise _BodySizeError(
                f"expected a body of at most {self._max_body_bytes:,} bytes, "
                f"got {byte_count:,} or more: send fewer rows at a time"
            )

    async def _predict_body(self, body: bytes) -> _Response:
        """Answer a small request on the event loop, and any other on a thread."""
        model = self._reloader.model
        arguments = (body, self._get_max_row_count(model), model.predictor.num_features)
        if len(body) > _MAX_INLINE_BYTES:
            return await self._run_on_thread(
                lambda: self._predict_request(model, parse_request(*arguments))
            )
        request = parse_request(*arguments)
        if request.top_k or model.text_model or len(request.rows) > _MAX_INLINE_ROW_COUNT:
            return await self._run_on_thread(lambda: self._predict_request(model, request))
        return self._predict_request(model, request)

    def _run_on_thread(self, function: Callable[[], _Response]) -> Awaitable[_Response]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function)

    def _predict_request(self, model: ServedModel, request: Request) -> _Response:
        rows, links, top_k, coverage = request
        resolved_links = model.resolve_links(rows, links)
        # A single row takes a faster path, which looks up its ids itself.
        row_links = links if len(rows) == 1 else resolved_links
        body = encode_json(model.predict_rows(rows, row_links, top_k, coverage))
        self._metrics.count_rows(len(rows))
        for id_counts in model.count_link_ids(resolved_links) if resolved_links else ():
            self._metrics.count_link_ids(*id_counts)
        return _Response(200, body, (_JSON_HEADER, (b"x-model-sha256", model.sha256.encode())))


def _find_endpoint(scope: Message) -> str:
    """Return the request's path below the mount point, or `_UNKNOWN_ENDPOINT`."""
    path: str = scope["path"]
    if path not in _METHODS_BY_ENDPOINT:  # some servers leave `root_path` out of `path`
        path = path.removeprefix(scope.get("root_path", "").rstrip("/"))
    return path if path in _METHODS_BY_ENDPOINT else _UNKNOWN_ENDPOINT
