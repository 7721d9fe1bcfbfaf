"""The project's ledger, as a report holds it."""

from identity.audit.model import LedgerState
from identity.errors import InputError
from identity.policies.ledger import file as ledger_file


def observe() -> LedgerState | None:
    """The project's ledger, if it has one."""
    path = ledger_file.find()
    try:
        return LedgerState(str(path), ledger_file.read(path).standing()) if path.exists() else None
    except (InputError, OSError) as error:
        return LedgerState(str(path), problem=str(error))
