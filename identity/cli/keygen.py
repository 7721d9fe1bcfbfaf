"""`identity keygen`"""

from pathlib import Path

import click

from identity import signing
from identity.cli.terminal import say


@click.command("keygen")
@click.argument("key", type=click.Path(path_type=Path), default="identity.key")
def command(key: Path) -> None:
    """Make an Ed25519 key pair, KEY and KEY.pub. Nothing is overwritten."""
    public = signing.generate(key)
    say(f"{key}: the private key; keep it secret")
    say(f"{public}: the public key, {signing.key_id(signing.public_key(public)):.16}")
