"""What a compiler's preprocessor knows before it reads a source. It is asked, not assumed."""

import contextlib
import enum
import os
import re
from collections.abc import Callable, Sequence
from functools import cache

from identity.headers.refusal import Refusal


class Feature(enum.Enum):
    """Where preprocessors differ. Each value is text that defines FOUND if the feature is there."""

    TRIGRAPHS = "??=define FOUND"
    RAW_STRINGS = 'R"(" /* )"\n#define FOUND\n// */'
    DIGIT_SEPARATORS = "1'0' /* '\n#define FOUND\n// */"
    DOLLARS = "#define __identity_a$b\n#ifndef __identity_a\n#define FOUND\n#endif"
    LONE_CR_ENDS_LINE = "//\r#define FOUND"
    SPACE_BEFORE_SPLICE = "#define FOUND\n// \\ \n#undef FOUND"
    ELIFDEF = "#if 0\n#elifdef __cplusplus\n#define FOUND\n#endif"
    PUSH_MACRO = (
        '#define FOUND\n#pragma push_macro("FOUND")\n#undef FOUND\n#pragma pop_macro("FOUND")'
    )
    VA_OPT = (
        "#define FOUND_(...) __identity_third(__VA_OPT__(,), 1, 0, 0)\n"
        "#if FOUND_(x)\n#define FOUND\n#endif"
    )
    DROPS_COMMA_BEFORE_EMPTY = (
        "#define FOUND_(a, ...) __identity_third(a, ##__VA_ARGS__, 0, 1, 0)\n"
        "#if FOUND_(x,)\n#define FOUND\n#endif"
    )
    DROPS_COMMA_BEFORE_SOLE = (
        "#define FOUND_(...) __identity_third(x, ##__VA_ARGS__, 0, 1, 0)\n"
        "#if FOUND_()\n#define FOUND\n#endif"
    )


CLOCKS = frozenset({"__DATE__", "__TIME__", "__TIMESTAMP__"})
PATHS = frozenset({"__FILE__", "__BASE_FILE__", "__builtin_FILE", "source_location"})
PROBES = frozenset({"__has_include", "__has_include_next"})
QUERIES = frozenset(
    {"__has_attribute", "__has_builtin", "__has_c_attribute", "__has_cpp_attribute"}
    | {"__has_extension", "__has_feature", "__has_warning", "__is_identifier"}
    | {"__building_module", "__has_constexpr_builtin", "__has_declspec_attribute"}
    | {"__is_target_arch", "__is_target_environment", "__is_target_os", "__is_target_vendor"}
)
COUNTERS = frozenset({"__LINE__", "__COUNTER__", "__INCLUDE_LEVEL__"})
# A compiler computes these, so its list of macros leaves them out.
_COMPUTED = (CLOCKS | PROBES | QUERIES | COUNTERS) | {
    *("__FILE__", "__BASE_FILE__", "__FILE_NAME__", "__has_embed", "_Pragma")
}

MACRO_PROBE = "\n".join(
    [
        "#define __identity_third(a, b, c, ...) c",
        *(feature.value.replace("FOUND", f"__identity_{feature.name}") for feature in Feature),
        *(f"#ifdef {name}\n#define __identity_{name}\n#endif" for name in sorted(_COMPUTED)),
        "#define __identity_done\n",
    ]
)


class Dialect:
    """One compiler under one set of options.

    `listing` holds the `#define` lines in force after MACRO_PROBE. `preprocess` gives what the
    compiler makes of a text, or raises Refusal. `answers` may be shared with other dialects that
    differ only in their macros.
    """

    def __init__(
        self, listing: str, preprocess: Callable[[str], str], answers: dict[str, int]
    ) -> None:
        definitions = re.findall(r"^#define (.*)", listing, re.MULTILINE)
        found = set(re.findall(r"^#define __identity_(\w+)", listing, re.MULTILINE))
        if "done" not in found:
            raise Refusal("the compiler did not list its macros", "compiler-probe")
        self.predefined = [text for text in definitions if not text.startswith("__identity_")]
        self.computed = _COMPUTED & found
        self.features = frozenset(feature for feature in Feature if feature.name in found)
        self._preprocess = preprocess
        self._answers = answers

    def knows(self, question: str) -> bool:
        return question in self._answers

    def answer(self, question: str) -> int:
        """The value of a query such as `__has_builtin(x)`, or the truth of `#if 1 - 2u > 0`."""
        if question not in self._answers:
            self._ask([question])
        return self._answers[question]

    def ask_the_usual(self) -> None:
        """Ask at once what the CUDA libraries are known to ask. This only saves time."""
        usual = [text for text in _usual() if text.partition("(")[0] in self.computed]
        usual += ["#if ( '\\xff' > 0 )", "#if 0x7fffffffffffffffL < 0xffffffffffffffffUL"]
        if questions := [text for text in usual if text not in self._answers]:
            with contextlib.suppress(Refusal):
                self._ask(questions)

    def _ask(self, questions: Sequence[str]) -> None:
        lines = []
        for question in questions:
            if question.startswith("#if "):
                lines += [question, "__identity_answer 1\n#else\n__identity_answer 0\n#endif"]
            else:
                words = re.findall(r"\b[A-Za-z_]\w*", question.partition("(")[2], re.ASCII)
                lines += [f"#undef {word}" for word in words]
                lines.append(f"__identity_answer {question}")
        output = self._preprocess("\n".join(lines) + "\n")
        values = re.findall(r"__identity_answer\s+(?:#.*\s+)*(\d+)", output)
        if len(values) != len(questions):
            raise Refusal(f"the compiler gave no value for {questions[0]}", "compiler-probe")
        self._answers.update(zip(questions, map(int, values), strict=True))


@cache
def _usual() -> list[str]:
    with open(os.path.join(os.path.dirname(__file__), "questions.txt"), encoding="ascii") as file:
        rows = [line.split() for line in file if not line.startswith("#")]
    return [f"{query}({operand})" for query, *operands in rows for operand in operands]
