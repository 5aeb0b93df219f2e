"""The docs' code runs, and their generated page is current."""

import re

import pytest

import graphc as gc
from tests.helpers import EXAMPLES, ROOT
from tools import generate_docs


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(page, "(?:python|dsl)")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, folder):
    (folder / "examples").symlink_to(EXAMPLES)
    for text in blocks(page, "dsl"):
        (folder / "net.dsl").write_text(text, "utf-8")
        assert gc.compile(gc.load("net.dsl"), "cpu").report.total_bytes > 0
    names = {}
    for text in blocks(page, "python"):
        exec(compile(text, page.name, "exec"), names)


def test_the_op_table_is_current():
    assert generate_docs.PAGE.read_text("utf-8") == generate_docs.page(), "run: python -m tools.generate_docs"
