"""Sets the analyser up to do as the host compiler does when nvcc runs it."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from identity.errors import IdentityError
from identity.findings import Finding
from identity.headers.analyser import Analyser
from identity.headers.dialect import MACRO_PROBE, Dialect
from identity.headers.lexer import Memo
from identity.headers.manifest import WORKING_FOLDER, Reader, Unreadable, rooted
from identity.headers.refusal import Refusal
from identity.headers.search import MEMORY, ClangSearch, GccSearch, Header
from identity.toolchain import programs, scratch, tracked_options
from identity.toolchain.job import Analysis, Job
from identity.toolchain.nvcc import host
from identity.toolchain.nvcc.arguments import flags_in
from identity.toolchain.nvcc.commands import command_line, is_in_place, memory_folder, plan
from identity.toolchain.options import SYSTEM_INCLUDE, take

# A wrapper can add these, and with them the preprocessor reads other files, or in another way.
_NOT_FOLLOWED = re.compile(
    r"@|-I-$|-remap|-traditional|-fplugin|-fpreprocessed|-fdirectives-only"
    r"|-fmodules|-include-pch|-ivfsoverlay|-fms-compatibility|-load$"
)
# For an object, the host compiler runs once more, on generated code that includes these headers.
# The first has two halves, one for each time that it is included.
_STUB = b"""#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include "crt/host_runtime.h"
#include "crt/host_runtime.h"
#include "fatbinary_section.h"
"""
_OPTIONS_FILE = re.compile(r"(?<!\S)--?(optf|options-file)\b")


def analyse(
    start: Sequence[str],
    environment: Mapping[str, str],
    job: Job,
    reader: Reader,
    toolkit_roots: int,
) -> Analysis:
    more = take(flags_in(environment), "-I", "--include-path")[1]
    # A command's dependency file is written from what is stored with the output.
    tracked = tracked_options.NVCC | {"MD"} if job.is_command else tracked_options.NVCC
    if findings := tracked_options.untracked_in(job, tracked, more):
        return Analysis(findings)
    try:
        analysers = _run(start, environment, job, reader, toolkit_roots)
    except Refusal as refusal:
        return Analysis((refusal.finding(job.name),))
    except (IdentityError, Unreadable) as error:
        return Analysis((Finding("compiler-probe", str(error), job.name),))
    return Analysis(
        tuple(dict.fromkeys(finding for analyser in analysers for finding in analyser.findings)),
        any(analyser.uses_paths for analyser in analysers),
        frozenset(name for analyser in analysers for name in analyser.line_names),
        frozenset(name for analyser in analysers for name in analyser.probed),
    )


def _run(
    start: Sequence[str],
    environment: Mapping[str, str],
    job: Job,
    reader: Reader,
    toolkit_roots: int,
) -> list[Analyser]:
    """One analysis for each run of the preprocessor: one a target, and two for an object's host."""
    in_place, path = is_in_place(job), os.path.join(job.roots[0], job.name)
    # Whether the source is compiled where it lies is part of the manifest.
    seen = None if job.headers else reader.read(rooted(0, job.name))
    if in_place and seen:
        main = Header(path, job.source, seen.inode, rooted(0, ""))
    else:
        main = Header(path, job.source, job.name, MEMORY)
    analysers, memos = [], defaultdict[object, Memo](Memo)
    with scratch.folder() as folder:
        whole = command_line(start, job, toolkit_roots, folder, in_place=in_place)
        variables, steps, preprocessing = plan(whole, environment, job.directory)
        environment = {**environment, "PATH": variables.get("PATH", "")}
        if match := _OPTIONS_FILE.search("\n".join(steps)):
            raise Refusal(
                f"nvcc passes {match[0]} on, whose file is not tracked", "untracked-option"
            )
        passes = [(command, main) for command in preprocessing]
        stub = Header(path, _STUB, None, MEMORY)
        for step in filter(lambda step: " -c -x c++ " in step, steps):
            passes.append((shlex.split(step.replace(" -c -x c++ ", " -E -x c++ ")), stub))
        for command, first in passes:
            forced, front_end = _preprocessor(command, environment, job.directory)
            run = partial(_ask, front_end, environment, job.directory)
            report = run("-v", os.devnull)
            memory, is_gcc = str(memory_folder(folder)), "-cc1" not in front_end
            search = _search(report, job, reader, memory, toolkit_roots, is_gcc=is_gcc)
            dialect = _dialect(run, folder / "probe", is_gcc=is_gcc)
            analyser = Analyser(dialect, search, memos[dialect.features])
            analyser.run(first, forced=forced, names=(), options=front_end)
            analysers.append(analyser)
    return analysers


