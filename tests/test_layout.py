"""Imports flow one way, those inside functions included, and have no cycle."""

import ast
import graphlib
import sys
from importlib.util import resolve_name

import pytest

from tests.support import ROOT, run_python

# Each of these may import only those before it.
ORDER = [
    *("runtime." + name for name in ["errors", "limits", "atomic", "sparse"]),
    *("runtime." + name for name in ["encoders", "modelfile", "links", "engines", "history"]),
    "runtime.text",
    *("runtime." + name for name in ["aggregation", "tools", "state", "explain"]),
    "runtime.predictor",
    "runtime.serve",
    "runtime",
    "cmlp_dgl._compat",
    "cmlp_dgl.config",
    *("cmlp_dgl." + name for name in ["support", "data", "contrastive", "runs"]),
    *("cmlp_dgl." + name for name in ["metrics", "inference", "export", "report", "training"]),
    *("cmlp_dgl." + name for name in ["links", "teachers", "recipes", "experiments", "api"]),
    "cmlp_dgl",
    "cli",
]
OPTIONAL = {
    "runtime.tools.estimator": {"sklearn"},
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("runtime", "cmlp_dgl", "cli")
    for path in (ROOT / package).rglob("*.py")
    if "build" not in path.relative_to(ROOT).parts
}


def find_import_statements(module):
    nodes = ast.walk(ast.parse(MODULES[module].read_text("utf-8")))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def iter_imports(module):
    package = ".".join(MODULES[module].relative_to(ROOT).parts[:-1])
    for node in find_import_statements(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
            continue
        base = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base


def get_layer_index(module):
    return ORDER.index("cli" if module.startswith("cli") else ".".join(module.split(".")[:2]))


def get_external_libraries(module):
    return {name.split(".")[0] for name in iter_imports(module) if name not in MODULES}


def test_package_imports_only_earlier_packages():
    upward = [
        (module, imported)
        for module in MODULES
        for imported in iter_imports(module)
        if imported in MODULES and get_layer_index(imported) > get_layer_index(module)
    ]
    assert not upward


def test_module_imports_have_no_cycle():
    graph = {module: set(iter_imports(module)) & MODULES.keys() - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("package", ["cmlp_dgl", "runtime"])
def test_package_root_has_at_most_six_modules(package):
    assert len(list((ROOT / package).glob("*.py"))) <= 6


def test_runtime_needs_only_numpy_and_safetensors_and_can_be_vendored():
    for module in (name for name in MODULES if name.startswith("runtime")):
        allowed = {"numpy", "safetensors"}
        if module.startswith(("runtime.engines.gpu", "runtime.engines.devices")):
            allowed |= {"torch", "triton"}
        if module.startswith("runtime.engines.compiled"):
            allowed |= {"numba", "llvmlite"}
        if module.startswith("runtime.encoders.columnar"):
            allowed |= {"pyarrow", "scipy"}
        if module.startswith("runtime.text"):
            allowed |= {"huggingface_hub", "onnxruntime", "tokenizers"}
        if module.startswith("runtime.serve"):
            allowed |= {"click", "msgspec", "prometheus_client", "uvicorn"}
        allowed |= OPTIONAL.get(module, set())
        assert get_external_libraries(module) - sys.stdlib_module_names <= allowed, module
        for node in find_import_statements(module):
            assert not ast.unparse(node).startswith(("from runtime", "import runtime")), module


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("cmlp_dgl", {"click", "benchmarks", "tests"}),
        ("cmlp_dgl.runs", {"torch", "dgl"}),
        ("cmlp_dgl.metrics", {"torch", "dgl"}),
        ("cmlp_dgl.inference", {"torch", "dgl"}),
        ("cmlp_dgl.export", {"torch", "dgl"}),
        ("cmlp_dgl.report", {"torch", "dgl"}),
        ("cli", {"torch", "dgl", "numpy", "benchmarks", "tests"}),
    ],
)
def test_package_imports_no_forbidden_library(package, forbidden):
    for module in (name for name in MODULES if name.startswith(package)):
        assert not forbidden & get_external_libraries(module), module


def test_import_changes_no_process_state():
    code = """
import csv, os, warnings
import pyarrow.parquet, scipy.sparse, torch
os.environ.pop("DGLBACKEND", None)
get_state = lambda: (csv.field_size_limit(), dict(os.environ), list(warnings.filters))
before = get_state()
import cmlp_dgl.data.tables.node_table, cmlp_dgl.contrastive.losses
print(get_state() == before)"""
    assert run_python("-c", code).strip() == "True"
