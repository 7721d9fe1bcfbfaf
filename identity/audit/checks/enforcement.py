"""Holding a report to a project's rules, and to an earlier report."""

import difflib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from identity import toolchain
from identity.audit.checks.general import worst_first
from identity.audit.collect import environment, mapped
from identity.audit.comparison import scope
from identity.audit.comparison.changes import Change, remedies, spell
from identity.audit.model import Library, Report
from identity.errors import InputError
from identity.findings import Finding, Severity
from identity.policies.ledger.entries import Claim, Ledger, Platform
from identity.policies.rules import Rules, check_keys, specifier, suggestion
from identity.records import replace
from identity.text import abridged, count

# Every code that a report can hold, so that a misspelt one in the rules is noticed.
CODES = frozenset(
    """
    analyser-failed analysis-limit artifact-mismatch changed-during-compile choice-unreadable
    compile-failed compiled-in-process compiler-mismatch compiler-missing compiler-newer-than-driver
    compiler-probe drift drift-unknown driver-mismatch driver-stub framework-unrecognised
    headers-mismatch ledger-unreadable library-deleted library-duplicated library-mismatch
    library-modified library-replaced library-shadowed library-split library-unreadable
    manifest-incomplete missing-header not-reproducible policy-unknown rebuild-failed rule-broken
    rule-unchecked run-unfinished stale-replay store-unsafe store-unwritable target-assumed
    triton-unbounded unbounded-source unknown-compiler unknown-directory unknown-input
    unreadable-header untracked-option varying-setting volatile-macro worker-unseen
    left-to-nvcc output-changed kernel-missing remote-bad-keys remote-damaged remote-empty
    remote-misconfigured remote-unreadable remote-untrusted remote-unused remote-unwritable
    compiler-too-old
    """.split()  # noqa: SIM905
)
_DRIFT_SHOWN = 20

Values = dict[str, list[str | None]]  # A name can have several values, and None is an unknown one.


def validate(rules: Rules) -> None:
    """Raises InputError for a name that no report can have."""
    check_keys(rules.severity, CODES, f"{rules.path}: severity")
    known = environment.AFFECT_RESULTS | environment.PLACEMENT
    for name in sorted(rules.environment.keys() - known - {*rules.variables}):
        # Any name in a family is recorded, so only one that is very like a known one is a slip.
        is_slip = difflib.get_close_matches(name, known, cutoff=0.93)
        if is_slip or not environment.is_recorded(name, rules.variables):
            hint = suggestion(name, known) or "; to have it recorded, list it in `variables`"
            raise InputError(f"{rules.path}: environment has an unknown key, {name!r}{hint}")
    for name in filter(environment.is_secret, rules.environment):
        raise InputError(f"{rules.path}: {name} is named like a secret, so no report holds it")


def enforce(report: Report, rules: Rules) -> Report:
    """The report as these rules judge it, whatever earlier ones said of a saved report."""
    validate(rules)
    checks = (_versions, _digests, _environment, _policies, _verified)
    broken = [finding for check in checks for finding in check(report, rules)]
    findings = (
        replace(finding, severity=rules.severity.get(finding.code, finding.severity))
        for finding in (*_without("rule-", report), *broken)
    )
    return replace(report, findings=worst_first(findings))


def with_drift(report: Report, changes: Sequence[Change], baseline: str) -> Report:
    """The report, with findings for these changes in place of any from an earlier comparison."""

    def finding(code: str, headline: str, listed: Sequence[Change], remedy: str) -> Finding:
        message = "\n".join([headline, *abridged(list(map(str, listed)), _DRIFT_SHOWN)])
        return Finding(code, message, baseline, None, Severity.ERROR, remedy)

    found = []
    if known := [change for change in changes if change.matters and not change.unknown]:
        headline = f"{count(len(known), 'difference')} from this report can change results:"
        found += [finding("drift", headline, known, "If that is meant, save a new report with -o.")]
    if unknown := [change for change in changes if change.matters and change.unknown]:
        headline = "what is unknown cannot be called the same as in this report:"
        accept = 'To accept that, set drift-unknown = "warning" under [severity] in the rules.'
        remedy = "\n".join([*remedies(unknown), accept])
        found += [finding("drift-unknown", headline, unknown, remedy)]
    return replace(report, findings=worst_first([*found, *_without("drift", report)]))


def _without(prefix: str, report: Report) -> list[Finding]:
    return [finding for finding in report.findings if not finding.code.startswith(prefix)]


def _broken(message: str, rules: Rules) -> Finding:
    return Finding("rule-broken", message, rules.path, None, Severity.ERROR, "Mend it or the rule.")


def _unchecked(what: str, rules: Rules, remedy: str) -> Finding:
    message = f"{what} cannot be checked by this kind of audit"
    return Finding("rule-unchecked", message, rules.path, remedy=remedy)


def _absent(name: str, known: Values, report: Report, rules: Rules) -> Finding:
    """A pin that this kind of audit cannot see is unchecked, and any other is broken."""
    if mapped.is_reported(name) and report.pid is None:
        return _unchecked(f"the pin of {name}", rules, "Audit a running job, with --pid.")
    listed = {os.path.basename(kernel.source) for kernel in rules.kernels}
    if {name, name.rpartition(" ")[0]} & listed or (name in toolchain.NAMES and report.pid):
        return _unchecked(f"the pin of {name}", rules, "Run a bare audit too.")
    return _broken(f"{name} is pinned, but is not in this report{suggestion(name, known)}", rules)


