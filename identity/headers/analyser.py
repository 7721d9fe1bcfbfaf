"""A preprocessor that keeps no output. It goes where the compiler goes, and looks there."""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain

from identity.findings import Finding, Severity
from identity.headers import condition
from identity.headers.dialect import CLOCKS, PATHS, PROBES, Dialect, Feature
from identity.headers.lexer import OPENERS, PRAGMAS, TEXT, Item, Lexer, Malformed, Memo, Source
from identity.headers.macros import DIGITS, Expander, Macro, muted, spelling
from identity.headers.manifest import Unreadable
from identity.headers.prefilter import Prefilter
from identity.headers.refusal import MAX_INCLUDE_DEPTH, Budget, Refusal
from identity.headers.search import Header, Owner, Search
from identity.headers.segments import Run, Segment, Segmenter

_MAX_CLOCKS = 20  # uses of a clock that are reported
_LOOKUP_STEPS = 20
_HEADER_NAME = re.compile(r'\s*(<[^>\0\\]+>|"[^"\0\\]+")')
_MACRO_STACK = re.compile(r'\s*(push|pop)_macro\s*\(\s*"(\w+)"')
_IGNORED = frozenset({"#", "#endif", "#warning", "#assert", "#unassert"})
_EXPANDED = re.compile(r"#(line|ident|sccs|\d+)")
# Such text means the same whether it is included once or twice. PyTorch has several copies of
# headers that hold nothing else.
_REPEATABLE = re.compile(
    r"(?:\s|}|namespace\s[\w\s:]*{|(?:struct|class)\s+\w+;|using\s+\w+\s*=[\w\s:*]*;)*+"
)


