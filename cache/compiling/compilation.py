"""`compile`: from memory, the store or the remote, and else from the compiler."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from identity import forks, settings
from identity.artifacts import Origin
from identity.cache import outcomes, pipeline
from identity.cache.artifact import Artifact
from identity.cache.compiling.arguments import PathLike, choose, make_job
from identity.cache.compiling.logs import moved
from identity.cache.keys import CompileKey, Request, any_release, spell
from identity.cache.local import lookup
from identity.cache.local import store as stores
from identity.cache.local.entries import Files
from identity.cache.local.store import Store
from identity.cache.local.witness import Witness, witness
from identity.headers.manifest import Reader
from identity.lazy import cached_property
from identity.records import digest, replace
from identity.toolchain.job import Job, Toolchain


def compile(
    source: str | bytes | os.PathLike[str],
    name: str | None = None,
    arch: str | Sequence[str] | None = None,
    kind: str = "cubin",
    include_dirs: Iterable[PathLike] = (),
    options: Iterable[str] = (),
    headers: Mapping[str, str] | None = None,
    names: Iterable[str] = (),
    compiler: str = "nvrtc",
    revisions: Mapping[str, Any] | None = None,
    *,
    cache: bool = True,
    strict: bool | None = None,
) -> Artifact:
    """Compile a kernel, or return the very bytes that compiling it now would give.

    Args:
        source: CUDA C++ text, the `Path` of a file, or Tile IR bytes.
        name: The program's name; by default the file's, or "kernel.cu".
        arch: Such as "sm_90"; by default that of the current device. A fatbin or an object can have
            several, as in ["sm_80", "sm_90"].
        kind: "cubin", "ptx", "ltoir", or with nvcc "fatbin" or "object".
        include_dirs: Searched in order, before the toolkit's own headers.
        options: For the compiler, one an item.
        headers: Headers in memory, as {name: text}.
        names: C++ name expressions to instantiate, such as "reduce<float>".
        compiler: "nvrtc", "nvcc" or "tileiras".
        revisions: Further values that belong in the key, as {name: value}.
        cache: False to neither read nor write any cache.
        strict: Whether a kernel that cannot be cached is an error; by default IDENTITY_STRICT.

    Raises:
        CompileError: The source does not compile.
        InputError: An argument is wrong.
        ToolchainError: The compiler is missing or broken.
        UncacheableError, CacheMissError: With the strict, fail-on-miss and no-compiler settings.
    """
    store = stores.for_compiling() if cache else Store(None)
    tools, options = choose(compiler, store.hashes, arch, kind, options)
    job = make_job(tools, source, name, arch, kind, include_dirs, options, headers, names)
    return obtain(store, tools, job, spell(revisions), strict)


def obtain(
    store: Store, tools: Toolchain, job: Job, revisions: Mapping[str, str], strict: bool | None
) -> Artifact:
    if settings.flag("IDENTITY_NO_COMPILER"):
        with forks.delayed():
            from identity.cache.compiling import no_compiler
        return no_compiler.serve(store, job, tools.compiler, revisions)
    return Compilation(store, tools, job, revisions).run(strict)


class Compilation:
    """One job, which is looked for in memory, the store and the remote before it is compiled."""

    def __init__(
        self, store: Store, tools: Toolchain, job: Job, revisions: Mapping[str, str]
    ) -> None:
        self.store, self.tools, self.job, self.revisions = store, tools, job, revisions
        # Python's own hashing is enough within a process, and far quicker than a digest.
        self._call = tools.name, job.hashable(), *revisions.items()

    @cached_property
    def request(self) -> Request:
        return Request.of(self.job, self.tools.compiler, self.revisions)

    def run(self, strict: bool | None) -> Artifact:
        if artifact := self._from_memory():
            return artifact
        artifact = pipeline.obtain(
            self.store,
            self.job.name,
            lock_key=self._lock_key(),
            subject=lambda: digest(self.request),
            find=self.from_store,
            adopt=self._adopt,
            build=self._build,
            why=self._explain,
            compare=self.compare,
        )
        return outcomes.deliver(artifact, strict)

    def _any_release(self) -> Request:
        """All of the request that is known before the compiler's files are hashed."""
        return Request.of(self.job, any_release(self.tools.name), self.revisions)

    def _lock_key(self) -> str:
        """Equal sources in two folders of a build may have other headers, so neither waits."""
        request = self._any_release()
        if self.job.is_command:
            request = replace(
                request, name=os.path.abspath(f"{self.job.roots[0] or '.'}/{request.name}")
            )
        return digest(request)

    def _from_memory(self) -> Artifact | None:
        held = self.store.memory.get(self._call)
        if held is None or (inputs := held.artifact.inputs) is None:
            return None
        # The first test is only a quicker way to the same answer.
        compiler = inputs.request.compiler
        if compiler is not self.tools.compiler and compiler != self.tools.compiler:
            return None
        if not inputs.is_in_place(self.job):
            return None
        if not (held.witness and held.witness.holds()):
            reader = Reader(self.job.roots, self.job.directory)
            if not reader.confirms(inputs.manifest):
                return None
            self._hold(held.artifact, witness(reader))
        return outcomes.hit(self.store, held.artifact, held.files)

    def from_store(self) -> Artifact | None:
        # An empty store is a miss without the compiler's hashes, which the build then makes.
        if not lookup.has_name(self.store, self.job.name) or not self.tools.compiler.known:
            return None
        found = lookup.find(self.store, self.request, self.job)
        return self._serve(*found) if found else None

    def _adopt(self, entry: Artifact) -> Artifact | None:
        if not (reader := lookup.confirm(entry, self.request, self.job)):
            return None
        lookup.save(self.store, entry)
        return self._serve(entry, lookup.save_witness(self.store, entry, self.request, reader))

    def _serve(self, artifact: Artifact, proof: Witness | None) -> Artifact:
        assert artifact.inputs is not None
        # The request has the same digest as the stored one, but it holds this machine's paths.
        artifact = attrs.evolve(
            moved(artifact, self.job.roots),
            inputs=replace(artifact.inputs, request=self.request),
            toolkit_roots=len(self.tools.include_dirs),
            builder=self._rebuild,
        )
        return outcomes.hit(self.store, artifact, self._hold(artifact, proof))

    def _build(self, on_refusal: Callable[[], None] = lambda: None) -> Artifact:
        with forks.delayed():
            from identity.cache.compiling.building import build, included
        outcomes.miss(self.store, self.job.name, self._explain)
        built = build(self.tools, self.job._replace(seed=self._any_release().seed()), on_refusal)
        request = self.request
        inputs = CompileKey(request, built.reader.manifest(), built.location)
        artifact = Artifact(
            name=self.job.name,
            kind=self.job.kind,
            key=None if built.findings else digest(inputs),
            origin=Origin.COMPILED,
            data=built.output.data,
            findings=built.findings,
            log=built.output.log,
            symbols=built.output.symbols,
            inputs=inputs,
            roots=tuple(built.reader.roots),
            toolkit_roots=len(self.tools.include_dirs),
            included=included(built.output, built.reader),
            builder=self._rebuild,
        )
        # The compiler may have been given other spellings, but what we keep has the caller's.
        artifact, reader = moved(artifact, self.job.roots), Reader(self.job.roots)
        reader.seen = built.reader.seen
        if artifact.key:
            lookup.save(self.store, artifact)
            self._hold(artifact, lookup.save_witness(self.store, artifact, request, reader))
        outcomes.count_findings(self.store, artifact)
        return artifact

    def _rebuild(self, rejected: Artifact) -> Artifact:
        if rejected.key:
            self.store.evict(rejected.key)
        return self._build()

    def _hold(self, artifact: Artifact, proof: Witness | None) -> Files:
        text = len(self.job.source) + sum(map(len, self.job.headers.values()))
        held, files = attrs.evolve(artifact, origin=Origin.MEMORY), lookup.files_of(artifact)
        self.store.memory.put(self._call, held, proof, files, text)
        return files

    def compare(self, earlier: CompileKey) -> list[str]:
        with forks.delayed():
            from identity.cache.compiling.explain import summary
        return summary(earlier, self.request, self.job)

    def _explain(self) -> str:
        with forks.delayed():
            from identity.cache.compiling.explain import of_store
        return "; ".join(of_store(self.store, self.request, self.job).reasons)
