"""On a GPU: graphs on cuda.core, CuPy and raw streams."""

import contextlib
import ctypes
import gc
import threading

import numpy
import pytest

import identity
from identity import CaptureError
from identity.cuda.driver import api, call
from identity.graph import capture
from identity.graph.launches import Child, Pointer
from tests.graph.support import causes, kernels, refusal

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    from cuda.core import Device

    device = Device()
    device.set_current()
    return device


@pytest.fixture
def stream(device):
    return device.create_stream()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def first_float(address):
    call("cuCtxSynchronize")
    host = numpy.zeros(1, "f")
    call("cuMemcpyDtoH", host, int(address), 4)
    return host[0]


def filling(target, stream, fill=None, **options):
    with capture(stream, **options) as graph:
        (fill or kernels()["fill<float>"])(target, 7.0, grid=1, block=256, stream=stream)
    graph.replay()
    return graph


def test_the_launch_set_has_values_pointers_shapes_and_code(device, stream):
    module, (a, b) = kernels(), (device.allocate(4096, stream=stream) for _ in range(2))
    with capture(stream) as graph:
        module["fill<float>"](a, 2.0, grid=1, block=512, stream=stream)
        shape = {"grid": 4, "block": 64, "cluster": 2, "shared_memory": 64 * 1024}
        module["scale"](b, int(a.handle) + 16, 1.5, 256, stream=stream, **shape)
    graph.replay()
    assert first_float(b.handle) == 3
    fill, scale = graph.launches
    assert (fill.name, fill.after, fill.cluster) == ("fill<float>", (), None)
    assert (scale.after, scale.grid, scale.block) == ((1,), (4, 1, 1), (64, 1, 1))
    assert (scale.cluster, scale.shared_memory) == ((2, 1, 1), 64 * 1024)
    assert [(a.offset, a.size, a.value, a.pointers) for a in scale.arguments] == [
        (0, 8, None, (Pointer("#1"),)),
        (8, 8, None, (Pointer("#0", 16),)),
        (16, 4, 1.5, ()),
        (20, 4, 256, ()),
    ]
    assert scale.code == module.artifact.identity


def test_copies_memsets_and_allocations_are_recorded(stream):
    raw, target = int(stream.handle), call("cuMemAlloc", 64)
    with capture(raw) as graph:
        scratch = call("cuMemAllocAsync", 64, raw)
        call("cuMemsetD32Async", scratch, 0x40000000, 16, raw)
        call("cuMemcpyAsync", target, scratch, 64, raw)
        call("cuMemFreeAsync", scratch, raw)
    graph.replay()
    graph.replay()
    assert first_float(target) == 2
    allocate, memset, copy, free = graph.launches
    assert (allocate.size, memset.pattern, free.name) == (64, b"\0\0\0@", "free")
    assert (copy.source, copy.target, copy.extent) == (Pointer("pool"), Pointer("#0"), (64, 1, 1))
    assert graph.unbound == ()


