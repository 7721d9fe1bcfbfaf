r"""From the bytes of a file to its directives and the runs of text between them.

Bytes are read as Latin-1, one character each. Cleaning removes splices and comments but keeps
count of lines: "\n" ends a logical line, "\r" stands for a line end inside one, and "\f" for a
block comment. All three are white space to a token.
"""

import re
import string
from collections.abc import Collection, Iterator
from typing import NamedTuple

from identity.headers.dialect import Feature
from identity.headers.refusal import Budget, Refusal

# This is the kind of an item that is not a directive. A directive's kind begins with "#".
TEXT = "text"
OPENERS = frozenset({"#if", "#ifdef", "#ifndef"})
PRAGMAS = ("once", "push_macro", "pop_macro")  # those that steer the preprocessor

_TRIGRAPHS = dict(zip("=/'()!<>-", "#\\^[]|{}~", strict=True))
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'  # A quote that is not closed takes the rest of its line.
_CHARACTER = _STRING.replace('"', "'")
_SPECIAL = re.compile(rf"//[^\n]*|/\*|{_STRING}|{_CHARACTER}")
_LITERAL = re.compile(f"{_STRING}|{_CHARACTER}")
# This finds a digit separator, as in 1'000, though L'a' matches too.
_SEPARATOR = re.compile(r"'(?<=[\w.]')\w")
# These strings, when given to _Pragma, steer the preprocessor or have their macros expanded.
_QUOTED_PRAGMA = re.compile(rf'"\s*((?:{"|".join(PRAGMAS)}|unroll|nv_abi|message)\b[^"\n]*)')
_RAW_OPENING = re.compile(r'"([^\s()\\]{0,16})\(')
_RAW_PREFIXES = frozenset({"R", "u8R", "uR", "UR", "LR"})
_SPLIT_RAW_ENDING = re.compile(r'\)(?:[^\s()\\"]|\\[ \t]*\n){0,64}"')
_OPEN_HEADER_NAME = re.compile(r"include(?:_next)?[ \t(]*<[^>\n]*\Z")
_HASH = re.compile(r"[ \t]*(?:#|%:)")
_DIRECTIVE = re.compile(r"\n[ \t\r\f]*(?:#(?!#)|%:(?!%:))[ \t\r\f]*(\w*)([^\n]*)", re.ASCII)
_NOT_PARENTHESES = bytes(set(range(256)) - set(b"()"))
_RUN_ON = string.ascii_letters + string.digits + "_$.+-" + bytes(range(128, 256)).decode("latin-1")
_CHUNK = 1 << 20


class Item(NamedTuple):
    kind: str  # TEXT, or a directive such as "#define"
    text: str  # for a directive, what follows its name
    line: int


class Source(NamedTuple):
    items: list[Item]
    ends: dict[int, int]  # from a conditional's item to the one that ends its group


class Memo:
    """What lexers of one dialect have made of a text. nvcc's passes read mostly the same files."""

    def __init__(self) -> None:
        self.sources: dict[bytes, Source] = {}
        self.bare: dict[str, str] = {}
        self.words: dict[str, frozenset[str]] = {}


