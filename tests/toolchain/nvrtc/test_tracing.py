"""NVRTC's own list of the headers that it read is a second opinion on the manifest."""

import contextlib

import pytest

from identity.cache.compiling.building import unlisted
from identity.headers.manifest import Reader
from identity.toolchain.nvrtc import tracing
from tests.headers.support import analyse, job_of, tools
from tests.headers.trees import Tree
from tests.support import KERNEL, write


@pytest.fixture(autouse=True)
def library(workdir):
    if tools().library.release < (13, 0):
        pytest.skip("this NVRTC does not list what it read")
    return tools().library


def test_the_manifest_has_every_header_of_a_real_library(library):
    source = "#include <cuda/std/atomic>\n#include <cuda_fp16.h>\n#define V 1" + KERNEL
    read, (analysis, reader) = tracing.headers_read(library, job_of(source)), analyse(source)
    assert len(read) > 50
    assert list(unlisted(read, reader, analysis)) == []


def test_the_manifest_has_every_header_of_generated_trees(library, workdir):
    judged = 0
    for seed in range(100, 115):
        (tree := Tree(seed)).plant(workdir / str(seed))
        with contextlib.chdir(workdir / str(seed)):
            job = tree.job("nvrtc")
            analysis = tools().analyse(job, reader := Reader(job.roots))
            if not analysis.findings and (read := tracing.headers_read(library, job)):
                assert list(unlisted(read, reader, analysis)) == [], seed
                judged += 1
    assert judged >= 3


def test_a_header_that_the_analyser_missed_is_named_but_not_a_name_from_a_line_directive(library):
    write({"v.h": "#define V 1", "gen.py": ""})
    read = tracing.headers_read(library, job_of('#line 7 "gen.py"\n#include "v.h"' + KERNEL))
    analysis, reader = analyse('#line 7 "gen.py"')
    assert [(f.code, f.file) for f in unlisted(read, reader, analysis)] == [
        ("manifest-incomplete", "v.h")
    ]
