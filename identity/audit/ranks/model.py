"""What ranks send each other: named facts, each a digest with a short text for messages."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from identity.records import added, digest, incidental, or_unknown, record, replace
from identity.records.framing import frame_value

WIDTH = 80


@record("identity.fact")
class Fact:
    value: str | None = or_unknown()  # a digest
    shown: str = incidental()
    # Ranks may run different code, so such a fact is compared only among those that have it.
    optional: bool = added(default=False)
    # It is not known to change results, so a difference is only warned of.
    advisory: bool = added(default=False)
    # A model has thousands of facts, so those of one bundle are first compared by a joint digest.
    bundle: str = added(default="")
    # The name and digest of the plain list or enum that it is part of. The digest that agree()
    # returns takes such a value whole, as it did in the first release.
    within: tuple[str, str | None] | None = added(default=None)


Facts = Mapping[str, Fact]
Named = Iterator[tuple[str, Fact]]


def fact_of(value: object, shown: str | None = None) -> Fact:
    return Fact(hashlib.sha256(frame_value(value)).hexdigest(), f"{shown or repr(value):.{WIDTH}}")


@record("identity.rank")
class Rank:
    facts: Facts
    failure: str | None  # why it has no facts
    host: str = incidental()
    has_bad_input: bool = added(default=False)  # whether the failure is an InputError

    @property
    def known(self) -> bool:
        return not self.failure and all(fact.value is not None for fact in self.facts.values())

    @property
    def shared_digest(self) -> str:
        """Of the facts that every rank must have."""
        shared = self.only(lambda fact: not (fact.optional or fact.advisory))
        wholes = (fact.within or (name, fact.value) for name, fact in shared.facts.items())
        bundles = {name: fact.bundle for name, fact in shared.facts.items()}
        facts = {name: Fact(value, "", bundle=bundles.get(name, "")) for name, value in wholes}
        return digest(replace(self, facts=facts))

    def only(self, wanted: Callable[[Fact], bool]) -> "Rank":
        return replace(self, facts={name: f for name, f in self.facts.items() if wanted(f)})

    def bundled(self) -> "Rank":
        """With one fact for each bundle. Ranks that agree in these agree in all their facts."""
        bundles: dict[str, dict[str, Fact]] = defaultdict(dict)
        for name, fact in self.facts.items():
            bundles[fact.bundle][name] = fact
        facts = bundles.pop("", {})
        for bundle, members in bundles.items():
            optional = all(fact.optional for fact in members.values())
            facts[bundle] = replace(fact_of(members, bundle), optional=optional, bundle=bundle)
        return replace(self, facts=facts)
