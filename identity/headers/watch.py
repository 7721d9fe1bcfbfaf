"""Which text is worth expanding.

Plain text matters only if it can reach one of a few names, such as `__TIME__`. A name is reached
in one of three ways: it is written in the text, it is in the body of a macro that is reached, or
it is pasted together from words of the text and of macro bodies. So every macro whose body has a
watched name is watched too, and text that neither has nor can spell a watched name is passed over.
Nothing is ever forgotten, so a mistake can only lead to needless expansion.
"""

from collections import defaultdict
from collections.abc import Iterable

from identity.headers.refusal import Budget


class Watch:
    def __init__(self, names: Iterable[str], budget: Budget) -> None:
        self._budget = budget
        self.names: set[str] = set()
        self.pieces: set[str] = set()  # every substring of a watched name
        self._users: defaultdict[str, list[str]] = defaultdict(list)  # word -> macros that have it
        self._verdicts: dict[frozenset[str], bool] = {}
        self._watch(list(names))

    def define(self, macro: str, words: set[str]) -> None:
        self._budget.spend(len(words))
        for word in words:
            if word in self.pieces and word not in self._users:
                self._verdicts.clear()
            self._users[word].append(macro)
        if not self.names.isdisjoint(words):
            self._watch([macro])

    def suspects(self, pieces: frozenset[str]) -> bool:
        """Whether text whose words include these `pieces`, and no others, can reach a name."""
        if pieces not in self._verdicts:
            self._verdicts[pieces] = any(self._spells(name, pieces) for name in self.names)
        return self._verdicts[pieces]

    def _watch(self, names: list[str]) -> None:
        while names:
            if (name := names.pop()) not in self.names:
                self._budget.spend(len(name) ** 2 // 2 + len(name) ** 3 // 256)
                self.names.add(name)
                self.pieces.update(name[a:b] for b in range(len(name) + 1) for a in range(b))
                self._verdicts.clear()
                names += self._users.get(name, ())

    def _spells(self, name: str, pieces: frozenset[str]) -> bool:
        if name in pieces:
            return True
        reached = {0}
        for start in range(len(name)):
            if start in reached:
                self._budget.spend(len(name) // 4)
                for end in range(start + 1, len(name) + (start > 0)):
                    piece = name[start:end]
                    # Digits can come from __LINE__.
                    if piece in pieces or piece in self._users or piece.isdigit():
                        reached.add(end)
        return len(name) in reached
