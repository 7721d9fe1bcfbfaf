"""Imported entries are indexed twice, so that a machine with no compiler can find them too."""

from identity.cache.artifact import Artifact
from identity.cache.keys import Request, any_release
from identity.cache.local import lookup
from identity.cache.local.entries import EntryType, slot
from identity.cache.local.store import Store
from identity.records import replace


def save(store: Store, artifact: Artifact) -> bool:
    """Store an entry of a bundle. Returns whether that worked."""
    if not lookup.save(store, artifact):
        return False
    if artifact.inputs is None:
        return True
    return lookup.index(store, slot(EntryType.INDEX, portable_request(artifact)), str(artifact.key))


def portable_request(artifact: Artifact) -> Request:
    """The artifact's request, without the parts that only an installed compiler can supply."""
    assert artifact.inputs is not None
    request = artifact.inputs.request
    folders = request.folders - (artifact.toolkit_roots or 0)
    return replace(request, compiler=any_release(request.compiler.name), folders=folders)
