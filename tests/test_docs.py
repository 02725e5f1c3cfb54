"""The manual's code runs, and its links lead somewhere."""

import os
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MANUAL = [page for page in sorted(DOCS.rglob("*.md")) if DOCS / "reference" not in page.parents]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
FENCE = re.compile(r"^( *)```(\w*).*\n((?s:.*?))^\1```", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|(?:src|href)=\"([^\"]+)\"")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Those of plain headings only, since GitHub and MkDocs may spell the others differently."""
    titles = re.findall(r"^#+ ([A-Za-z0-9]+(?: [A-Za-z0-9]+)*)$", prose(page), re.MULTILINE)
    return {title.lower().replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each relative link."""
    for found in LINK.finditer(re.sub(r"`[^`\n]*`", "", prose(page))):
        link = found[1] or found[2]
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            yield Path(os.path.normpath(page.parent / path)) if path else page, anchor


@each_page
def test_the_code_runs(page, scratch_namespace):
    text = page.read_text(encoding="utf-8")
    blocks = [found for found in FENCE.finditer(text) if found[2] == "python"]
    assert len(blocks) == text.count("```python"), "a block is not closed"
    for found in blocks:
        # With the lines before it left blank, a traceback points into the page.
        source = "\n" * text.count("\n", 0, found.start(3)) + textwrap.dedent(found[3])
        exec(compile(source, str(page), "exec"), scratch_namespace)


@each_page
def test_relative_links_lead_somewhere(page):
    broken = []
    for target, anchor in links(page):
        if not target.exists():
            broken.append(f"{target} does not exist")
        elif page in MANUAL and DOCS not in target.parents:
            broken.append(f"{target} is outside docs/, so the built site lacks it")
        elif anchor and target in PAGES and anchor not in anchors(target):
            broken.append(f"{target} has no heading of letters, digits and spaces for #{anchor}")
    assert not broken, "\n".join(broken)


@each_page
def test_the_files_that_it_names_exist(page):
    names = re.findall(r"`((?:docs|examples|src|tests)/[\w./-]+)`", prose(page))
    assert [name for name in names if not (ROOT / name).exists()] == []


def test_the_index_leads_to_every_page():
    index = DOCS / "index.md"
    assert set(MANUAL) - {target for target, _ in links(index)} <= {index}
