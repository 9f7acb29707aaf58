"""Resolving `import dgl` in parent and worker processes, and interrupts inside finalizers."""

import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import packaging
import pytest

from tests.support import ROOT, run_python


def run_isolated(code, *search_paths):
    """Run `code` with the checkout, packaging and `search_paths`, and without site-packages."""
    Path("packaging").symlink_to(Path(packaging.__file__).parent)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *search_paths])}
    command = [sys.executable, "-S", "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def write_fake_dgl(directory, version):
    package = Path(directory, "dgl")
    (package / "_ffi").mkdir(parents=True)
    (package / "_ffi/libinfo.py").write_text(f"__version__ = {version!r}")
    (package / "__init__.py").write_text("from ._ffi.libinfo import __version__")


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
@pytest.mark.parametrize(
    ("installed_version", "expected_version"),
    [(None, "2.1.0"), ("0.1.3", "2.1.0"), ("1.1.3", "1.1.3"), ("2.4.0+cu124", "2.4.0+cu124")],
)
def test_import_prefers_a_supported_installed_dgl_in_parent_and_worker(
    installed_version, expected_version, start_method
):
    write_fake_dgl("site/cmlp_bundled", "2.1.0")
    if installed_version:
        write_fake_dgl("site", installed_version)
    code = f"""
        import multiprocessing
        import cmlp_dgl, dgl
        print(dgl.__version__, flush=True)
        worker_code = "import dgl; print(dgl.__version__)"
        context = multiprocessing.get_context({start_method!r})
        worker = context.Process(target=exec, args=(worker_code, {{}}))
        worker.start()
        worker.join()
    """
    result = run_isolated(code, "site")
    assert result.stdout.split() == [expected_version] * 2, result.stderr


def test_import_without_a_supported_dgl_raises_with_installation_advice():
    write_fake_dgl("site", "0.1.3")
    stderr = run_isolated("import cmlp_dgl, dgl", "site").stderr
    assert "training needs DGL 1.1.3 or later" in stderr
    assert "pip install ." in stderr


def test_import_of_dgl_skips_the_version_check_of_ogb():
    write_fake_dgl("site", "2.1.0")
    Path("site/dgl/__init__.py").write_text("import ogb")
    Path("site/ogb").symlink_to(Path(find_spec("ogb").origin).parent)
    Path("site/outdated.py").write_text("print('version check')")
    result = run_isolated("import cmlp_dgl, dgl; print('imported')", "site")
    assert result.stdout.strip() == "imported", result.stderr


TRIGGERS = {
    "finalizer": "Resource()",
    "two finalizers": "[Resource(), Resource()]",
    "ctypes callback": "ctypes.CFUNCTYPE(None)(send_signal)()",
}
HANDLERS = {
    "KeyboardInterrupt": "signal.default_int_handler",
    "SystemExit": "lambda *_: sys.exit(1)",
    "TimeoutError": "raise_timeout",
}


@pytest.mark.parametrize("trigger", TRIGGERS)
@pytest.mark.parametrize("exception_name", HANDLERS)
def test_signal_handler_exception_is_not_discarded(trigger, exception_name):
    code = f"""
        import ctypes, signal, sys
        import cmlp_dgl

        def raise_timeout(*_):
            raise TimeoutError

        def send_signal(*_):
            signal.raise_signal(signal.SIGTERM)

        class Resource:
            __del__ = send_signal

        signal.signal(signal.SIGTERM, {HANDLERS[exception_name]})
        try:
            {TRIGGERS[trigger]}
            print("continued")
        except BaseException as error:
            print(type(error).__name__, sys.gettrace())
    """
    result = run_isolated(code)
    assert (result.stdout.strip(), result.stderr) == (f"{exception_name} None", "")


def test_other_finalizer_exceptions_are_reported_and_not_raised():
    code = """
        import cmlp_dgl

        class Resource:
            def __del__(self):
                raise ValueError("from the finalizer")

        Resource()
        print("continued")
    """
    result = run_isolated(code)
    assert result.stdout.strip() == "continued"
    assert "ValueError: from the finalizer" in result.stderr


def test_fit_and_the_cli_stop_on_a_signal_inside_a_dgl_finalizer():
    code = """
import os, signal, sys
os.environ["DGL_FFI"] = "ctypes"  # the only choice after Python 3.12
import cmlp_dgl, dgl
from cli.main import main

library = dgl._ffi.base._LIB
free_array = library.DGLArrayFree

def send_signal_in_next_finalizer(signal_number):
    def free_array_and_signal(handle):
        library.DGLArrayFree = free_array
        signal.raise_signal(signal_number)
    library.DGLArrayFree = free_array_and_signal

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
send_signal_in_next_finalizer(signal.SIGINT)
try:
    cmlp_dgl.fit("demo", recipe="paper", epochs=2)
except KeyboardInterrupt:
    print("interrupted")

send_signal_in_next_finalizer(signal.SIGTERM)
sys.argv[1:] = ["train", "--dataset=demo", "--recipe=paper", "--epochs=2"]
try:
    main()
except SystemExit as error:
    print(error.code)"""
    assert run_python("-c", code).split() == ["interrupted", "130"]
