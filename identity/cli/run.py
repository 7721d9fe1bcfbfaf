"""`identity run`

The command becomes a plain `python SCRIPT`, by exec, so that nothing of it is left to get between
the script and its exit status, signals or tracebacks. startup/sitecustomize.py does the rest.
"""

import os
import sys
from pathlib import Path
from typing import Literal

import click

from identity.audit.collect import environment
from identity.audit.running import monitor
from identity.audit.running.orders import Orders
from identity.cli.flags import FILE
from identity.cli.outputs import check_outputs
from identity.errors import InputError
from identity.policies import rules

_DEFAULT = Path("identity-report.json")
# These variables hold the rank and the number of ranks, under torchrun, Open MPI, MPICH and srun.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}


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
@click.option("--rules", "rules_file", type=FILE, help="Record the variables that these rules add.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    output: Path | None,
    on_stale: Literal["raise", "warn"] | None,
    rules_file: Path | None,
    is_module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT under identity.install(), and keep an audit report of it and its workers."""
    if not (is_module or script == "-" or os.path.exists(script)):
        raise InputError(f"{script} cannot be run: there is no such file")
    report = _of_this_rank(output or _DEFAULT)
    check_outputs([report], [script, *args, rules_file])
    python = [sys.executable, *_python_options(), "-m" if is_module else "--"]
    patterns = rules.read(rules_file).variables if rules_file else environment.site_patterns()

    if outer := sys.modules.get("identity.audit.running.recorder"):  # This is in another job.
        outer.stop()
    orders = Orders(os.getpid(), str(report.absolute()), output is None, on_stale, patterns)
    orders = orders._replace(folder=monitor.start(orders))
    os.execve(sys.executable, [*python, script, *args], orders.added_to(os.environ))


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
