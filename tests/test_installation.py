"""Both distributions, built and used outside the checkout, and the examples."""

import json
import os
import shutil
import subprocess
import urllib.request
import venv
from importlib.util import find_spec
from pathlib import Path

from runtime import Predictor
from tests.support import FAST_FLAGS, ROOT, run_python

PIP = ("-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation")


def install_project(directory, target):
    skipped = shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(
        directory,
        "source",
        ignore=lambda parent, names: (
            skipped(parent, names) | ({"runs"} if Path(parent) == ROOT else set())
        ),
    )
    # Bundling DGL needs a package index: .ci/check-wheel covers it.
    run_python(*PIP, "./source", "--target", target, env=os.environ | {"CMLP_BUNDLE_DGL": "0"})


def test_full_distribution_trains_exports_and_reports():
    install_project(ROOT, "site")
    assert Path("site/cmlp_dgl/recipes/presets/cora.paper.toml").is_file()
    environment = os.environ | {"PYTHONPATH": "site"}
    assert "site" in run_python("-c", "import cli; print(cli.__file__)", env=environment)
    for command in (["train", "--dataset", "demo", *FAST_FLAGS], ["export"], ["report"]):
        run_python("-m", "cli", *command, env=environment)
    assert Path("site/runtime/engines/compiled/kernels.py").is_file()
    assert len(run_python(ROOT / "examples/predict_demo.py", "model.safetensors").splitlines()) == 3


def link_packages(site, *package_names):
    for name in package_names:
        directory = Path(find_spec(name).origin).parent
        for path in directory.parent.glob(f"{name}*"):
            (site / path.name).symlink_to(path)


def test_runtime_alone_predicts_and_serves_with_its_extra(tables):
    venv.create("env")
    site = next(Path("env").glob("lib/*/site-packages"))
    install_project(ROOT / "runtime", site)
    link_packages(site, "numpy", "safetensors")
    python = ["env/bin/python", "-E"]
    assert subprocess.run([*python, "-c", "import torch"], capture_output=True).returncode
    code = "import runtime, sys; print(runtime.Predictor(sys.argv[1]).classes)"
    assert b"company" in subprocess.check_output([*python, "-c", code, tables.model])

    command = [*python, "-m", "runtime.serve", tables.model, "--port", "0"]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert 'pip install "./runtime[serve]"' in stderr and "Traceback" not in stderr

    link_packages(site, "click", "h11", "httptools", "msgspec", "prometheus_client", "uvicorn")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            body = json.dumps({"rows": tables.records[:5]}).encode()
            with opener.open(f"{url}/predict", body, 60) as response:
                labels = json.load(response)["labels"]
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert labels == Predictor(tables.model).predict(tables.records[:5]).tolist()


def test_dgl_plugin_example_learns():
    lines = run_python(ROOT / "examples/dgl_plugin.py").splitlines()
    assert [float(line.split(":")[1]) > 0.85 for line in lines] == [True, True]
