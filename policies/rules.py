"""A project's rules: what an audit must find, and which kernels it covers.

They are a TOML file of their own, or the `[tool.identity]` table of pyproject.toml.
"""

import difflib
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from identity.errors import InputError
from identity.findings import Severity
from identity.policies.ledger.entries import Claim
from identity.records import added, from_json, incidental, record, replace
from identity.records.declaration import roles

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

VERSION = 1
MAX_BYTES = 1 << 20

Setting = bool | int | float | str | list[Any]

_IN_TOML = {
    "str": "text in quotes",
    "int": "a whole number",
    "bool": "true, false, a number, text or a list",
    "tuple": "a list",
    "Mapping": "a table",
    "Claim": f"one of {', '.join(Claim)}",
    "Severity": f"one of {', '.join(Severity)}",
}


@record("identity.project-kernel")
class Kernel:
    source: str
    include_dirs: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()  # "NAME" or "NAME=VALUE"
    names: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()  # none stands for the device's
    kind: str = "cubin"
    compiler: str = "nvrtc"

    def builds(self, architectures: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """The keywords of `identity.compile`, once for each of these targets or else its own."""
        for arch in architectures or self.architectures or (None,):
            yield {
                "source": Path(self.source),
                "arch": arch,
                "kind": self.kind,
                "include_dirs": self.include_dirs,
                "options": (*(f"-D{define}" for define in self.defines), *self.options),
                "names": self.names,
                "compiler": self.compiler,
            }


@record("identity.rules")
class Rules:
    version: int = VERSION
    versions: Mapping[str, str] = attrs.Factory(dict)  # name -> "13.0.*", ">=2.11" and so on
    digests: Mapping[str, str] = attrs.Factory(dict)  # name -> SHA-256
    environment: Mapping[str, str | int | bool] = attrs.Factory(dict)  # True: set, False: unset
    policies: Mapping[str, Setting] = attrs.Factory(dict)
    severity: Mapping[str, Severity] = attrs.Factory(dict)  # by finding code
    kernels: tuple[Kernel, ...] = ()
    verified: tuple[Claim, ...] = ()  # the claims of which each artifact needs a pass
    path: str | None = incidental(default=None)
    variables: tuple[str, ...] = added(default=())  # to record, as "SITE_*"; "!NAME" leaves out


def find() -> Rules:
    """The rules in the nearest pyproject.toml; none if it has no `[tool.identity]`."""
    here = Path.cwd()
    for path in (folder / "pyproject.toml" for folder in (here, *here.parents)):
        if path.is_file():
            path = Path(os.path.relpath(path))
            table = _own_table(_parse(path), path)
            return Rules() if table is None else _rules(table, path)
    return Rules()


def read(path: str | os.PathLike[str]) -> Rules:
    """Raises InputError that names the key at fault. Kernels' paths become usable from here."""
    path = Path(path)
    document = _parse(path)
    table = _own_table(document, path)
    if table is None and path.name == "pyproject.toml":
        raise InputError(f"{path} has no [tool.identity] table")
    if not document:  # Without this check, a file that was cut short would pass every audit.
        raise InputError(f"{path} holds no rules")
    return _rules(document if table is None else table, path)


def specifier(pin: str) -> "SpecifierSet":
    """A pin as pip would read it; a bare version means that one. Raises ValueError."""
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(f"=={pin}" if pin[:1].isdigit() else pin, prereleases=True)


def suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def check_keys(keys: Collection[str], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            hint = suggestion(key, known) or f"; the keys are {', '.join(sorted(known))}"
            raise InputError(f"{where} has an unknown key, {key!r}{hint}")


def _parse(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"the rules {path} cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error


def _own_table(document: dict[str, Any], path: Path) -> Any:
    if not isinstance(tools := document.get("tool"), dict):
        return None
    # Rules under a misspelt name would be ignored, and so pass every audit.
    for name in tools.keys() - {"identity"}:
        if difflib.get_close_matches(name.lower(), ("identity", "kernel-identity"), cutoff=0.85):
            raise InputError(f"{path} has a table tool.{name}; did you mean tool.identity?")
    return tools.get("identity")


def _rules(table: Any, path: Path) -> Rules:
    if not isinstance(table, dict):
        raise InputError(f"{path}: tool.identity should be a table")
    _check_version(table.get("version", VERSION), path)
    check_keys(table, roles(Rules).keys() - {"path"}, str(path))
    _check_kernels(table.get("kernels", []), path)
    for name in ("versions", "digests", "policies"):
        if isinstance(table.get(name), dict):
            table[name] = dict(_undotted(table[name]))
    try:
        rules = from_json(Rules, table)
    except InputError as error:
        message = str(error).removeprefix("Rules.")
        for python, toml in _IN_TOML.items():
            message = message.replace(f"should be {python},", f"should be {toml},")
        raise InputError(f"{path}: {message}") from None
    _check_pins(rules, path)
    kernels = tuple(_beside(path.parent, kernel) for kernel in rules.kernels)
    return replace(rules, kernels=kernels, path=str(path))


def _check_version(version: object, path: Path) -> None:
    if isinstance(version, dict):
        raise InputError(f"{path} has a table 'version'; did you mean 'versions'?")
    if type(version) is int and version != VERSION:
        message = f"{path} has rules of version {version}, but this release reads version {VERSION}"
        raise InputError(f"{message}; upgrade kernel-identity" if version > VERSION else message)


def _check_kernels(kernels: object, path: Path) -> None:
    if not isinstance(kernels, list) or not all(isinstance(kernel, dict) for kernel in kernels):
        raise InputError(f"{path}: each kernel is a table in double brackets, as in [[kernels]]")
    for number, kernel in enumerate(kernels, 1):
        check_keys(kernel, roles(Kernel), f"{path}: kernel {number}")
        if not kernel.get("source"):
            raise InputError(f"{path}: kernel {number} has no source")
        if "\0" in str(kernel["source"]):
            raise InputError(f"{path}: the source of kernel {number} holds a NUL character")


def _undotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted `scale.cu = ...` as a table in a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _undotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _check_pins(rules: Rules, path: Path) -> None:
    for name, pin in rules.versions.items():
        try:
            if not specifier(pin):
                raise ValueError(pin)
        except ValueError:
            raise InputError(
                f'{path}: versions.{name} is {pin!r}; write "13.0.88", "13.0.*" or ">=13,<14"'
            ) from None
    for name, pin in rules.digests.items():
        if len(pin) != 64 or pin.lower().strip("0123456789abcdef"):
            raise InputError(f"{path}: digests.{name} is {pin!r}; write all 64 hex digits")


def _beside(folder: Path, kernel: Kernel) -> Kernel:
    folders = tuple(str(folder / name) for name in kernel.include_dirs)
    return replace(kernel, source=str(folder / kernel.source), include_dirs=folders)