def _by_name(pairs: Iterable[tuple[str, str | None]]) -> Values:
    known = Values()
    for name, value in dict.fromkeys(pairs):
        known.setdefault(name, []).append(value)
    return known


def _libraries(report: Report) -> list[Library]:
    return [lib for runtime in report.runtimes for lib in runtime.libraries + runtime.helpers]


def _versions(report: Report, rules: Rules) -> Iterator[Finding]:
    runtime, compilers = report.runtime, report.compilers + report.other_compilers
    pairs = [
        *((compiler.name, compiler.version.partition(" ")[0]) for compiler in compilers),
        *((library.name, library.version) for library in _libraries(report)),
        *runtime.frameworks.items(),
        ("python", runtime.host.python),
    ]
    if driver := runtime.driver:
        pairs += [("driver", driver.kernel_module), ("cuda", "{}.{}".format(*driver.api))]
    known = _by_name(pairs)
    for name, pin in rules.versions.items():
        if name not in known:
            yield _absent(name, known, report, rules)
        for version in known.get(name, ()):
            if not (version and _satisfies(version, pin)):
                yield _broken(f"{name} is {version or 'unknown'}, but the rule is {pin}", rules)


def _satisfies(version: str, pin: str) -> bool:
    try:
        return specifier(pin).contains(version)
    except ValueError:  # The version is not one that pip could read.
        return False


def _digests(report: Report, rules: Rules) -> Iterator[Finding]:
    # A pin from the first release is of what that could report.
    is_old = "identity" in rules.digests and rules.digests["identity"].lower() != report.digest
    former = scope.as_version_1(report).digest if is_old else None
    identity = former if former == rules.digests.get("identity", "").lower() else report.digest
    known = _by_name(
        [
            ("identity", identity),
            *((library.name, library.sha256) for library in _libraries(report)),
            *((part.name, part.sha256) for compiler in report.compilers for part in compiler.parts),
            *((source.name, source.artifact) for source in report.built),
            *((f"{source.name} {source.arch}", source.artifact) for source in report.built),
        ]
    )
    for name, pin in rules.digests.items():
        if name not in known:
            yield _absent(name, known, report, rules)
        for sha256 in known.get(name, ()):
            if sha256 != pin.lower():
                yield _broken(f"{name} is {sha256 or 'unknown'}, but the rule is {pin}", rules)


def _environment(report: Report, rules: Rules) -> Iterator[Finding]:
    """The rules hold for a job's workers too, but for the variables that place each of them."""
    for runtime, (name, wanted) in product(report.runtimes, rules.environment.items()):
        if name in environment.PLACEMENT:
            value = report.runtime.placement.get(name)
        elif scope.could_hold(runtime, name):
            value = runtime.environment.get(name)
        else:
            yield _unchecked(f"the rule on {name}", rules, "Make the report with these rules.")
            continue
        if isinstance(wanted, bool):
            holds, rule = wanted == (value is not None), "set" if wanted else "unset"
        else:
            holds, rule = value == environment.as_recorded(name, str(wanted)), str(wanted)
        if not holds:
            yield _broken(f"{name} is {spell(value, 'unset')}, but must be {rule}", rules)


def _policies(report: Report, rules: Rules) -> Iterator[Finding]:
    if not report.runtime.live:
        if rules.policies:
            remedy = "Save identity.audit.report() in the program, and audit that with --from."
            yield _unchecked("the rules on policies", rules, remedy)
        return
    known = defaultdict(list)
    for runtime in report.runtimes:
        for policy in runtime.live.policies if runtime.live else ():
            for name, value in policy.settings.items():
                known[f"{policy.name}.{name}"].append(value)
    for name, wanted in rules.policies.items():
        if name not in known:
            yield _broken(f"no policy has the setting {name}{suggestion(name, known)}", rules)
        for value in known.get(name, ()):
            if value != wanted:
                message = f"{name} is {spell(value, 'unset')}, but must be {spell(wanted)}"
                yield _broken(message, rules)


def _verified(report: Report, rules: Rules) -> Iterator[Finding]:
    if rules.verified and not report.built:
        yield _unchecked("the rule on verified code", rules, "Audit the sources, or list kernels.")
    for objection in _objections(report, rules.verified) if rules.verified else ():
        yield _broken(objection, rules)


def _objections(report: Report, claims: Sequence[Claim]) -> Iterator[str]:
    ledger, runtime = Ledger(report.ledger.entries if report.ledger else ()), report.runtime
    for source in report.built:
        # Code for another architecture cannot have run here, so a pass on any device counts for it.
        platforms: list[Platform | None] = [
            Platform.of(gpu, runtime.driver)
            for gpu in runtime.devices
            if runtime.driver and gpu.arch == source.arch.rstrip("af")
        ]
        for platform in dict.fromkeys(platforms or [None]):
            if source.artifact and (reason := ledger.objection(source.artifact, claims, platform)):
                yield f"{source.name} for {source.arch} is not verified: {reason}"
