"""A compiler's log names files, and a hit's log must name those of the checkout that asks."""

import os
import re

import attrs

from identity.cache.artifact import Artifact
from identity.headers.manifest import locate, rooted

# A relative path could be any word, so it is taken only where a compiler puts a file's name.
_BEFORE_RELATIVE = r'(?:^|(?<= from )|(?<= of )|(?<= of "))'
_BEFORE_ABSOLUTE = r"(?<![\w./-])(?=/)"
_AFTER = r"(?![\w/-]|\.\w)"


def moved(artifact: Artifact, roots: tuple[str, ...]) -> Artifact:
    """The artifact, as it is for the same files below other `roots`."""
    log = artifact.log
    if log and artifact.inputs and roots != artifact.roots:
        names = (*artifact.inputs.manifest.files, rooted(0, artifact.name))
        pairs = {locate(name, artifact.roots): locate(name, roots) for name in names}
        paths = {os.path.normpath(old): new for old, new in pairs.items()} | pairs
        if shown := sorted((path for path in paths if path in log), key=len, reverse=True):
            either = "|".join(map(re.escape, shown))
            pattern = f"(?:{_BEFORE_RELATIVE}|{_BEFORE_ABSOLUTE})(?:{either}){_AFTER}"
            log = re.sub(pattern, lambda match: paths[match[0]], log, flags=re.MULTILINE)
    return attrs.evolve(artifact, roots=roots, log=log)
