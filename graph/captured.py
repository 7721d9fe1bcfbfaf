"""The guards of the graphs that this process has captured.

The audit and `identity run` read these without paying for an import of the guard itself.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

guards: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # oldest first
observers: list[Callable[[Any], object]] = []  # each is called with every new guard
# The replays that went ahead although their graph was stale, by the place of capture and the cause.
stale: Counter[tuple[str, str]] = Counter()
