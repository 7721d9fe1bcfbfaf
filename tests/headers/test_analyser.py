import os
import shutil
from pathlib import Path

import pytest

import identity
from identity.headers import dialect
from identity.toolchain.nvrtc import analysis
from tests.headers.support import analyse, codes, job_of, tools, write
from tests.support import KERNEL, build, value

pytestmark = pytest.mark.usefixtures("workdir")

CAT = "#define CAT_(a, b) a ## b\n#define CAT(a, b) CAT_(a, b)\n"


def test_a_finding_names_the_construct_the_file_and_the_line(workdir):
    text = '/* 1\n2 */ #define A \\\n __DATE__\nint a = R"(4\n5)";\n'
    text += "// 6 \\\n7\nint b;\nint c = A;\nint d;"
    write(workdir, {"inc/a.h": text.replace("\n", "\r\n")})
    analysis, _ = analyse("#include <a.h>\n\n__TIME__", include_dirs=["inc"])
    places = [(f.message.split()[0], f.file, f.line, f.severity) for f in analysis.findings]
    assert places == [("__DATE__", "inc/a.h", 9, "error"), ("__TIME__", "k.cu", 3, "error")]


@pytest.mark.parametrize(
    "source",
    [
        "int a = 1'0 + __TIME__[0] + 1'0;",
        "int a = '\"' + __TIME__[0] + '\"';",
        'auto a = R"(")" __TIME__ R"(")";',
        'auto a = "/*" __TIME__ "*/";',
        "__TI\\\nME__",
        "#define S_(x) #x\n#define S(x) S_(x)\nS(__TIME__)",
        "#define C(a, b) a %:%: b\nC(__DA, TE__)",
        "#define C(a, ...) a ## __VA_ARGS__\nC(__DA, TE__)",
        "#define NOW __TI ## ME__\nNOW",
        "#define A B\n#define B __TIME__\nA",
        CAT + "#define L T\n#define R ME__\nCAT(CAT(__, L), CAT(I, R))",
        CAT + "#define L N\n#define NOW __TIME__\nCAT(L, OW)",
        CAT + "CAT\n#if 1\n#endif\n(__TI, ME__)",
        "#pragma unroll __TIME__[7]",
        "#define S(x) #x\n_Pragma(S(unroll __TIME__[7]))",
    ],
)
def test_a_clock_is_found_however_it_is_reached(source):
    assert codes(source) == ["volatile-macro"]


def test_a_clock_is_found_in_a_name_expression():
    assert codes("", names=["k<__TIME__[7]>"]) == ["volatile-macro"]


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("\n#if __LINE__ == 2\n#endif", 2),
        ("#include __FILE__", 1),
        ('#include "k.cu"', 1),
        ("#assert cpu(x)\n#if #cpu(x)\n#endif", 2),
        ("#import <a.h>", 1),
        ("#include <a/*b*/c.h>", 1),
        ('int a; /*\n*/ #include "a.h"', 1),
        ('R"x( )\\\nx" __TIME__ )x"', 1),
        ("#define caf\\u00e9 1", 1),
        ("#if 1", 1),
        ("\n/*", 2),
        (CAT + "#define T4 __TIME__\nCAT(T, __LINE__)", 4),
        (CAT + "#define OPEN CAT(__TI,\nOPEN\n#if 1\nME__)\n#endif", 6),
        (CAT + "#define A __TI\nf(CAT(A, ME__),\n#undef A\n)", 6),
    ],
)
def test_what_cannot_be_bounded_is_refused_at_its_line(source, line):
    finding = analyse(source)[0].findings[-1]
    assert (finding.code, finding.file, finding.line) == ("unbounded-source", "k.cu", line)


def test_a_statement_in_parentheses_after_an_undef_is_no_call():
    assert codes("#define STEP(j) s += a[j]\nSTEP(0);\n#undef STEP\n(void)n;") == []


def test_line_ends_that_the_compiler_does_not_see_are_named(workdir):
    write(workdir, {"a.h": "// settings\r#define V 2\r"})
    (finding,) = analyse('#include "a.h"')[0].findings
    assert (finding.file, "CR alone" in finding.message) == ("a.h", True)


def test_a_header_that_is_missing_or_no_regular_file_is_a_finding():
    os.mkfifo("pipe.h")
    assert codes('#include "pipe.h"') == ["unreadable-header"]
    assert codes('#include "none.h"') == ["missing-header"]


def test_a_header_in_memory_is_not_confused_with_its_namesake_on_disk(workdir):
    write(workdir, {"a.h": "#define V 2"})
    headers = {"a.h": "#pragma once\n#define V 1"}
    assert codes('#include "a.h"', headers=headers) == []
    assert codes('#include "a.h"\n#include "./a.h"', headers=headers) == ["unbounded-source"]


def test_a_pre_include_follows_the_working_directory_not_the_source(workdir, monkeypatch):
    write(workdir, {"src/k.cu": KERNEL, "one/a.h": "#define V 1", "two/a.h": "#define V 2"})
    found = []
    for folder in ("one", "two"):
        monkeypatch.chdir(workdir / folder)
        options = ["-include", "a.h"]
        found.append(identity.compile(workdir / "src/k.cu", None, "sm_90", "ptx", options=options))
    assert [(value(artifact), artifact.findings) for artifact in found] == [(1, ()), (2, ())]


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("int a = sizeof(__FILE__);", [], True),
        ("#define HERE __FILE__\nint a = sizeof(HERE);", [], True),
        ("int a = sizeof(HERE);", ["-DHERE=__FILE__"], True),
        (CAT + "int a = sizeof(CAT(__FI, LE__));", [], True),
        ("constexpr int a = hash(__builtin_FILE());", [], True),
        ("auto a = cuda::std::source_location::current();", [], True),
        ("#define UNUSED __FILE__", [], False),
        ("void f() { assert(0); }", [], False),
    ],
)
def test_code_that_can_compute_with_a_path_is_noticed(source, options, expected):
    assert analyse(source, options=options)[0][:2] == ((), expected)


def test_the_size_of_a_path_is_not_served_from_another_place(workdir):
    write(workdir, {"a/a.h": "enum { V = sizeof(__FILE__) };"})
    shutil.copytree("a", "longer")
    sizes = [value(build("#include <a.h>", include_dirs=[name])) for name in ("a", "longer")]
    assert sizes[1] - sizes[0] == len("longer") - len("a")


def test_a_header_with_a_byte_order_mark_is_named():
    Path("a.h").write_text("#define V 1", encoding="utf-8-sig")
    with pytest.raises(identity.CompileError, match=r"a\.h starts with a byte-order mark"):
        build('#include "a.h"')


@pytest.mark.parametrize("standard", ["c++03", "c++11", "c++14", "c++17", "c++20"])
def test_answers_from_preprocessing_are_those_of_a_real_compile(standard):
    job = job_of("", options=[f"-std={standard}"])
    known = analysis._dialect_of(tools().library, job)
    questions = [text for text in dialect._usual() if known.knows(text)]
    checks = [f"#if {text} != {known.answer(text)}\n#error {text}\n#endif\n" for text in questions]
    assert len(checks) > 100
    tools().compile(job._replace(source="".join(checks).encode()))
