"""Macro expansion. A token is a string, and the empty token is white space."""

import re
from collections.abc import Callable, Iterator

from identity.headers.dialect import CLOCKS, COUNTERS, PATHS, PROBES, QUERIES, Dialect, Feature
from identity.headers.lexer import Lexer
from identity.headers.refusal import Budget, Refusal
from identity.lazy import cached_property

# Stands for the digits of __LINE__ and its like. No source has it: NUL is cleaned away.
DIGITS = "\0"

_NOTED = CLOCKS | PATHS
_PASTE = ("##", "%:%:")
_STRINGIZE = ("#", "%:")
_QUESTION_STEPS = 5000  # One run of the compiler takes as long as this many steps.


class Inert(str):
    """A name that is never expanded or noted."""


class _End(str):
    """The place in the input where the expansion of the named macro ends."""


def muted(tokens: list[str]) -> list[str]:
    """The toolkit only prints its paths, and a printed path is found in the output anyway."""
    return [Inert(token) if token in PATHS else token for token in tokens]


class Macro:
    """A definition. Most are never used, so the body is taken apart only on demand."""

    def __init__(self, text: str, lexer: Lexer, *, toolkit: bool) -> None:
        text = text.lstrip()
        name = lexer.word.match(text)
        if not name or not name[0].isascii() or text.startswith("\\", name.end()):
            raise Refusal("the name of a macro is missing or not ASCII")
        self.name, self.text = name[0], text[name.end() :]
        self.parameters: list[str] | None = None
        self.variadic = False
        self._lexer, self._toolkit = lexer, toolkit
        if self.text.startswith("("):
            listed, _, self.text = self.text[1:].partition(")")
            self.parameters = "".join(listed.split()).split(",") if listed.strip() else []
            if self.parameters and self.parameters[-1].endswith("..."):
                self.variadic = True
                self.parameters[-1] = self.parameters[-1][:-3] or "__VA_ARGS__"

    @cached_property
    def body(self) -> list[str]:
        tokens = self._lexer.tokens(self.text.strip())
        tight = _PASTE if self.parameters is None else _PASTE + _STRINGIZE
        body = [
            token
            for at, token in enumerate(tokens)
            if token or not (tokens[at - 1] in tight or tokens[at + 1] in _PASTE)
        ]
        return muted(body) if self._toolkit else body


