"""The modules that CuPy loads without our cache: from its own compilers, or from a file."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from identity.artifacts import ArtifactIdentity, Kind
from identity.cuda.cubins import MAGIC
from identity.integrations.loads import harmlessly
from identity.patching import wrap
from identity.runtime import registry
from identity.runtime.registry import Loaded, Loader

_FATBIN = b"\x50\xed\x55\xba"
_PTX_PATHS = re.compile(rb"^[ \t]*(//|\.file\s).*\n", re.MULTILINE)


def attach(cupy: Any, undo: ExitStack) -> None:
    wrap(undo, cupy._core.raw, "_get_raw_module", _get_raw_module)


def register(module: Any, name: str, image: bytes | None, variant: str | None = None) -> None:
    if image is None or image.startswith(MAGIC):
        registry.add(module.ptr, Loaded(Loader.CUPY, image, owner=module))
        registry.add_kernel(Loader.CUPY, name, image, variant=variant)
        return
    kind = Kind.FATBIN if image.startswith(_FATBIN) else Kind.PTX
    digest = hashlib.sha256(_PTX_PATHS.sub(b"", image) if kind is Kind.PTX else image).hexdigest()
    code = ArtifactIdentity(None, kind, digest)
    registry.add(module.ptr, Loaded(Loader.CUPY, code, owner=module))
    registry.add_kernel(Loader.CUPY, name, digest, variant=variant)


def _get_raw_module(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    module = original(*arguments, **keywords)
    source, path = arguments[:2]
    # CuPy remembers a module by its path, and does not read the file again.
    if source is None and not registry.get(module.ptr, Loader.CUPY):
        with harmlessly("CuPy"):
            image = None
            with suppress(OSError):  # The code is then unknown.
                image = Path(path).read_bytes()
            register(module, os.path.basename(path), image)
    return module
