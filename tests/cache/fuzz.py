"""Whatever the bytes, a parser answers or raises Damaged. With atheris installed:

python -m tests.cache.fuzz envelope|bundle -max_total_time=300
"""

import contextlib
import hashlib
import io
import itertools
import struct
import sys
import tempfile
from pathlib import Path

import msgpack
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from identity import signing
from identity.artifacts import Origin
from identity.cache import envelope
from identity.cache.artifact import from_entry, to_entry
from identity.cache.compiling import no_compiler
from identity.cache.compiling.logs import moved
from identity.cache.envelope import Damaged
from identity.cache.local import lookup
from identity.cache.shared import container
from identity.records import digest
from identity.toolchain.job import Job
from tests.support import REPO

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
SIGNER = signing.key_id(KEY.public_key())
SAMPLE = (REPO / "fixtures/kernels-v1.bundle").read_bytes()
PUBLIC = signing.public_key(REPO / "fixtures/fleet.pub")
TRUSTED = {SIGNER: KEY.public_key(), signing.key_id(PUBLIC): PUBLIC}


def read(bundle):
    file = io.BytesIO(bundle)
    return list(
        container.read_artifacts(
            file, container.read_table(file, container.Purpose.BUNDLE, TRUSTED)
        )
    )


def sealed(metadata, key="00" * 32):
    """An envelope with a good checksum, which no mutation would get past."""
    header = (envelope.MAGIC, envelope.SINGLE, bytes.fromhex(key), b"ptx", len(metadata), 0)
    body = struct.pack("<8sI32s16sQQ", *header) + metadata
    return body + hashlib.sha256(body).digest()


def bundled(metadata):
    """A bundle with a good signature and, if the metadata have inputs, their key."""
    key = "00" * 32
    with contextlib.suppress(Exception):
        key = digest(from_entry(envelope.unseal(sealed(metadata), key), Origin.DISK).inputs)
    entry = sealed(metadata, key)
    head = struct.pack("<16sI32sI", container.Purpose.BUNDLE.value, 1, bytes.fromhex(SIGNER), 1)
    head += struct.pack("<32sQ32s", bytes.fromhex(key), len(entry), hashlib.sha256(entry).digest())
    return head + KEY.sign(head) + entry


def grafted(data):
    """Real metadata, with data[1:] in place of the name or value that data[0] picks."""
    places = itertools.count()

    def pack(value):
        if next(places) == data[0]:
            return data[1:]
        if isinstance(value, dict):
            parts = (pack(part) for pair in value.items() for part in pair)
            return msgpack.Packer().pack_map_header(len(value)) + b"".join(parts)
        if isinstance(value, list):
            return msgpack.Packer().pack_array_header(len(value)) + b"".join(map(pack, value))
        return msgpack.packb(value)

    return pack(METADATA[-1]) if data else b""


def try_envelope(data):
    checksum = hashlib.sha256(data).digest()
    for candidate in (data, data + checksum, sealed(data), sealed(grafted(data))):
        with contextlib.suppress(Damaged):
            from_entry(envelope.unseal(candidate, "00" * 32), Origin.DISK)


def try_bundle(data):
    """What is accepted must also survive being stored and looked up."""
    for candidate in (data, bundled(data), bundled(grafted(data))):
        try:
            artifacts = read(candidate)
        except Damaged:
            continue
        for artifact in artifacts:
            envelope.seal(to_entry(artifact))
            lookup.files_of(artifact)
            if artifact.inputs:
                digest(no_compiler.portable_request(artifact))
                no_compiler._expected(artifact)
                request = artifact.inputs.request
                job = Job({}, b"", artifact.name, "", request.kind, (), (), artifact.roots)
                lookup.confirm(artifact, request, job)
                moved(artifact, tuple(f"/new/{root}" for root in artifact.roots))


METADATA = [to_entry(artifact).metadata for artifact in read(SAMPLE)]

if __name__ == "__main__":
    import atheris

    target, packed = globals()[f"try_{sys.argv[1]}"], list(map(msgpack.packb, METADATA))
    with tempfile.TemporaryDirectory() as corpus:
        grafts = (bytes([place]) + msgpack.packb("0:v.h") for place in range(128))
        for number, seed in enumerate([SAMPLE, *packed, sealed(packed[0])[:-32], *grafts]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.instrument_all()
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], target)
        atheris.Fuzz()
