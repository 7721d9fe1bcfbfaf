"""`identity verify`"""

from pathlib import Path

import click

from identity import signing
from identity.audit import document, provenance
from identity.cli import flags
from identity.cli.terminal import print_json, say
from identity.files import FileHashes

_FILE = click.Path(path_type=Path, dir_okay=False, exists=True)


@click.command("verify")
@click.argument("signed", type=_FILE)
@click.argument("binaries", nargs=-1, type=_FILE, metavar="[BINARY]...")
@flags.listed(
    "--key", "keys", are_paths=True, required=True, metavar="KEY.pub,...", help="Trusted signers."
)
@flags.as_json
def command(signed: Path, binaries: tuple[Path, ...], keys: tuple[str, ...], as_json: bool) -> None:
    """Check who signed a report, and that each BINARY is one of its subjects."""
    envelope = signing.Envelope.parse(document.parse(document.contents(signed), signed), signed)
    hashes = {str(path): FileHashes().sha256(path) for path in binaries}
    trusted = {path: signing.public_key(path) for path in keys}
    result = provenance.check_signature(envelope, list(trusted.values()), hashes)
    if as_json:
        print_json(result)
    elif result.verified:
        signer = next(path for path, key in trusted.items() if signing.key_id(key) == result.signer)
        say(f"{signed} is signed by {signer} ({result.signer:.16}).")
        for name, subject in result.subjects.items():
            say(f"{name} is its subject {subject}.")
    else:
        for problem in result.problems:
            say(f"{signed} fails: {problem}.")
    raise SystemExit(0 if result.verified else 1)
