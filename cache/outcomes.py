"""The counters, log lines, warnings and errors of a hit, a miss or a finding."""

import sys
from collections.abc import Callable

from identity import settings
from identity.cache.artifact import Artifact
from identity.cache.local.entries import Files
from identity.cache.local.store import Store
from identity.errors import CacheMissError, UncacheableError, warn
from identity.findings import Finding
from identity.runtime import registry

_FINDINGS_SHOWN = 5

# The launcher turns this off, because what it prints is taken for nvcc's.
warns_of_findings = True


def hit(store: Store, artifact: Artifact, files: Files) -> Artifact:
    store.counts["hits." + artifact.origin] += 1
    store.used.update(files)
    return artifact


def fails_on_miss(store: Store) -> bool:
    return bool(store.path) and settings.flag("IDENTITY_FAIL_ON_MISS")


def allow_miss(
    store: Store, name: str, why: Callable[[], str], of_remote: Callable[[], str] = str
) -> None:
    if fails_on_miss(store):
        store.counts["misses"] += 1
        reason = "; ".join(filter(None, (store.problem or why(), of_remote())))
        raise CacheMissError(f"{name} is not cached, and IDENTITY_FAIL_ON_MISS is set: {reason}")


def miss(store: Store, name: str, why: Callable[[], str]) -> None:
    store.counts["misses"] += 1
    log("compiling", name, why)


def log(action: str, name: str, why: Callable[[], str]) -> None:
    # A program that has not imported logging has not turned the log on, and the import is slow.
    if "logging" not in sys.modules:
        return
    import logging

    logger = logging.getLogger("identity.cache")
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s %s: %s", action, name, why())


def count_findings(store: Store, artifact: Artifact) -> None:
    store.counts.update({f"uncached.{finding.code}" for finding in artifact.findings})


def deliver(artifact: Artifact, strict: bool | None) -> Artifact:
    """Report an artifact's findings and register it. A hit in memory has done both already."""
    report_findings(artifact.name, artifact.findings, strict)
    registry.add_served(artifact)
    return artifact


def report_findings(name: str, findings: tuple[Finding, ...], strict: bool | None) -> None:
    if not findings:
        return
    lines = [f"{finding} {finding.remedy}".rstrip() for finding in findings]
    message = "\n  ".join([f"{name} cannot be cached:", *lines[:_FINDINGS_SHOWN]])
    if settings.flag("IDENTITY_STRICT") if strict is None else strict:
        raise UncacheableError(message, findings)
    if warns_of_findings:
        warn(message, once=message)
