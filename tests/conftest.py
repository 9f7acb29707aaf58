import logging
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import cmlp_dgl
from tests.support import FAST_SETTINGS, make_page_records, make_small_graph, save_arrays, write_csv

settings.register_profile(
    "ci", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ci")


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Run each test in its own directory, and reset the logger that the CLI configures."""
    monkeypatch.chdir(tmp_path)
    yield
    logger = logging.getLogger("cmlp_dgl")
    logger.handlers = []
    logger.propagate = True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def _isolate_embedding_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CMLP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run on arrays, and its model file."""
    directory = tmp_path_factory.mktemp("arrays")
    arrays = make_small_graph()
    data = save_arrays(directory / "graph.npz", arrays)
    run = cmlp_dgl.fit(data, out=directory / "run", holdout=0.2, **FAST_SETTINGS)
    return SimpleNamespace(
        run=run, model=run.export(directory / "m.safetensors"), data=data, **arrays
    )


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """A run on CSV tables, and its model file."""
    directory = tmp_path_factory.mktemp("tables")
    records, links = make_page_records()
    nodes = write_csv(directory / "pages.csv", records)
    edges = write_csv(directory / "links.csv", [("source", "target"), *links])
    run = cmlp_dgl.fit(
        cmlp_dgl.Tables(nodes, edges, "page_type"), out=directory / "run", **FAST_SETTINGS
    )
    model = run.export(directory / "pages.safetensors")
    return SimpleNamespace(
        run=run, model=model, nodes=nodes, edges=edges, records=records, links=links
    )
