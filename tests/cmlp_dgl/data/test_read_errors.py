"""An input that cannot be read raises an `InputError` that names the cause."""

import errno
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from runtime import InputError


@pytest.mark.parametrize("source", ["private/graph.npz", Tables("private/n.csv", label="y")])
def test_load_dataset_reports_permission_error(source, monkeypatch):
    original_stat = os.stat

    def raise_for_private_path(path, **options):  # mode bits do not apply to root
        if str(path).startswith("private/"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", raise_for_private_path)
    with pytest.raises(InputError, match="Permission denied"):
        sources.load_dataset(source, Config())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_load_dataset_rejects_pipe():
    os.mkfifo("nodes.csv")
    with pytest.raises(InputError, match="not a regular file"):
        sources.load_dataset(Tables("nodes.csv", label="y"), Config())


@pytest.mark.parametrize("separator", ['"', "\\", "\n", ";;"])
def test_tables_rejects_invalid_separator(separator):
    with pytest.raises(InputError, match="separator must be one ASCII character"):
        Tables("nodes.csv", label="y", separator=separator)


@pytest.mark.parametrize("method", ["ZIP_DEFLATED", "ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"])
def test_load_dataset_reports_corrupt_npz_member(method):
    if not hasattr(zipfile, method):
        pytest.skip(f"zipfile has no {method}")
    with (
        zipfile.ZipFile("graph.npz", "w", getattr(zipfile, method)) as archive,
        archive.open("edge_index.npy", "w") as member,
    ):
        np.save(member, np.arange(2000).reshape(2, -1))
    content = bytearray(Path("graph.npz").read_bytes())
    content[44:80] = b"\xff" * 36
    Path("graph.npz").write_bytes(content)
    with pytest.raises(InputError, match=r"cannot read graph\.npz"):
        sources.load_dataset("graph.npz", Config())
