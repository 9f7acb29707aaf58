"""The build hook that copies DGL's official wheel into cmlp's.

DGL has no build for Python 3.13 or later, where the requirement `dgl` resolves to 0.1.3. Its 3.12
build loads its native library through ctypes, so it runs unchanged on later versions.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

BUNDLE_PACKAGE = "cmlp_bundled"  # as in cmlp_dgl/_compat/dgl_import.py


class DglWheel(NamedTuple):
    version: str
    platform_tag: str
    sha256: str


# The keys are the platform tags of cmlp's wheel. DGL's Linux tags understate the glibc version
# that its library needs.
DGL_WHEELS = {
    "manylinux_2_27_x86_64": DglWheel(
        "2.1.0",
        "manylinux1_x86_64",
        "af9b5974d667d11b9b2dc153981241c248a314c1a54880d4a2af12a00470b78d",
    ),
    "manylinux_2_27_aarch64": DglWheel(
        "2.1.0",
        "manylinux2014_aarch64",
        "0f8605418e71191f7a4b43a5a6597e655512c7a48171ac042993d77c676f3092",
    ),
    "macosx_12_0_arm64": DglWheel(
        "2.2.0",
        "macosx_12_0_arm64",
        "b05d98c1dc8c8cd30de5aaffbca4905dd6426ba3bb17c967cc99317d0c2d5685",
    ),
    "win_amd64": DglWheel(
        "2.2.1",
        "win_amd64",
        "2d3d0a6143688a4e89a9eff348411e778d880feec23d6bd6ac727bc257f95435",
    ),
}


def select_platform_tag(supported_tags: list[str]) -> str:
    """Return the first of `supported_tags` in `DGL_WHEELS`, or raise RuntimeError."""
    for tag in supported_tags:
        if tag in DGL_WHEELS:
            return tag
    raise RuntimeError(
        f"DGL has no official wheel for the platform {supported_tags[0]}; expected one of "
        f"{', '.join(DGL_WHEELS)}. To train here, build DGL from source and install cmlp with "
        "CMLP_BUNDLE_DGL=0. Serving needs no DGL: pip install ./runtime"
    )


def download_wheel(wheel: DglWheel, directory: Path) -> Path:
    """Download `wheel` into the empty `directory`, from pip's configured index; return its path.

    Raises RuntimeError if the download fails or its SHA-256 differs from `wheel.sha256`.
    """
    requirement = f"dgl=={wheel.version}"
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--only-binary=:all:", "--python-version=3.12", f"--platform={wheel.platform_tag}"]
    if subprocess.run([*command, f"--dest={directory}", requirement]).returncode:
        raise RuntimeError(
            f"pip could not download {requirement} for {wheel.platform_tag}. Set PIP_INDEX_URL or "
            "PIP_FIND_LINKS to a source that has it, or CMLP_BUNDLE_DGL=0 to use your own DGL"
        )
    (path,) = directory.glob("*.whl")
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    if sha256 != wheel.sha256:
        raise RuntimeError(f"{path.name} has the SHA-256 {sha256}; expected {wheel.sha256}")
    return path


class BundleDglHook(BuildHookInterface):
    """Adds the package `dgl` under `BUNDLE_PACKAGE`, where it cannot overwrite an installed DGL."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        if os.environ.get("CMLP_BUNDLE_DGL") == "0":
            return
        directory = Path(self._temporary_directory.name)
        platform_tag = select_platform_tag(list(platform_tags()))
        with zipfile.ZipFile(download_wheel(DGL_WHEELS[platform_tag], directory)) as archive:
            archive.extractall(directory)
        key = "force_include_editable" if version == "editable" else "force_include"
        build_data[key][str(directory / "dgl")] = f"{BUNDLE_PACKAGE}/dgl"
        build_data["tag"] = f"py3-none-{platform_tag}"
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary_directory.cleanup()
