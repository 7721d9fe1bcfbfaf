"""The state of the remote. Only the command asks for it, so no job's report waits for it."""

from collections import Counter

from identity import settings
from identity.audit.model import RemoteHealth


def health() -> RemoteHealth | None:
    if not settings.text("IDENTITY_REMOTE"):
        return None
    if settings.flag("IDENTITY_NO_CACHE"):
        return RemoteHealth(None, used=False)
    # This import is slow, as it brings in cryptography.
    from identity.cache.shared import inventory
    from identity.cache.shared.inventory import State

    found = inventory.take()
    can_try = found.signer and found.url and not found.read_problem
    return RemoteHealth(
        url=found.url,
        setting_problem=found.setting_problem,
        key_problem=found.key_problem,
        read_problem=found.read_problem,
        write_problem=inventory.write_problem(found) if can_try else None,
        signer=found.signer,
        is_new=found.is_new,
        listed=len(found.entries),
        more=found.more,
        trusted=sum(entry.state is State.TRUSTED for entry in found.entries),
        untrusted=Counter(e.signer for e in found.entries if e.state is State.UNTRUSTED),
        damaged={entry.path: entry.problem for entry in found.entries if entry.problem},
    )
