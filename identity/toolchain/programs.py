"""Compilers that are programs: finding them, knowing when they change, and running them."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from identity import settings
from identity.errors import CompileError, ToolchainError
from identity.files import FileHashes, Stamp, stamp
from identity.libraries import Binary
from identity.toolchain import discovery
from identity.toolchain.job import Job

DEFAULT_TIMEOUT = 1800  # The unit is seconds. A CUTLASS kernel can take many minutes.
# A shell gives these statuses for a program that did not start or was killed. 255 is left out,
# because ptxas exits with it on a wrong source.
_NOT_RUN = range(126, 255)

# A program sees these, and the variables that are in its key. No other can shape its output.
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "HOME")

# A worker forked while a program starts would inherit its pipes, and we would wait for the worker.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


def find(tool: str, override: str, package: str) -> discovery.Found:
    def on_path() -> discovery.Found | None:
        path = shutil.which(tool)
        return discovery.Found(os.path.abspath(path), "PATH") if path else None

    return discovery.find(tool, override, [f"bin/{tool}"], on_path, package)


def environment(names: Sequence[str]) -> dict[str, str]:
    return {name: value for name in names if (value := settings.text(name))}


class Programs:
    """The files of a compiler as they were when it was opened. A path of None was not found."""

    def __init__(self, paths: Mapping[str, str | None], hashes: FileHashes) -> None:
        self._paths = paths
        self._stamps = self._look()
        self.parts = tuple(_binary(name, path, hashes) for name, path in paths.items())

    def unchanged(self) -> bool:
        return self._look() == self._stamps

    def _look(self) -> list[Stamp | None]:
        return [
            stamp(os.stat(path)) if path and os.path.exists(path) else None
            for path in self._paths.values()
        ]

    def compile(
        self, job: Job, command: Sequence[str], variables: Mapping[str, str], output: Path
    ) -> tuple[bytes, str]:
        """What the command wrote to `output`, and its log without the name of that folder."""
        try:
            status, log = run(command, {**variables, "TMPDIR": str(output.parent)})
            # nvcc reports the death of a program that it ran as an ordinary failure, so we read its
            # log.
            if status in _NOT_RUN or (status and (not log.strip() or "died due to signal" in log)):
                raise failure(command, f"failed with status {status}", log)
            if not status and not (output.exists() and output.stat().st_size):
                raise failure(command, "wrote nothing", log)
            if not self.unchanged():
                raise failure(command, "was replaced while it ran; compile again", log)
        except ToolchainError as error:
            raise ToolchainError(f"{error}\nIts input is kept as {_kept(job)}") from None
        log = log.replace(f"{output.parent}/", "")
        if status:
            raise CompileError(f"{job.name} does not compile for {job.arch}:", log)
        return output.read_bytes(), log


def _binary(name: str, path: str | None, hashes: FileHashes) -> Binary:
    try:
        return Binary(name, hashes.sha256(path) if path else None, None, path)
    except OSError:
        return Binary(name, None, None, path)


def _kept(job: Job) -> str:
    suffix = os.path.splitext(job.name)[1]
    descriptor, path = tempfile.mkstemp(suffix, "identity-failed-")
    with open(descriptor, "wb") as file:
        file.write(job.source)
    return path


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    try:
        # We avoid TemporaryDirectory, because a forked worker would remove it at its exit.
        folder = tempfile.mkdtemp(prefix="identity-")
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise ToolchainError(f"a temporary file cannot be written; see TMPDIR: {error}") from error


def run(command: Sequence[str], variables: Mapping[str, str]) -> tuple[int, str]:
    """The status and all output. Raises ToolchainError if it does not start, crashes or hangs."""
    timeout = settings.seconds("IDENTITY_COMPILE_TIMEOUT", DEFAULT_TIMEOUT)
    try:
        with _starting:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**environment(_PASSED_ON), **variables},
                # With a group of its own, the programs that it starts can be ended with it.
                process_group=0,
            )
    except OSError as error:
        raise failure(command, f"cannot be started: {error.strerror}", "") from error
    with process:
        try:
            output = os.fsdecode(process.communicate(timeout=timeout or None)[0])
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            what = f"was stopped after {timeout:g} s (IDENTITY_COMPILE_TIMEOUT)"
            raise failure(command, what, os.fsdecode(error.output or b"")) from None
    if process.returncode < 0:
        raise failure(command, f"crashed: {signal.strsignal(-process.returncode)}", output)
    return process.returncode, output


def output_of(command: Sequence[str], variables: Mapping[str, str]) -> str:
    status, output = run(command, variables)
    if status:
        raise failure(command, f"failed with status {status}", output)
    return output


def version_of(path: str, oldest: tuple[int, int]) -> str:
    command = [path, "--version"]
    output = output_of(command, {})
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
