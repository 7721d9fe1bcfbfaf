"""`identity run`

The command becomes a plain `python SCRIPT`, by exec, so that nothing of it is left to get between
the script and its exit status, signals or tracebacks. startup/sitecustomize.py does the rest.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import click

from identity import settings
from identity.audit import document, pinning
from identity.audit.collect import environment
from identity.audit.running import monitor
from identity.audit.running.orders import Orders
from identity.cli import flags
from identity.cli.flags import FILE
from identity.cli.outputs import check_outputs, check_script
from identity.errors import InputError
from identity.policies import rules
from identity.trace.plan import Plan, ranges

_DEFAULT = Path("identity-report.json")
_DEFAULT_IF_PINNED = Path("identity-report-pinned.json")  # A run must not overwrite its own pin.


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
@flags.listed(
    "--watch",
    metavar="NAME,...",
    help="Watch a global of the script, such as model or args.scale, or MODULE:NAME. "
    "It is looked up at each capture.",
)
@click.option(
    "--policies/--no-policies",
    default=None,
    help="Whether a change of policy makes a graph stale. By default a declared policy's does, "
    "and a change of PyTorch's settings only warns.",
)
@click.option("--rules", "rules_file", type=FILE, help="Record the variables that these rules add.")
@click.option("--trace", is_flag=True, help="Record each step's tensors, for `diff`.")
@click.option(
    "--trace-ops",
    metavar="STEPS",
    multiple=True,
    help="Trace, and record each operation of these steps too, such as 7 or 0,5-9.",
)
@click.option(
    "--pin",
    metavar="REPORT",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Make this report's tuning choices again, without timing.",
)
@click.option(
    "--strict",
    is_flag=True,
    help="Fail on a tuning choice that is not pinned, on a kernel that cannot be cached, and on "
    "any change that a graph's guard would only warn of.",
)
@click.option("--plan", "given_plan", hidden=True)  # `reproduce` asks for more than users can.
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    output: Path | None,
    on_stale: Literal["raise", "warn"] | None,
    watch: tuple[str, ...],
    policies: bool | None,
    rules_file: Path | None,
    trace: bool,
    trace_ops: tuple[str, ...],
    pin: Path | None,
    strict: bool,
    given_plan: str | None,
    is_module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT under identity.install(), and keep an audit report of it and its workers."""
    settings.check()
    for name in watch:
        _check_name(name)
    check_script(script, is_module)
    report = pinning.of_this_rank(output or _DEFAULT)
    if pin:
        pinned = document.contents(pin := pinning.find(pin))
        pinning.choices(document.from_bytes(pinned, pin), pin)
        if output is None and report.exists() and report.samefile(pin):
            report = pinning.of_this_rank(_DEFAULT_IF_PINNED)
    check_outputs([report], [script, *args, rules_file, pin])
    python = [sys.executable, *_python_options(), "-m" if is_module else "--"]
    patterns = rules.read(rules_file).variables if rules_file else environment.site_patterns()
    plan = _plan(report, trace_ops) if trace or trace_ops else None
    if given_plan:
        plan = Plan(*json.loads(given_plan))

    if outer := sys.modules.get("identity.audit.running.recorder"):  # This is in another job.
        outer.stop()
    orders = Orders(os.getpid(), str(report.absolute()), output is None, on_stale, patterns)
    orders = orders._replace(watch=watch, policies=policies)
    orders = orders._replace(folder=monitor.start(orders), trace=plan, strict=strict)
    if pin:
        orders = orders._replace(pin=(str(pin), _kept(pin, pinned, orders.folder)))
    os.execve(sys.executable, [*python, script, *args], orders.added_to(os.environ))


def _check_name(name: str) -> None:
    *module, path = name.split(":", 1)
    if module and module[0].endswith(".py"):
        raise InputError(
            f"--watch {name!r} names a file; write {path} for a global of the script, or "
            f"MODULE:{path} for one of a module that it imports"
        )
    if not all(word.isidentifier() for part in (*module, path) for word in part.split(".")):
        raise InputError(
            f"--watch {name!r} is not a name; give a dotted name, such as "
            "model, args.scale or package.module:model"
        )


def _kept(pin: Path, contents: bytes, folder: str | None) -> str:
    """A copy in the job's folder, since workers read it later, when the file may have changed."""
    if not folder:
        return str(pin.absolute())
    (copy := Path(folder, "pin")).write_bytes(contents)
    return str(copy)


def _plan(report: Path, steps: Sequence[str]) -> Plan:
    from identity.trace import folder

    operations = [each for text in steps for each in ranges(text)]
    if not document.is_replaceable(report):
        raise InputError(f"a trace is kept beside its report, so {report} must be a plain file")
    return folder.begin(report, operations)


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
