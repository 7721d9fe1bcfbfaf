"""Gathers runs of text into passages, within which every call of a macro begins and ends.

A call can span directives, as in `F(a,` `#if X` `b` `#endif` `)`, and so can a paste.
"""

from typing import NamedTuple

from identity.headers.dialect import PATHS
from identity.headers.lexer import Lexer, parentheses
from identity.headers.search import Header
from identity.headers.watch import Watch


class Run(NamedTuple):
    header: Header
    text: str
    line: int
    bare: str  # the text less its literals


class Passage(NamedTuple):
    runs: list[Run]
    exact: bool  # expanding it with the present macros does what the compiler does


class Passages:
    """Each method gives the passage that is now complete, if it may reach a watched name."""

    def __init__(self, lexer: Lexer, watch: Watch) -> None:
        self._lexer, self._watch = lexer, watch
        self._all: list[Run] = []
        self._start = 0  # where in `_all` the latest passage begins
        self._depth = 0
        self._changed = False  # a macro has changed since it began
        self._stray: int | None = None  # the last run that closes what a macro opened

    def macros_changed(self) -> None:
        self._changed = True

    def add(self, run: Run) -> Passage | None:
        if not self._depth and not self._may_call(run):
            self._start, self._changed = len(self._all), False
        self._all.append(run)
        closed, opened = parentheses(run.bare)
        if closed > self._depth:
            self._stray = len(self._all)
        self._depth = max(self._depth - closed, 0) + opened
        return None if self._depth else self._suspect(self._all[self._start :], not self._changed)

    def alone(self, run: Run) -> Passage | None:
        return self._suspect([run], True)

    def finish(self) -> Passage | None:
        if self._stray is not None and (passage := self._suspect(self._all[: self._stray], False)):
            return passage
        return self._suspect(self._all[self._start :], not self._changed) if self._depth else None

    def _may_call(self, run: Run) -> bool:
        """Whether the run may hold the arguments of a macro whose name ended the run before."""
        opens = run.text.lstrip().startswith("(")
        return opens and bool(self._all) and self._all[-1].text.rstrip()[-1:] not in ";{}"

    def _suspect(self, runs: list[Run], exact: bool) -> Passage | None:
        pieces: set[str] = set()
        for run in runs:
            for words in self._lexer.words(run.bare):
                found = self._watch.pieces.intersection(words)
                pieces |= found - PATHS if run.header.toolkit else found
        return Passage(runs, exact) if self._watch.suspects(frozenset(pieces)) else None
