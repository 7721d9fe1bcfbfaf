"""strace is the judge: whatever the compiler tried to open must be in the manifest."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from identity.headers.manifest import Reader, locate
from tests.headers.support import tools
from tests.headers.trees import Tree

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

QUOTED = ["k.cu", "real/k.cu", "a/other.h"]  # the source, and what a warning quotes lines from


def place(path):
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def hunt(compiler, base, seeds):
    """For each tree that compiles: its findings, and the paths that the analyser overlooked."""
    for seed in seeds:
        Tree(seed).plant(base / str(seed))
    log = base / "strace"
    watch = ["strace", "-f", "--seccomp-bpf", "-o", log, "-s999", "-etrace=openat,access,faccessat"]
    program = [sys.executable, "-m", "tests.headers.trees", compiler, base, *map(str, seeds)]
    subprocess.run(watch + program, check=True, cwd=Path(__file__).parents[2])
    for seed, calls in re.findall(
        r'"begin (\d+)"((?:(?!"begin ).)*)"compiled ', log.read_text(), re.S
    ):
        os.chdir(base / seed)
        job = Tree(int(seed)).job(compiler)
        reader = Reader(job.roots)
        findings = tools(compiler).analyse(job, reader).findings
        tried = {place(path) for path in re.findall(r'openat\(AT_FDCWD, "([^"]*)"', calls)}
        tried = {path for path in tried if path.startswith(str(base.resolve()))}
        # These are the loader's, as a worker starts in another folder.
        tried = {path for path in tried if ".so." not in os.path.basename(path)}
        assert tried or compiler == "nvrtc", "strace saw nothing"
        seen = {place(locate(name, job.roots)) for name in reader.seen}
        quoted = [*QUOTED, *(job.headers if compiler == "nvcc" else ())]
        yield seed, findings, tried - seen - set(map(place, quoted)), len(tried)


@pytest.mark.parametrize(("compiler", "count"), [("nvrtc", 60), ("nvcc", 4)])
def test_every_path_that_the_compiler_tries_is_in_the_manifest(compiler, count, workdir):
    tools(compiler)
    results = list(hunt(compiler, workdir, range(count)))
    cacheable = [result for result in results if not result[1]]
    assert {seed: missed for seed, _, missed, _ in cacheable if missed} == {}
    assert len(cacheable) >= count / 2
    assert sum(tried for *_, tried in cacheable) > 5 * len(cacheable)
