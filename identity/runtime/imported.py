"""The project's own Python files, by the content that they had when they were imported.

People edit a script while it runs, so its hash at the end of the run would be of other code.
"""

import contextlib
import hashlib
import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple
from zipimport import zipimporter

from identity.patching import wrap

# PyTorch and Triton import more of themselves when their caches are cold, and Triton builds two
# modules in a temporary folder.
_NEVER_OWN = ("identity", "sitecustomize", "torch", "triton", "cuda_utils", "__triton_launcher")
_PYTHON = (f"{os.path.dirname(os.__file__)}/", f"{sys.prefix}/bin/")


class File(NamedTuple):
    module: str
    sha256: str | None
    path: str


_files: dict[File, None] | None = None  # None unless imports are being followed
_names: set[str] = set()  # the modules that have been looked at
_since = 0.0


def follow(undo: ExitStack) -> None:
    global _files, _since
    _files, _since = {}, time.time()
    undo.callback(_stop)
    # The loader calls this just before it reads a file. It is not on the stack while that runs.
    wrap(undo, SourceFileLoader, "path_stats", _before_reading)
    # runpy, profilers and debuggers open a script with this.
    wrap(undo, io, "open_code", _before_running)
    _catch_up()
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    # At start-up, the script has not been given its __file__ yet.
    script = "".join(sys.argv[:1])
    if "__file__" in main:
        return
    if sys.argv[:1] == ["-"]:  # A script on stdin cannot be read twice.
        _add("__main__", "<stdin>", None)
    elif os.path.isfile(script) and is_own("__main__", script := os.path.abspath(script)):
        _add("__main__", script, _hash(script))


def files() -> list[File] | None:
    """None unless `install` is in force. It may be called from any thread."""
    if (found := _files) is None:
        return None
    _catch_up()
    return list(found.copy())


def revision() -> int:
    return len(_files or ())


def _stop() -> None:
    global _files
    _files = None
    _names.clear()


def _before_reading(original: Callable[..., Any], loader: Any, path: str) -> Any:
    with contextlib.suppress(Exception):  # An import must never fail for us.
        _names.add(loader.name)
        if is_own(loader.name, path):
            _add(loader.name, path, _hash(path))
    return original(loader, path)


def _before_running(original: Callable[[str], Any], path: str) -> Any:
    file = original(path)
    with contextlib.suppress(Exception):
        name, whole = os.path.basename(path).removesuffix(".py"), os.path.abspath(path)
        if is_own(name, whole) and whole not in _paths() and os.path.isfile(whole):
            _add(name, whole, _hash(whole))
    return file


def _paths() -> set[str]:
    return {file.path for file in (_files or {}).copy()}


def _catch_up() -> None:
    """Adds the modules that came before us, or by another loader: extensions, or pytest's."""
    for name, module in sys.modules.copy().items():
        if name in _names or not issubclass(type(module), ModuleType):
            continue
        # Any other way to an attribute would make a lazy module load itself.
        attributes = object.__getattribute__(module, "__dict__")
        if not isinstance(path := attributes.get("__file__"), str):
            continue
        _names.add(name)
        # Inductor's compiled modules are named as parts of packages that do not exist.
        if name.partition(".")[0] not in sys.modules or not is_own(name, path):
            continue
        if os.path.abspath(path) in _paths():
            continue
        if os.path.isfile(path):
            # multiprocessing gives the script another name in a worker.
            _add(name.replace("__mp_main__", "__main__"), path, _late_hash(path))
        elif isinstance(loader := attributes.get("__loader__"), zipimporter):
            _add(name, path, _hash_in_zip(loader, path))


def _hash_in_zip(loader: zipimporter, path: str) -> str | None:
    with contextlib.suppress(Exception):
        if os.stat(loader.archive).st_ctime <= _since:
            return hashlib.sha256(loader.get_data(path)).hexdigest()
    return None


def _late_hash(path: str) -> str | None:
    with contextlib.suppress(OSError):
        if path.endswith(".so"):  # An extension may have been built during the run.
            from identity.cuda import device_code

            return device_code.loaded_digest(path)
        if os.stat(path).st_ctime <= _since:
            return _hash(path)
    return None


def _add(name: str, path: str, sha256: str | None) -> None:
    if _files is not None:
        _files[File(name, sha256, os.path.abspath(path))] = None


def _hash(path: str) -> str | None:
    with contextlib.suppress(OSError), io.FileIO(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


@cache
def is_own_code(name: str, path: str) -> bool:
    """As `is_own`, for code that may have no file. Such code counts only if it is the script."""
    return (name == "__main__" or not path.startswith("<")) and is_own(name, path)


def is_own(name: str, path: str) -> bool:
    """All but Python's own library, and what pip installed from an index."""
    package = name.partition(".")[0]
    if package in _NEVER_OWN:
        return False
    for marker in ("/site-packages/", "/dist-packages/"):
        site, found, below = path.rpartition(marker)
        if found:
            return below.partition("/")[0] in _installed(site + marker, from_index=False)
    if path.startswith(_PYTHON):
        return False
    # `pip install --target` puts packages into any folder.
    site, found, below = path.rpartition(f"/{package}")
    return (package + below).partition("/")[0] not in _installed(site + "/", from_index=True)


@cache
def _installed(site: str, *, from_index: bool) -> frozenset[str]:
    """What pip put into a folder: from an index or a wheel, or else from a folder or repository."""
    names: set[str] = set()
    for folder in os.listdir(site) if os.path.isdir(site) else ():
        if folder.endswith(".dist-info"):
            origin = _text(f"{site}{folder}/direct_url.json")
            if from_index != ('"dir_info"' in origin or '"vcs_info"' in origin):
                lines = _text(f"{site}{folder}/RECORD").splitlines()
                names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset(name for name in names if not name.startswith("__editable__"))


def _text(path: str) -> str:
    with contextlib.suppress(OSError), io.FileIO(path) as file:
        return file.read().decode(errors="replace")
    return ""