class Expander:
    """`note` hears of each clock or path that is reached; `probe` answers `__has_include`."""

    def __init__(
        self,
        dialect: Dialect,
        lexer: Lexer,
        budget: Budget,
        note: Callable[[str], None],
        probe: Callable[[str, str], bool],
    ) -> None:
        self.macros: dict[str, Macro | None] = dict.fromkeys(dialect.computed)
        self.consulted: set[str] = set()  # every name that the latest expansion depends on
        self._dialect, self._lexer, self._budget = dialect, lexer, budget
        self._note, self._probe = note, probe
        self._input: list[str] = []
        self._active: set[str] = set()
        self._in_condition = False

    def expand(self, tokens: list[str], *, condition: bool = False) -> Iterator[str]:
        self._input, self._in_condition, self.consulted = tokens[::-1], condition, set(tokens)
        return self._expand(self._input)

    def unread(self) -> int:
        """How many of the tokens given to `expand` it has not reached."""
        ends = (at for at, token in enumerate(self._input) if type(token) is _End)
        return next(ends, len(self._input))

    def ask(self, question: str) -> int:
        if DIGITS in question:
            raise Refusal("a condition depends on __LINE__, __COUNTER__ or __INCLUDE_LEVEL__")
        self._budget.spend(0 if self._dialect.knows(question) else _QUESTION_STEPS)
        return self._dialect.answer(question)

    def _expand(self, stack: list[str]) -> Iterator[str]:
        macros, active = self.macros, self._active
        while stack:
            token = stack.pop()
            if type(token) is not str:
                if type(token) is _End:
                    active.discard(token)
                else:
                    yield token
                continue
            if token in _NOTED:
                self._note(token)
            if token not in macros:
                yield self._defined(stack) if token == "defined" and self._in_condition else token
            elif token in active:
                yield Inert(token)
            elif (macro := macros[token]) is None:
                yield self._computed(token, stack)
            elif macro.parameters is not None and self._peek(stack) != "(":
                yield from (token, "") if stack and not stack[-1] else (token,)
            else:
                arguments = {} if macro.parameters is None else self._bind(macro, stack)
                replacement = self._substitute(macro, macro.body, arguments, {})
                self.consulted.update(replacement)
                active.add(token)
                stack.append(_End(token))
                stack += reversed(replacement)

    def expanded(self, tokens: list[str]) -> list[str]:
        """These tokens by themselves, in the course of an `expand`."""
        self._budget.spend(len(tokens))
        return list(self._expand(tokens[::-1]))

    def _peek(self, stack: list[str]) -> str:
        """The next token that is not white space, which stays unread."""
        for token in reversed(stack):
            if token and type(token) is not _End:
                return token
        return ""

    def _take(self, stack: list[str]) -> str:
        while stack:
            if type(token := stack.pop()) is not _End:
                return Inert(token) if token in self._active else token
            self._active.discard(token)
        raise Refusal("the arguments of a macro are not closed")

    def _arguments(self, stack: list[str], most: int) -> list[list[str]]:
        """Read a parenthesised list. The last of `most` arguments takes any further commas."""
        while self._take(stack) != "(":
            pass
        arguments: list[list[str]] = [[]]
        depth, size = 0, len(stack)
        while (token := self._take(stack)) != ")" or depth:
            if token == "," and not depth and len(arguments) < most:
                arguments.append([])
            elif token or arguments[-1]:
                depth += (token == "(") - (token == ")")
                arguments[-1].append(token)
        self._budget.spend(size - len(stack))
        for argument in arguments:
            while argument and not argument[-1]:
                argument.pop()
        return arguments

    def _bind(self, macro: Macro, stack: list[str]) -> dict[str, list[str]]:
        parameters = macro.parameters or []
        self._budget.spend(len(parameters))
        values = self._arguments(stack, len(parameters))
        arguments: dict[str, list[str]] = {parameter: [] for parameter in parameters}
        arguments.update(zip(parameters, values, strict=False))
        if macro.variadic and not arguments[parameters[-1]]:
            sole = len(parameters) == 1
            feature = Feature.DROPS_COMMA_BEFORE_SOLE if sole else Feature.DROPS_COMMA_BEFORE_EMPTY
            if len(values) < len(parameters) or feature in self._dialect.features:
                # No parameter can have this name, so it marks the variadic list as left out.
                arguments["..."] = []
        return arguments

    def _substitute(
        self,
        macro: Macro,
        body: list[str],
        arguments: dict[str, list[str]],
        expanded: dict[str, list[str]],
    ) -> list[str]:
        def expansion(parameter: str) -> list[str]:
            if parameter not in expanded:
                expanded[parameter] = self.expanded(arguments[parameter])
            return expanded[parameter]

        self._budget.spend(len(body) + 2)
        variadic = macro.parameters[-1] if macro.parameters and macro.variadic else None
        result: list[str] = []
        rest = body[::-1]
        pasting = has_left = False
        while rest:
            token = rest.pop()
            if token in _PASTE:
                pasting = True
                continue
            if stringize := token in _STRINGIZE and macro.parameters is not None and bool(rest):
                token = rest.pop()
            if token in arguments and token != "...":
                as_written = stringize or pasting or (rest and rest[-1] in _PASTE)
                piece = arguments[token] if as_written else expansion(token)
                self._budget.spend(len(piece))
            elif token == "__VA_OPT__" and variadic and Feature.VA_OPT in self._dialect.features:
                (inner,) = self._arguments(rest, 1)
                present = any(expansion(variadic))
                piece = self._substitute(macro, inner, arguments, expanded) if present else []
            else:
                piece = [token]
            if stringize:
                piece = [self._string(piece)]
            if pasting and has_left and token == variadic and result[-1] == ",":
                result[-1:] = [] if "..." in arguments else [",", *piece]
                has_left = "..." not in arguments
            elif pasting and has_left and piece:
                result[-1:] = [*self._paste(result[-1], piece[0]), *piece[1:]]
            else:
                result += piece
                has_left = bool(piece) or (pasting and has_left)
            pasting = False
        return result

    def _string(self, tokens: list[str]) -> str:
        self._budget.spend(sum(map(len, tokens)) // 4)
        text = spelling(tokens).replace("\\", "\\\\").replace('"', '\\"')
        return f'"{text}"'

    def _paste(self, left: str, right: str) -> list[str]:
        text = left + right
        if text.startswith(("//", "/*")):
            raise Refusal("pasting forms a comment")
        if DIGITS not in text:
            return self._lexer.tokens(text) or [""]
        self._budget.spend(len(text) + len(self.macros) // 8)
        parts = text.split(DIGITS)
        names = (name for name in self.macros if name.startswith(parts[0]))
        if len(parts) > 4 or any(
            map(re.compile(r"\d+".join(map(re.escape, parts))).fullmatch, names)
        ):
            raise Refusal("the name of a macro is pasted from __LINE__ or __COUNTER__")
        return [text]

    def _defined(self, stack: list[str]) -> str:
        operand = self._arguments(stack, 1)[0] if self._peek(stack) == "(" else []
        while not operand or not operand[0]:
            operand = [self._take(stack)]
        name = operand[0]
        macro = self.macros.get(name)
        if len(operand) > 1 or (stack is not self._input and macro and macro.parameters is None):
            raise Refusal(f"compilers disagree on this use of defined({name})")
        return "1" if name in self.macros else "0"

    def _computed(self, name: str, stack: list[str]) -> str:
        if name in COUNTERS:
            return DIGITS
        if name == "_Pragma":
            return name
        if name not in PROBES and name not in QUERIES:
            return f'"{DIGITS}"' if name != "__has_embed" else DIGITS
        if self._peek(stack) != "(":
            return name
        (operand,) = self._arguments(stack, 1)
        # Compilers differ in whether they expand an operand, so both readings must agree.
        readings = {spelling(operand)}
        is_header_name = name in PROBES and spelling(operand).startswith(("<", '"'))
        if name in PROBES and not is_header_name:
            readings.clear()
        if not is_header_name or self._active or stack is not self._input:
            readings.add(spelling(self.expanded(operand)))
        values = {
            self._probe(name, text) if name in PROBES else self.ask(f"{name}({text})")
            for text in sorted(readings)
        }
        if len(values) > 1:
            raise Refusal(f"compilers disagree on whether {name} expands {spelling(operand)}")
        return str(int(values.pop()))


def spelling(tokens: list[str]) -> str:
    spaced = (token or " " for at, token in enumerate(tokens) if token or tokens[at - 1])
    return "".join(spaced).strip()
