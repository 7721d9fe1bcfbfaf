"""Reading a graph from the driver, as plain data. Nothing here decides anything."""

import ctypes
import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from identity.cuda.demangling import Type
from identity.cuda.driver import api, call
from identity.errors import DriverError
from identity.graph.launches import Dim3
from identity.policies.routes import Route
from identity.runtime.kernels import Note, layout, types_of
from identity.runtime.registry import Function

_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # the keys of a launch's `extra` list, which ends at a 0


class RawKernel(NamedTuple):
    function: Function
    grid: Dim3
    block: Dim3
    cluster: Dim3 | None
    shared_memory: int
    arguments: Sequence[tuple[int, bytes]]  # offset and content
    types: Sequence[Type]
    route: Route | None


class RawTransfer(NamedTuple):
    extent: Dim3
    pitches: tuple[int, ...]
    target: int
    source: int | None
    pattern: bytes | None


class RawChild(NamedTuple):
    nodes: "list[RawNode]"


class RawOther(NamedTuple):
    name: str
    opaque: bool = False
    allocates: range | None = None


class RawNode(NamedTuple):
    after: tuple[int, ...]
    what: RawKernel | RawTransfer | RawChild | RawOther


def count(graph: Any) -> int:
    return int(call("cuGraphGetNodes", graph, 0)[-1])


def read(graph: Any, notes: Mapping[int, Note]) -> list[RawNode]:
    """Every node, each after those it waits for. The graph may still be under capture."""
    return _Reader(notes).graph(graph)


def order(size: int, edges: Sequence[tuple[int, int]]) -> list[tuple[int, tuple[int, ...]]]:
    """Each node with its `after`, as close to the driver's order as the edges allow."""
    parents: list[list[int]] = [[] for _ in range(size)]
    children: list[list[int]] = [[] for _ in range(size)]
    for parent, child in edges:
        parents[child].append(parent)
        children[parent].append(child)
    waiting = list(map(len, parents))
    ready = [node for node in range(size) if not waiting[node]]
    place: dict[int, int] = {}
    while ready:
        node = heapq.heappop(ready)
        place[node] = len(place)
        for child in children[node]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, child)
    return [(n, tuple(sorted(at - place[p] for p in parents[n]))) for n, at in place.items()]


class _Reader:
    def __init__(self, notes: Mapping[int, Note]) -> None:
        self._notes = notes
        self._functions: dict[int, tuple[Function, list[tuple[int, int]], tuple[Type, ...]]] = {}
        self._cluster = api().CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION

    def graph(self, graph: Any) -> list[RawNode]:
        size = count(graph)
        handles = call("cuGraphGetNodes", graph, size)[0] if size else []
        index = {int(handle): at for at, handle in enumerate(handles)}
        # CUDA 12 keeps the plain name for a version that fails on edges that carry data.
        query = "cuGraphGetEdges" + "_v2" * hasattr(api(), "cuGraphGetEdges_v2")
        parents, children, *_ = call(query, graph, call(query, graph, 0)[-1])
        edges = [(index[int(a)], index[int(b)]) for a, b in zip(parents, children, strict=True)]
        return [RawNode(after, self._node(handles[at])) for at, after in order(size, edges)]

    def _node(self, node: Any) -> RawKernel | RawTransfer | RawChild | RawOther:
        kind = call("cuGraphNodeGetType", node).name.removeprefix("CU_GRAPH_NODE_TYPE_")
        try:
            match kind:
                case "KERNEL":
                    return self._kernel(node)
                case "MEMCPY":
                    return _copy(call("cuGraphMemcpyNodeGetParams", node))
                case "MEMSET":
                    return _memset(call("cuGraphMemsetNodeGetParams", node))
                case "GRAPH":
                    return RawChild(self.graph(call("cuGraphChildGraphNodeGetGraph", node)))
                case "MEM_ALLOC":
                    made = call("cuGraphMemAllocNodeGetParams", node)
                    start = int(made.dptr)
                    return RawOther("allocate", allocates=range(start, start + made.bytesize))
                case "MEM_FREE":
                    return RawOther("free")
                case "EMPTY":
                    return RawOther("join")
        except DriverError:
            pass  # the driver keeps this node to itself, which the launch set then says
        return RawOther(kind.lower().replace("_", " "), opaque=True)

    def _kernel(self, node: Any) -> RawKernel:
        p = call("cuGraphKernelNodeGetParams", node)
        handle = int(p.func)
        if handle not in self._functions:
            symbol = call("cuFuncGetName", p.func).decode()
            function = Function(handle, int(call("cuFuncGetModule", p.func)), symbol)
            places = layout("cuFuncGetParamInfo", p.func)
            self._functions[handle] = function, places, types_of(symbol, len(places))
        function, places, types = self._functions[handle]
        types, route = self._notes.get(int(node), (types, None))
        attribute = call("cuGraphKernelNodeGetAttribute", node, self._cluster)
        cluster = attribute.clusterDim  # a view that does not keep `attribute` alive
        return RawKernel(
            function,
            (p.gridDimX, p.gridDimY, p.gridDimZ),
            (p.blockDimX, p.blockDimY, p.blockDimZ),
            (cluster.x, cluster.y, cluster.z) if cluster.x else None,
            p.sharedMemBytes,
            _arguments(int(p.kernelParams), int(p.extra), places),
            types,
            route,
        )


def _arguments(table: int, extra: int, places: list[tuple[int, int]]) -> list[tuple[int, bytes]]:
    """A launch has either a table with a pointer to each argument, or all of them in one block."""
    if not places:
        return []
    if table:
        pointers = (ctypes.c_size_t * len(places)).from_address(table)
        return [
            (offset, ctypes.string_at(pointer, size))
            for pointer, (offset, size) in zip(pointers, places, strict=True)
        ]
    words, given = ctypes.cast(extra, ctypes.POINTER(ctypes.c_size_t)), {}
    at = 0
    while extra and words[at]:
        given[words[at]] = words[at + 1]
        at += 2
    if not given.keys() >= {_BUFFER_POINTER, _BUFFER_SIZE}:
        raise DriverError("the node has no argument block")
    length = ctypes.c_size_t.from_address(given[_BUFFER_SIZE]).value
    block = ctypes.string_at(given[_BUFFER_POINTER], length)
    return [(offset, block[offset : offset + size].ljust(size, b"\0")) for offset, size in places]


def _copy(p: Any) -> RawTransfer | RawOther:
    addresses, pitches = [], []
    for side in ("dst", "src"):
        memory, host, device, x, y, z, pitch, rows = (
            getattr(p, side + field)
            for field in ("MemoryType", "Host", "Device", "XInBytes", "Y", "Z", "Pitch", "Height")
        )
        if memory.name == "CU_MEMORYTYPE_ARRAY":
            return RawOther("copy of a CUDA array", opaque=True)
        base = int(host if memory.name == "CU_MEMORYTYPE_HOST" else device)
        addresses.append(base + (z * rows + y) * pitch + x)
        pitches += [pitch] * (p.Height * p.Depth > 1) + [pitch * rows] * (p.Depth > 1)
    target, source = addresses
    return RawTransfer((p.WidthInBytes, p.Height, p.Depth), tuple(pitches), target, source, None)


def _memset(p: Any) -> RawTransfer:
    pattern = p.value.to_bytes(4, "little")[: p.elementSize]
    extent = (p.width * p.elementSize, p.height, 1)
    return RawTransfer(extent, (p.pitch,) * (p.height > 1), int(p.dst), None, pattern)
