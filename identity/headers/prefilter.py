"""Which text is worth expanding.

Plain text matters only if it can reach one of a few names, such as `__TIME__`. A name is reached
in one of three ways: it is written in the text, it is in the body of a macro that is reached, or
it is pasted together from words of the text and of macro bodies. So every macro whose body has a
watched name is watched too, and text that neither has nor can spell a watched name is passed over.
No macro is ever forgotten, so a mistake can only lead to needless expansion.

The words of macro bodies count as being at hand in all text. That would make `#define N (D*A*E)`
cast suspicion on every template with a `T`. So a user's macro with such letters is watched instead.
"""

from collections import defaultdict
from collections.abc import Iterable

from identity.headers.refusal import Budget


class Prefilter:
    def __init__(self, names: Iterable[str], budget: Budget) -> None:
        self._budget = budget
        self._definitions: list[tuple[str, set[str], bool]] = []
        self.watch_only(names)

    def watch_only(self, names: Iterable[str]) -> None:
        """Start again with these names, and with every macro that has been defined so far."""
        self.names: set[str] = set()
        self.pieces: set[str] = set()  # every substring of a watched name
        self._at_hand: defaultdict[str, list[str]] = defaultdict(list)  # word -> macros with it
        self._letters: defaultdict[str, list[str]] = defaultdict(list)  # the same, not at hand
        self._verdicts: dict[frozenset[str], bool] = {}
        self._watch(list(names))
        definitions, self._definitions = self._definitions, []
        for macro, words, is_users in definitions:
            self.define(macro, words, is_users=is_users)

    def define(self, macro: str, words: set[str], *, is_users: bool) -> None:
        self._definitions.append((macro, words, is_users))
        self._budget.spend(len(words))
        watched = not self.names.isdisjoint(words)
        for word in words:
            if len(word) <= 2 and is_users and not word.isdigit():
                watched |= word in self.pieces
                self._letters[word].append(macro)
            else:
                if word in self.pieces and word not in self._at_hand:
                    self._verdicts.clear()
                self._at_hand[word].append(macro)
        if watched:
            self._watch([macro])

    def suspects(self, pieces: frozenset[str]) -> bool:
        """Whether text whose words include these `pieces`, and no others, can reach a name."""
        if not self.names.isdisjoint(pieces):
            return True
        if pieces not in self._verdicts:
            self._verdicts[pieces] = any(self._spells(name, pieces) for name in self.names)
        return self._verdicts[pieces]

    def _watch(self, names: list[str]) -> None:
        while names:
            if (name := names.pop()) not in self.names:
                self._budget.spend(len(name) ** 2 // 2 + len(name) ** 3 // 256)
                self.names.add(name)
                self._verdicts.clear()
                names += self._at_hand.get(name, ())
                for piece in {name[a:b] for b in range(len(name) + 1) for a in range(b)}:
                    self.pieces.add(piece)
                    names += self._letters.pop(piece, ())

    def _spells(self, name: str, pieces: frozenset[str]) -> bool:
        """Whether two or more words make up the name. Digits can come from __LINE__."""
        reached = {0}
        for start in range(len(name)):
            if start in reached:
                self._budget.spend(1 + len(name) // 4)
                for end in range(start + 1, len(name) + (start > 0)):
                    piece = name[start:end]
                    if piece in pieces or piece in self._at_hand or piece.isdigit():
                        reached.add(end)
        return len(name) in reached
