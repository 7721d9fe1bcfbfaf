"""Seeded histories of a project and a process, with a fresh compile as the judge of every result.

    python -m tests.cache.differential FIRST_SEED COUNT [SECONDS]

The judge for NVRTC is the bare library in a new process, which shares no code with the cache. For
nvcc, and under IDENTITY_BASE_DIR, it is a compile with the cache off.
"""

import contextlib
import ctypes
import json
import os
import random
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

import identity
from identity import toolchain
from identity.errors import ToolchainError
from identity.files import FileHashes
from tests.cache.process import bare_nvrtc, floating_point_mode
from tests.support import forget

HASH = "constexpr __device__ unsigned fnv(const char* s) { return *s ? fnv(s + 1) * 31 + *s : 1; }"
# Each is the body of a device function, in the source or in a header.
BODIES = [
    "return 1;",
    "return 1;",
    "int unused; return 2;",
    "return __float_as_int(sqrtf(1e-40f)) + __float_as_int(expf(-100.f));",
    "return __float_as_int(sinf(0.3f) / 3 + 0.1f);",
    "assert(clock()); return 3;",
    'return printf("%s", __FILE__);',
    'return printf("%s", __builtin_FILE());',
    "return sizeof(__FILE__);",
    "return sizeof(__FILE__) > 12;",
    "return __FILE__[0];",
    "constexpr unsigned id = fnv(__FILE__); return id;",
    'if (0) printf(__FILE__ ": never"); return 4;',
    "return __LINE__;",
]
LINES = ["", "", "", '#line 7 "gen.py"', '#line 9 "inc/made.h"', '# 5 "/else/where.h"', "#line 40"]
EXTRAS = [
    "",
    "",
    'template <class T> __device__ void never_NAME() { printf("%s", __FILE__); }',
    "#warning careful",
    "#ifdef __NVCC__\nvoid host_NAME() { puts(__FILE__); assert(rand()); }\n#endif",
]
OPTIONS = [[], [], [], ["-lineinfo"], ["-lineinfo"], ["-G"], ["-rdc=true"], ["--use_fast_math"]]
VARIABLES = {
    "LLVM_OVERRIDE_PRODUCER": ["x", "y"],
    "NV_NVVM_VERSION": ["nvvm70"],
    "FINALIZER_USE_LEGACY_ELF_BUILDER": ["1"],
    "TMPDIR": ["/nonexistent"],
    "LC_ALL": ["C", "C.UTF-8"],
    "MAKEFLAGS": ["-j2"],
}
CHECKOUTS = ["a", "b", "deep/down/in/c"]
STEPS = {"nvrtc": 10, "nvcc": 4}  # nvcc takes ten times as long.


