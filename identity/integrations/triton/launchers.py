"""The extension modules that Triton builds with the C compiler, to load and launch its kernels."""

import hashlib
import os
import subprocess
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from triton.runtime import build

from identity.cache import described
from identity.errors import warn
from identity.integrations.triton import files, keys
from identity.patching import replace, wrap

# These include only Triton's headers and Python's. Any other module is left to Triton.
_OURS = ("__triton_launcher", "cuda_utils")
# It gives the path that Triton's own cache has for the module that is about to be built, if any.
_unchecked = ContextVar[Callable[[], str | None]]("unchecked", default=lambda: None)


class _Cache:
    """Has none of our modules, so that Triton asks for each to be built."""

    def __init__(self, tritons: Callable[[], Any]) -> None:
        self._tritons = tritons

    def get_file(self, name: str) -> Any:
        if name.partition(".")[0] not in _OURS:
            return self._tritons().get_file(name)
        _unchecked.set(lambda: self._tritons().get_file(name))
        return None

    def put(self, data: bytes, name: str, binary: bool = True) -> Any:
        if name.partition(".")[0] not in _OURS:
            return self._tritons().put(data, name, binary)
        return files.place(hashlib.sha256(data).hexdigest(), {name: data})[name]


def attach(_: Any, undo: ExitStack) -> None:
    wrap(undo, build, "get_cache_manager", lambda original, key: _Cache(lambda: original(key)))
    parameters = "name", "src", "srcdir", "library_dirs", "include_dirs", "libraries", "ccflags"
    wrap(undo, build, "_build", _build, *parameters)
    replace(undo, build, "tempfile", files.TemporaryFiles())


def _build(
    original: Callable[..., str], name: str, source: str, folder: str, *rest: Any, **keywords: Any
) -> str:
    if name not in _OURS:
        return original(name, source, folder, *rest, **keywords)
    inputs = {
        "source": hashlib.sha256(Path(source).read_bytes()).hexdigest(),
        "libraries and flags": repr(rest[2:4]),
        "triton": keys.build(),
        "python": sysconfig.get_config_var("EXT_SUFFIX"),
        "libc": str(os.confstr("CS_GNU_LIBC_VERSION")),
    }
    path = Path(folder, f"{name}.so")

    def compile_it() -> dict[str, bytes]:
        return {path.name: Path(original(name, source, folder, *rest, **keywords)).read_bytes()}

    try:
        outputs = described.get_or_build(name, inputs, compile_it, lambda: True)
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        # An image without a C compiler may come with Triton's cache filled.
        if not (cached := _unchecked.get()()):
            raise
        message = f"Triton's {name} cannot be built, so the one in its cache is loaded unchecked"
        warn(f"{message}; import a bundle, or install a C compiler ({error})", once=_build)
        return cached
    path.write_bytes(outputs[path.name])
    return str(path)
