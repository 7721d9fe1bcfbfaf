"""The verification ledger in a report, and what keeps a report's code from counting as verified."""

from collections.abc import Iterator, Sequence

from identity.audit.model import Report, Verification
from identity.errors import InputError
from identity.policies import ledger_file
from identity.policies.ledger import Claim, Ledger, Platform


def observe() -> Verification | None:
    """The project's ledger, if it has one."""
    path = ledger_file.find()
    try:
        return Verification(str(path), ledger_file.read(path).standing()) if path.exists() else None
    except (InputError, OSError) as error:
        return Verification(str(path), problem=str(error))


def objections(report: Report, claims: Sequence[Claim]) -> Iterator[str]:
    ledger, runtime = Ledger(report.ledger.entries if report.ledger else ()), report.runtime
    for source in report.built:
        # Code for another architecture cannot have run here, so any device's word is taken for it.
        platforms: list[Platform | None] = [
            Platform.of(gpu, runtime.driver)
            for gpu in runtime.devices
            if runtime.driver and gpu.arch == source.arch.rstrip("af")
        ]
        for platform in dict.fromkeys(platforms or [None]):
            if source.artifact and (reason := ledger.objection(source.artifact, claims, platform)):
                yield f"{source.name} for {source.arch} is not verified: {reason}"
