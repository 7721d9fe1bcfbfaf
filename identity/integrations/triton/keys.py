"""Everything that the output of `triton.compile` depends on. No input holds a path of its own."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton import knobs
from triton._C import libtriton
from triton.backends.nvidia.compiler import get_ptxas

from identity import forks
from identity.cache.local import store as stores
from identity.files import FileHashes, stamp
from identity.integrations.triton.reads import Reads, Unbounded, short_hash

_LOADED = stamp(os.stat(libtriton.__file__))
_hashes = FileHashes()  # for when the cache is off


def of_kernel(
    source: Any, target: Any, options: Mapping[str, Any], variables: Any
) -> dict[str, str]:
    """`source` is an ASTSource, or the path of a file of IR. Raises Unbounded."""
    parsed = triton.compiler.make_backend(target).parse_options(dict(options))
    _refuse_what_edits_the_output(parsed)
    reads, given = Reads(), dict(vars(parsed))
    libraries = dict(given.pop("extern_libs"))
    inputs = {
        "arch": f"sm_{target.arch}",
        "triton": build(),
        "ptxas": _tool(get_ptxas(target.arch).path),
        **{name: of_file(path) for name, path in libraries.items()},
        **{f"option {name}": _with_files(reads.describe(value)) for name, value in given.items()},
        **settings(variables),
    }
    if isinstance(source, str):
        return {**inputs, "source": f"{of_file(source)}{Path(source).suffix}"}
    names = source.fn.arg_names
    inputs |= {
        "[Triton's own hash]": source.hash(),
        "source": reads.describe(source.fn),
        "symbol": _symbol(source),
        "language": source.language.name,
        "signature": reads.describe(dict(source.signature)),
        "attributes": reads.describe(dict(source.attrs)),
    }
    for (position, *within), value in source.constants.items():
        inputs[f"argument {names[position]}{within or ''}"] = reads.describe(value)
    code = {name if " " in name else f"code of {name}": text for name, text in reads.found.items()}
    return inputs | code


def settings(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Triton's key has some variables, but not the knobs that a program has set in their place."""
    found = dict(libtriton.get_cache_invalidating_env_vars() if variables is None else variables)
    for group in knobs.compilation, knobs.language, knobs.nvidia:
        for name, knob in group.knob_descriptors.items():
            if not (name.endswith("_path") or isinstance(knob, knobs.env_nvidia_tool)):
                found[f"knob {name}"] = repr(getattr(group, name))
    return {name: _with_files(value) for name, value in found.items()}


@cache
def build() -> str:
    """Triton hashes its large library in every process. The store does so once."""
    if stamp(os.stat(libtriton.__file__)) != _LOADED:
        raise Unbounded("Triton was replaced while this process ran")
    root = Path(triton.__file__).parent
    texts = (path.read_text("latin-1") for path in sorted(root.rglob("*.py")))
    return f"{triton.__version__} {short_hash(of_file(libtriton.__file__) + ''.join(texts))}"


def _refuse_what_edits_the_output(options: Any) -> None:
    hooks = {
        "TRITON_KERNEL_OVERRIDE": knobs.compilation.override,
        "USE_IR_LOC": knobs.compilation.use_ir_loc,
        "a hook on the compiler's stages": knobs.runtime.add_stages_inspection_hook,
        "instrumentation": options.instrumentation_mode,
    }
    for name, is_on in hooks.items():
        if is_on:
            raise Unbounded(f"{name} is on")


def _symbol(source: Any) -> str:
    """A kernel may work out its own name, from the same view that Triton gives it."""
    names = source.fn.arg_names
    constants = {names[path[0]]: v for path, v in source.constants.items() if len(path) == 1}
    view = SimpleNamespace(constants=constants, signature=source.signature)
    return str(source.fn.repr(view)).rpartition(".")[2]


def of_file(path: str) -> str:
    store = stores.for_compiling()
    return (store.hashes if store.directory else _hashes).sha256(path)[:32]


def _with_files(text: str) -> str:
    """An option or a variable may name a file, such as a plugin or IR to compile in its place."""
    words = (word for word in re.split(r"[\s=:,']", text) if "." in word or "/" in word)
    return " ".join([text, *map(of_file, filter(os.path.isfile, words))])


def _tool(name: str) -> str:
    path = shutil.which(name) or name
    return _with_version(path, of_file(path))


@cache
def _with_version(path: str, content: str) -> str:
    """A script says little about the ptxas that it starts, so that one's version counts too."""
    with Path(path).open("rb") as file:
        if file.read(2) != b"#!":
            return content
    with forks.delayed():
        return short_hash(content + subprocess.check_output([path, "--version"], text=True))
