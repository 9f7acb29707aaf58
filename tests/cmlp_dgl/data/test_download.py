"""Downloading and extracting datasets, tested against a server on the loopback interface."""

import hashlib
import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from cmlp_dgl import Config
from cmlp_dgl.data import catalog, sources
from cmlp_dgl.data.readers import download
from runtime import InputError, limits
from tests.support import make_small_graph

_buffer = io.BytesIO()
np.savez(_buffer, **make_small_graph())
NPZ_BYTES = _buffer.getvalue()


@pytest.fixture
def server_url(monkeypatch):
    """A server whose response is selected by the first segment of the request path."""
    shutdown_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            mode = self.path.split("/")[1]
            self.send_response(404 if mode == "missing" else 200)
            self.send_header("Content-Length", str(len(NPZ_BYTES)))
            self.end_headers()
            body_by_mode = {"valid": NPZ_BYTES, "corrupt": b"x" * len(NPZ_BYTES)}
            self.wfile.write(body_by_mode.get(mode, NPZ_BYTES[:100]))
            shutdown_event.wait(10 * (mode == "stalled"))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1.0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        shutdown_event.set()
        server.shutdown()


def test_named_dataset_is_downloaded_once(server_url, monkeypatch):
    for mode in ("valid", "missing"):
        monkeypatch.setitem(catalog.BASE_URLS, "gnn-benchmark", f"{server_url}/{mode}")
        assert len(sources.load_dataset("amazon-photo", Config(), "data").labels) == 300


@pytest.mark.parametrize("sha256", [None, hashlib.sha256(NPZ_BYTES).hexdigest()])
@pytest.mark.parametrize("mode", ["stalled", "truncated", "corrupt", "missing"])
def test_failed_download_leaves_no_file_and_advises_manual_download(server_url, mode, sha256):
    with pytest.raises(InputError, match=r"save it as data/g\.npz"):
        download.download_file(f"{server_url}/{mode}", Path("data/g.npz"), sha256)
    assert not list(Path("data").glob("*"))
    download.download_file(f"{server_url}/valid", Path("data/g.npz"), sha256)
    assert Path("data/g.npz").read_bytes() == NPZ_BYTES


def write_archive(*member_names):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in member_names:
            archive.writestr(name, "content")
    return Path("a.zip")


def test_extract_ogb_archive_rejects_path_traversal_and_oversized_content(monkeypatch):
    with pytest.raises(InputError, match="outside the output directory"):
        download.extract_ogb_archive(write_archive("top/a", "../escaped"), Path("dataset"))
    assert [path.name for path in Path().iterdir()] == ["a.zip"]
    download.extract_ogb_archive(write_archive("top/raw/a", "__MACOSX/b"), Path("dataset"))
    assert Path("dataset/raw/a").read_text() == "content"
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 3)
    with pytest.raises(InputError, match="over the limit"):
        download.extract_ogb_archive(Path("a.zip"), Path("other"))


def test_concurrent_workers_download_ogb_directory_once(monkeypatch):
    archive_bytes = write_archive("top/raw/a").read_bytes()
    requested_urls = []

    def record_download(url, output_path):
        requested_urls.append(url)
        output_path.write_bytes(archive_bytes)

    def run_worker(_):
        download.download_ogb_directory("url", Path("data/a.zip"), Path("data/dataset"))

    monkeypatch.setattr(download, "download_file", record_download)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_worker, range(4)))
    assert requested_urls == ["url"]
    assert Path("data/dataset/raw/a").exists()
