"""The processes of a node tune once, and share the winner through the store.

A winner holds for the processes that were running when it was found, and for any that start while
its finder runs. A later job tunes again, as it would without us.
"""

import os
import time
from collections.abc import Callable

from identity.cache.local import store as stores
from identity.cache.local.entries import EntryType, slot
from identity.cache.local.locks import usual_timeout
from identity.cache.local.store import Store
from identity.choices import Choice, Value
from identity.runtime import registry

_SHORT_WAIT = 60  # in seconds

_waited_in_vain: set[str] = set()  # the names of kernels
_tokens: dict[tuple[int, Store], str] = {}


def tune_once(
    question: Choice,
    tune: Callable[[], Value],
    use: Callable[[Value], Value | None],
    drain: Callable[[], None],
    may_communicate: bool,
) -> Value:
    """Others wait while one process tunes, so that one must not come to wait for them.

    Timing waits for the GPU, whose queue may hold a collective, so `drain` comes before the lock.
    If the timing itself `may_communicate`, the others soon stop waiting and take part in it. Such
    a `tune` launches nothing for the program, so they can still take the first winner.
    """
    store, place = stores.for_compiling(), slot(EntryType.CHOICE, *question.question)
    if not (winner := _winner(store, place)):
        drain()
        with store.lock(place, _wait(question.name, may_communicate)) as lock:
            if not (winner := _winner(store, place)) and not lock.timed_out:
                value = tune()
                store.put_value(EntryType.CHOICE, place, (value, time.time_ns(), _token(store)))
                return value
    if winner:
        return use(winner) or tune()
    _waited_in_vain.add(question.name)
    value = tune()
    if may_communicate:
        with store.lock(place, _SHORT_WAIT):  # The first tuner is about to finish too.
            winner = _winner(store, place)
    return (winner and use(winner)) or value


def _wait(name: str, may_communicate: bool) -> float:
    if name in _waited_in_vain:
        return 0
    return min(usual_timeout(), _SHORT_WAIT) if may_communicate else usual_timeout()


def _winner(store: Store, place: str) -> Value | None:
    if not (saved := store.get_value(EntryType.CHOICE, place)):
        return None
    value, found_at, token = saved
    if registry.STARTED_AT <= found_at <= time.time_ns():
        return dict(value)
    with store.lock(token, timeout=0) as lock:
        return dict(value) if lock.timed_out else None


def _token(store: Store) -> str:
    """The key of a lock that this process holds for as long as it runs."""
    if (holder := (os.getpid(), store)) not in _tokens:
        _tokens[holder] = os.urandom(32).hex()
        store.lock(_tokens[holder], timeout=0).__enter__()
    return _tokens[holder]
