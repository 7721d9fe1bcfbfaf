"""The options whose whole effect is in their text. Any other may read or write what we do not see.

Each list has an option's names without their dashes. A final "=" marks one that takes a value.
"""

import re
from collections.abc import Iterator, Sequence

from identity.findings import Finding


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BOTH = """
    D= U= define-macro= undefine-macro= include= pre-include= std= frandom-seed=
    G device-debug lineinfo generate-line-info dopt= Ofc= Ofast-compile= Xptxas= ptxas-options=
    rdc= relocatable-device-code= ewp extensible-whole-program dlto dlink-time-opt gen-opt-lto
    maxrregcount= ftz= prec-sqrt= prec-div= fmad= use_fast_math extra-device-vectorization
    restrict jtd= jump-table-density= device-stack-protector= split-compile=
    w disable-warnings Wreorder Wconversion Werror= opt-info= optimization-info=
    err-no display-error-number no-err-no no-display-error-number brief-diag= brief-diagnostics=
    diag-error= diag-suppress= diag-warn= Wno-deprecated-gpu-targets Wno-deprecated-declarations
"""
NVRTC = _names(
    f"""{_BOTH}
    preinclude= no-source-include dc device-c dw device-w no-cache minimal modify-stack-limit=
    fno-signed-zeros ffinite-math-only fassociative-math builtin-move-forward=
    builtin-initializer-list= default-device device-as-default-execution-space device-int128
    device-float128 warning-as-error= fmax-errors= diag_error= diag_suppress= diag_warn=
    version-ident= dQ= numba-debug no-lineinfo-inlined-at no-lineinfo-ia cuda-api-version=
    """
)
NVCC = _names(
    f"""{_BOTH}
    O= optimize= g debug m64 isystem= system-include= Xcompiler= compiler-options= t= threads=
    expt-relaxed-constexpr extended-lambda expt-extended-lambda ftemplate-depth= noeh no-exceptions
    ftemplate-backtrace-limit= nohdinitlist no-host-device-initializer-list nohdmoveforward
    no-host-device-move-forward static-global-template-stub= device-entity-has-hidden-visibility=
    code= gpu-code= e= entries= default-stream= keep-device-functions res-usage resource-usage
    Wdefault-stream-launch Wmissing-launch-bounds Wext-lambda-captures-this no-compress
    compress-mode= reloc-ptx relocatable-ptx sanitize= allow-unsupported-compiler
    """
)
TILEIRAS = _names("O= opt-level= lineinfo g device-debug sanitize=")
_PTXAS = _names(
    """
    O= opt-level= v verbose w disable-warnings Werror warning-as-error Ofc= Ofast-compile= c
    compile-only g device-debug lineinfo generate-line-info suppress-debug-info fmad= e= entry=
    dlcm= def-load-cache= dscm= def-store-cache= flcm= force-load-cache= fscm= force-store-cache=
    maxrregcount= func-maxrregcount= device-function-maxrregcount= maxntid= minnctapersm=
    regUsageLevel= register-usage-level= allow-expensive-optimizations= no-bb-merge
    dont-merge-basicblocks ret-end return-at-end disable-optimizer-consts opt-fp-atomics
    disable-optimizer-constants optimize-float-atomics override-directive-values pic=
    position-independent-code= preserve-relocs sp-bounds-check sanitize= split-compile=
    warn-spills warn-on-spills warn-lmem-usage warn-on-local-memory-usage warn-double-usage
    warn-on-double-precision-use suppress-stack-size-warning suppress-double-demote-warning
    suppress-async-bulk-multicast-advisory-warning suppress-sparse-mma-advisory-info
    """
)
_FOR_PTXAS = ("Xptxas", "ptxas-options")
_FOR_HOST = ("Xcompiler", "compiler-options")
# For the host preprocessor: warnings (but not -Wp,), and what only predefines a macro.
_HOST = re.compile(r"-(W[\w=+-]+|w|O\w?|g\d?|fPI[CE]|fpi[ce]|fvisibility=\w+|fno-strict-aliasing)")


def untracked(options: Sequence[str], harmless: frozenset[str], file: str) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            "untracked-option",
            f"the option {option} may have inputs or effects that are not tracked",
            file,
            remedy="Leave it out if you want this kernel cached.",
        )
        for option in _others(options, harmless)
    )


def _others(options: Sequence[str], harmless: frozenset[str]) -> Iterator[str]:
    passed_on: list[str] = []
    rest = [option.strip() for option in reversed(options) if option.strip()]
    while rest:
        option = rest.pop()
        match = re.fullmatch(r"--?([\w-]+)[=\s]?(.*)", option, re.DOTALL)
        name, value = match.groups() if match else ("", "")
        if name not in harmless and f"{name}=" not in harmless and re.match(r"-[DUO].", option):
            name, value = option[1], option[2:]
        if not value and rest and (name in _FOR_PTXAS + _FOR_HOST or rest[-1][0] != "-"):
            value = rest.pop()
            if f"{name}=" not in harmless:
                name, option = "", f"{option} {value}"
        values = re.findall(r"[^\s,]+", value)
        if name not in harmless and f"{name}=" not in harmless:
            yield option
        elif name in _FOR_PTXAS:
            passed_on += values
        elif name in _FOR_HOST:
            yield from (f"-Xcompiler {text}" for text in values if not _HOST.fullmatch(text))
    if passed_on:
        yield from (f"-Xptxas {option}" for option in _others(passed_on, _PTXAS))
