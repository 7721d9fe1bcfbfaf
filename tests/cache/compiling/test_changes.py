"""Files and folders that change while the compiler runs."""

import ctypes
import os
import time
from pathlib import Path

import pytest

from identity import IdentityWarning, toolchain
from identity.cache.compiling import inotify
from identity.cache.local import store
from tests.support import build, value, write

SOURCE = '#include "v.h"'


@pytest.fixture(autouse=True)
def project(workdir):
    write({"top/one/v.h": "#define V 1", "top/two/v.h": "#define V 2"})
    os.symlink("top/one", "inc")


@pytest.fixture
def around_compile(monkeypatch):
    """Runs two actions just before and after the real compiler, the first `times` that it runs."""

    def install(before, after, times=2):
        tools = toolchain.select("nvrtc", store.current().hashes)
        real, calls = tools.compile, []

        def compile(job):
            calls.append(job)
            if len(calls) > times:
                return real(job)
            time.sleep(0.04)  # The analyser usually reads the headers in this time.
            before()
            output = real(job)
            after()
            return output

        monkeypatch.setattr(tools, "compile", compile)
        return calls

    return install


def relink(target):
    return lambda: (os.symlink(target, "next"), os.replace("next", "inc"))


def swap():
    assert ctypes.CDLL(None).renameat2(-100, b"top/one", -100, b"top/two", 2) == 0


def edit(number, name="top/one/v.h"):
    return lambda: write({name: f"#define V {number}"})


def log():
    write({f"{folder}/{time.time_ns()}.log": "" for folder in (".", "top", "top/one")})


def nothing():
    pass


TO_AND_FRO = {
    "edited": (edit(2), edit(1)),
    "shadowed": (edit(2, "v.h"), lambda: os.remove("v.h")),
    "relinked": (relink("top/two"), relink("top/one")),
    "swapped": (swap, swap),
    "swapped among logs": (lambda: (swap(), log()), lambda: (swap(), log())),
}


@pytest.mark.parametrize("case", TO_AND_FRO)
def test_a_change_that_is_undone_after_every_compile_is_never_stored(around_compile, case):
    around_compile(*TO_AND_FRO[case])
    with pytest.warns(IdentityWarning, match="changed-during-compile"):
        artifact = build(SOURCE, include_dirs=["inc"])
    assert (artifact.key, value(artifact)) == (None, 2)


def test_after_a_passing_change_the_second_compile_is_stored(around_compile):
    build()  # NVRTC is asked for its macros now, so that the analyser is quick.
    calls = around_compile(swap, swap, times=1)
    artifact = build(SOURCE, include_dirs=["inc"])
    assert (len(calls), value(artifact), artifact.findings) == (2, 1, ())


@pytest.mark.filterwarnings("ignore::identity.IdentityWarning")
@pytest.mark.parametrize(
    ("before", "after"), [(edit(2), nothing), (nothing, edit(2)), (nothing, edit(2, "v.h"))]
)
def test_a_change_that_stays_is_never_stored_under_the_wrong_key(around_compile, before, after):
    around_compile(before, after, times=1)
    build(SOURCE, include_dirs=["inc"])
    Path("v.h").unlink(missing_ok=True)
    for number in (1, 2):
        edit(number)()
        assert value(build(SOURCE, include_dirs=["inc"])) == number


@pytest.mark.parametrize("options", [[], ["-lineinfo"]])
def test_logs_that_keep_coming_do_not_prevent_caching(around_compile, options):
    if not inotify._is_local(b"."):
        pytest.skip("needs a local file system")
    around_compile(log, log)
    assert build(SOURCE, include_dirs=["inc"], options=options).key


def test_on_a_shared_file_system_one_of_two_compiles_must_be_undisturbed(
    around_compile, monkeypatch
):
    monkeypatch.setattr(inotify, "_LOCAL", set())
    around_compile(log, log, times=1)
    assert build(SOURCE, include_dirs=["inc"]).key
    around_compile(log, log)
    with pytest.warns(IdentityWarning, match="changed-during-compile"):
        assert build(SOURCE, include_dirs=["inc"], options=["-DA"]).key is None


def test_a_header_that_was_written_just_before_is_compiled_once(around_compile):
    calls = around_compile(nothing, nothing, times=0)
    edit(3, "v.h")()
    assert (value(build(SOURCE)), len(calls)) == (3, 1)


def test_another_threads_chdir_does_not_reach_the_compiler(around_compile, workdir):
    write({"other/inc/v.h": "#define V 2"})
    around_compile(lambda: os.chdir("other"), lambda: os.chdir(workdir))
    artifact = build(SOURCE, include_dirs=["inc"])
    assert (value(artifact), artifact.findings) == (1, ())
