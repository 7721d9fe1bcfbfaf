"""The whole path to a known answer on the device, then a planted fault that must be caught."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from identity.artifacts import Origin
from identity.cache import Artifact, compile
from identity.cache.local import store as stores
from identity.cuda import buffers, contexts
from identity.cuda.buffers import DeviceArray
from identity.cuda.images import Shape
from identity.cuda.streams import Stream
from identity.errors import IdentityError, StaleGraphError, VerificationError
from identity.graph import Graph, capture
from identity.policies.ledger.entries import Claim, Outcome
from identity.verify import known_answers
from identity.verify.harness import check
from identity.verify.known_answers import CHECKSUM, N
from identity.verify.probes import Probe
from identity.verify.verdict import Verdict

_GRID, _BLOCK = N // 256, 256
_TIMINGS = 21


class Step(NamedTuple):
    name: str
    passed: bool
    evidence: str


def _require(condition: object, evidence: str) -> str:
    if not condition:
        raise VerificationError(evidence)
    return evidence


class SelfTest:
    """Each step builds on those before it, and returns its evidence or raises."""

    def run(self) -> Iterator[Step]:
        """The steps, up to the first that fails."""
        steps = self.compile, self.cache, self.load, self.capture, self.replay, self.guard
        for step in (*steps, self.verify, self.fault):
            try:
                yield Step(step.__name__, True, step())
            except IdentityError as error:
                yield Step(step.__name__, False, str(error))
                return

    def compile(self) -> str:
        self._fresh = compile(known_answers.SOURCE, cache=False)
        return f"{len(self._fresh.data)} bytes for {self._fresh.arch}"

    def cache(self) -> str:
        store = stores.for_compiling()
        compile(known_answers.SOURCE)
        store.memory.forget()
        self._artifact: Artifact = compile(known_answers.SOURCE)
        _require(self._artifact.data == self._fresh.data, "the cache served other bytes")
        if store.path is None:
            return "turned off, so not tested"
        served = self._artifact.origin is Origin.DISK
        return _require(served, f"{'the same bytes' if served else 'no hit'} from {store.path}")

    def load(self) -> str:
        self._module = self._artifact.load()
        text = np.zeros(64, np.uint8)
        out = DeviceArray(text.shape, text.dtype)
        buffers.fill(out.address, 0xFF, out.nbytes)
        self._module["mail"](out, text.size, grid=1, block=64, stream=0)
        buffers.download(out.address, text)
        return _require(
            not known_answers.wrong_letters(text), repr(text.tobytes().rstrip(b"\0"))[1:]
        )

    def capture(self) -> str:
        self._a, self._b = known_answers.operands()
        self._arrays = [DeviceArray((N,), self._a.dtype) for _ in "abc"]
        self._graph = self._captured("vadd")
        launches = self._graph.launches
        ours = [kernel.code for kernel in launches.kernels] == [self._artifact.identity]
        return _require(ours, f"launch set {launches.digest:.12} of {len(launches)} kernel")

    def replay(self) -> str:
        bad, checksum = answer = self._replayed(self._graph)
        return _require(answer == (0, CHECKSUM), f"{bad} of {N} sums wrong, checksum {checksum}")

    def guard(self) -> str:
        # Replacing the array frees the one that was captured.
        self._arrays[0] = DeviceArray((N,), self._a.dtype)
        try:
            self._graph.check()
        except StaleGraphError:
            return "the graph is refused once an input is freed"
        raise VerificationError("the graph is not refused once an input is freed")

    def verify(self) -> str:
        verdict = self._verdict("vadd").require()
        return ", ".join(result.claim for result in verdict)

    def fault(self) -> str:
        bad, checksum = answer = self._replayed(self._captured("vadd_faulty"))
        evidence = f"{bad} of {N} sums wrong, checksum {checksum}"
        _require(answer == (N, CHECKSUM + N), f"the planted fault gave {evidence}")
        failed = [r.claim for r in self._verdict("vadd_faulty") if r.outcome is Outcome.FAIL]
        _require(failed == [Claim.WITHIN_BOUND], f"the planted fault failed {failed or 'nothing'}")
        return f"caught: {evidence}"

    def bench(self) -> dict[str, float]:
        """Median microseconds for the known sum. Only after a run that passed."""
        a, b, c = self._a, self._b, np.empty_like(self._a)
        shape = Shape((_GRID, 1, 1), (_BLOCK, 1, 1))

        def clocked(work: Callable[[], object]) -> int:
            start = time.perf_counter_ns()
            work()
            return time.perf_counter_ns() - start

        measures: dict[str, Callable[[], int]] = {
            "to_device": lambda: clocked(self._upload),
            "kernel": lambda: known_answers.timed(self._module["vadd"], self._arrays, N, shape),
            "to_host": lambda: clocked(lambda: buffers.download(self._arrays[2].address, c)),
            "cpu": lambda: clocked(lambda: np.add(a, b, out=c)),
        }
        return {
            name: statistics.median(measure() for _ in range(_TIMINGS)) / 1000
            for name, measure in measures.items()
        }

    def _captured(self, kernel: str) -> Graph:
        stream = Stream()
        with capture(stream) as graph:
            self._module[kernel](*self._arrays, N, grid=_GRID, block=_BLOCK, stream=stream)
        return graph

    def _upload(self) -> None:
        buffers.upload(self._arrays[0].address, self._a)
        buffers.upload(self._arrays[1].address, self._b)

    def _replayed(self, graph: Graph) -> tuple[int, float]:
        c, out = np.empty_like(self._a), self._arrays[2]
        self._upload()
        buffers.fill(out.address, 0xFF, out.nbytes)
        graph.replay()
        contexts.wait()
        buffers.download(out.address, c)
        return known_answers.wrong_sums(self._a, self._b, c), known_answers.checksum(c)

    def _verdict(self, kernel: str) -> Verdict:
        def probes(probe: Probe) -> list[Any]:
            return [probe.normal(N), probe.normal(N), probe.output(N), N]

        code = self._module[kernel]
        return check(code, probes, reference=lambda a, b, _: a + b, grid=_GRID, block=_BLOCK)
