"""Numba's compiler options, and a disk cache that tolerates read-only and corrupt files."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.runtime import rtsys

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels cannot run as Python")

_njit: Any = numba.njit
# Sums may be reordered to vectorize. NaN and infinity keep their semantics, for the input check.
_JIT_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}

# The decorators for a function that only kernels call. It must not allocate arrays, and in return
# has no reference counting and no Python wrapper.
_INNER_OPTIONS = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline_kernel = _njit(forceinline=True, **_INNER_OPTIONS, **_JIT_OPTIONS)
outline_kernel = _njit(**_INNER_OPTIONS, **_JIT_OPTIONS)  # for a large one with several callers
# Expanded before type inference, so that an `outline_kernel` that it calls is not compiled again.
expand_kernel = _njit(inline="always", **_JIT_OPTIONS)
# For a function that returns a new view, which Numba allows only with reference counting. A local
# variable named `pointer` converts an address to a pointer.
view_kernel = _njit(
    forceinline=True, locals={"pointer": numba.types.voidptr}, **(_INNER_OPTIONS | {"_nrt": True})
)


def make_readonly_array_type(dtype: Any, ndim: int = 1) -> Any:
    """Return Numba's type for a read-only, C-contiguous array, which accepts writable ones too."""
    return numba.types.Array(dtype, ndim, "C", readonly=True)


@lru_cache
def _compute_source_checksum(directory: str) -> int:
    """Return a checksum of a kernel's package, which becomes part of its cached name.

    Numba invalidates a cached kernel only if its own file changes, not if an inlined one's does.
    """
    paths = {*Path(directory).glob("*.py"), *Path(__file__).parent.glob("*.py")}
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(paths))))


def _open_cache(function: Callable[..., Any], locator_class: type) -> Any:
    """Return Numba's cache at one location, without its test that the directory is writable."""
    locator = type("Locator", (locator_class,), {"ensure_cache_path": lambda self: None})
    implementation = type(
        "Implementation", (caching.CompileResultCacheImpl,), {"_locator_classes": [locator]}
    )
    return type("Cache", (caching.FunctionCache,), {"_impl_class": implementation})(function)


class _KernelCache(caching.NullCache):
    """Loads from any of Numba's cache locations, and saves to the first writable one.

    Numba's own cache ignores a read-only directory, as in a container image, and raises on a
    corrupt file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._caches = []
        for locator_class in caching.CacheImpl._locator_classes:
            with suppress(RuntimeError, OSError):  # the location does not apply
                self._caches.append(_open_cache(function, locator_class))

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the first cached compilation, or None. A corrupt cache is cleared.

        Numba's public method first imports all that a compilation needs, which takes longer than
        the rest of the start-up. A cached kernel needs only the memory allocator.
        """
        rtsys.initialize(target_context)
        for cache in self._caches:
            try:
                if (overload := cache._load_overload(signature, target_context)) is not None:
                    return overload
            except Exception:  # unpickling a corrupt file can raise anything
                with suppress(OSError):
                    cache.flush()
        return None

    def save_overload(self, signature: Any, overload: Any) -> None:
        """Save to the first location that accepts the files, if there is one."""
        for cache in self._caches:
            with suppress(Exception):  # read-only, full, or corrupt beyond repair
                os.makedirs(cache.cache_path, exist_ok=True)
                cache.save_overload(signature, overload)
                return


def compile_kernel(signature: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that loads a kernel from the disk cache, or compiles it.

    That happens at once with a `signature`, and otherwise on the first call.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        checksum = _compute_source_checksum(os.path.dirname(function.__code__.co_filename))
        function.__qualname__ += f"_{checksum:08x}"
        kernel = _njit(nogil=True, no_cfunc_wrapper=True, **_JIT_OPTIONS)(function)
        kernel._cache = _KernelCache(function)
        if signature is not None:
            kernel.compile(signature)
            kernel.disable_compile()
        return kernel

    return compile_function
