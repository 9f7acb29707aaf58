"""Run the application in uvicorn, in one process or several."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from ..engines.threads import get_core_count
from ..errors import Argument, CmlpError, InputError
from . import create_app
from .model import load_model

logger = logging.getLogger(__package__)

# While a thread predicts a large request, the event loop waits this long for the GIL, several
# times for each small request. Python's default is 5 ms.
_GIL_SWITCH_SECONDS = 0.0002
_UVICORN_OPTIONS: dict[str, Any] = {
    "http": "httptools",
    "ws": "none",
    "lifespan": "off",
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
    "timeout_keep_alive": 75,  # above the usual 60 s of a load balancer, which should close first
    # After SIGTERM, responses close their connections for this long. Closing an idle connection
    # at once would lose a request that the client is just sending.
    "timeout_lame_duck": 1,
    "timeout_graceful_shutdown": 25,  # Kubernetes sends SIGKILL after 30 s
    "timeout_worker_healthcheck": 60,  # loading a large model holds the GIL
    "log_config": {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"format": "%(asctime)s %(levelname)s [%(process)d] %(message)s"}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {__package__: {"level": "INFO"}},
    },
}


class _Supervisor(Multiprocess):
    """Closes its own copy of the listener at shutdown, so that new connections are refused.

    Otherwise they would wait in the backlog until the last worker exits, and then be reset.
    """

    def terminate_all(self) -> None:
        super().terminate_all()
        for listener in self.sockets:
            listener.close()


def run_server(path: Path, *, host: str, port: int, worker_count: int, **app_options: Any) -> None:
    """Print the server's URL, and serve until SIGTERM or SIGINT. Then finish the open requests.

    Args:
        path: The model file.
        host: The address to listen on.
        port: Its port, or 0 for a free one.
        worker_count: The number of processes, or 0 for one per core.
        **app_options: The keyword arguments of `create_app`.

    Raises:
        InputError: The address is unavailable.
        ModelFileError: The file is missing or invalid.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again at its end
    worker_count = worker_count or get_core_count()
    with suppress(KeyboardInterrupt):
        if worker_count == 1:
            app = _create_process_app(path, app_options)
            config = uvicorn.Config(app, workers=1, **_UVICORN_OPTIONS)
            uvicorn.Server(config).run([_open_listener(host, port)])
            return
        # Validates the file, and fills the caches of Numba and of the text model.
        load_model(path, app_options["backend"], app_options.get("text_model"))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(get_core_count() // worker_count, 1)))
        factory = partial(_create_worker_app, path, app_options)
        config = uvicorn.Config(factory, factory=True, workers=worker_count, **_UVICORN_OPTIONS)
        with tempfile.TemporaryDirectory(prefix="cmlp-metrics-") as metrics_directory:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
            _Supervisor(config, [_open_listener(host, port)]).run()


def _open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket, and print its URL. Connections queue until a worker is ready."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            "cannot listen on ",
            Argument("host", host),
            " ",
            Argument("port", port),
            f": {error.strerror}",
        ) from error
    address, port = listener.getsockname()[:2]
    print(f"http://[{address}]:{port}" if is_ipv6 else f"http://{address}:{port}", flush=True)
    return listener


def _create_process_app(path: Path, app_options: dict[str, Any]) -> Any:
    """Return the application, and configure this process: one-line warnings, and short pauses."""
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
    app = create_app(path, **app_options)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # a full collection would scan every object that Numba's import created
    return app


def _create_worker_app(path: Path, app_options: dict[str, Any]) -> Any:
    """Return the application of one of several worker processes."""
    parent = multiprocessing.parent_process()
    threading.Thread(target=_stop_after_parent, args=[parent], daemon=True).start()
    try:
        return _create_process_app(path, app_options)
    except CmlpError as error:  # the file was replaced; the other workers still have the old model
        logger.error("Cannot start a worker, retrying: %s", error)
        sys.exit(1)


def _stop_after_parent(parent: BaseProcess) -> None:
    """Stop this worker when `parent` exits, so that killing the server frees its port."""
    parent.join()
    signal.raise_signal(signal.SIGTERM)
