"""The keywords of a capture."""

import os

import attrs

from identity.errors import InputError
from identity.graph.guard import watching
from identity.graph.guard.guard import OnStale
from identity.graph.launches import LaunchSet
from identity.graph.recording.eager import Manifest


def _on_stale(given: OnStale) -> OnStale:
    if given not in ("raise", "warn") and not callable(given):
        raise InputError(f'on_stale is "raise", "warn" or a function, not {given!r}')
    return given


def _expected(given: object) -> Manifest | LaunchSet | None:
    if isinstance(given, str | os.PathLike):
        return LaunchSet.load(given)
    if not isinstance(given, Manifest | LaunchSet | None):
        raise InputError(f"expect is a manifest, a launch set or a path, not {given!r:.60}")
    return given


@attrs.frozen
class Options:
    """The keywords that every `capture` takes. Raises InputError if one cannot be used."""

    watch: watching.Watchers = attrs.field(default=None, converter=watching.watchers)
    on_stale: OnStale = attrs.field(default="raise", converter=_on_stale)
    expect: Manifest | LaunchSet | None = attrs.field(default=None, converter=_expected)
    pin_stream: bool = False
    policies: bool = True  # whether a change of policy makes the graph stale
