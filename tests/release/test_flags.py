"""Every command takes the flags and arguments that it was released with."""

import click
import pytest

from identity.cli import main

# "=" takes a value, "..." may be repeated, and "!" is required. An argument is in angle brackets.
BUILD = (
    "-I=... -D=... --option=... --arch=... --kind=cubin|ptx|ltoir|fatbin|object "
    "--compiler=nvrtc|nvcc|tileiras --name-expression=..."
)
COMMANDS = {
    "": "--version",
    "audit": f"<sources>... {BUILD} --json -o= --html= --pid= --from= --rules= --against= "
    "--rebuild --sign=",
    "bridge": "--job=! --done=! --ram= --bridge --in= --out= --once --poll-ms=",
    "cache": "",
    "cache clear": "--json",
    "cache explain": f"<source>! {BUILD} --json",
    "cache export": "<bundle>! --key= --name=... --arch=... --json",
    "cache import": "<bundle>! --trust=... --json",
    "cache list": "--json",
    "cache prune": "--max-size= --json",
    "cache stats": "--json",
    "cache verify": "--repair --json",
    "cache warm": "--rules= --arch=... -j= --jobs= --json",
    "compile": f"<source>! -o=! {BUILD} --json",
    "diff": "<files>...! --json --html=",
    "keygen": "<key>",
    "ledger": "<file> --all --forget= --json",
    "reproduce": "--against= --steps= --json --html= -m <script>! <args>...",
    "run": "-o= --output= --on-stale=raise|warn -m <script>! <args>...",
    "selftest": "--bench --json",
    "verify": "<signed>! <binaries>... --key=...! --json",
    "wrap": "<words>...!",
}
# A release may add a flag, but never change or remove one.
ADDED = {
    "audit": {"--build="},
    "cache explain": {"<arguments>..."},
    "cache list": {"--limit="},
    "run": {
        *("--rules=", "--trace", "--trace-ops=...", "--pin=", "--strict", "--plan="),
        *("--watch=...", "--policies"),
    },
}


def spellings(parameter):
    marks = "..." if parameter.multiple or parameter.nargs == -1 else ""
    marks += "!" if parameter.required else ""
    if isinstance(parameter, click.Argument):
        return [f"<{parameter.name}>{marks}"]
    value = "" if parameter.is_flag else "=" + "|".join(getattr(parameter.type, "choices", ()))
    return [flag + value + marks for flag in parameter.opts]


def walk(command, *path):
    yield " ".join(path), command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from walk(command.get_command(context, name), *path, name)


def test_every_command_is_listed():
    assert dict(walk(main)).keys() == COMMANDS.keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_flags(name):
    parameters = dict(walk(main))[name].params
    found, added = [text for each in parameters for text in spellings(each)], ADDED.get(name, set())
    assert [text for text in found if text not in added] == COMMANDS[name].split()
    assert added <= set(found)