class Analyser:
    """After `run`, the reader behind `search` has seen every path that can affect the compile."""

    def __init__(self, dialect: Dialect, search: Search, memo: Memo | None = None) -> None:
        self.findings: list[Finding] = []
        self.uses_paths = False  # the user's code reaches __FILE__ or its like
        self.line_names: set[str] = set()  # the file names that #line directives give
        self.probed: set[str] = set()  # the header names that __has_include asks about
        self._dialect, self._search = dialect, search
        self._budget = Budget()
        self._lexer = Lexer(dialect.features, self._budget, memo)
        self._expander = Expander(dialect, self._lexer, self._budget, self._note, self._probe)
        self._macros = self._expander.macros
        pragmas = PRAGMAS if Feature.PUSH_MACRO in dialect.features else ["once"]
        self._always_watched = [*CLOCKS, *PROBES, *pragmas]
        self._prefilter = Prefilter([*self._always_watched, *PATHS], self._budget)
        self._segments = Segmenter(self._lexer, self._prefilter)
        self._sources: dict[bytes, Source] = {}
        self._once: set[Hashable] = set()
        self._pushed: defaultdict[str, list[Macro | None]] = defaultdict(list)
        self._truths: dict[str, bool] = {}
        self._dependents: defaultdict[str, list[str]] = defaultdict(list)  # name -> conditions
        self._effects = 0  # changes to macros, and runs of text that are not repeatable
        self._depth = self._braces = self._clocks = 0
        self._header = Header("", b"", None, "")
        self._line = 0
        self._places: list[tuple[int, str, int]] = []  # tokens so far, file, line

    def run(
        self, main: Header, *, forced: Sequence[str], names: Sequence[str], options: Sequence[str]
    ) -> None:
        """`forced` are the headers included first, and `names` are compiled after the source.

        Of the predefined macros, those that `options` mention are the user's.
        """
        self._header = main
        try:
            users = set(re.findall(r"\w+", " ".join(options).replace("-D", " ")))
            for text in self._dialect.predefined:
                is_users = re.split(r"\W", text, maxsplit=1)[0] in users
                self._define(text, Owner.USER if is_users else Owner.TOOLKIT)
            if implicit := self._search.implicit():
                self._walk(implicit)
            for name in forced:
                self._enter(self._search.forced(name), name)
            self._walk(main)
            for name in names:
                self._text(Item(TEXT, self._lexer.clean(name.encode().decode("latin-1")), 0))
            self._expand(self._segments.finish())
        except Malformed as refusal:
            self.findings.append(refusal.finding(self._header.path, refusal.line))
        except Refusal as refusal:
            self.findings.append(refusal.finding(*self._place()))
        except Unreadable as error:
            self.findings.append(Refusal(str(error), "unreadable-header").finding(*self._place()))
        except RecursionError:
            too_deep = Refusal("macros or parentheses are nested too deeply", "analysis-limit")
            self.findings.append(too_deep.finding(*self._place()))

    def _walk(self, header: Header) -> None:
        outer, self._header, self._line = (self._header, self._line), header, 0
        if header.data not in self._sources:
            self._sources[header.data] = self._lexer.source(header.data)
        items, ends = self._sources[header.data]
        at = 0
        while at < len(items):
            item = items[at]
            self._line = item.line
            self._budget.spend(2 + len(item.text) // 64)
            if item.kind in OPENERS:
                while at in ends and not self._holds(items[at]):
                    at = ends[at]
            elif at in ends:  # The group before this branch was taken.
                while at in ends:
                    self._budget.spend(1)
                    at = ends[at]
            elif item.kind == TEXT:
                self._text(item)
            elif item.kind not in _IGNORED:
                self._directive(item)
            at += 1
        self._header, self._line = outer

    def _directive(self, item: Item) -> None:
        kind, text = item.kind, item.text
        if kind == "#define":
            self._define(text, self._header.owner)
        elif kind == "#undef":
            self._change(self._name(text), None)
        elif kind in ("#include", "#include_next"):
            if not _HEADER_NAME.match(text):
                text = spelling(list(self._expander.expand(self._lexer.tokens(text))))
                text = self._unspaced(text)
            self._enter(self._find(text, onward=kind == "#include_next"), text.strip())
        elif kind == "#pragma" or _EXPANDED.fullmatch(kind):
            if kind[1:] == "line" or kind[1:].isdigit():
                self._note_line_name(text)
            if not (kind == "#pragma" and self._pragma(text)):
                self._expand(self._segments.alone(self._run(item)))
        else:
            raise Refusal(f"{kind} is reached" if kind == "#error" else f"{kind} is not followed")

    def _note_line_name(self, text: str) -> None:
        for token in self._expander.expand(self._tokens(text, self._header)):
            if token.startswith('"'):
                self.line_names.add(os.fsdecode(token[1:-1].encode("latin-1")))

    def _holds(self, item: Item) -> bool:
        kind, text, self._line = item
        self._budget.spend(1 + len(text) // 64)
        if kind == "#else":
            return True
        if kind.endswith("def"):
            return (self._name(text) in self._macros) != kind.endswith("ndef")
        if (truth := self._truths.get(text)) is None:
            expanded = self._expander.expand(self._tokens(text, self._header), condition=True)
            tokens = condition.literal(list(expanded))
            if (truth := condition.evaluate(tokens)) is None:
                truth = bool(self._expander.ask("#if " + " ".join(tokens)))
            # The answer of a probe depends on the file that asks, so it is not remembered.
            if PROBES.isdisjoint(self._expander.consulted):
                self._truths[text] = truth
                for name in self._expander.consulted:
                    self._dependents[name].append(text)
        return truth

    def _tokens(self, text: str, header: Header) -> list[str]:
        tokens = self._lexer.tokens(text)
        return muted(tokens) if header.owner is Owner.TOOLKIT else tokens

    def _name(self, text: str) -> str:
        if not (name := self._lexer.word.match(text.lstrip())):
            raise Refusal("the name of a macro is missing")
        return name[0]

    def _define(self, text: str, owner: Owner) -> None:
        self._budget.spend(4 + len(text) // 4)
        toolkit = owner is Owner.TOOLKIT
        macro = Macro(text, self._lexer, toolkit=toolkit)
        words = set(self._lexer.word.findall(self._lexer.bare(macro.text)))
        words.difference_update(macro.parameters or ())
        words -= PATHS if toolkit else set()
        self._prefilter.define(macro.name, words, is_users=owner is Owner.USER)
        self._change(macro.name, macro)

    def _change(self, name: str, macro: Macro | None) -> None:
        if macro:
            self._macros[name] = macro
        else:
            self._macros.pop(name, None)
        for text in self._dependents.pop(name, ()):
            self._truths.pop(text, None)
        self._segments.macros_changed()
        self._effects += 1

    def _pragma(self, text: str) -> bool:
        """Obey a pragma that steers the preprocessor, and say whether it was one."""
        words = text.split(maxsplit=2)[:2]
        if re.match(r"\s*once\b", text):
            self._once |= {self._header.file, self._header.data}
        elif Feature.PUSH_MACRO in self._dialect.features and (match := _MACRO_STACK.match(text)):
            if (name := match[2]) in self._dialect.computed:
                raise Refusal(f"{match[1]}_macro is used on {name}")
            if match[1] == "push":
                self._pushed[name].append(self._macros.get(name))
            elif self._pushed[name]:
                self._change(name, self._pushed[name].pop())
        elif words in (["GCC", "dependency"], ["GCC", "pch_preprocess"]):
            raise Refusal(f"#pragma GCC {words[1]} names a file that is not tracked")
        else:
            return False
        return True

    def _find(self, spelled: str, *, onward: bool) -> Header | None:
        if not (match := _HEADER_NAME.match(spelled)):
            shown = spelled.strip().replace(DIGITS, "...")[:80]
            raise Refusal(f"the header name {shown} cannot be worked out")
        self._budget.spend(_LOOKUP_STEPS + len(spelled))
        name = os.fsdecode(match[1][1:-1].encode("latin-1"))
        return self._search.find(name, self._header, quoted=match[1][0] == '"', onward=onward)

    def _unspaced(self, spelled: str) -> str:
        if spelled.startswith("<") and " " in spelled:
            raise Refusal(f"compilers disagree on the spaces in {spelled[:80]}")
        return spelled

    def _probe(self, operator: str, spelled: str) -> bool:
        self.probed.add(os.fsdecode(spelled.strip()[1:-1].encode("latin-1")))
        return bool(self._find(self._unspaced(spelled), onward=operator == "__has_include_next"))

    def _enter(self, header: Header | None, name: str) -> None:
        if not header:
            raise Refusal(f"{name[:200]} is not found", "missing-header")
        if skips := self._search.skips(header, self._once):
            return
        if self._depth >= MAX_INCLUDE_DEPTH:
            raise Refusal(f"includes are nested over {MAX_INCLUDE_DEPTH} deep", "analysis-limit")
        effects = self._effects
        self._depth += 1
        self._walk(header)
        self._depth -= 1
        if skips is None and self._effects != effects:
            raise Refusal(
                f"{header.path} is a copy of a header with #pragma once, "
                "which the host compiler skips or not by its modification time"
            )

    def _text(self, item: Item) -> None:
        run = self._run(item)
        self._effects += not self._is_repeatable(run.text)
        self._braces += run.bare.count("{") - run.bare.count("}")
        self._expand(self._segments.add(run))

    def _is_repeatable(self, text: str) -> bool:
        if self._braces or not _REPEATABLE.fullmatch(text):
            return False
        return self._macros.keys().isdisjoint(self._lexer.word.findall(text))

    def _run(self, item: Item) -> Run:
        return Run(self._header, item.text, item.line, self._lexer.bare(item.text))

    def _expand(self, segment: Segment | None) -> None:
        """Expand text that may reach a watched name, to see whether it does."""
        if not segment:
            return
        lines = [
            (run.header, run.line + offset, text)
            for run in segment.runs
            for offset, text in self._lexer.lines(run.text)
        ]
        if not segment.exact:
            header, line, _ = next(line for line in reversed(lines) if line[2].strip())
            self._places = [(0, header.path, line)]
            raise Refusal(
                "parentheses span a change of macros, or do not pair up, "
                "in text that may reach __TIME__, __FILE__ or a pragma"
            )
        parts = [[*self._tokens(text, header), ""] for header, _, text in lines]
        self._places = [
            (count, header.path, line)
            for count, (header, line, _) in zip(accumulate(map(len, parts)), lines, strict=True)
        ]
        recent = ("", "")
        for token in filter(None, self._expander.expand(list(chain(*parts)))):
            if recent == ("_Pragma", "("):
                text = token.partition('"')[2][:-1].replace('\\"', '"')
                if not self._pragma(text):
                    self._expander.expanded(self._lexer.tokens(text))
            recent = (recent[1], token)
        self._places = []

    def _note(self, name: str) -> None:
        if name in PATHS:
            # One use settles it. Most of PyTorch's text reaches another, and need not be expanded.
            if not self.uses_paths:
                self._prefilter.watch_only(self._always_watched)
            self.uses_paths = True
        elif self._clocks < _MAX_CLOCKS:
            self._clocks += 1
            file, line = self._place()
            message = f"{name} changes from one compile to the next"
            remedy = "Remove it, or pass the value that you want with -D."
            finding = Finding("volatile-macro", message, file, line or None, Severity.ERROR, remedy)
            if finding not in self.findings:
                self.findings.append(finding)

    def _place(self) -> tuple[str, int]:
        if len(self._places) < 2:
            return self._places[0][1:] if self._places else (self._header.path, self._line)
        reached = self._places[-1][0] - self._expander.unread()
        return self._places[bisect_left(self._places, reached, key=lambda place: place[0])][1:]
