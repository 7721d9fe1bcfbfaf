"""What reports can be compared in. What one of them could not hold is no difference."""

from collections.abc import Iterator, Sequence
from functools import partial

from identity.audit.collect import environment, mapped
from identity.audit.comparison.changes import Change, spell
from identity.audit.model import Live, Report, Runtime
from identity.policies.declared import TORCH, LivePolicy
from identity.policies.numerics import TorchNumerics
from identity.records import digest, from_json, replace
from identity.records.declaration import added_defaults

NOT_RECORDED = "not recorded"
# The parts of a live process that a report may lack, with their areas and their names for people.
_PARTS = {
    "settings": ("setting", "the frameworks' other settings"),
    "history": ("setting", "settings that were changed back"),
    "modules": ("code", "the project's code"),
    "tools": ("compiler", "Triton's tools"),
    "kernels": ("kernel", "kernels compiled by frameworks"),
    "choices": ("choice", "the choices of Triton's and Inductor's tuners"),
    "stale": ("replay", "stale replays"),
}
# These findings say that a report has a gap.
_GAPS = {
    "run-unfinished": "the last moments of a process that did not end",
    "choice-unreadable": "choices made by timing that cannot be read",
    "framework-unrecognised": "what a framework that is not recognised compiled or chose",
    "worker-unseen": "the inside of workers that could not record themselves",
}

Lost = list[tuple[str, str, str]]  # the area, subject and value of each fact that was left out


def within(report: Report, other: Report) -> tuple[Report, Lost]:
    """The report less what the other could not hold."""
    runtime, lost = _within(report.runtime, other.runtime)
    workers = report.workers
    if workers is not None and other.workers is None:
        lost += [("worker", worker.role, "recorded") for worker in workers]
        workers = None
    return replace(report, runtime=runtime, workers=workers), lost


def common(a: Report, b: Report) -> tuple[Report, Report, list[Change]]:
    (ours, only_ours), (theirs, only_theirs) = within(a, b), within(b, a)
    changes = [Change(area, what, value, NOT_RECORDED) for area, what, value in only_ours]
    changes += [Change(area, what, NOT_RECORDED, value) for area, what, value in only_theirs]
    return ours, theirs, [replace(change, matters=False, recorded=False) for change in changes]


def as_version_1(report: Report) -> Report:
    """What the first release would have reported."""
    runtime = report.runtime
    live = runtime.live and Live((), (), ())
    old = replace(runtime, live=live, host=replace(runtime.host, cpu=None), version=1, patterns=())
    return within(report, Report(replace(old, environment={})))[0]


def could_hold(runtime: Runtime, variable: str) -> bool:
    if variable in runtime.environment:
        return True
    if runtime.version == 1:
        return variable in environment.AFFECT_RESULTS
    return environment.is_recorded(variable, runtime.patterns)


def _within(runtime: Runtime, other: Runtime) -> tuple[Runtime, Lost]:
    variables = dict(runtime.environment)
    if (runtime.version, runtime.patterns) != (other.version, other.patterns):
        variables = environment.pick(variables, partial(could_hold, other))
    lost = [("variable", n, spell(v)) for n, v in runtime.environment.items() if n not in variables]
    libraries, host, live = runtime.libraries, runtime.host, runtime.live
    if other.version < runtime.version:
        libraries = tuple(library for library in libraries if mapped.is_reported(library.name))
        others = (library for library in runtime.libraries if library not in libraries)
        lost += [("library", library.name, spell(library.sha256, "unknown")) for library in others]
    if host.cpu and not other.host.cpu:
        lost.append(("host", "cpu", "recorded"))
        host = replace(host, cpu=None)
    if live and other.live:
        absent = [part for part in _PARTS if getattr(other.live, part) is None]
        lost += [(*_PARTS[part], "recorded") for part in absent if getattr(live, part)]
        live = replace(live, **dict.fromkeys(absent))
        if other.version < runtime.version:
            lost += [fact for policy in live.policies for fact in _added_settings(policy)]
            live = replace(live, policies=tuple(map(_as_released, live.policies)))
    version = min(runtime.version, other.version)
    kept = {"environment": variables, "libraries": libraries, "host": host, "live": live}
    return replace(runtime, **kept, version=version, patterns=()), lost


def _added_settings(policy: LivePolicy) -> Iterator[tuple[str, str, str]]:
    for name in added_defaults(TorchNumerics) if policy.name == TORCH else ():
        if name in policy.fields:
            yield "policy", f"{TORCH} {name}", spell(policy.fields[name], "unknown")


def _as_released(policy: LivePolicy) -> LivePolicy:
    if policy.name != TORCH:
        return policy
    later = added_defaults(TorchNumerics)
    fields = {name: value for name, value in policy.fields.items() if name not in later}
    sha256 = policy.digest and digest(from_json(TorchNumerics, fields))
    return replace(policy, digest=sha256, fields=fields, defaults={})


def statement(reports: Sequence[Report], *, with_results: bool = False) -> str:
    """What the comparison of these reports has covered, and what it has not."""
    lives = [report.runtime.live for report in reports]
    covered = {
        "the driver, devices, frameworks, CUDA's libraries and its main variables": True,
        "extensions and other variables": all(report.runtime.version > 1 for report in reports),
        "the CPU": all(report.runtime.host.cpu for report in reports),
    }
    if any(report.compilers or report.sources for report in reports):
        covered["compilers and sources"] = True
    covered["policies, artifacts and graphs"] = all(lives)
    for part, (_, name) in _PARTS.items():
        covered[name] = all(live and getattr(live, part) is not None for live in lives)
    covered["workers"] = all(report.workers is not None for report in reports)
    codes = {finding.code for report in reports for finding in report.findings}
    done = [name for name, is_covered in covered.items() if is_covered]
    left = [
        *([] if with_results else ["the results themselves", "arguments and data"]),
        *(name for name in covered if name not in done),
        "installed packages outside the GPU stack",
        "which of a library's kernels ran outside graphs",
        *(gap for code, gap in _GAPS.items() if code in codes),
    ]
    return f"These were compared: {'; '.join(done)}.\nThese were not compared: {'; '.join(left)}."
