"""The claims about one piece of code in one dtype: their keys, and the runs that check them."""

import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

from identity.artifacts import ArtifactIdentity
from identity.cuda import device
from identity.errors import DriverError, InputError, PolicyError
from identity.graph.launches import LaunchSet, Other
from identity.libraries import Binary
from identity.policies.ledger.entries import (
    CPU,
    PROTOCOL,
    Bound,
    Claim,
    Entry,
    Key,
    Ledger,
    Outcome,
    Platform,
    platform,
)
from identity.runtime.kernels import Kernel
from identity.verify import claims
from identity.verify.batch import invariance, layout
from identity.verify.batch.batches import Batches
from identity.verify.claims import POISONS, REPEATS, Judgement, Outputs, described
from identity.verify.frameworks import (
    DEVICE,
    FRAMEWORKS,
    HOST,
    Framework,
    pytorch_cpu_build,
    pytorch_on_cpu,
)
from identity.verify.probes import Arguments, HostArray, Probes, Use, digest_of, draw
from identity.verify.runner import Runner, evaluate
from identity.verify.verdict import Result

log = logging.getLogger("identity.verify")


class Plan(NamedTuple):
    name: str
    code: Callable[..., Any]
    arrays: str
    launch: Mapping[str, tuple[int, ...]]
    probes: Probes
    dtype: str
    seed: int
    reference: Callable[..., Any] | None
    reference_probes: Probes
    rtol: float
    atol: float
    batched: Mapping[int, int] | None = None  # each argument's position, and its batch dimension


class Subject(NamedTuple):
    """What the ledger knows the code by."""

    code: str | None = None
    kernels: tuple[tuple[str, str], ...] = ()
    output: str | None = None


