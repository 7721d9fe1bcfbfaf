"""The identities of compiled code."""

import enum
from collections import Counter

from identity.errors import InputError
from identity.libraries import Binary
from identity.records import added, incidental, label, record


class Kind(enum.StrEnum):
    CUBIN = "cubin"
    PTX = "ptx"
    LTOIR = "ltoir"
    FATBIN = "fatbin"
    OBJECT = "object"  # host code with device code inside it, for a linker
    OPAQUE = "opaque"  # whatever a framework's own compiler made


class Origin(enum.StrEnum):
    COMPILED = "compiled"
    MEMORY = "memory"
    DISK = "disk"
    REMOTE = "remote"


@record("identity.artifact")
class ArtifactIdentity:
    key: str | None  # None if it may not be cached
    kind: Kind
    digest: str
    # For a framework's cubin: the digest that files from the first release know it by.
    former_digest: str | None = added(default=None, role=incidental)


# A kernel's code is an artifact, ours or a framework's, or else the library that holds it.
Code = ArtifactIdentity | Binary


@record("identity.named-artifact")
class NamedArtifact:
    name: str = label()
    artifact: ArtifactIdentity


@record("identity.artifact-set")
class ArtifactSet:
    """Artifacts that belong together, in order, each under a name of its own."""

    members: tuple[NamedArtifact, ...]

    def __attrs_post_init__(self) -> None:
        for name, count in Counter(member.name for member in self.members).items():
            if count > 1:
                raise InputError(f"an artifact set holds {count} artifacts named {name!r}")

    @classmethod
    def of(cls, *members: tuple[str, ArtifactIdentity]) -> "ArtifactSet":
        return cls(tuple(NamedArtifact(*member) for member in members))