class History:
    def __init__(self, seed, top, has_nvcc):
        self.random, self.top = random.Random(seed), top
        pick, chance = self.random.choice, self.chance
        self.compiler = "nvcc" if has_nvcc and seed % 8 == 7 else "nvrtc"
        self.kind = pick(
            ["cubin", "cubin", "ptx", "fatbin" if self.compiler == "nvcc" else "ltoir"]
        )
        self.options = pick(OPTIONS)
        self.form = pick(["file", "file", "file", "text", "named text"])
        self.headers = {"m.h": self.code("m")} if chance(0.2) else {}
        self.forced = chance(0.15)
        self.source = "\n".join(
            [
                "#ifdef __NVCC__\n#include <assert.h>\n#include <stdio.h>\n#endif",
                HASH,
                pick(LINES),
                pick(['#include "v.h"', "#include <v.h>"]),
                '#include "m.h"' if self.headers else "#define m() 0",
                "#if __has_include(<extra.h>)\n#define EXTRA 1000\n#else\n#define EXTRA 0\n#endif",
                self.code("own"),
                "__global__ void k(int* o) { *o = V + EXTRA + v() + w() + m() + own(); }",
            ]
        )
        self.header = f'{pick(LINES)}\n#include "sub/w.h"\n{self.code("v")}\n#define V '
        inner = self.code("w")
        for checkout in CHECKOUTS:
            for folder, number in (("inc", 1), ("alt", 2)):
                self.write(f"{checkout}/{folder}/v.h", f"{self.header}{number}\n")
                self.write(f"{checkout}/{folder}/sub/w.h", inner)
            self.write(f"{checkout}/src/k.cu", self.source)
            self.write(f"{checkout}/first/forced.h", "#define FORCED\n")
            (top / checkout / "via").symlink_to("inc")
        (top / "link").symlink_to("a")
        (top / "outside").mkdir()
        self.checkout, self.is_absolute, self.suffix = "a", chance(0.5), ""
        self.last = pick(["inc", "inc", "via"])
        self.has_base, self.mode = chance(0.25), None
        self.change_directory()

    def chance(self, probability):
        return self.random.random() < probability

    def code(self, name):
        pick = self.random.choice
        body = pick(BODIES) if self.chance(0.5) else BODIES[0]
        extra = pick(EXTRAS).replace("NAME", name)
        return f"{extra}\n__device__ __noinline__ int {name}() {{ {body} }}\n"

    def write(self, name, text):
        """Times are kept, which hides an edit from a lazy cache. Old compilers also embed them."""
        (path := self.top / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))

    def move(self):
        self.checkout = self.random.choice([*CHECKOUTS, "link"])
        self.change_directory("" if self.chance(0.7) else None)

    def change_directory(self, below=None):
        below = self.random.choice(["", "", "src", None]) if below is None else below
        folder = self.top / "outside" if below is None else self.top / self.checkout / below
        os.chdir(folder)
        if self.chance(0.7):  # A shell keeps $PWD up to date, and os.chdir does not.
            os.environ["PWD"] = str(folder)

    def respell(self):
        self.is_absolute = self.chance(0.5)
        self.suffix = self.random.choice(["", "/", *(" \n" if self.compiler == "nvrtc" else "")])

    def set_variable(self):
        name = self.random.choice(list(VARIABLES))
        if os.environ.pop(name, None) is None:
            os.environ[name] = self.random.choice(VARIABLES[name])

    def set_mode(self):
        self.mode = self.random.choice([None, "flush", "upward"])

    def set_base(self):
        self.has_base = not self.has_base

    def edit(self):
        self.write(f"{self.checkout}/inc/v.h", f"{self.header}{self.random.choice('123')}\n")

    def shadow(self):
        folder = self.random.choice(["first", "src"])
        name = f"{self.checkout}/{folder}/{self.random.choice(['v.h', 'extra.h'])}"
        if (self.top / name).exists():
            (self.top / name).unlink()
        else:
            self.write(name, "#define V 9\n#define v() 0\n#define w() 0\n")

    def swap(self):
        one, other = (os.fsencode(self.top / self.checkout / name) for name in ("inc", "alt"))
        assert ctypes.CDLL(None).renameat2(-100, one, -100, other, 2) == 0  # RENAME_EXCHANGE

    def relink(self):
        link = self.top / self.checkout / "via"
        link.with_name("next").symlink_to("alt" if os.readlink(link) == "inc" else "inc")
        link.with_name("next").replace(link)

    def flash(self):
        """A header comes and goes."""
        if not (self.top / self.checkout / "first/extra.h").exists():
            self.write(f"{self.checkout}/first/extra.h", "")
            time.sleep(0.01)
            (self.top / self.checkout / "first/extra.h").unlink()

    def visit(self):
        with contextlib.chdir(self.top / self.random.choice(CHECKOUTS)):
            time.sleep(0.01)

    def log(self):
        for folder in ("", "src", "first"):
            (self.top / self.checkout / folder / f"{time.time_ns()}.log").touch()

    def arguments(self):
        def spell(name):
            path = self.top / self.checkout / name
            return str(path) if self.is_absolute else os.path.relpath(path)

        forced = [f"--pre-include={spell('first/forced.h')}"] if self.forced else []
        return {
            "source": Path(spell("src/k.cu")) if self.form == "file" else self.source,
            "name": spell("src/text.cu") if self.form == "named text" else None,
            "arch": "sm_90",
            "kind": self.kind,
            "include_dirs": [spell("first") + self.suffix, spell(self.last) + self.suffix],
            "options": [*self.options, *forced],
            "headers": self.headers,
            "compiler": self.compiler,
        }

    def steps(self):
        """Yields the name of each change, once it is made."""
        quiet = [self.move] * 4 + [self.change_directory] * 2 + [self.respell, self.set_variable]
        quiet += [self.set_mode, self.set_base, self.edit, self.shadow, self.swap, self.relink]
        racing = [self.swap, self.relink, self.flash, self.visit, self.edit, self.log]
        yield "start"
        for _ in range(STEPS[self.compiler]):
            (change := self.random.choice(quiet))()
            if self.chance(0.5):
                forget()
            if self.chance(0.15):
                self.race(change := self.random.choice(racing))
            yield change.__name__

    def race(self, change):
        """Compiles while another thread repeats a change. What that stores is judged later."""
        done, arguments, state = threading.Event(), self.arguments(), self.random.getstate()

        def repeat():
            while not done.wait(self.random.uniform(0.002, 0.03)):
                change()

        (thread := threading.Thread(target=repeat)).start()
        try:
            with contextlib.suppress(identity.CompileError, identity.InputError):
                self.compile(arguments)
        finally:
            done.set()
            thread.join()
            self.random.setstate(state)

    def compile(self, arguments):
        base = str(self.top / self.checkout) if self.has_base else ""
        os.environ["IDENTITY_BASE_DIR"] = base
        with floating_point_mode(self.mode):
            return identity.compile(**arguments)

    def judge(self, arguments, artifact):
        if self.compiler == "nvrtc" and not self.has_base:
            return bare_nvrtc(seed=artifact.inputs.request.seed(), **arguments)
        fresh = identity.compile(**arguments, cache=False)
        return fresh.data, fresh.log


