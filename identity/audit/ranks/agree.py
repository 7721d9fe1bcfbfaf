"""Whether all ranks of a torch.distributed job have the same identity."""

import json
import re
import socket
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from identity.audit.ranks.facts import of_this_process
from identity.audit.ranks.fields import without_secrets
from identity.audit.ranks.model import Fact, Rank
from identity.audit.ranks.values import of_values
from identity.errors import DisagreementError, InputError, warn
from identity.graph.launches import LaunchSet
from identity.records import digest, from_json, replace, to_json
from identity.text import abridged, count, some

_LINES_SHOWN = 20
_RANKS_SHOWN = 4
# Fields that usually say where a process runs. We only suggest ignoring them, because a name is no
# proof: "rank" is also a setting of LoRA.
_OF_THE_RANK = re.compile(
    r": (value (?:\S*\.)?(?:(?:local_|global_|node_)?rank|(?:local_)?process_index|device|gpu)) "
)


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
        values: Your own, as {name: value}. A configuration is compared field by field. Tensors,
            modules and optimizers are compared by fingerprint, and a shard only with its replicas.
        launches: Launch sets, as {name: graph.launches}; True for those of all guarded graphs.
        ignore: What may differ, named as the error names it, with wildcards: "artifact eval*".
        group: A process group; by default the whole job.

    Raises:
        DisagreementError: The same on every rank. It says which ranks differ, and in what.
        InputError: On every rank, if any was given a value that cannot be compared. On this rank
            alone, if torch.distributed is not initialised or the rank is not in the group.
    """
    from identity.audit.ranks.collective import Group  # This import brings in PyTorch.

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
        is_input = isinstance(error, InputError)
        mine = Rank({}, str(error) if is_input else repr(error), socket.gethostname(), is_input)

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
    if any(rank.has_bad_input for rank in everyone):
        raise InputError(_refusal(dict(zip(ranks.numbers, everyone, strict=True))))
    lines = differing(everyone)
    # Every rank decides this from the same data, so either all exchange again or none does.
    if lines and any(fact.bundle for rank in everyone for fact in rank.facts.values()):
        lines = differing(exchange(mine))
    if lines:
        raise DisagreementError(_message(everyone, lines), lines)
    if doubts := differing(everyone, advisory=True):
        title = "the ranks differ in variables that may change results:"
        warn("\n  ".join([title, *abridged(doubts, _LINES_SHOWN)]), once=doubts)
    # Facts that agree can differ in `within`, so every rank takes the first one's for the digest.
    facts = {name: everyone[0].facts.get(name, fact) for name, fact in mine.facts.items()}
    return replace(mine, facts=facts).shared_digest


def _refusal(ranks: Mapping[int, Rank]) -> str:
    lines = [f"{who}: {reason}" for who, reason in _failures(ranks)]
    advice = "Pass something else, or name a value that need not be compared in ignore=[...]."
    title = "agree() cannot use what it was given:"
    return "\n  ".join([title, *abridged(lines, _LINES_SHOWN)]) + f"\n{advice}"


def _message(everyone: Sequence[Rank], lines: Sequence[str]) -> str:
    shown = abridged(lines, _LINES_SHOWN)
    # One rank's many differences must not hide that another rank differs too.
    if rest := Counter(line.partition(": ")[0] for line in lines[_LINES_SHOWN:]):
        shown[-1] += ": " + some([f"{n} on {who}" for who, n in rest.items()], _RANKS_SHOWN)
    message = "\n  ".join([f"the {len(everyone)} ranks do not agree:", *shown])
    if not any(rank.failure for rank in everyone):
        message += "\nMake them the same, or pass the names of what may differ as ignore=[...]."
    if own := dict.fromkeys(found[1] for line in lines if (found := _OF_THE_RANK.search(line))):
        message += f"\nIf each rank should have its own: ignore={json.dumps(list(own))}."
    if any(".running_mean" in line or ".running_var" in line for line in lines):
        message += (
            "\nIn training, each rank's BatchNorm has statistics of its own: "
            'ignore=["value *.running_*"].'
        )
    return message


def _covers(pattern: str, name: str) -> bool:
    """A name covers its parts too, so "policy torch" covers "policy torch.cudnn"."""
    is_part = name.startswith(tuple(pattern + separator for separator in ".[ "))
    return is_part or name == pattern or any(fnmatchcase(name, pattern + p) for p in ("", "[.[ ]*"))


def disagreements(ranks: Iterable[tuple[int, Rank]]) -> Iterator[str]:
    """One line for each value that is unknown, or is not the one that most ranks have."""
    everyone = dict(ranks)
    holders: dict[str, dict[Fact, list[int]]] = defaultdict(lambda: defaultdict(list))
    first: dict[tuple[str, str | None], Fact] = {}  # equal values may be shown in different ways
    for number, rank in everyone.items():
        for name, fact in rank.facts.items():
            holders[name][first.setdefault((name, fact.value), fact)].append(number)

    who = partial(_who, everyone)
    for failed, reason in _failures(everyone):
        yield f"{failed}: no identity, because {reason}"
    described = {number for number, rank in everyone.items() if not rank.failure}
    for key, groups in holders.items():
        name = without_secrets(key)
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


def _failures(ranks: Mapping[int, Rank]) -> list[tuple[str, str]]:
    """Each reason for having no facts, after the ranks that gave it."""
    failed = defaultdict(list)
    for number, rank in ranks.items():
        if rank.failure:
            failed[without_secrets(rank.failure)].append(number)
    return [(_who(ranks, numbers), reason) for reason, numbers in failed.items()]


def _who(ranks: Mapping[int, Rank], numbers: Sequence[int]) -> str:
    shown = some([f"{number} ({ranks[number].host})" for number in numbers], _RANKS_SHOWN)
    return f"ranks {shown}" if len(numbers) > 1 else f"rank {shown}"


def _told_apart(*facts: Fact) -> list[str]:
    alike = len({fact.shown for fact in facts}) == 1
    return [f"{fact.shown} ({fact.value:.12})" if alike else fact.shown for fact in facts]
