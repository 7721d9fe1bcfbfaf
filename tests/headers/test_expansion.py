"""Seeded macro programs, expanded by the analyser and by the compilers' own preprocessors."""

import random
import re
import shutil
import subprocess

import pytest

from identity.headers.dialect import MACRO_PROBE, Dialect
from identity.headers.lexer import Lexer
from identity.headers.macros import Expander, Macro
from identity.headers.refusal import Budget, Refusal
from identity.toolchain.nvrtc import analysis
from tests.headers.support import codes, job_of, tools

WORDS = ["__TI", "ME__", "__TI", "ME__", "__", "TI", "F", "G", "0", "1", "x"]
OBJECTS = ["F0", "F1"]
FUNCTIONS = {"G0": ["a", "b"], "G1": ["a"], "G": ["a", "..."], "H": ["..."]}


def program(seed):
    """Definitions, and a line of text that uses them."""
    generator = random.Random(seed)
    pick = generator.choice

    def text(names, depth):
        return " ".join(term(names, depth) for _ in range(pick([0, 1, 1, 1, 2])))

    def term(names, depth):
        kind = generator.randrange(10)
        if kind < 4 and depth:
            name = pick(list(FUNCTIONS))
            count = len(FUNCTIONS[name]) + (pick([-1, 0, 1]) if "..." in FUNCTIONS[name] else 0)
            return f"{name}({', '.join(text(names, depth - 1) for _ in range(count))})"
        if kind < 7 and names:
            a, b = pick(names), pick([*names, *names, *WORDS])
            special = [f"#{a}", f"{a}({b})", f"({b})"]
            if "__VA_ARGS__" in names:
                special += [f"H({a}, ## __VA_ARGS__)", f"__VA_OPT__({a}) x"]
            return pick([a, a, f"{a} ## {b}", f"{b} ## {a}", f"{a} ## {b} ## {a}", pick(special)])
        return pick([*WORDS, *WORDS, *OBJECTS, *FUNCTIONS])

    definitions = [f"{name} {text([], 1)}" for name in OBJECTS] + ["G0(a, b) a ## b"]
    for name, parameters in list(FUNCTIONS.items())[pick([0, 1]) :]:
        names = [p.replace("...", "__VA_ARGS__") for p in parameters]
        definitions.append(f"{name}({', '.join(parameters)}) {term(names, 1)} {text(names, 2)}")
    return definitions, " ".join(term([], 3) for _ in range(6))


def source_of(definitions, text):
    return "".join(f"#define {line}\n" for line in definitions) + f"begin_ {text} end_\n"


def nvrtc():
    options = ("--gpu-architecture=sm_90", "-std=c++20")
    dialect = analysis._dialect_of(tools().library, job_of("", options=options[1:]))
    return dialect, lambda text: analysis._preprocess(tools().library, options, text)


def gcc():
    if not shutil.which("g++"):
        pytest.skip("needs g++")

    def preprocess(text, *flags):
        command = ["g++", "-std=c++20", "-E", "-P", "-w", "-nostdinc", *flags, "-xc++", "-"]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        if done.returncode:
            raise Refusal(done.stderr)
        return done.stdout

    return Dialect(preprocess(MACRO_PROBE, "-dM"), preprocess, {}), preprocess


def compare(compiler, seeds):
    """For each program that the compiler accepts: its tokens, ours, and whether we saw a clock."""
    dialect, preprocess = compiler()
    for seed in seeds:
        definitions, text = program(seed)
        try:
            theirs = re.search(r"begin_(.*)end_", preprocess(source_of(definitions, text)), re.S)
        except Refusal:
            continue
        budget, noted = Budget(), []
        lexer = Lexer(dialect.features, budget)
        expander = Expander(dialect, lexer, budget, noted.append, probe=None)
        for line in definitions:
            macro = Macro(line, lexer, toolkit=False)
            expander.macros[macro.name] = macro
        ours = "".join(expander.expand(lexer.tokens(text)))
        yield seed, plain(theirs[1]), plain(ours), bool(noted)


def plain(text):
    return re.sub(r"\d\d:\d\d:\d\d|\0", "<clock>", re.sub(r"\s", "", text))


@pytest.mark.parametrize("compiler", [nvrtc, gcc])
def test_macros_expand_as_the_compiler_expands_them(compiler):
    results = list(compare(compiler, range(150)))
    assert [(seed, theirs) for seed, theirs, ours, _ in results if theirs != ours] == []
    assert len(results) > 75


def test_text_that_reaches_the_clock_is_never_passed_over():
    seeds = [seed for seed, theirs, _, _ in compare(nvrtc, range(600)) if "<clock>" in theirs]
    assert len(seeds) >= 5
    for seed in seeds:
        assert "volatile-macro" in codes(source_of(*program(seed)), options=["-std=c++20"]), seed
