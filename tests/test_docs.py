"""Runs the Python blocks of each page in order. A block that does not fit a test is fenced `py`."""

import re
from pathlib import Path

import pytest

import optax_mup as mup

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run_and_keep_their_bounds(page):
    names = {"__name__": __name__}
    exec("\n".join(blocks(page)), names)
    if "check" in names:
        assert names["check"].passed, names["check"]
        return
    report = mup.norm_report(names["params"], names["state"], layout=names.get("layout"))
    assert 0.9 < report.worst <= 1.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    assert set(re.findall(r"(?<![\w-])mup\.(\w+)", text)) <= set(mup.__all__)


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`mup\.(\w+)\(", text)) == set(mup.__all__)
