"""`identity ledger`"""

from pathlib import Path

import click

from identity.cli import flags
from identity.cli.terminal import print_json, print_table, say
from identity.errors import InputError
from identity.policies import ledger_file
from identity.policies.ledger import Entry, Ledger, Outcome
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
    if entries:
        header = "key name dtype claim result code device driver time evidence"
        print_table(map(_row, entries), header.split())
    outcomes = [entry.outcome for entry in entries]
    return say(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in Outcome))


def _row(entry: Entry) -> tuple[str, ...]:
    key = entry.key
    what = key.digest[:12], key.name, key.dtype, key.claim, entry.outcome
    where = (key.code or "unknown")[:12], key.platform.device, key.platform.driver
    return *what, *where, entry.time, entry.evidence


def _without(ledger: Ledger, prefix: str) -> Ledger:
    keys = {entry.key.digest for entry in ledger.entries if entry.key.digest.startswith(prefix)}
    if len(keys) != 1 or not prefix:
        raise InputError(f"{len(keys)} keys start with {prefix!r}; give one from the first column")
    return Ledger(tuple(entry for entry in ledger.entries if entry.key.digest not in keys))
