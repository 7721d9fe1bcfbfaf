"""NVRTC's own list of the headers that it reads, as a second opinion on a manifest.

It comes from --fdevice-time-trace, which crashes NVRTC on some #line directives, and whenever its
file cannot be written. So no ordinary compile asks for it.
"""

import json

from identity.errors import CompileError, ToolchainError
from identity.toolchain import scratch
from identity.toolchain.job import Job
from identity.toolchain.nvrtc import compiling
from identity.toolchain.nvrtc.library import Library

_LISTS_HEADERS = (13, 0)


def headers_read(library: Library, job: Job) -> frozenset[str] | None:
    """Compiles the job. None if NVRTC does not tell."""
    if library.release < _LISTS_HEADERS:
        return None
    try:
        with scratch.folder() as folder:
            options = (*job.options, f"--fdevice-time-trace={folder}/trace")
            if compiling.compile(library, job._replace(options=options)).findings:
                return None
            text = (folder / "trace.json").read_text(errors="surrogateescape")
        events = json.loads(text, strict=False)["traceEvents"]
    except (CompileError, ToolchainError, ValueError):
        return None
    read = (e["args"]["detail"] for e in events if e.get("name") == "Processing Header File")
    # NVRTC writes U+FFFD for a byte outside UTF-8, so such a path cannot be checked.
    legible = (path for path in read if "\ufffd" not in path)
    return frozenset(legible) - job.headers.keys() - {compiling.BUILT_IN_HEADER}
