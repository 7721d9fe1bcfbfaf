"""The manual's examples run, and it leaves out no finding, setting or page."""

import re
import subprocess
import sys

import pytest

from tests.support import REPO

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (\w+) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SOURCE = "\n".join(
    path.read_text()
    for folder in ("identity", "cache", "graph", "policies")
    for path in (REPO / folder).rglob("*.py")
)


def scripts():
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text())
        if any(not mark for mark, _ in blocks):
            yield pytest.param([code for mark, code in blocks if not mark], id=page.stem)
        if any(mark == "gpu" for mark, _ in blocks):
            runnable = [code for mark, code in blocks if mark != "sketch"]
            yield pytest.param(runnable, id=f"{page.stem}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("blocks", list(scripts()))
def test_the_examples_of_a_page_run(blocks, workdir):
    (workdir / "page.py").write_text("\n".join(blocks))
    result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_setting_is_in_the_manual():
    documented = set(re.findall(r"\bIDENTITY_[A-Z_]+\b", (REPO / "docs/settings.md").read_text()))
    assert set(re.findall(r"\bIDENTITY_[A-Z_]+\b", SOURCE)) == documented


def test_every_finding_code_is_in_the_manual():
    codes = set(re.findall(r'(?:Finding|Refusal)\(\s*(?:code=)?"([a-z-]+)"', SOURCE))
    assert codes
    assert codes <= set(re.findall(r"`([a-z-]+)`", (REPO / "docs/findings.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_the_readme_leads_to_every_page(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists()
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_source_files_that_a_page_names_exist(page):
    pattern = r"`((?:identity|cache|graph|policies|fixtures|tests)/[\w./-]+)`"
    assert [p for p in re.findall(pattern, page.read_text()) if not (REPO / p).exists()] == []
