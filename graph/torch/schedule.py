"""When a graphed step warms up, is captured, or stays eager. No I/O."""

import enum
from collections import deque


class Turn(enum.Enum):
    WARM_UP = enum.auto()
    CAPTURE = enum.auto()
    OVER_BUDGET = enum.auto()


class Schedule:
    """Allows a first capture, and then at most `limit` more within any `window` calls."""

    def __init__(self, warmup: int, limit: int, window: int) -> None:
        self.warmup, self.limit, self.window = warmup, limit, window
        self._warmed = 0
        self._recaptures: deque[int] = deque()

    def went_stale(self) -> None:
        self._warmed = 0

    def arguments_changed(self) -> None:
        """Libraries tune and compile for each new shape, so it needs one eager step at least."""
        self._warmed = min(self._warmed, self.warmup - 1)

    def turn(self, call: int, captured_before: bool) -> Turn:
        """What the call of this number does, given that there is no graph to replay."""
        if self._warmed < self.warmup:
            self._warmed += 1
            return Turn.WARM_UP
        if captured_before:
            while self._recaptures and self._recaptures[0] <= call - self.window:
                self._recaptures.popleft()
            if len(self._recaptures) >= self.limit:
                return Turn.OVER_BUDGET
            self._recaptures.append(call)
        return Turn.CAPTURE