class Trial:
    def __init__(self, plan: Plan, *, identified: bool, on_cpu: bool = False) -> None:
        """Unless `identified`, claims get no key, which spares the runs that tell code apart."""
        self._plan, self._identified, self._on_cpu = plan, identified, on_cpu
        self._wait = (HOST if on_cpu else DEVICE).wait
        self._crash: Exception | None = None  # what the runs that identify the code raised

    def check(self, claim: Claim, known: Ledger) -> tuple[Result, Entry | None]:
        """The result, and its entry unless it was skipped or says nothing about the code."""
        result = partial(Result, self._plan.dtype, claim)
        try:
            self._wait()
        except DriverError as error:
            evidence = f"the context had crashed before this claim ({error})"
            return result(Outcome.FAIL, evidence), None
        try:
            runner, key = self._runner, self._key(claim)
        except PolicyError:
            raise
        except Exception as error:
            return result(Outcome.FAIL, f"setting up raised {described(error)}"), None
        if claim is Claim.BATCH_INVARIANT and self._plan.batched:
            layout.validate(self._plan.batched, self._arguments)
        if key and (entry := known.earlier_pass(key, self._subject.output)):
            return result(entry.outcome, entry.evidence, skipped=True), None
        where = "on the CPU, " if self._on_cpu else ""
        try:
            outcome, evidence = self._judge(claim, runner)
        except layout.NoVerdictError as error:
            return result(Outcome.FAIL, f"{where}nothing was shown: {error}"), None
        judgement = Judgement(outcome, where + evidence)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = Entry(key, *judgement, now, self._subject.output) if key else None
        return result(*judgement), entry

    def _judge(self, claim: Claim, runner: Runner) -> Judgement:
        try:
            if self._crash:
                raise self._crash
            judgement = self._run(claim, runner)
            self._wait()
        except (PolicyError, layout.NoVerdictError):
            raise
        except Exception as error:
            return Judgement(Outcome.FAIL, f"raised {described(error)}")
        return judgement

    def _run(self, claim: Claim, runner: Runner) -> Judgement:
        match claim:
            case Claim.BIT_STABLE:
                return claims.bit_stable(runner.run(POISONS[n % 2]) for n in range(REPEATS))
            case Claim.WITHIN_BOUND:
                if self._bound is None:
                    return Judgement(Outcome.NO_REFERENCE, "no reference was given")
                return claims.within_bound(map(runner.run, POISONS), self._expected, self._bound)
            case Claim.GRAPH_REPLAY:
                replayed = runner.replay(POISONS[0], self._changed)
                return claims.replay_matches(runner.run(POISONS[1], self._changed), replayed)
            case Claim.BATCH_INVARIANT:
                batches = Batches(runner.run_smaller, self._arguments, self._others)
                is_kernel = isinstance(self._plan.code, Kernel)
                return invariance.judge(batches, self._plan.batched, sees_shapes=not is_kernel)

    def _key(self, claim: Claim) -> Key | None:
        plan = self._plan
        bound = self._bound if claim is Claim.WITHIN_BOUND else None
        probes = self._arguments + (self._changed if claim is Claim.GRAPH_REPLAY else ())
        if claim is Claim.BATCH_INVARIANT:
            probes += (*self._others, plan.batched and sorted(plan.batched.items()))
        if not self._identified:
            return None
        # We ask first, because running the code can crash the context.
        if self._on_cpu:
            here = Platform(CPU, pytorch_cpu_build(), libcuda=None)
        else:
            here = platform(device.current_ordinal())
        what = plan.name, plan.dtype, claim, self._subject.code, self._subject.kernels, plan.launch
        return Key(*what, digest_of(probes), bound, here, PROTOCOL)

    def _output(self) -> str | None:
        """The digest of the outputs, if two runs agree on them."""
        try:
            first, second = map(self._runner.run, POISONS)
        except (InputError, PolicyError):  # The call is wrong, which says nothing about the code.
            raise
        except Exception as error:
            self._crash = error
            return None
        return None if claims.differing(first, second) else digest_of(first)

    @cached_property
    def _subject(self) -> Subject:
        if self._on_cpu:  # Nothing is launched there, so the code has no identity.
            return Subject()
        code, output = self._plan.code, self._output()
        if isinstance(code, Kernel):
            digest = code.module.artifact.digest
            return Subject(digest_of([digest, code.symbol]), ((code.name, digest),), output)
        if self._crash:
            return Subject()
        try:
            return identify(self._runner.capture())._replace(output=output)
        except PolicyError:
            raise
        except Exception as error:
            # Code that cannot be captured has no identity, but it may still be right.
            log.info("%s is never skipped: capturing raised %s", self._plan.name, described(error))
            return Subject()

    @cached_property
    def _framework(self) -> Framework:
        return pytorch_on_cpu() if self._on_cpu else FRAMEWORKS[self._plan.arrays]()

    @cached_property
    def _runner(self) -> Runner:
        code, launch = self._plan.code, dict[str, Any](self._plan.launch)
        if "shared_memory" in launch:
            (launch["shared_memory"],) = launch["shared_memory"]
        if isinstance(code, Kernel) or self._plan.arrays == "plain":
            code = partial(code, stream=self._framework.stream, **launch)
        return Runner(self._framework, code, self._arguments)

    @cached_property
    def _arguments(self) -> Arguments:
        return draw(self._plan.probes, self._plan.dtype, self._plan.seed)

    @cached_property
    def _changed(self) -> Arguments:
        return changed(
            self._arguments, draw(self._plan.probes, self._plan.dtype, self._plan.seed + 1)
        )

    @cached_property
    def _others(self) -> Arguments:
        """Other rows for a batch: those of another seed if they fit, or else its own."""
        try:
            return self._changed
        except InputError:
            return self._arguments

    @cached_property
    def _expected(self) -> Outputs:
        plan = self._plan
        assert plan.reference
        arguments = draw(plan.reference_probes, plan.dtype, plan.seed)
        return evaluate(
            self._framework, plan.reference, arguments, on_device=plan.arrays != "plain"
        )

    @cached_property
    def _bound(self) -> Bound | None:
        if self._plan.reference is None:
            return None
        return Bound(self._plan.rtol, self._plan.atol, digest_of(self._expected))


def identify(launches: LaunchSet) -> Subject:
    """A launch set identifies code only if all the code in it is known."""
    codes = [kernel.code for kernel in launches.kernels]
    unknown = any(code is None or (isinstance(code, Binary) and not code.sha256) for code in codes)
    opaque = any(isinstance(node, Other) and node.opaque for node in launches.walk())
    kernels = {
        (kernel.name, kernel.code.digest)
        for kernel in launches.kernels
        if isinstance(kernel.code, ArtifactIdentity)
    }
    return Subject(None if unknown or opaque else launches.digest, tuple(sorted(kernels)))


def changed(first: Arguments, second: Arguments) -> Arguments:
    """`first` with the arrays of `second`. A graph bakes in numbers and shapes, so those stay."""

    def forms(arguments: Arguments) -> list[object]:
        return [isinstance(a, HostArray) and (a.use, a.dtype, a.stored.shape) for a in arguments]

    if forms(first) != forms(second):
        raise InputError("the probes give arrays of other shapes or dtypes for another seed")
    mixed = tuple(b if isinstance(a, HostArray) else a for a, b in zip(first, second, strict=True))
    has_inputs = any(isinstance(a, HostArray) and a.use is not Use.OUTPUT for a in first)
    if has_inputs and digest_of(mixed) == digest_of(first):
        raise InputError("the probes give the same inputs for another seed; draw from probe.rng")
    return mixed
