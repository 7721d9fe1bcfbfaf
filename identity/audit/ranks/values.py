"""The facts of the values that a user gives to agree()."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from identity.audit.ranks.facts import names_in
from identity.audit.ranks.fields import Walk
from identity.audit.ranks.model import Fact, Named


def of_values(
    values: Mapping[str, Any], ranks: Sequence[int], is_wanted: Callable[[str], bool]
) -> Named:
    walk, leaves = Walk(is_wanted), []
    for name in sorted(names_in(values, "values")):
        leaves += walk.leaves(f"value {name}", partial(values.__getitem__, name))
    facts = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Fact)]
    if held := [(name, leaf) for name, leaf in leaves if not isinstance(leaf, Fact)]:
        from identity.audit.ranks import tensors  # Plain values must not need NumPy.

        facts += tensors.facts_of(held, ranks, is_wanted)
    # In {"a.b": 1, "a": {"b": 2}} two values have one name, and neither may hide the other.
    seen = Counter[str]()
    for name, fact in facts:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} (number {seen[name]})", fact
