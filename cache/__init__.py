"""The compile cache."""

from identity.artifacts import Origin
from identity.cache.artifact import Artifact
from identity.cache.compiling.compilation import compile
from identity.cache.external import get_or_build

__all__ = ["Artifact", "Origin", "compile", "get_or_build"]
