"""Hostile input ends in a finding, soon and within a cap on memory; plain input scales."""

import json
import random

import pytest

from identity.headers import analyser
from tests.headers.support import analyse, codes, write
from tests.headers.trees import Tree
from tests.support import finish, start

DOUBLING = "#define A0 1 +\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(60))
TWICE = "#define T_(x) x ## x\n#define T(x) T_(x)\n#define S_(x) #x\n#define S(x) S_(x)\n"
BOMBS = {
    "doubling in a condition": DOUBLING + "#if A60 1\n#endif",
    "doubling before a clock": DOUBLING + "A60 __TIME__",
    "doubling arguments": f"#define D(x) x x\n#include {'D(' * 60}1{')' * 60}",
    "doubling a name": f"{TWICE}#include {'T(' * 60}a{')' * 60}",
    "doubling a string": f"{TWICE}#include {'S(' * 60}a{')' * 60}",
    "deep parentheses": f"#if {'(' * 50_000}1{')' * 50_000}\n#endif",
    "deep calls": f"#define I(x) x\n#if {'I(' * 5000}1{')' * 5000}\n#endif",
    "cycle": '#include "cycle.h"',
    "doubling includes": '#include "0.h"',
    "many directives": "#\n" * 5_000_000,
    "long watched name": f"#define {'N' * 100_000} __TIME__",
}


@pytest.mark.slow
def test_bombs_end_in_a_finding_under_a_memory_cap(workdir):
    write(workdir, {f"{n}.h": f'#include "{n + 1}.h"\n' * 2 for n in range(60)})
    write(workdir, {"60.h": "", "cycle.h": '#include "cycle.h"', "bombs.json": json.dumps(BOMBS)})
    process = start("""
        import json, resource, psutil
        from tests.headers.support import codes

        bombs = json.loads(Path("bombs.json").read_text())
        codes("")
        cap = psutil.Process().memory_info().vms + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        print(json.dumps({name: codes(source) for name, source in bombs.items()}))
    """)
    assert json.loads(finish(process)) == {name: ["analysis-limit"] for name in BOMBS}


def test_a_header_past_the_size_limit_is_refused_unread(workdir):
    with open("big.h", "wb") as file:
        file.truncate(1 << 40)
    (finding,) = analyse('#include "big.h"')[0].findings
    assert (finding.code, finding.line) == ("unreadable-header", 1)
    assert "larger than 64 MiB" in finding.message


def test_a_large_table_and_a_bomb_that_is_never_used_are_ordinary(workdir):
    write(workdir, {"table.h": "0x1f2e3d4c, " * 500_000})
    assert codes(DOUBLING + 'int table[] = {\n#include "table.h"\n};') == []


def test_work_grows_in_step_with_the_number_of_headers(workdir, monkeypatch):
    budgets = []
    monkeypatch.setattr(
        analyser, "Budget", lambda new=analyser.Budget: budgets.append(new()) or budgets[-1]
    )
    text = "#ifndef G{0}\n#define G{0} {0}\n#if G{0} > 1\nint f{0}(int x);\n#endif\n#endif"
    write(workdir, {f"{n}.h": text.format(n) for n in range(3000)})
    for count in (0, 300, 3000):
        assert codes("".join(f'#include "{n}.h"\n' for n in range(count))) == []
    none, some, many = (budget.spent for budget in budgets)
    assert many - none < 11 * (some - none)


FRAGMENTS = [
    *"\"'\\\n\r\t()#,<>*/?:$é\x80",
    *("\\\n", "/*", "*/", "//", 'R"(', ')"', "##", "%:", "??=", "??/", "...", "1'", "0x", "\udcff"),
    *("\n#if ", "\n#else\n", "\n#endif\n", "\n#define ", "\n#include ", "\n#pragma ", "\n#undef "),
    *(" defined ", " __has_include(", " __has_builtin(", " _Pragma(", " __VA_OPT__(", " once "),
    *(" __VA_ARGS__ ", " __LINE__ ", " __TIME__ ", " __FILE__ ", " CAT(", " STR(", " FIRST("),
]


def mangled(seed):
    generator = random.Random(seed)
    text = Tree(seed % 50).source
    for _ in range(generator.randint(1, 6)):
        at = generator.randrange(len(text) if generator.random() < 0.7 else 300)
        inserted = "".join(generator.choices(FRAGMENTS, k=generator.randrange(4)))
        text = text[:at] + inserted + text[at + generator.choice([0, 0, 1, 9]) :]
    return text


@pytest.mark.filterwarnings("error")
def test_mangled_sources_give_findings_never_exceptions(workdir):
    Tree(0).plant(workdir)
    outcomes = {code for seed in range(300) for code in codes(mangled(seed), include_dirs=["last"])}
    assert {"unbounded-source", "volatile-macro", "missing-header"} <= outcomes
