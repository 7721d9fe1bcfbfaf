"""Why a kernel was chosen, and the policy that limits which numeric contracts may be captured."""

from typing import Literal, NamedTuple

from identity.artifacts import Code
from identity.errors import InputError
from identity.records import record


@record("identity.route")
class Route:
    """The dispatch decision behind one launch."""

    operation: str
    contract: str  # such as "exact-fma", "tf32" or "fixed-order-split-k"
    dtypes: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    tile: tuple[int, ...] = ()
    # Set on a launch that only converts the operation's input or its output.
    conversion: Literal["input", "output"] | None = None

    def __attrs_post_init__(self) -> None:
        # Frameworks have types of their own for these, which a saved launch set cannot hold.
        dtypes = tuple(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        object.__setattr__(self, "dtypes", dtypes)
        for name in ("shape", "strides", "tile"):
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))))
        if self.conversion not in (None, "input", "output"):
            raise InputError(f'conversion is "input", "output" or None, not {self.conversion!r}')


class Candidate(NamedTuple):
    """A kernel that is about to be loaded or captured. A policy's `refusal` method judges it."""

    stage: Literal["load", "capture"]
    name: str  # the artifact's when loading, the kernel's when capturing
    code: Code | None  # None if unknown
    route: Route | None = None


@record("identity.contracts")
class Contracts:
    """Refuses a capture in which a launch's route has a contract that is not allowed."""

    allowed: tuple[str, ...]
    revision: int = 1

    def __attrs_post_init__(self) -> None:
        if isinstance(self.allowed, str):
            raise InputError(f"allowed is a list of contracts; write [{self.allowed!r}]")
        object.__setattr__(self, "allowed", tuple(sorted(set(self.allowed))))

    def refusal(self, candidate: Candidate) -> str | None:
        route = candidate.route
        if route is None or route.contract in self.allowed:
            return None
        return (
            f"{route.operation} has the contract {route.contract!r}, "
            f"and only {', '.join(map(repr, self.allowed)) or 'nothing'} is allowed"
        )