def _preprocessor(
    command: Sequence[str], environment: Mapping[str, str], directory: str
) -> tuple[list[str], tuple[str, ...]]:
    """The headers that are included first, and the rest of the command that the driver runs."""
    # The word before -o is the source, which we leave out.
    words = host.preprocessor(command[: command.index("-o") - 1], environment, directory).command
    if not words:
        raise Refusal("the host compiler is neither GCC nor Clang", "compiler-probe")
    if word := next(filter(_NOT_FOLLOWED.match, words), None):
        raise Refusal(
            f"the host compiler is given {word}, which is not tracked", "untracked-option"
        )
    macros_only, rest = take(words, "-imacros")
    included, rest = take(rest, "-include")
    return [*macros_only, *included], rest


def _ask(command: Sequence[str], environment: Mapping[str, str], directory: str, *more: str) -> str:
    status, output = programs.run([*command, "-w", *more], environment, directory)
    if status:
        raise Refusal(f"the host compiler says: {programs.printable(output)[-200:]}")
    return output


def _dialect(run: Callable[..., str], probe: Path, *, is_gcc: bool) -> Dialect:
    # Without -nostdinc, GCC would read stdc-predef.h where we do not see it.
    flags = ["-nostdinc"] if is_gcc else []

    def preprocess(text: str, mode: str = "-P") -> str:
        probe.write_text(text, "latin-1")
        return os.fsencode(run(*flags, mode, str(probe))).decode("latin-1")

    dialect = Dialect(preprocess(MACRO_PROBE, "-dM"), preprocess, {})
    dialect.ask_the_usual()
    return dialect


def _search(
    report: str, job: Job, reader: Reader, memory: str, toolkit_roots: int, *, is_gcc: bool
) -> GccSearch:
    """From the list of folders that `gcc -v` prints."""
    lists = re.search(r'"\.\.\." search .*\n((?: .*\n)*).*<\.\.\.> search .*\n((?: .*\n)*)', report)
    if not lists:
        raise Refusal("the host compiler does not list its include folders", "compiler-probe")
    quote_only, general = ([line[1:] for line in text.splitlines()] for text in lists.groups())
    roots = [rooted(root, "") for root in range(len(job.roots))]
    names = {job.roots[root].rstrip("/"): roots[root] for root in range(len(roots) - 1, 0, -1)}

    def name(folder: str) -> str:
        if folder == memory:
            return MEMORY
        elsewhere = (
            rooted(0, f"{folder}/") if os.path.isabs(folder) else f"{WORKING_FOLDER}{folder}/"
        )
        return names.get(folder.rstrip("/"), elsewhere)

    def quoted(folder: str) -> str:
        return roots[0] if folder == (job.roots[0] or ".") else name(folder)

    path = [*map(quoted, quote_only), *map(name, general)]
    ignored = map(quoted, re.findall(r'^ignoring \w+ directory "(.*)"$', report, re.MULTILINE))
    given = {MEMORY, *roots[: len(roots) - toolkit_roots]}
    given |= {name(folder) for folder in take(job.options, *SYSTEM_INCLUDE)[0]}
    return (GccSearch if is_gcc else ClangSearch)(
        reader,
        {**job.headers, job.name: job.source},
        path,
        quote_only=len(quote_only),
        system=frozenset(path) - given,
        dropped=[folder for folder in dict.fromkeys([*roots[1:], *ignored]) if folder not in path],
    )
