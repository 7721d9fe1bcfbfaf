"""Which claims were checked, on which code and GPU, and how they fared."""

import enum
import math
from collections.abc import Iterable, Mapping
from functools import cache
from operator import attrgetter

import attrs

from identity.cuda import device
from identity.cuda.device import Device, Driver
from identity.errors import InputError
from identity.files import FileHashes
from identity.records import digest, record

# Increase this whenever the way in which a claim is checked changes. Every claim is then checked
# again.
PROTOCOL = 1


class Claim(enum.StrEnum):
    BIT_STABLE = "bit-stable"
    WITHIN_BOUND = "within-bound"
    GRAPH_REPLAY = "graph-replay"
    BATCH_INVARIANT = "batch-invariant"


# Batch invariance is checked and required only on request, since not all code has a batch.
DEFAULT_CLAIMS = (Claim.BIT_STABLE, Claim.WITHIN_BOUND, Claim.GRAPH_REPLAY)

# This stands for the device in a result that was found on CPU tensors. No GPU has this name.
CPU = "CPU"


def claims_of(names: Iterable[str]) -> tuple[Claim, ...]:
    """Raises InputError unless `names` are one or more claims."""
    wanted = [names] if isinstance(names, str) else list(names)
    if not wanted or any(name not in tuple(Claim) for name in wanted):
        raise InputError(f"claims are one or more of {', '.join(Claim)}, not {wanted}")
    return tuple(claim for claim in Claim if claim in wanted)


class Outcome(enum.StrEnum):
    PASS = "pass"
    FAIL = "fail"
    NO_REFERENCE = "no-reference"


@record("identity.ledger.platform")
class Platform:
    """What two machines must share for one's result to hold on the other."""

    device: str
    driver: str
    libcuda: str | None  # its SHA-256; None if unknown

    @classmethod
    def of(cls, gpu: Device, driver: Driver) -> "Platform":
        return cls(
            gpu.name, driver.kernel_module or "CUDA {}.{}".format(*driver.api), driver.libcuda
        )


@record("identity.ledger.bound")
class Bound:
    """|result - reference| <= atol + rtol * |reference|"""

    rtol: float
    atol: float
    # The digest of what the reference returned, which unlike its source covers all that it calls.
    reference: str

    def __attrs_post_init__(self) -> None:
        # With a NaN in it, a key would not even equal itself.
        if not (0 <= self.rtol < math.inf and 0 <= self.atol < math.inf):
            raise InputError(f"rtol {self.rtol} and atol {self.atol} are no bound")


@record("identity.ledger.key")
class Key:
    name: str
    dtype: str
    claim: Claim
    code: str | None  # the digest of an artifact or of a launch set; None if unknown
    kernels: tuple[tuple[str, str], ...]  # name and artifact digest of those known to be run
    # This is empty for a callable, whose launch set has it.
    launch: Mapping[str, tuple[int, ...]] = attrs.field(hash=False)
    probes: str
    bound: Bound | None
    platform: Platform
    protocol: int

    @property
    def digest(self) -> str:
        return digest(self)


@record("identity.ledger.entry")
class Entry:
    key: Key
    outcome: Outcome
    evidence: str
    time: str
    # The digest of the outputs, if two runs agree on them. The key cannot see a `__constant__`
    # table, a field of a struct argument or the weights that a closure holds, and this can.
    output: str | None = None


@record("identity.ledger")
class Ledger:
    """Of two entries with one key, the later in the list counts. Clocks play no part."""

    entries: tuple[Entry, ...] = ()

    def merged(self, new: Iterable[Entry]) -> "Ledger":
        """An entry replaces only one of the same key and outcome: a pass never erases a failure."""
        latest: dict[tuple[Key, Outcome], Entry] = {}
        for entry in new:
            latest.pop((entry.key, entry.outcome), None)
            latest[entry.key, entry.outcome] = entry
        names = {key.name for key, _ in latest}  # Most keys then need not be hashed.
        kept = [
            e for e in self.entries if e.key.name not in names or (e.key, e.outcome) not in latest
        ]
        # Entries are sorted, so that branches which verify different kernels change different
        # lines.
        place = attrgetter("key.name", "key.dtype", "key.claim")
        return Ledger(tuple(sorted([*kept, *latest.values()], key=place)))

    def standing(self) -> tuple[Entry, ...]:
        return tuple({entry.key.digest: entry for entry in self.entries}.values())

    def earlier_pass(self, key: Key, output: str | None) -> Entry | None:
        """The pass that makes checking this claim again needless.

        A claim that has both failed and passed may depend on luck, so it is always due. So is
        batch invariance: the key and the output show only what the code does with the whole batch.
        """
        if key.claim == Claim.BATCH_INVARIANT:
            return None
        if None in (key.code, key.platform.libcuda, output):
            return None
        history = self._history(key)
        if any(entry.outcome is not Outcome.PASS for entry in history):
            return None
        return next((entry for entry in history if entry.output == output), None)

    def is_news(self, entry: Entry) -> bool:
        """Whether the entry must be written. A suite that keeps passing leaves the file alone."""
        stands = [(last.outcome, last.output) for last in self._history(entry.key)[-1:]]
        return entry.outcome is Outcome.FAIL or stands != [(entry.outcome, entry.output)]

    def _history(self, key: Key) -> list[Entry]:
        return [entry for entry in self.entries if entry.key.name == key.name and entry.key == key]

    def objection(
        self,
        artifact: str,
        claims: Iterable[Claim],
        platform: Platform | None,
        kernel: str | None = None,
        former_digest: str | None = None,
    ) -> str | None:
        """Why an artifact, or one kernel of it, does not count as verified; None if it does.

        Each claim needs a pass and no standing failure, on `platform`, or on any GPU if that is
        None.
        """
        if platform and platform.libcuda is None:
            return "the driver's library cannot be identified, so no result applies to it"
        about = tuple(
            entry
            for entry in self.entries
            if entry.key.protocol == PROTOCOL
            and entry.key.platform.device != CPU
            and platform in (None, entry.key.platform)
            and any(
                code in (artifact, former_digest) and kernel in (None, name)
                for name, code in entry.key.kernels
            )
        )
        standing = Ledger(about).standing()
        for claim in claims:
            by_outcome = {entry.outcome: entry for entry in standing if entry.key.claim == claim}
            if failure := by_outcome.get(Outcome.FAIL):
                key = failure.key
                what = f"{key.name} failed {claim} in {key.dtype}"
                return f"{what} (key {key.digest:.12}): {failure.evidence}"
            if Outcome.PASS not in by_outcome:
                where = f" on {platform.device}, driver {platform.driver}" if platform else ""
                return f"its code ({artifact:.12}) has no pass of {claim}{where}"
        return None


@cache
def platform(ordinal: int) -> Platform:
    """Raises DriverError if there is no such device."""
    gpu, driver = device.describe(ordinal), device.driver(FileHashes())
    assert driver  # There is a driver, since it has just described a device.
    return Platform.of(gpu, driver)
