import json
import os
from html.parser import HTMLParser
from pathlib import Path

import pytest

from identity import audit
from identity.audit import document
from identity.records import replace
from tests.audit.support import RECORDED, recorded, run, with_runtime
from tests.support import KERNEL, write

pytestmark = pytest.mark.usefixtures("workdir")

FP32, TF32, MACHINE = (RECORDED / f"{name}.json" for name in ("fp32", "tf32", "machine"))
TRICKY = '<img src=x onerror="alert(1)">[bold]\x1b[2J{{ 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def marks(self):
        return [attributes["class"] for tag, attributes in self.tags if tag == "rect"]

    def is_inert(self):
        loads = any({"src", "href", "onerror"} & attributes.keys() for _, attributes in self.tags)
        return not loads and "script" not in dict(self.tags) and "\x1b" not in self.text


def test_reports_that_differ_only_in_what_cannot_matter_are_the_same():
    machine = recorded("machine")
    audit.write(with_runtime(machine, host=replace(machine.runtime.host, name="b")), "b.json")
    text = run("diff", MACHINE, "b.json")
    assert text.index("Cannot change results") < text.index("-> b\n") < text.index("The same")


def test_many_reports_are_grouped():
    text = run("diff", FP32, TF32, FP32, "--html", "d.html", status=1)
    assert f"{TF32} is the odd one among 3 reports" in text
    assert "Groups" in Page("d.html").text


def test_the_page_of_a_report_has_findings_first_and_a_mark_for_each_launch():
    run("audit", "--from", FP32, "--html", "a.html")
    page = Page("a.html")
    assert (
        page.text.index("varying-setting") < page.text.index("Graph 1") < page.text.index("Machine")
    )
    assert len(page.marks()) == len(recorded("fp32").runtime.live.graphs[0].launches)
    assert page.is_inert()


def test_the_page_of_a_difference_marks_the_launches_that_changed():
    run("diff", FP32, TF32, "--html", "d.html", status=1)
    run("audit", "--from", TF32, "--against", FP32, "--html", "a.html", status=1)
    marks = Page("d.html").marks()
    assert {"same", "replaced"} <= set(marks)
    assert Page("a.html").marks()[: len(marks)] == marks


def test_file_names_stay_text():
    name = TRICKY.replace("\x1b", "\u202e") + os.fsdecode(b"\xff") + ".cu"
    write({name: "#define V 1" + KERNEL})
    text = run("audit", name, "--arch", "sm_90", "--html", "a.html", "-o", "a.json")
    assert '<img src=x onerror="alert(1)">[bold]\\u202e[2J{{ 7 }}\\udcff.cu' in text
    assert "<img src=x" in Page("a.html").text
    assert Page("a.html").is_inert()
    assert audit.read("a.json").sources[0].name == name


def test_symbols_stay_text():
    job = recorded("fp32")
    live, launches = job.runtime.live, job.runtime.live.graphs[0].launches
    odd = replace(launches, nodes=(replace(launches.kernels[0], name=TRICKY, symbol=TRICKY),))
    graphs = (replace(live.graphs[0], launches=odd, place=TRICKY),)
    audit.write(with_runtime(job, live=replace(live, graphs=graphs)), "b.json")
    text = run("diff", FP32, "b.json", "--html", "d.html", status=1)
    run("audit", "--from", "b.json", "--html", "a.html")
    assert "[bold]\\x1b[2J" in text
    assert all(Page(p).is_inert() and "<img" in Page(p).text for p in ("a.html", "d.html"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_went_through_windows_is_the_same(encoding):
    Path("b.json").write_text(MACHINE.read_text(), encoding, newline="\r\n")
    run("diff", MACHINE, "b.json")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "", "is damaged"),
        (lambda text: text[:500], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: '{"name": "package"}', "is not an identity report"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3, "new": 1}), "upgrade"),
        (lambda text: json.dumps(json.loads(text) | {"sources": 1}), "sources should be"),
        (lambda text: text.replace("sm_90", "sm_80"), "does not have the identity digest"),
    ],
)
def test_a_damaged_foreign_or_newer_report_is_a_clear_error(spoil, message):
    Path("bad.json").write_text(spoil(MACHINE.read_text()))
    for command in (("diff", MACHINE, "bad.json"), ("audit", "--against", "bad.json")):
        text = run(*command, status=2)
        assert text.startswith("Error: bad.json ")
        assert message in text


def test_a_file_past_the_limit_is_not_read():
    Path("big.json").touch()
    os.truncate("big.json", document.MAX_BYTES + 1)
    assert "larger than the limit" in run("diff", MACHINE, "big.json", status=2)
