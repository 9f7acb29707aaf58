"""The build hook, with a generated wheel in place of DGL's. .ci/check-wheel uses the real one."""

import hashlib
import zipfile
from pathlib import Path

import pytest

import hatch_build


@pytest.fixture
def dgl_wheel(tmp_path, monkeypatch):
    """Make pip find only a generated DGL wheel, and pin it for every platform."""
    path = tmp_path / "dgl-2.9.9-cp312-cp312-win_amd64.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("dgl/__init__.py", "")
        archive.writestr("dgl-2.9.9.dist-info/WHEEL", "Wheel-Version: 1.0")
        archive.writestr(
            "dgl-2.9.9.dist-info/METADATA", "Metadata-Version: 2.1\nName: dgl\nVersion: 2.9.9"
        )
    wheel = hatch_build.DglWheel(
        "2.9.9", "win_amd64", hashlib.sha256(path.read_bytes()).hexdigest()
    )
    monkeypatch.setattr(hatch_build, "DGL_WHEELS", {"win_amd64": wheel})
    monkeypatch.setattr(hatch_build, "platform_tags", lambda: ["win_amd64"])
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.delenv("CMLP_BUNDLE_DGL", raising=False)
    return wheel


@pytest.mark.parametrize(
    ("version", "key"), [("standard", "force_include"), ("editable", "force_include_editable")]
)
def test_hook_bundles_dgl_and_sets_the_platform_tag(dgl_wheel, version, key):
    hook = hatch_build.BundleDglHook(".", {}, None, None, "dist", "wheel")
    build_data = {key: {}}
    hook.initialize(version, build_data)
    ((source, target),) = build_data[key].items()
    assert Path(source, "__init__.py").is_file()
    assert target == "cmlp_bundled/dgl"
    assert build_data["tag"] == "py3-none-win_amd64"
    hook.finalize(version, build_data, "")
    assert not Path(source).exists()


def test_download_wheel_rejects_another_hash(dgl_wheel):
    with pytest.raises(RuntimeError, match=f"has the SHA-256 {dgl_wheel.sha256}; expected 00"):
        hatch_build.download_wheel(dgl_wheel._replace(sha256="00"), Path("download"))


def test_select_platform_tag_accepts_a_newer_system():
    tags = ["macosx_15_0_arm64", "macosx_12_0_arm64", "macosx_11_0_arm64"]
    assert hatch_build.select_platform_tag(tags) == "macosx_12_0_arm64"


def test_select_platform_tag_names_an_unsupported_platform_and_the_remedy():
    with pytest.raises(RuntimeError, match=r"musllinux_1_2_x86_64.*CMLP_BUNDLE_DGL=0"):
        hatch_build.select_platform_tag(["musllinux_1_2_x86_64", "linux_x86_64"])
