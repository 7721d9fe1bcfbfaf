"""`identity ledger`"""

from collections import defaultdict
from pathlib import Path

import click

from identity.cli import flags
from identity.cli.terminal import print_json, say
from identity.errors import InputError
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger.entries import Entry, Key, Ledger, Outcome
from identity.records import to_json


@click.command("ledger")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--all", "everything", is_flag=True, help="Also results that later ones overturned.")
@click.option("--forget", metavar="KEY", help="First remove the claim whose key starts so.")
@flags.as_json
def command(file: Path | None, everything: bool, forget: str | None, as_json: bool) -> None:
    """Show which claims were verified. FILE is by default the nearest identity-ledger.json."""
    file = file or ledger_file.find()
    if not file.exists():
        raise InputError(f"there is no ledger at {file}; identity.verify.check writes one")
    if forget is not None:
        ledger_file.update(file, lambda ledger: _without(ledger, forget))
    ledger = ledger_file.read(file)
    entries = ledger.entries if everything else ledger.standing()
    if as_json:
        return print_json({"entries": [{"digest": e.key.digest, **to_json(e)} for e in entries]})
    groups: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[_heading(entry.key)].append(entry)
    for heading, members in groups.items():
        say(heading)
        for member in members:
            say(f"  {_line(member)}")
    outcomes = [entry.outcome for entry in entries]
    return say(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in Outcome))


def _heading(key: Key) -> str:
    launch = [f"{name} {'x'.join(map(str, sizes))}" for name, sizes in key.launch.items()]
    what = ", ".join([f"code {key.code or 'unknown':.12}", *launch])
    return f"{key.name} ({what}) on {key.platform.device}, driver {key.platform.driver}"


def _line(entry: Entry) -> str:
    what = f"{entry.key.digest:.12}  {entry.key.dtype:8}  {entry.key.claim:12}"
    return f"{what}  {entry.outcome:4}  {entry.time:.10}  {entry.evidence}"


def _without(ledger: Ledger, prefix: str) -> Ledger:
    keys = {entry.key.digest for entry in ledger.entries if entry.key.digest.startswith(prefix)}
    if len(keys) != 1 or not prefix:
        raise InputError(f"{len(keys)} keys start with {prefix!r}; give one from the first column")
    return Ledger(tuple(entry for entry in ledger.entries if entry.key.digest not in keys))
