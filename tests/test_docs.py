"""The manual's code runs, and its links lead somewhere."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*).*\n((?s:.*?))^\1```", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|(?:src|href)=\"([^\"]+)\"")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ +(.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.strip().lower()).replace(" ", "-") for title in titles}


@pytest.fixture
def namespace(monkeypatch, tmp_path):
    """A module of its own, in an empty folder. What a page registers is forgotten afterwards."""
    from talweg import Rule
    from talweg.schedules import Schedule

    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    before = [(family._members, dict(family._members)) for family in (Rule, Schedule)]
    yield vars(module)
    for members, original in before:
        members.clear()
        members.update(original)


@each_page
def test_the_code_runs(page, namespace):
    text = page.read_text(encoding="utf-8")
    blocks = [found for found in FENCE.finditer(text) if found[2] == "python"]
    assert len(blocks) == text.count("```python"), "a block is not closed"
    for found in blocks:
        # With the lines before it left blank, a traceback points into the page.
        source = "\n" * text.count("\n", 0, found.start(3)) + textwrap.dedent(found[3])
        exec(compile(source, str(page), "exec"), namespace)


@each_page
def test_relative_links_lead_somewhere(page):
    for found in LINK.finditer(re.sub(r"`[^`\n]*`", "", prose(page))):
        link = found[1] or found[2]
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or target.suffix != ".md" or anchor in anchors(target), link
