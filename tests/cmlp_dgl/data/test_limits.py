"""Oversized input is rejected early: the tests run under limits on memory and CPU time."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import make_small_graph, run_python, save_arrays

PROGRAM = """
import resource, psutil
from cmlp_dgl import Config, Tables
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.tables import node_table
from runtime import InputError

load_dataset("warmup.npz", Config())
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
tables = [Tables(name, label="label") for name in ("wide.csv", "long.csv", "long_line.csv.gz")]
for source in (*tables, "classes.npz"):
    try:
        load_dataset(source, Config())
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_oversized_input_is_rejected_within_resource_limits():
    save_arrays("warmup.npz", make_small_graph())
    Path("wide.csv").write_text(",".join(map(str, range(20_001))) + "\n")
    rows = "".join(f"{i},{i % 2},{'a ' * 500_001 * (i == 3)}some word{i}\n" for i in range(30))
    Path("long.csv").write_text("id,label,text\n" + rows)
    Path("long_line.csv.gz").write_bytes(gzip.compress(b"a" * 2**24) * 256)  # one line of 4 GB
    save_arrays(
        "classes.npz", {"x": np.ones(20_002), "y": np.arange(20_002) // 2, "edge_index": []}
    )
    messages = run_python("-c", PROGRAM).splitlines()
    expected_texts = (
        "columns: 20,001",
        "limit of 1,000,000",
        "a line is over the limit",
        "classes: 10,001",
    )
    for expected_text, message in zip(expected_texts, messages, strict=True):
        assert expected_text in message
