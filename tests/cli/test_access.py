"""No output is more readable than the data that it is derived from."""

import os
import shutil
import stat
from pathlib import Path

import pyarrow.csv
import pytest

import cmlp_dgl
from cmlp_dgl.support.access import restrict_to_sources
from runtime import atomic
from tests.support import run_cli

FAST_SETTINGS = {"epochs": 1, "width": 8, "depth": 1, "bins": 0, "teachers": "none"}


@pytest.fixture(autouse=True)
def _set_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_private_table_gives_private_run_model_report_and_predictions(tables):
    shutil.copy(tables.nodes, "nodes.csv")
    os.chmod("nodes.csv", 0o600)
    run = cmlp_dgl.fit(cmlp_dgl.Tables("nodes.csv", tables.edges, "page_type"), **FAST_SETTINGS)
    assert "Its mode is 600" in run_cli("export").stdout
    run_cli("report", "-o", "report.html")
    run_cli("predict", "model.safetensors", "nodes.csv", "-o", "scored.csv")
    outputs = ["model.safetensors", "report.html", "scored.csv", *run.path.glob("[!.]*")]
    assert {get_mode(path) for path in outputs} == {0o600}
    assert get_mode(run.path) == 0o700


def test_public_table_gives_run_and_model_that_follow_umask(tables):
    shutil.copy(tables.nodes, "nodes.csv")
    flags = [f"--{name}={value}" for name, value in FAST_SETTINGS.items()]
    run_cli("train", "--nodes", "nodes.csv", "--label", "page_type", "--out", "run", *flags)
    run_cli("export")
    assert (get_mode("run"), get_mode("model.safetensors")) == (0o755, 0o644)


def test_frame_gives_private_run_and_base_model_that_follows_umask(tables):
    frame = pyarrow.csv.read_csv(tables.nodes)
    run = cmlp_dgl.fit(cmlp_dgl.Tables(frame, label="page_type"), **FAST_SETTINGS)
    assert get_mode(run.path) == 0o700
    assert get_mode(run.export()) == 0o644


@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "output", "expected"),
    [
        (0o755, 0o644, "output", 0o644),
        (0o755, 0o444, "output", 0o644),
        (0o755, 0o640, "output", 0o640),
        (0o750, 0o644, "output", 0o640),
        (0o700, 0o644, "output", 0o600),
        (0o700, 0o644, "data/output", 0o644),
        (0o755, 0o600, "output", 0o600),
    ],
)
@pytest.mark.parametrize("source", ["data/part-0.csv", "data", "symlink"])
def test_restrict_to_sources_follows_file_and_directory_modes(
    source, directory_mode, file_mode, output, expected
):
    Path("data").mkdir(directory_mode)
    Path("data/part-0.csv").touch(file_mode)
    Path("symlink").symlink_to("data/part-0.csv")
    with restrict_to_sources(Path(output), [Path(source), Path("deleted.csv")]):
        atomic.write_bytes(output, b"rows")
    assert get_mode(output) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="chown to another group needs root")
@pytest.mark.parametrize(("group_ids", "expected"), [([4001, 4001], 0o640), ([4001, 4002], 0o600)])
def test_restrict_to_sources_grants_only_group_of_all_sources(group_ids, expected):
    sources = [Path("nodes.csv"), Path("edges.csv")]
    for source, group_id in zip(sources, group_ids, strict=True):
        source.touch(0o640)
        os.chown(source, -1, group_id)
    with restrict_to_sources(Path("output"), sources):
        atomic.write_bytes("output", b"rows")
    assert get_mode("output") == expected
    assert expected == 0o600 or Path("output").stat().st_gid == 4001


@pytest.mark.parametrize("target", ["private", "private/part.csv"])
def test_restrict_to_sources_follows_links_inside_a_directory(target):
    Path("private").mkdir(0o700)
    Path("private/part.csv").touch(0o644)
    Path("table").mkdir(0o755)
    Path("table/link").symlink_to(f"../{target}")
    with restrict_to_sources(Path("output"), [Path("table")]):
        atomic.write_bytes("output", b"")
    assert Path("output").stat().st_mode & 0o077 == 0
