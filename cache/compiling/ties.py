"""Which paths reach a compile's output, and so tie its key to a place. No I/O."""

import codecs
import os
import re
from collections.abc import Callable

from identity.artifacts import Kind
from identity.cache.keys import ANYWHERE, Location
from identity.headers.manifest import WORKING_FOLDER, Reader, locate, rooted
from identity.records import replace
from identity.toolchain.job import Analysis, Job, Output

_FILE_DIRECTIVE = re.compile(rb'\t\.file\s+\d+ "((?:[^"\\]|\\.)*)"')


def location_of(
    job: Job, reader: Reader, analysis: Analysis, output: Output, pathless: bytes | None
) -> Location | None:
    """`pathless` is the PTX that the source gives when __FILE__ has no value, if it gives any."""
    location = _of_paths(job, reader, analysis, output, pathless)
    if output.names_place:
        return replace(location or Location((ANYWHERE,) * len(job.roots), None), place=job.place)
    return location


def _of_paths(
    job: Job, reader: Reader, analysis: Analysis, output: Output, pathless: bytes | None
) -> Location | None:
    names = [rooted(0, job.name), *(name for name, seen in reader.seen.items() if seen)]
    paths = {name: locate(name, job.roots) for name in names}
    # We cannot read the paths in LTO-IR, nor in the host's debug data, which may be compressed.
    if output.ptx is None or (job.kind is Kind.OBJECT and b"debug_info" in output.data):
        return _location(job, names, has_directory=True)

    quoted = _FILE_DIRECTIVE.findall(output.ptx)
    debug_files = [os.fsdecode(codecs.escape_decode(path)[0]) for path in quoted]
    # Code can compute with a path, and leave a length or a hash where no path is to be seen.
    if analysis.uses_paths and pathless != output.ptx:
        tied = names
    else:
        # A hit's log is given this checkout's paths, which would be wrong for a name from #line.
        logged = [path for path in analysis.line_names if path in output.log]
        shows = _search(output, [*debug_files, *logged])
        tied = [name for name in names if shows(paths[name])]
    if b".debug_info" in output.ptx:  # With -G, the source and the directory are always named.
        return _location(job, [names[0], *tied], has_directory=True)
    given = [*paths.values(), *job.headers, *analysis.line_names]
    return _location(job, tied, has_directory=_names_directory(debug_files, given, job.pwd))


def _location(job: Job, names: list[str], *, has_directory: bool) -> Location | None:
    used = {int(name.partition(":")[0]) for name in names if _is_below_its_root(name)}
    if not used and not has_directory:
        return None
    roots = tuple(root if number in used else ANYWHERE for number, root in enumerate(job.roots))
    return Location(roots, job.pwd if has_directory else None)


def _search(output: Output, more: list[str]) -> Callable[[str], bool]:
    """A test of whether a path is written in the output, or is among `more`."""
    ptx = output.ptx or b""
    # PTX spells a string as a list of numbers, such as {107, 46, 99, 117}.
    lists = re.findall(rb"\.[bu]8 [^=;]*= \{([\d, ]+)\}", ptx)
    strings = (bytes(int(number) & 255 for number in text.split(b",")) for text in lists)
    text = b"\0".join([output.data, *strings, *map(os.fsencode, more)])
    # Searching only these is far quicker, where there are hundreds of headers.
    after_slashes = b"\0".join(set(re.findall(rb"/[^/\0]{1,255}", text)))

    def shows(path: str) -> bool:
        # The compiler may spell the folders differently, so we look only for the last part. Its
        # slash is kept, so that <tuple> is not mistaken for part of a symbol.
        _, slash, last = os.fsencode(os.path.normpath(path)).rpartition(b"/")
        return slash + last in (after_slashes if slash else text)

    return shows


def _names_directory(debug_files: list[str], paths: list[str], pwd: str) -> bool:
    """Debug data has the working directory before each path that was given as a relative one."""
    if not debug_files:
        return False
    absolute = {os.path.normpath(path) for path in paths if os.path.isabs(path)}
    absolute -= {os.path.normpath(f"{pwd}/{path}") for path in paths if not os.path.isabs(path)}
    return any(
        path.startswith(pwd) and os.path.normpath(path) not in absolute for path in debug_files
    )


def _is_below_its_root(name: str) -> bool:
    return not name.startswith(WORKING_FOLDER) and not os.path.isabs(name.partition(":")[2])
