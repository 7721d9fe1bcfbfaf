"""Sets the analyser up to do as GCC does when nvcc runs it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from identity.errors import IdentityError
from identity.findings import Finding
from identity.headers.analyser import Analyser
from identity.headers.dialect import MACRO_PROBE, Dialect
from identity.headers.manifest import WORKING_FOLDER, Reader, Unreadable, rooted
from identity.headers.refusal import Refusal
from identity.headers.search import MEMORY, GccSearch, Header
from identity.toolchain import programs, tracked_options
from identity.toolchain.job import Analysis, Job
from identity.toolchain.nvcc.commands import (
    FLAG_VARIABLES,
    command_line,
    is_in_place,
    memory_folder,
    plan,
)
from identity.toolchain.options import DEBUG, has, take


def analyse(
    nvcc: str, environment: Mapping[str, str], job: Job, reader: Reader, toolkit_roots: int
) -> Analysis:
    # These variables are read when the compiler is opened, so its identity covers their -ccbin.
    flags = " ".join(environment.get(name, "") for name in FLAG_VARIABLES).split()
    options = (*take(flags, "-ccbin", "--compiler-bindir", "-I", "--include-path")[1], *job.options)
    if findings := tracked_options.untracked(options, tracked_options.NVCC, job.name):
        return Analysis(findings, uses_paths=False)
    try:
        analysers = _run(nvcc, environment, job, reader, toolkit_roots, options)
    except Refusal as refusal:
        return Analysis((refusal.finding(job.name),), uses_paths=False)
    except (IdentityError, Unreadable) as error:
        return Analysis((Finding("compiler-probe", str(error), job.name),), uses_paths=False)
    return Analysis(
        tuple(dict.fromkeys(finding for analyser in analysers for finding in analyser.findings)),
        any(analyser.uses_paths for analyser in analysers) or has(options, *DEBUG),
    )


def _run(
    nvcc: str,
    environment: Mapping[str, str],
    job: Job,
    reader: Reader,
    toolkit_roots: int,
    options: Sequence[str],
) -> list[Analyser]:
    """One analysis for each target, as nvcc preprocesses the source once for each."""
    in_place, path = is_in_place(job), os.path.join(job.roots[0], job.name)
    # Whether the source is compiled where it lies is part of the manifest.
    seen = None if job.headers else reader.read(rooted(0, job.name))
    if in_place and seen:
        main = Header(path, job.source, seen.inode, rooted(0, ""))
    else:
        main = Header(path, job.source, job.name, MEMORY)
    analysers = []
    with programs.scratch() as folder:
        whole = command_line(nvcc, job, toolkit_roots, folder, in_place=in_place)
        for command in plan(whole, environment).preprocessing:
            # The word before -o is the source, which we leave out.
            forced, host = take(command[: command.index("-o") - 1], "-include")
            report = programs.output_of([*host, "-v", os.devnull], environment)
            search = _search(report, job, reader, str(memory_folder(folder)), toolkit_roots)
            analyser = Analyser(_dialect(host, environment, folder / "probe"), search)
            analyser.run(main, forced=forced, names=(), options=options)
            analysers.append(analyser)
    return analysers


def _dialect(host: Sequence[str], environment: Mapping[str, str], probe: Path) -> Dialect:
    def preprocess(text: str, mode: str = "-P") -> str:
        probe.write_text(text, "latin-1")
        # Without -nostdinc, GCC would read stdc-predef.h where we do not see it.
        status, output = programs.run([*host, "-w", "-nostdinc", mode, str(probe)], environment)
        if status:
            raise Refusal(f"the host compiler says: {programs.printable(output)[-200:]}")
        return os.fsencode(output).decode("latin-1")

    listing = preprocess(MACRO_PROBE, "-dM")
    if "#define __clang__ " in listing or "#define __GNUC__ " not in listing:
        raise Refusal("only GCC is understood as nvcc's host compiler", "compiler-probe")
    dialect = Dialect(listing, preprocess, {})
    dialect.ask_the_usual()
    return dialect


def _search(report: str, job: Job, reader: Reader, memory: str, toolkit_roots: int) -> GccSearch:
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

    # The only folder for quoted names is the source's.
    path = [roots[0] for _ in quote_only] + [name(folder) for folder in general]
    ignored = re.findall(r'^ignoring \w+ directory "(.*)"$', report, re.MULTILINE)
    ignored = [roots[0] if text == (job.roots[0] or ".") else name(text) for text in ignored]
    given = {MEMORY, *roots[: len(roots) - toolkit_roots]}
    given |= {name(folder) for folder in take(job.options, "-isystem", "--system-include")[0]}
    return GccSearch(
        reader,
        {**job.headers, job.name: job.source},
        path,
        quote_only=len(quote_only),
        toolkit=frozenset(path) - given,
        dropped=[folder for folder in dict.fromkeys([*roots[1:], *ignored]) if folder not in path],
    )
