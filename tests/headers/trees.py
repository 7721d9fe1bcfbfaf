"""Seeded include trees. As a program, it compiles some, for strace to watch."""

import contextlib
import os
import random
import sys
from pathlib import Path

from identity.errors import CompileError
from tests.headers.support import job_of, tools, write

FOLDERS = ["a", "b", "a/sub", "real", "last"]
HEADERS = ["h0.h", "h1.h", "sub/h2.h", "h3", "h4.h", "sub/h5.h", "h6.h"]
PRELUDE = """
#define CAT_(a, b) a ## b
#define CAT(a, b) CAT_(a, b)
#define STR_(...) #__VA_ARGS__
#define STR(...) STR_(__VA_ARGS__)
#define HAS(x) __has_include(x)
#define ANGLE(x) <x>
#define FIRST(a, ...) a
"""
NUMBERS = [
    "0",
    "1",
    "2",
    "7",
    "-1",
    "1u",
    "0x80000000",
    "0xffffffff",
    "4294967296",
    "010",
    "'a'",
    "true",
    "false",
    "1L",
    "63",
    "1'0",
]
OPERATORS = [
    "+",
    "-",
    "*",
    "&",
    "|",
    "^",
    "<",
    ">",
    "<=",
    ">=",
    "==",
    "!=",
    "&&",
    "||",
    "and",
    "or",
]
NOISE = [
    '// #include "never.h"',
    '/*\n#include "never.h"\n*/',
    '// \\\n#include "never.h"',
    "// \\ \n",
    'static_assert(sizeof(R"x(\n#include "never.h"\n)" )x"), "/*");',
    "static_assert(1'000 != '\"', \"'\"); /* \" */",
    "#if 0\nit's /*\n#endif",
    '#if 0\n#include "never.h"\n#if 1\n#else\n#endif\n#endif',
    '#pragma push_macro("M0")',
    '#pragma pop_macro("M0")',
    '#line 7 "a/other.h"',
    "#",
]


class Tree:
    def __init__(self, seed):
        self.random = random.Random(seed)
        pick, chance = self.random.choice, self.chance
        self.files = {}
        for rank, name in enumerate(HEADERS):
            for folder in ["." if chance(0.5) else "b", *FOLDERS]:
                if folder == "last" or chance(0.25):
                    self.files[f"{folder}/{name}"] = self.header(rank, final=folder == "last")
        self.include_dirs = [
            *self.random.choices(["a", "b", "a/", "./b", "link", "a/sub", "none", "."], k=3),
            "last",
        ]
        rank = self.random.randrange(len(HEADERS))
        self.headers = {HEADERS[rank]: self.header(rank, final=True)} if chance(0.3) else {}
        self.options = [f"-DM{pick('012')}={pick('012')}", pick(["-std=c++17", "-std=c++20"])]
        self.options += ["--pre-include=h6.h"] * chance(0.2)
        self.source = PRELUDE + self.block(-1, 8, 0)
        self.in_file = chance(0.4)

    def chance(self, probability):
        return self.random.random() < probability

    def header(self, rank, final):
        if rank == len(HEADERS) - 1:  # it may be read before the prelude
            return (
                self.random.choice(["", "#pragma once\n"]) + f"#undef M{self.random.randrange(3)}"
            )
        text = self.block(rank, 3, 0)
        if not final and self.chance(0.25):
            guard = f"N{self.random.randrange(10**6)}"
            name = self.random.choice(['"{}"', "<{}>"]).format(HEADERS[rank])
            text += f"#ifndef {guard}\n#define {guard}\n#include_next {name}\n#endif\n"
        guard = f"G{self.random.randrange(12)}"
        text = self.random.choice(
            [
                text,
                f"#pragma once\n{text}",
                f"_Pragma(STR(once))\n{text}",
                f"#ifndef {guard}\n#define {guard}\n{text}#endif",
            ]
        )
        return text.replace("\n", "\r\n") if self.chance(0.1) else text

    def block(self, rank, length, depth):
        """It starts with a probe of its own, so that a branch taken wrongly shows."""
        mark = f"#if __has_include(<mark{self.random.randrange(10**6)}.h>)\n#endif\n"
        return mark + "".join(self.line(rank, depth) + "\n" for _ in range(length))

    def line(self, rank, depth):
        pick = self.random.choice
        sign = pick(["#", "#", " # ", "%:", "/**/#/*\n*/", "#\\\n"])
        kind = self.random.randrange(10)
        if kind < 4:
            return f"{sign}include {self.name(pick(HEADERS[rank + 1 :]))}"
        if kind < 6 and depth < 2:
            first, second, third = (self.block(rank, 1, depth + 1) for _ in range(3))
            one, two = self.condition(3), self.condition(2)
            return f"{sign}if {one}\n{first}#elif {two}\n{second}#else\n{third}#endif"
        if kind < 8:
            macro = f"M{pick('012')}"
            return f"#undef {macro}\n" + pick(["", f"{sign}define {macro} {pick(NUMBERS)}"])
        return pick(NOISE)

    def name(self, header):
        forms = ['"{}"', "<{}>", "STR({})", "ANGLE({})", '"./{}"', "<../last/{}>", "FIRST(<{}>, 1)"]
        return self.random.choice([*forms, *forms[:2], '"../last//{}"']).format(header)

    def condition(self, depth):
        pick = self.random.choice
        if depth and self.chance(0.7):
            a, b, c = (self.condition(depth - 1) for _ in range(3))
            binary = f"{a} {pick(OPERATORS)} {b}"
            others = [
                f"({a} ? {b} : {c})",
                f"{pick('!~-')} {a}",
                f"({a} {pick(['/', '%', '>>'])} 3)",
            ]
            return pick([binary, binary, f"({binary})", *others])
        header = pick([*HEADERS, "no.h", "sub", "../b/no"])
        digit = pick("012")
        return pick(
            [
                *(pick(NUMBERS), pick(NUMBERS), f"M{digit}", f"CAT(M, {digit})"),
                *(f"defined M{digit}", f"defined(G{digit})", "__CUDA_ARCH__", "defined __GNUC__"),
                *(f"__has_include({self.name(header)})", f"HAS({self.name(header)})"),
                *("__has_cpp_attribute(nodiscard)", "__has_builtin(__builtin_expect)"),
            ]
        )

    def plant(self, folder):
        write(folder, self.files | {"b/no.h/file": "", "real/k.cu": self.source})
        (folder / "link").symlink_to("real")
        for name in HEADERS[:2]:
            if not (folder / "b" / name).exists():
                (folder / "b" / name).symlink_to(f"../last/{name}")

    def job(self, compiler):
        source = Path("real/k.cu") if self.in_file else self.source
        arguments = {name: getattr(self, name) for name in ("include_dirs", "options", "headers")}
        return job_of(source, compiler, **arguments)


if __name__ == "__main__":
    compiler, base, *seeds = sys.argv[1:]
    for seed in seeds:
        os.chdir(f"{base}/{seed}")
        job = Tree(int(seed)).job(compiler)
        os.access(f"begin {seed}", os.F_OK)
        with contextlib.suppress(CompileError):
            tools(compiler).compile(job)
            os.access(f"compiled {seed}", os.F_OK)
