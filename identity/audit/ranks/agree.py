"""Whether all ranks of a torch.distributed job have the same identity."""

import json
import socket
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from identity.audit.ranks.facts import Fact, Facts, fact_of, of_this_process
from identity.errors import DisagreementError, InputError, warn
from identity.graph.launches import LaunchSet
from identity.records import digest, from_json, incidental, record, replace, to_json
from identity.text import abridged, count, some

_LINES_SHOWN = 20
_RANKS_SHOWN = 4


@record("identity.rank")
class Rank:
    facts: Facts
    failure: str | None  # why it has no facts
    host: str = incidental()

    @property
    def known(self) -> bool:
        return not self.failure and all(fact.value is not None for fact in self.facts.values())

    @property
    def shared_digest(self) -> str:
        """Of the facts that every rank must have."""
        return digest(self.only(lambda fact: not (fact.optional or fact.advisory)))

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


def agree(
    values: Mapping[str, Any] | None = None,
    *,
    launches: Mapping[str, LaunchSet] | bool = False,
    ignore: Iterable[str] = (),
    group: Any = None,
) -> str:
    """Check that nothing which can change results differs between ranks; return their digest.

    Every rank of the group must call it. It compares libraries, the driver, the device model,
    variables, policies and the artifacts that this process has compiled or been served so far.
    Extensions, frameworks' kernels and the project's code are compared where two ranks have them.

    Args:
        values: Your own, such as autotuning choices, as {name: value}. Tensors, modules and
            optimizers are compared by fingerprint, and a shard only with its replicas.
        launches: Launch sets, as {name: graph.launches}; True for those of all guarded graphs.
        ignore: What may differ, named as the error names it, with wildcards: "artifact eval*".
        group: A process group; by default the whole job.

    Raises:
        DisagreementError: The same on every rank. It says which ranks differ, and in what.
        InputError: torch.distributed is not initialised, or this rank is not in the group.
    """
    # These imports bring in PyTorch.
    from identity.audit.ranks.collective import Group
    from identity.audit.ranks.values import of_values

    ranks = Group(group)
    try:
        patterns = [ignore] if isinstance(ignore, str) else list(ignore)

        def is_wanted(name: str) -> bool:
            return not any(_covers(pattern, name) for pattern in patterns)

        # The first fingerprint on a GPU may load NVRTC, so the libraries are listed after it.
        given = list(of_values(values or {}, ranks.numbers, is_wanted))
        named = [*of_this_process(launches or False, ranks.ordinal), *given]
        mine = Rank({name: f for name, f in named if is_wanted(name)}, None, socket.gethostname())
    except Exception as error:  # Raising here would leave the other ranks waiting.
        reason = str(error) if isinstance(error, InputError) else repr(error)
        mine = Rank({}, reason, socket.gethostname())

    if len(set(ranks.gather_equal(bytes.fromhex(digest(mine))))) == 1 and mine.known:
        return mine.shared_digest

    def exchange(rank: Rank) -> list[Rank]:
        # We send JSON, because PyTorch's object collectives would unpickle what others send.
        texts = ranks.gather(zlib.compress(json.dumps(to_json(rank)).encode()))
        return [from_json(Rank, json.loads(zlib.decompress(text))) for text in texts]

    def differing(everyone: Sequence[Rank], *, advisory: bool = False) -> tuple[str, ...]:
        theirs = (rank.only(lambda fact: fact.advisory == advisory) for rank in everyone)
        return tuple(disagreements(zip(ranks.numbers, theirs, strict=True)))

    everyone = exchange(mine.bundled())
    lines = differing(everyone)
    # Every rank decides this from the same data, so either all exchange again or none does.
    if lines and any(fact.bundle for rank in everyone for fact in rank.facts.values()):
        lines = differing(exchange(mine))
    if lines:
        raise DisagreementError(_message(everyone, lines), lines)
    if doubts := differing(everyone, advisory=True):
        title = "the ranks differ in variables that may change results:"
        warn("\n  ".join([title, *abridged(doubts, _LINES_SHOWN)]), once=doubts)
    return mine.shared_digest


def _message(everyone: Sequence[Rank], lines: Sequence[str]) -> str:
    shown = abridged(lines, _LINES_SHOWN)
    # One rank's many differences must not hide that another rank differs too.
    if rest := Counter(line.partition(": ")[0] for line in lines[_LINES_SHOWN:]):
        shown[-1] += ": " + some([f"{n} on {who}" for who, n in rest.items()], _RANKS_SHOWN)
    message = "\n  ".join([f"the {len(everyone)} ranks do not agree:", *shown])
    if not any(rank.failure for rank in everyone):
        message += "\nMake them the same, or pass the names of what may differ as ignore=[...]."
    if any(".running_mean" in line or ".running_var" in line for line in lines):
        message += (
            "\nIn training, each rank's BatchNorm has statistics of its own: "
            'ignore=["value *.running_*"].'
        )
    return message


def _covers(pattern: str, name: str) -> bool:
    """A name covers its parts too, so "policy torch" covers "policy torch.cudnn"."""
    is_part = name.startswith(tuple(pattern + separator for separator in ".[ "))
    return is_part or name == pattern or fnmatchcase(name, pattern)


def disagreements(ranks: Iterable[tuple[int, Rank]]) -> Iterator[str]:
    """One line for each value that is unknown, or is not the one that most ranks have."""
    titles: dict[int, str] = {}
    failed: dict[str, list[int]] = defaultdict(list)
    holders: dict[str, dict[Fact, list[int]]] = defaultdict(lambda: defaultdict(list))
    first: dict[tuple[str, str | None], Fact] = {}  # equal values may be shown in different ways
    for number, rank in ranks:
        titles[number] = f"{number} ({rank.host})"
        if rank.failure:
            failed[rank.failure].append(number)
        for name, fact in rank.facts.items():
            holders[name][first.setdefault((name, fact.value), fact)].append(number)

    def who(numbers: Sequence[int]) -> str:
        shown = some([titles[number] for number in numbers], _RANKS_SHOWN)
        return f"ranks {shown}" if len(numbers) > 1 else f"rank {shown}"

    for reason, numbers in failed.items():
        yield f"{who(numbers)}: no identity, because {reason}"
    described = titles.keys() - set().union(*failed.values())
    for name, groups in holders.items():
        lacking = described.difference(*groups.values())
        if lacking and not any(fact.optional for fact in groups):
            groups[Fact("", "absent")] = sorted(lacking)
        for fact in [fact for fact in groups if fact.value is None]:
            yield f"{who(groups.pop(fact))}: {name} is unknown, so it cannot be called the same"
        # Among equally many, the group with the lowest rank is the norm.
        ordered = sorted(groups, key=lambda fact: (-len(groups[fact]), groups[fact][0]))
        for odd in ordered[1:]:
            theirs, usual = _told_apart(odd, ordered[0])
            others = count(len(groups[ordered[0]]), "other")
            yield f"{who(groups[odd])}: {name} {theirs}, {others}: {usual}"


def _told_apart(*facts: Fact) -> list[str]:
    alike = len({fact.shown for fact in facts}) == 1
    return [f"{fact.shown} ({fact.value:.12})" if alike else fact.shown for fact in facts]