def test_child_graphs_are_guarded_and_opaque_nodes_are_reported(stream):
    from identity.cuda.streams import capture_info

    raw, target, event = int(stream.handle), call("cuMemAlloc", 1024), call("cuEventCreate", 0)
    call("cuStreamBeginCapture", raw, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    kernels()["fill<float>"](target, 7.0, grid=1, block=256, stream=raw)
    child = call("cuStreamEndCapture", raw)
    with capture(stream) as graph:
        call("cuGraphAddChildGraphNode", capture_info(raw).graph, [], 0, child)
        call("cuEventRecordWithFlags", event, raw, 1)
    assert isinstance(graph.launches.nodes[0], Child)
    assert [finding.code for finding in graph.unbound] == ["graph-opaque-node"]
    call("cuMemFree", target)
    assert refusal(graph).changes[0].launches == ("fill<float>",)


def test_an_address_in_no_allocation_is_reported(stream):
    pageable = ctypes.create_string_buffer(1024)
    with capture(stream) as graph:
        kernels()["fill<float>"](ctypes.addressof(pageable), 1.0, grid=1, block=1, stream=stream)
    (finding,) = graph.unbound
    assert finding.code == "graph-unbound-address"
    assert f"fill<float> is given {ctypes.addressof(pageable):#x}" in finding.message


def test_a_closed_cuda_core_buffer_is_refused(device, stream):
    buffer = device.allocate(1024, stream=stream)
    graph = filling(buffer, stream)
    buffer.close()
    assert refusal(graph).changes[0].what == "was released"


@pytest.mark.parametrize(
    ("allocate", "free"), [("cuMemAlloc", "cuMemFree"), ("cuMemAllocHost", "cuMemFreeHost")]
)
def test_a_driver_allocation_at_the_same_address_is_refused(allocate, free, stream):
    address = int(call(allocate, 1024))
    graph = filling(address, stream)
    stream.sync()
    call(free, address)
    assert address in [int(call(allocate, 1024)) for _ in range(64)]
    assert "handed out again" in str(refusal(graph))


def test_memory_that_is_mapped_again_is_accepted_by_rebind(stream):
    driver, size = api(), 2 << 20
    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    for location in (properties.location, access.location):
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    address = call("cuMemAddressReserve", size, 0, 0, 0)

    def map_memory():
        memory = call("cuMemCreate", size, properties, 0)
        call("cuMemMap", address, size, 0, memory, 0)
        call("cuMemSetAccess", address, size, [access], 1)
        call("cuMemRelease", memory)

    map_memory()
    graph = filling(address, stream)
    stream.sync()
    call("cuMemUnmap", address, size)
    with pytest.raises(identity.StaleGraphError):
        graph.rebind()
    map_memory()
    assert "handed out again" in str(refusal(graph))
    graph.rebind()
    graph.replay()
    assert first_float(address) == 7


def test_an_edited_kernel_is_refused_and_a_variant_is_not(stream):
    target = call("cuMemAlloc", 1024)
    with capture(stream) as graph:
        kernels(1)["scale"](target, target, 1.0, 1, grid=1, block=1, stream=stream)
    gc.collect()
    kernels(2, name="variant.cu")
    kernels(2, options=["-DTILE=64"])
    graph.replay()
    kernels(2)
    assert causes(graph) == {"scale in kernels.cu": "code"}
    kernels(1)
    graph.replay()
    kernels(1).unload()
    assert refusal(graph).changes[0].what == "was unloaded"


def test_another_context_is_refused_and_a_thread_without_one_is_not(stream):
    graph, found = filling(call("cuMemAlloc", 1024), stream), []
    thread = threading.Thread(target=lambda: found.append(graph.changes()))
    thread.start()
    thread.join()
    assert found == [()]
    parameters = [None] * (not hasattr(api(), "cuCtxCreate_v4"))
    other = call("cuCtxCreate", *parameters, 0, call("cuDeviceGet", 0))
    try:
        assert causes(graph) == {"the context": "context"}
    finally:
        call("cuCtxDestroy", other)
    graph.replay()


def test_a_pinned_stream_is_required(device, stream):
    graph = filling(call("cuMemAlloc", 1024), stream, pin_stream=True)
    with pytest.raises(identity.StaleGraphError, match="the stream"):
        graph.replay(device.create_stream())
    graph.replay(stream)


def test_a_failed_capture_is_an_error_and_the_next_one_works(stream):
    with pytest.raises(CaptureError, match="is empty"), capture(stream):
        pass
    with pytest.raises(ZeroDivisionError), capture(stream):
        raise ZeroDivisionError
    with pytest.raises(CaptureError, match="broken"), capture(stream):  # noqa: SIM117
        with contextlib.suppress(identity.IdentityError):
            call("cuStreamSynchronize", int(stream.handle))
    with pytest.raises(CaptureError, match="one that you created"), capture(0):
        pass
    target = call("cuMemAlloc", 1024)
    filling(target, stream)
    assert first_float(target) == 7


def test_a_cupy_array_freed_on_another_thread_is_refused_though_its_block_is_reused(cupy):
    held = [cupy.ones(256, "f")]
    address = held[0].data.ptr
    with capture(cupy.cuda.Stream()) as graph:
        held[0] * 2
    graph.replay()
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    others = [cupy.ones(256, "f") for _ in range(64)]
    assert address in [other.data.ptr for other in others]
    assert causes(graph) == {"held[0]": "memory"}


def test_cupy_intermediates_and_outputs_belong_to_the_graph(cupy, stream):
    x = cupy.ones(256, "f")
    view = x[1:]
    with capture(stream) as graph:
        out = (x + 1) * 2
        dropped = out + 1
    del dropped, x
    cupy.get_default_memory_pool().free_all_blocks()
    others = [cupy.zeros(256, "f") for _ in range(16)]
    view[...] = 4
    cupy.cuda.Device().synchronize()
    graph.replay()
    stream.sync()
    assert out[1].item() == 10
    assert not any(other.any() for other in others)


def test_a_cupy_graphs_output_lasts_as_long_as_that_graph(cupy, stream):
    x = cupy.ones(256, "f")
    cupy.cuda.Device().synchronize()
    with capture(stream) as first:
        hidden = x * 2
    with capture(stream) as second:
        hidden = hidden + 1
    first.replay()
    second.replay()
    stream.sync()
    assert hidden[0].item() == 3
    del first
    assert refusal(second).changes[0].what == "was freed"


def test_a_graph_that_is_dropped_during_a_capture_does_not_break_it(cupy, stream):
    x = cupy.ones(256, "f")
    for by in range(3):
        with capture(stream) as graph:
            out = x * by
    graph.replay()
    stream.sync()
    assert out[0].item() == 2


def test_a_cupy_array_that_no_variable_names_is_found_behind_a_raw_kernel(cupy):
    raw = cupy.RawKernel('extern "C" __global__ void k(float* x) { *x = 1; }', "k")
    hidden = [[cupy.ones(256, "f")]]
    with capture(cupy.cuda.Stream()) as graph:
        raw((1,), (1,), (hidden[0][0][3:],))
    assert not graph.launches.kernels[0].arguments[0].compared
    hidden.clear()
    assert refusal(graph).changes[0].subject.startswith("a CuPy array of 1024 bytes")


def test_a_freed_pinned_cupy_buffer_is_refused(cupy):
    host, x, stream = cupy.cuda.alloc_pinned_memory(1024), cupy.ones(256, "f"), cupy.cuda.Stream()
    with capture(stream) as graph:
        call("cuMemcpyAsync", x.data.ptr, host.ptr, 1024, stream.ptr)
    graph.replay()
    del host
    assert causes(graph) == {"host": "memory"}


def test_a_cupy_capture_matches_its_eager_run(cupy):
    x = cupy.ones(256, "f")
    with identity.graph.eager() as manifest:
        (x * 2).sum()
    with capture(cupy.cuda.Stream(), expect=manifest) as graph:
        (x * 2).sum()
    assert len(graph.launches.kernels) == len(manifest.kernels) >= 2
