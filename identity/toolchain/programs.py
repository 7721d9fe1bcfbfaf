"""Compilers that are programs: finding them, knowing when they change, and running them."""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from identity import forks
from identity.errors import CompileError, ToolchainError
from identity.files import FileHashes, Stamp, stamp
from identity.lazy import cached_property
from identity.libraries import Binary
from identity.toolchain import confinement, discovery
from identity.toolchain.job import Job, Output, changed_during_compile

if TYPE_CHECKING:
    from pathlib import Path

# A shell gives these statuses for a program that did not start or was killed. 255 is left out,
# because ptxas exits with it on a wrong source.
_NOT_RUN = range(126, 255)
_SECONDS_TO_END = 2

_running: set[int] = set()  # process ids


def find(
    tool: str, override: str, package: str, choose: discovery.Choose = discovery.first_found
) -> discovery.Found:
    def on_path() -> discovery.Found | None:
        with forks.delayed():
            import shutil
        path = shutil.which(tool)
        return discovery.Found(os.path.abspath(path), "PATH") if path else None

    return discovery.find(tool, override, [f"bin/{tool}"], on_path, package, choose)


class Programs:
    """The files of a compiler as they were when it was opened. A path of None was not found.

    A wrapper can take its flags from anywhere. Each of `wrappers` asks one what it would run now.
    """

    def __init__(
        self,
        paths: Mapping[str, str | None],
        hashes: FileHashes,
        wrappers: Mapping[str, Callable[[], str]] = {},
    ) -> None:
        self._paths, self._hashes, self._wrappers = paths, hashes, wrappers
        self._state = self._look()

    @cached_property
    def parts(self) -> tuple[Binary, ...]:
        return (
            *(_binary(name, path, self._hashes) for name, path in self._paths.items()),
            *(Binary(name, sha256) for name, sha256 in self._state[1].items()),
        )

    def unchanged(self) -> bool:
        return self._look() == self._state

    def _look(self) -> tuple[list[Stamp | None], dict[str, str]]:
        stamps = [stamp_of(path) if path else None for path in self._paths.values()]
        answers = {name: os.fsencode(ask()) for name, ask in self._wrappers.items()}
        return stamps, {name: hashlib.sha256(text).hexdigest() for name, text in answers.items()}

    def compile(
        self, job: Job, command: Sequence[str], variables: Mapping[str, str], output: "Path"
    ) -> Output:
        """What the command wrote to `output`, and its log without the name of that folder."""
        variables = {**variables, "TMPDIR": str(output.parent), "PWD": job.pwd}
        try:
            status, log = run(command, variables, job.directory)
            # nvcc reports the death of a program that it ran as an ordinary failure, so we read its
            # log.
            if status in _NOT_RUN or (status and (not log.strip() or "died due to signal" in log)):
                raise failure(command, f"failed with status {status}", log)
            if not status and not (output.exists() and output.stat().st_size):
                raise failure(command, "wrote nothing", log)
        except ToolchainError as error:
            with forks.delayed():
                from identity.toolchain import scratch
            with contextlib.suppress(OSError):
                kept = scratch.keep(os.path.basename(job.name), job.source)
                raise ToolchainError(f"{error}\nIts input is kept as {kept}") from None
            raise
        log = log.replace(f"{output.parent}/", "")
        if status:
            raise CompileError(f"{job.name} does not compile for {job.arch}:", log)
        findings = () if self.unchanged() else (changed_during_compile(command[0]),)
        return Output(output.read_bytes(), printable(log), {}, findings=findings)


def stamp_of(path: str) -> Stamp | None:
    try:
        return stamp(os.stat(path))
    except OSError:
        return None


def _binary(name: str, path: str | None, hashes: FileHashes) -> Binary:
    try:
        return Binary(name, hashes.sha256(path) if path else None, None, path)
    except OSError:
        return Binary(name, None, None, path)


def run(
    command: Sequence[str], variables: Mapping[str, str], directory: str = ""
) -> tuple[int, str]:
    """The status and all output. Raises ToolchainError if it does not start, crashes or hangs."""
    # The imports are here, since a hit starts no program.
    with forks.delayed():
        import signal
        import subprocess
    timeout = confinement.timeout()
    try:
        with forks.delayed():
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=confinement.environment(variables),
                cwd=directory if os.access(directory, os.X_OK) else None,
                # With a group of its own, the programs that it starts can be ended with it.
                process_group=None if confinement.is_in_foreground else 0,
            )
    except OSError as error:
        raise failure(command, f"cannot be started: {error.strerror}", "") from error
    with process:
        try:
            _running.add(process.pid)
            output = os.fsdecode(process.communicate(timeout=timeout)[0])
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if confinement.is_in_foreground:
                    # It has had the signal too. With its pipe closed, it could not tidy up.
                    process.communicate(timeout=_SECONDS_TO_END)
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            what = confinement.stopped_after(error.timeout)
            raise failure(command, what, os.fsdecode(error.output or b"")) from None
        finally:
            _running.discard(process.pid)
    if process.returncode < 0:
        raise failure(command, f"crashed: {signal.strsignal(-process.returncode)}", output)
    return process.returncode, output


def kill_all() -> None:
    """End the programs that other threads wait for. A terminal's Ctrl-C does not reach them."""
    import signal

    for group in list(_running):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def output_of(command: Sequence[str], variables: Mapping[str, str], directory: str = "") -> str:
    status, output = run(command, variables, directory)
    if status:
        raise failure(command, f"failed with status {status}", output)
    return output


def version_of(path: str, oldest: tuple[int, int], variables: Mapping[str, str] = {}) -> str:
    command = [path, "--version"]
    output = output_of(command, variables)
    if not (match := re.search(r"release (\d+)\.(\d+), V([\d.]+)", output)):
        raise failure(command, "does not name a CUDA release", output)
    if (int(match[1]), int(match[2])) < oldest:
        raise failure(command, "is too old; {}.{} or later is needed".format(*oldest), output)
    return match[3]


def failure(command: Sequence[str], what: str, output: str) -> ToolchainError:
    lines = [f"{command[0]} {what}", f"$ {shlex.join(command)}", printable(output)]
    return ToolchainError("\n".join(lines).rstrip())


def printable(output: str) -> str:
    return os.fsencode(output).decode(errors="replace")
