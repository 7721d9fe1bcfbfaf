"""The manual's examples run, and it leaves out no finding, setting or page."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import REPO

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (\w+) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SESSION = re.compile(r"^<!-- (run|slow|gpu) -->\n```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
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


def sessions():
    for page in PAGES:
        blocks = SESSION.findall(page.read_text())
        for kind in dict(blocks):
            text = "".join(text for mark, text in blocks if mark in (kind, "run"))
            marks = [] if kind == "run" else [getattr(pytest.mark, kind)]
            yield pytest.param(text, id=f"{page.stem}-{kind}", marks=marks)


@pytest.mark.parametrize("session", list(sessions()))
def test_the_commands_of_a_page_print_what_it_shows(session, workdir):
    """Three dots stand for any text, or on a line of their own for any lines."""
    shutil.copytree(REPO / "examples", "examples")
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", session, re.MULTILINE)
    script = [f'identity() {{ {shlex.quote(sys.executable)} -m identity "$@"; }}']
    script += [f"{{ {line}\n}} >{n}.out 2>&1; echo $?" for n, (line, _) in enumerate(steps)]
    variables = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(workdir / "inductor")}
    statuses = subprocess.check_output(["bash", "-c", "\n".join(script)], env=variables).split()
    for n, ((line, shown), status) in enumerate(zip(steps, statuses, strict=True)):
        printed = (workdir / f"{n}.out").read_text()
        pattern = "".join(
            r"(?:.*\n)*?" if text == "...\n" else ".*".join(map(re.escape, text.split("...")))
            for text in shown.splitlines(keepends=True)
        )
        assert re.fullmatch(pattern, printed), f"$ {line}\n{printed}"
        assert int(status) == int(line.partition("# exits with ")[2] or 0), line


def test_every_setting_is_in_the_manual():
    documented = set(re.findall(r"\bIDENTITY_[A-Z_]+\b", (REPO / "docs/settings.md").read_text()))
    assert set(re.findall(r"\bIDENTITY_[A-Z_]+\b", SOURCE)) == documented


def test_every_finding_code_is_in_the_manual():
    codes = set(re.findall(r'(?:Finding|Refusal)\(\s*(?:code=)?"([a-z-]+)"', SOURCE))
    assert codes
    assert codes <= set(re.findall(r"`([a-z-]+)`", (REPO / "docs/findings.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_the_readme_leads_to_every_page(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_source_files_that_a_page_names_exist(page):
    pattern = r"`((?:identity|cache|graph|policies|fixtures|tests)/[\w./-]+)`"
    assert [p for p in re.findall(pattern, page.read_text()) if not (REPO / p).exists()] == []
