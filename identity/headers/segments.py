"""Gathers runs of text into segments, within which every call of a macro begins and ends.

A call can span directives, as in `F(a,` `#if X` `b` `#endif` `)`, and so can a paste.
"""

from typing import NamedTuple

from identity.headers.dialect import PATHS
from identity.headers.lexer import Lexer, parentheses
from identity.headers.prefilter import Prefilter
from identity.headers.search import Header, Owner


class Run(NamedTuple):
    header: Header
    text: str
    line: int
    bare: str  # the text less its literals


class Segment(NamedTuple):
    runs: list[Run]
    exact: bool  # expanding it with the present macros does what the compiler does


class Segmenter:
    """Each method gives the segment that is now complete, if it may reach a watched name."""

    def __init__(self, lexer: Lexer, prefilter: Prefilter) -> None:
        self._lexer, self._prefilter = lexer, prefilter
        self._all: list[Run] = []
        self._start = 0  # where in `_all` the latest segment begins
        self._depth = 0
        self._changed = False  # a macro has changed since it began
        self._stray: int | None = None  # the last run that closes what a macro opened

    def macros_changed(self) -> None:
        self._changed = True

    def add(self, run: Run) -> Segment | None:
        if not self._depth and not self._may_call(run):
            self._start, self._changed = len(self._all), False
        self._all.append(run)
        closed, opened = parentheses(run.bare)
        if closed > self._depth:
            self._stray = len(self._all)
        self._depth = max(self._depth - closed, 0) + opened
        return None if self._depth else self._suspect(self._all[self._start :], not self._changed)

    def alone(self, run: Run) -> Segment | None:
        return self._suspect([run], True)

    def finish(self) -> Segment | None:
        if self._stray is not None and (segment := self._suspect(self._all[: self._stray], False)):
            return segment
        return self._suspect(self._all[self._start :], not self._changed) if self._depth else None

    def _may_call(self, run: Run) -> bool:
        """Whether the run may hold the arguments of a macro whose name ended the run before."""
        opens = run.text.lstrip().startswith("(")
        return opens and bool(self._all) and self._all[-1].text.rstrip()[-1:] not in ";{}"

    def _suspect(self, runs: list[Run], exact: bool) -> Segment | None:
        pieces: set[str] = set()
        for run in runs:
            for words in self._lexer.words(run.bare):
                found = self._prefilter.pieces.intersection(words)
                pieces |= found - PATHS if run.header.owner is Owner.TOOLKIT else found
        return Segment(runs, exact) if self._prefilter.suspects(frozenset(pieces)) else None