class Malformed(Refusal):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class Lexer:
    def __init__(
        self, features: frozenset[Feature], budget: Budget, memo: Memo | None = None
    ) -> None:
        self._features, self._memo = features, memo or Memo()
        self._budget = budget
        letter = r"[\w$\x80-\xff]" if Feature.DOLLARS in features else r"[\w\x80-\xff]"
        separator = r"|'\w" if Feature.DIGIT_SEPARATORS in features else ""
        self.word = re.compile(f"{letter}+", re.ASCII)
        self._token = re.compile(
            rf"\s+|((?:u8|[uUL])?(?:R?{_STRING}|{_CHARACTER})"
            rf"|\.?\d(?:{letter}+|(?<=[eEpP])[+-](?=\d)|\.{separator})*|{letter}+"
            r"|%:%:|%:|\#\#|\.\.\.|&&|\|\||<<|>>|\+\+|--|::|[<>=!]=|.)",
            re.ASCII,
        )
        self._branches = {"#elif", "#else"}
        if Feature.ELIFDEF in features:
            self._branches |= {"#elifdef", "#elifndef"}

    def tokens(self, text: str) -> list[str]:
        """The tokens of clean text. White space is the empty token."""
        self._budget.spend(len(text) // 2)
        return self._token.findall(text)

    def lines(self, text: str) -> Iterator[tuple[int, str]]:
        """The logical lines of clean text, each with the number of lines before it."""
        self._budget.spend(4 * text.count("\n"))
        offset = 0
        for line in text.split("\n"):
            yield offset, line
            offset += 1 + line.count("\r")

    def bare(self, text: str) -> str:
        """Clean text less its literals, whose words cannot be pasted. `_Pragma` can obey a few."""
        if '"' not in text and "'" not in text:
            return text
        if text not in self._memo.bare:
            self._memo.bare[text] = self._without_literals(text)
        return self._memo.bare[text]

    def _without_literals(self, text: str) -> str:
        pragmas = " ".join(self.word.findall(" ".join(_QUOTED_PRAGMA.findall(text))))
        if _SEPARATOR.search(text):
            kept = (token for token in self.tokens(text) if '"' not in token and "'" not in token)
            return " ".join([*kept, pragmas])
        return f"{_LITERAL.sub(' ', text)} {pragmas}"

    def words(self, bare: str) -> Iterator[Collection[str]]:
        """In batches, so that a huge table fits in memory."""
        self._budget.spend(1 + len(bare) // 32)
        if len(bare) <= _CHUNK:
            if bare not in self._memo.words:
                self._memo.words[bare] = frozenset(self.word.findall(bare))
            yield self._memo.words[bare]
            return
        start = 0
        while start < len(bare):
            cut = self.word.match(bare, start + _CHUNK)
            end = cut.end() if cut else start + _CHUNK
            yield self.word.findall(bare, start, end)
            start = end

    def source(self, data: bytes) -> Source:
        self._budget.earn(len(data))
        if data not in self._memo.sources:
            self._memo.sources[data] = self._parse(data)
        return self._memo.sources[data]

    def _parse(self, data: bytes) -> Source:
        self._budget.spend(len(data) // 64)
        only_cr = b"\n" not in data.rstrip() and b"\r" in data.strip()
        if only_cr and Feature.LONE_CR_ENDS_LINE not in self._features:
            raise Malformed("lines end in CR alone, so the compiler sees only one; use LF", 1)
        text = "\n" + self.clean(data.removeprefix(b"\xef\xbb\xbf").decode("latin-1"))
        self._budget.spend(2 * (text.count("#") + text.count("%:")))
        items: list[Item] = []
        ends: dict[int, int] = {}
        groups: list[int] = []
        line = position = 0
        # The extra "#" at the end makes the loop emit the file's last run of text.
        for match in _DIRECTIVE.finditer(text + "\n#"):
            run = text[position : match.start()]
            if run and not run.isspace():
                items.append(Item(TEXT, run, line))
            line += run.count("\n") + run.count("\r") + 1
            kind, rest, position = "#" + match[1], match[2], match.end()
            if kind in self._branches or kind == "#endif":
                if not groups:
                    raise Malformed(f"{kind} has no #if", line)
                ends[groups.pop()] = len(items)
            if kind in OPENERS or kind in self._branches:
                groups.append(len(items))
            elif "\f" in rest and kind.startswith("#include") and re.match(r"\s*<[^>]*\f", rest):
                raise Malformed("compilers disagree on a comment inside a header name", line)
            items.append(Item(kind, rest, line))
            line += match[0].count("\r")
        if groups:
            raise Malformed(f"{items[groups[-1]].kind} has no #endif", items[groups[-1]].line)
        items.pop()
        return Source(items, ends)

    def clean(self, text: str) -> str:
        lone_cr = "\n" if Feature.LONE_CR_ENDS_LINE in self._features else " "
        if lone_cr == " " and "\r\r" in text:
            text = re.sub(r"(?<!\r)\r+\n", "\n", text)
        text = text.replace("\r\n", "\n").replace("\r", lone_cr)
        text = text.replace("\f", " ").replace("\v", " ").replace("\0", " ")
        if Feature.TRIGRAPHS in self._features and "??" in text:
            for last, character in _TRIGRAPHS.items():
                text = text.replace("??" + last, character)
        return self._without_comments(self._spliced(text), text)

    def _spliced(self, text: str) -> str:
        self._budget.spend(text.count("\\"))
        splice = r"\\[ \t]*\n" if Feature.SPACE_BEFORE_SPLICE in self._features else r"\\\n"
        first, *others = re.split(splice, text + "\n")
        parts, owed = [first], 0
        for part in others:
            owed += 1
            if "\n" in part:
                part, owed = part.replace("\n", "\r" * owed + "\n", 1), 0
            parts.append(part)
        return "".join(parts)

    def _without_comments(self, text: str, unspliced: str) -> str:
        parts: list[str] = []
        raw_endings: set[str] = set()
        copied = position = 0

        def malformed(message: str) -> Malformed:
            return Malformed(message, text.count("\n", 0, start) + text.count("\r", 0, start) + 1)

        while match := _SPECIAL.search(text, position):
            self._budget.spend(1)
            scanned, (start, position), found = position, match.span(), match[0]
            if found == "/*":
                if not (position := text.find("*/", position) + 2) > 1:
                    raise malformed("a comment is not closed")
                lines = text.count("\n", start, position) + text.count("\r", start, position)
                replacement = "\f" + "\r" * lines
                if lines and _HASH.match(text, position) and _follows_code(text, start):
                    raise malformed("compilers disagree on a # that follows code and a comment")
            elif found[0] == "/":
                before = max(scanned, start - 512)
                if text[start - 1] not in " \n" and _OPEN_HEADER_NAME.search(text, before, start):
                    position = start + 2
                    continue
                replacement = "\r" * found.count("\r")
            elif not start or text[start - 1] not in _RUN_ON:
                continue
            else:
                token = self._token_at(text, scanned, start)
                prefix = text[token.start() : start]
                opening = _RAW_OPENING.match(text, start) if prefix in _RAW_PREFIXES else None
                if not opening or Feature.RAW_STRINGS not in self._features:
                    position = token.end()  # This skips a literal, or a number such as 1'000.
                    continue
                raw_endings.add(ending := f'){opening[1]}"')
                if (end := text.find(ending, opening.end())) < 0:
                    raise malformed("a raw string is not closed")
                position = end + len(ending)
                content = text[opening.end() : end].replace("\n", "\r")
                replacement = '"' + content.replace("\\", " ").replace('"', " ") + '"'
            parts += text[copied:start], replacement
            copied = position
        # A splice is undone inside a raw string, so it cannot help to end one.
        for split in _SPLIT_RAW_ENDING.finditer(unspliced) if raw_endings else ():
            if "\n" in split[0] and re.sub(r"[\\\s]", "", split[0]) in raw_endings:
                line = unspliced.count("\n", 0, split.start()) + 1
                raise Malformed("a line splice divides the end of a raw string", line)
        return "".join([*parts, text[copied:]])

    def _token_at(self, text: str, earliest: int, position: int) -> re.Match[str]:
        start = earliest + len(text[earliest:position].rstrip(_RUN_ON))
        self._budget.spend(position - start)
        return next(token for token in self._token.finditer(text, start) if token.end() > position)


def _follows_code(text: str, position: int) -> bool:
    return bool(text[text.rfind("\n", 0, position) + 1 : position].strip())


def parentheses(bare: str) -> tuple[int, int]:
    """How many parentheses the text closes without opening, and how many it leaves open."""
    closed = depth = 0
    for byte in bare.encode("latin-1").translate(None, _NOT_PARENTHESES).replace(b"()", b""):
        if byte == ord("("):
            depth += 1
        elif depth:
            depth -= 1
        else:
            closed += 1
    return closed, depth