def spelled_out(log):
    """One file has several names, as in "./a.h" and "inc//a.h"."""
    words = log.replace('"', " ").replace("(", " ").split()
    return [os.path.normpath(word) if "/" in word else word for word in words]


def check(seed, counts, has_nvcc):
    top, environment = Path(os.path.realpath(tempfile.mkdtemp())), dict(os.environ)
    os.environ["IDENTITY_CACHE_DIR"] = str(top / "outside/../store")
    try:
        history, done = History(seed, top, has_nvcc), []
        for change in history.steps():
            done.append(change)
            arguments = history.arguments()
            artifact = history.compile(arguments)
            data, log = history.judge(arguments, artifact)
            context = f"seed {seed}, {artifact.origin} after {done}"
            assert artifact.findings == (), f"{context}: {artifact.findings}"
            assert artifact.data == data, f"{context}: other bytes"
            assert spelled_out(artifact.log) == spelled_out(log), f"{context}:\n{artifact.log}{log}"
            counts[f"{history.compiler} {'miss' if artifact.origin == 'compiled' else 'hit'}"] += 1
    finally:
        os.chdir("/")
        os.environ.clear()
        os.environ.update(environment)
        shutil.rmtree(top)


def main(first, count, seconds=float("inf")):
    warnings.simplefilter("ignore", identity.IdentityWarning)
    try:
        has_nvcc = bool(toolchain.select("nvcc", FileHashes()))
    except ToolchainError:
        has_nvcc = False
    counts, failures, deadline = Counter(), [], time.monotonic() + seconds
    for seed in range(first, first + count):
        if time.monotonic() > deadline:
            break
        counts["histories"] += 1
        try:
            check(seed, counts, has_nvcc)
        except (AssertionError, identity.IdentityError) as error:
            failures.append(seed)
            print(f"{seed}: {error}", file=sys.stderr)
    print(json.dumps({**counts, "failures": failures}))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
