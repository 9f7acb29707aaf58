"""The compiled backend under Numba's settings, and with a corrupt or read-only cache."""

import os
import tempfile
from pathlib import Path

import numba
import pytest
from numba.core import caching

from runtime.engines.compiled import jit
from tests.support import make_random_model, run_python

# With AVX2's intrinsics on a target that lacks them, LLVM aborts here.
INT8_TILE_PROGRAM = """
import numba
from runtime.engines.compiled import tiles
numba.njit("void(int64)")(lambda n: tiles.accumulate_four_rows_int8(n, n, n, n, n, n, n, n, n))
print(tiles.LANE_COUNT, tiles.MAX_ACTIVATION_CODE)
"""


@pytest.fixture
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        caching.CacheImpl, "_locator_classes", caching.CacheImpl._locator_classes[:1]
    )
    return tmp_path / "cache"


def count_cache_hits():
    kernel = jit.compile_kernel(numba.int64(numba.int64))(lambda x: x + 1)
    assert kernel(1) == 2
    return sum(kernel.stats.cache_hits.values())


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_corrupt_cache_file_is_rebuilt(pattern, cache_directory):
    count_cache_hits()
    (path,) = cache_directory.rglob(pattern)
    path.write_bytes(b"")
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_read_only_cache_is_loaded(cache_directory, monkeypatch):
    def raise_permission_error(*args, **kwargs):
        raise PermissionError

    count_cache_hits()
    monkeypatch.setattr(
        tempfile, "TemporaryFile", raise_permission_error
    )  # Numba's test for write access
    assert count_cache_hits() == 1


def test_kernel_compiles_without_writable_directory(cache_directory):
    cache_directory.touch()
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]


@pytest.mark.parametrize("setting", [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_ENABLE_AVX": "0"}])
def test_tiles_follow_numba_target(setting):
    assert run_python("-c", INT8_TILE_PROGRAM, env=os.environ | setting).split() == ["8", "255"]


def test_predictor_uses_numpy_if_jit_is_disabled():
    make_random_model().save(Path("model.safetensors"))
    program = (
        "import runtime; print(len(runtime.Predictor('model.safetensors').predict([[0] * 12])))"
    )
    assert run_python("-c", program, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}).strip() == "1"
