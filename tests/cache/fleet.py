"""Several machines on one: each has a store of its own, and perhaps a key."""

import contextlib
import os
import socket
import threading
from pathlib import Path

from identity import errors, signing
from identity.runtime import registry


class Fleet:
    def __init__(self, folder, monkeypatch):
        self.folder, self._patch, self._machines = folder, monkeypatch, 0
        # A fault of the remote would otherwise be in the reports of later tests.
        monkeypatch.setattr(registry, "_findings", {})

    def key(self, name="ci"):
        if not (path := self.folder / f"{name}.key").exists():
            signing.generate(path)
        return str(path)

    def new_machine(self, signs=None, trusts=("ci",)):
        self._machines += 1
        self._patch.setenv("IDENTITY_CACHE_DIR", str(self.folder / f"store-{self._machines}"))
        self._patch.setenv("IDENTITY_SIGNING_KEY", self.key(signs) if signs else "")
        trusted = os.pathsep.join(f"{self.key(name)}.pub" for name in trusts)
        self._patch.setenv("IDENTITY_TRUSTED_KEYS", trusted)
        errors._warned.clear()

    def use_s3(self, port, user="writer", bucket="kernels", userinfo=""):
        """Dummy credentials and an endpoint on loopback, whatever this machine has set."""
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            self._patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://{userinfo}127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "*",
            "IDENTITY_REMOTE": f"s3://{bucket}/{self.folder.name}-{os.getpid()}",
        }
        for name, value in settings.items():
            self._patch.setenv(name, value)


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@contextlib.contextmanager
def server(handle):
    """A server on loopback that hands each connection to `handle`. Yields its port."""
    connections = []

    def quietly(connection):
        with contextlib.suppress(OSError):
            handle(connection)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                connections.append(listener.accept()[0])
                threading.Thread(target=quietly, args=connections[-1:], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for connection in connections:
                connection.close()
