"""Options whose whole effect is in their text. Any other may read or write files unseen.

Each list has an option's names without their dashes. A final "=" marks one that takes a value.
"""

import re
from collections.abc import Iterator, Sequence

from identity.findings import Finding
from identity.toolchain.job import Job
from identity.toolchain.options import PASSING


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
    fmax-errors= Xcudafe= utf-8
"""
NVRTC = _names(
    f"""{_BOTH}
    preinclude= no-source-include dc device-c dw device-w no-cache minimal modify-stack-limit=
    fno-signed-zeros ffinite-math-only fassociative-math builtin-move-forward=
    builtin-initializer-list= default-device device-as-default-execution-space device-int128
    device-float128 warning-as-error= diag_error= diag_suppress= diag_warn=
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
    compress-mode= reloc-ptx relocatable-ptx allow-unsupported-compiler gencode= generate-code=
    Xfatbin= fatbin-options= fdevice-sanitize= split-compile-extended= m= machine= x= v verbose
    forward-unknown-to-host-compiler forward-unknown-to-host-linker forward-unknown-opts
    L= library-path= Xlinker= linker-options= cudart= cudadevrt=
    dc device-c dw device-w arch= gpu-architecture= ccbin= compiler-bindir= l= library= shared lto
    Xnvlink= nvlink-options= Xarchive= archive-options= nodlink no-device-link no-align-double
    """
)
TILEIRAS = _names("O= opt-level= lineinfo g device-debug sanitize= host-arch= host-os=")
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
    ewp extensible-whole-program device-stack-protector= legacy-bar-warp-wide-behavior
    g-tmem-access-check g-tensor-memory-access-check gno-tmem-access-check
    gno-tensor-memory-access-check make-errors-visible-at-exit
    """
)
# These are the host compiler's -f flags that name no file and do not depend on the machine.
_HOST_FEATURES = """
    PI[CE] pi[ce] plt common visibility.* semantic-interposition function-sections data-sections
    (debug|file|macro)-prefix-map=.* diagnostics-.* color-diagnostics message-length=.* permissive
    max-errors=.* template-.* constexpr-.* bracket-depth=.* concepts coroutines char8_t rtti
    exceptions (asynchronous-)?unwind-tables threadsafe-statics sized-deallocation aligned-new
    openmp(-simd|=\\w+)? strict-(aliasing|overflow) wrapv (un)?signed-char lax-vector-conversions
    (fast|trapping|rounding|associative|reciprocal)-math math-errno finite-math-only signed-zeros
    fp-contract=.* unsafe-math-optimizations tree-.* unroll-loops inline.* builtin.* gnu-unique
    omit-frame-pointer stack-(protector.*|clash-protection) cf-protection.* abi-version=.*
    delete-null-pointer-checks optimize-sibling-calls tls-model=.* ident merge-.* var-tracking.*
    clang-abi-compat=.*
"""
# These values may be passed on to other programs.
_PASSED_ON = {
    "Xcompiler": re.compile(
        r"-(W[\w=+-]*|w|O\w*|g(?!en-|split|record)[\w=-]*|[DU].+|m(?!.*native|llvm).+|std=.+|pthread"
        rf"|pipe|pedantic.*|rdynamic|-noexecstack|fno-lto|f(no-)?({'|'.join(_HOST_FEATURES.split())}))"
    ),
    "Xcudafe": re.compile(r"--(diag_\w+(=\w+)?|display_error_number|promote_warnings)|\w+"),
    "Xfatbin": re.compile(r"--?compress[\w=-]*"),
}
_SHORT_NAMES = {
    "ptxas-options": "Xptxas",
    "compiler-options": "Xcompiler",
    "fatbin-options": "Xfatbin",
}
# With one of these, which CMake always gives, nvcc hands an option that it lacks to the host.
_FORWARDING = re.compile(r"--?forward-unknown-(to-host-compiler|opts)")
# Their one-letter flag may be followed directly by its value. nvcc has options that begin with -l.
_ATTACHED = re.compile(r"-([DULO].|t\d|l(?!ib$|ink$|toir|dir).)")


def untracked_in(
    job: Job, tracked: frozenset[str], more: Sequence[str] = ()
) -> tuple[Finding, ...]:
    # A folder named "-" is no folder to the compiler, but changes how it searches the others.
    splits = ["-I-"] if "-" in job.roots[1:] else []
    return untracked((*splits, *more, *job.options), tracked, job.name)


def untracked(options: Sequence[str], tracked: frozenset[str], file: str) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            "untracked-option",
            f"the option {option} may have inputs or effects that are not tracked",
            file,
            remedy="Leave it out if you want this kernel cached.",
        )
        for option in _others(options, tracked)
    )


def _others(options: Sequence[str], tracked: frozenset[str]) -> Iterator[str]:
    for_ptxas: list[str] = []
    rest = [option.strip() for option in reversed(options) if option.strip()]
    forwards = any(map(_FORWARDING.fullmatch, rest))
    while rest:
        option = rest.pop()
        match = re.fullmatch(r"--?([\w-]+)[=\s]?(.*)", option, re.DOTALL)
        name, value = match.groups() if match else ("", "")
        if tracked.isdisjoint((name, f"{name}=")) and _ATTACHED.match(option):
            name, value = option[1], option[2:]
        is_known, has_value = name in tracked, f"{name}=" in tracked
        name = _SHORT_NAMES.get(name, name)
        if not value and rest and (PASSING.fullmatch(option) or rest[-1][0] != "-"):
            value, is_known = rest.pop(), False
            option = f"{option} {value}"
        values = re.findall(r"""[^\s,'"]+""", value)
        if not (is_known or has_value):
            if not (forwards and _PASSED_ON["Xcompiler"].fullmatch(option)):
                yield option
        elif value == "native":  # The target is then that of whichever GPU is there.
            yield option
        elif name == "Xptxas":
            for_ptxas += values
        elif allowed := _PASSED_ON.get(name):
            yield from (f"-{name} {text}" for text in values if not allowed.fullmatch(text))
    if for_ptxas:
        yield from (f"-Xptxas {option}" for option in _others(for_ptxas, _PTXAS))
