"""The manual's examples run, its links resolve, and its reference page is current."""

import re
import shlex
import shutil
from importlib.util import find_spec

import pytest

from benchmarks import payments
from tests.support import FAST_FLAGS, ROOT, make_shop, run_cli, run_python, write_csv

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples_run_and_links_resolve(page, tables):
    text = page.read_text("utf-8")
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / (link or page.name)
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), anchor

    for source, name in (
        (tables.nodes, "pages"),
        (tables.nodes, "new_pages"),
        (tables.edges, "links"),
    ):
        shutil.copy(source, f"{name}.csv")
    shutil.copy(tables.model, "pages.safetensors")
    if page.name == "links.md":
        table = payments.generate_payments(3000, 0)
        table.assign(fraud=table.fraud | (table.amount > 150)).to_csv("payments.csv", index=False)
    if page.name == "history.md":
        orders, views, products = make_shop()
        products.to_csv("products.csv", index=False)
        for name, frame, times in (
            ("orders", orders, orders.ordered_at),
            ("views", views, views.viewed_at),
        ):
            frame[times < "2024-04-01"].to_csv(f"{name}.csv", index=False)
            frame[times >= "2024-04-01"].to_csv(f"today_{name}.csv", index=False)
    if page.name == "regression.md":
        houses = [(50 + i % 97, 1 + i % 5, f"Street {i % 20}") for i in range(300)]
        rows = [(*house, 2000 * house[0] + 900 * (i % 20)) for i, house in enumerate(houses)]
        write_csv("houses.csv", [("area", "rooms", "street", "price"), *rows])
    if page.name == "README.md":  # its pages have two features
        column_names = ("id", "page_name", "tags", "page_type")
        write_csv(
            "pages.csv", [{key: record[key] for key in column_names} for record in tables.records]
        )
    if page.name in ("deploying.md", "model-file.md"):  # these start from a finished run
        data = ["--nodes", "pages.csv", "--edges", "links.csv", "--label", "page_type"]
        run_cli(
            "train", *(data if page.name == "deploying.md" else ["--dataset", "demo"]), *FAST_FLAGS
        )
        run_cli("export", "-o", "demo.safetensors")
    namespace = {"__name__": "__main__"}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            if "import onnxruntime" not in code or find_spec("onnxruntime"):
                exec(code, namespace)
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            assert program == "cmlp"
            run_cli(*arguments)


def test_cli_reference_page_is_current():
    assert run_python(ROOT / "docs/make_reference.py") == (ROOT / "docs/cli.md").read_text("utf-8")
