"""`identity run`

The command becomes a plain `python SCRIPT`, by exec, so that nothing of it is left to get between
the script and its exit status, signals or tracebacks. startup/sitecustomize.py then calls `inside`.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from identity.cli.outputs import check_outputs
from identity.cli.terminal import say
from identity.errors import InputError
from identity.graph import captured
from identity.integrations import install

_DEFAULT = Path("identity-report.json")
_ORDERS, _PREFIX = "_IDENTITY_RUN", "_IDENTITY_RUN_PREFIX"
# These variables hold the rank and the number of ranks, under torchrun, Open MPI, MPICH and srun.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}

# We keep each different graph with its place of capture, since one in main() is gone by the end.
_captured: dict[tuple[Any, str], None] = {}


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    metavar="REPORT",
    type=click.Path(dir_okay=False, readable=False, writable=True, path_type=Path),
    help=f"Where the report goes; by default {_DEFAULT}. Each rank adds .rankN to the name.",
)
@click.option(
    "--on-stale",
    type=click.Choice(["raise", "warn"]),
    help="What the replay of a stale graph does; by default, raise.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    output: Path | None, on_stale: str | None, is_module: bool, script: str, args: tuple[str, ...]
) -> None:
    """Run SCRIPT under identity.install(), and write the audit report when it ends."""
    if not (is_module or script == "-" or os.path.exists(script)):
        raise InputError(f"{script} cannot be run: there is no such file")
    report = _of_this_rank(output or _DEFAULT)
    check_outputs([report], [script, *args])

    orders = {
        "pid": os.getpid(),
        "report": str(report.absolute()),
        "announce": output is None,
        "on_stale": on_stale,
    }
    folders = [str(Path(__file__).absolute().with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        _ORDERS: json.dumps(orders),
        _PREFIX: sys.prefix,
    }
    python = [sys.executable, *_python_options(), "-m" if is_module else "--"]
    os.execve(sys.executable, [*python, script, *args], environment)


def _of_this_rank(path: Path) -> Path:
    for rank, size in _RANKS.items():
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size) not in (None, "1"):
            return path.with_name(f"{path.stem}.rank{os.environ[rank]}{path.suffix}")
    return path


def _python_options() -> list[str]:
    """What stands before the -m in `python -u -m identity`, as torchrun has it."""
    # Under the `identity` script, any option of Python's came from its installer.
    if not sys.modules["__main__"].__spec__:
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise InputError("a script cannot be run under python -E, -I or -S; call install() in it")
    options = sys.orig_argv[1 : -len(sys.argv)]
    # The options end in the -m, unless it was joined to the name, as in -midentity.
    if not sys.orig_argv[-len(sys.argv)].startswith("-"):
        options[-1] = options[-1].removesuffix("m")
    return [option for option in options if option != "-"]


def inside() -> None:
    """Runs before the script, and in each Python that it starts. Only the first writes a report."""
    orders = json.loads(os.environ[_ORDERS])
    install(on_stale=orders["on_stale"])
    if orders["pid"] != os.getpid():
        return
    captured.observers.append(_keep)
    # The report hashes libraries on a pool of threads, which Python shuts down before `atexit`.
    # The pool's own hook is in this list, and the last to be added runs first.
    import_module("concurrent.futures.thread")
    threading._register_atexit(_report, orders)  # type: ignore[attr-defined]


def _keep(guard: Any) -> None:
    _captured[guard.launches, guard.place] = None


def _report(orders: dict[str, Any]) -> None:
    if orders["pid"] != os.getpid():  # This is a forked child.
        return
    try:
        _write(orders["report"])
    except Exception as error:  # The exit status must stay the script's own.
        say(f"identity: {orders['report']} was not written: {error}", err=True)
    else:
        if orders["announce"]:
            say(f"identity: the report is in {orders['report']}", err=True)
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        # Python dies of SIGINT if the last code that it ran from text was interrupted, and the
        # report's imports have run some since.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _write(path: str) -> None:
    from identity.audit import gather, model, write

    write(gather.from_inside([model.Graph(*graph) for graph in list(_captured)]), path)
