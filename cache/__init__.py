"""The compile cache."""

from identity.cache.artifact import Artifact, Origin
from identity.cache.compiling.compilation import compile
from identity.cache.external import get_or_build

__all__ = ["Artifact", "Origin", "compile", "get_or_build"]
