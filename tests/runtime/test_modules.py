"""Loading and launching. Without a GPU, the driver answers as an H100's did (driver 580)."""

import struct

import attrs
import numpy
import pytest

import identity
from identity import PolicyError, policies
from identity.artifacts import Origin
from identity.cache.local import store
from identity.cuda import contexts, device, images
from identity.cuda.driver import call
from identity.errors import DriverError, InputError
from identity.policies import declared
from identity.runtime import modules, registry
from tests.support import forget

SOURCE = """
__constant__ float table[4];
namespace ns { __device__ int calls; }
extern "C" __global__ void lookup(float* out, float by, long long n) {
    if (threadIdx.x < n) out[threadIdx.x] = table[threadIdx.x % 4] * by;
    if (!threadIdx.x) ns::calls++;
}
template <class T> __global__ void fill(T* out, T value) { out[threadIdx.x] = value; }
__global__ void twice(float* out) { out[threadIdx.x] *= 2; }
"""


def build(**keywords):
    names = ["fill<float>", "fill<double>", "&ns::calls"]
    return identity.compile(SOURCE, names=names, **keywords)


def damaged(artifact):
    """As if the cache had served an image that the driver cannot read."""
    data = artifact.data[:4] + bytes(len(artifact.data) - 4)
    return attrs.evolve(artifact, data=data, origin=Origin.DISK)


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(modules, "_modules", {})
    monkeypatch.setattr(modules, "_current", {})
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setattr(declared, "_declared", {})


class Driver:
    """Takes any image at first, and judges it only when its module is asked for."""

    def __init__(self):
        self.version, self.context, self.images, self.unloaded = 13000, 1, [], 0
        self.verdict = lambda image: 200 if not any(image[4:]) else 0

    def __call__(self, name, *arguments):
        if self.version is None:
            raise DriverError(f"{name} is not available")
        match name:
            case "cuLibraryLoadData":
                self.images.append(arguments[0])
                return len(self.images) - 1
            case "cuLibraryGetModule" if code := self.verdict(self.images[arguments[0]]):
                raise DriverError(f"{name} failed", code)
            case "cuLibraryGetModule":
                return 0x1000 + arguments[0]
            case "cuLibraryUnload":
                self.unloaded += 1
        answers = {"cuDriverGetVersion": self.version, "cuCtxGetId": self.context}
        return (answers | {"cuCtxGetCurrent": 0xA985510}).get(name, 0)


@pytest.fixture
def driver(monkeypatch):
    fake = Driver()
    for module in (images, contexts, device):
        monkeypatch.setattr(module, "call", fake)
    return fake


def test_a_module_is_shared_within_its_context_only(driver):
    module = build(arch="sm_90").load()
    forget()
    assert build(arch="sm_90").load() is module
    driver.context = 2
    assert build(arch="sm_90").load() is not module
    assert len(driver.images) == len(registry.loaded()) == 2
    module.unload()
    assert [loaded.owner.context for loaded in registry.loaded()] == [2]


@pytest.mark.parametrize("eviction_works", [True, False])
def test_a_rejected_cached_image_is_compiled_once_more(eviction_works, driver, monkeypatch):
    good = build(arch="sm_90")
    if not eviction_works:
        monkeypatch.setattr(type(store.current()), "evict", lambda *_: None)
    module = damaged(good).load()
    assert (module.artifact.origin, module.artifact.data) == ("compiled", good.data)
    assert (len(driver.images), driver.unloaded) == (2, 1)


def test_an_image_that_is_rejected_again_or_was_just_compiled_is_an_error(driver):
    driver.verdict = lambda image: 200
    for attempts in (1, 3):
        with pytest.raises(DriverError, match=r"cannot load kernel.cu: .* nvrtc .* CUDA 13.0"):
            build(arch="sm_90").load()
        assert len(driver.images) == driver.unloaded == attempts


def test_running_out_of_memory_evicts_nothing(driver):
    build(arch="sm_90")
    driver.verdict = lambda image: 2
    with pytest.raises(DriverError):
        build(arch="sm_90").load()
    assert len(driver.images) == 1


def test_ptx_newer_than_the_driver_names_both_and_the_remedy(driver):
    driver.version, driver.verdict = 12040, lambda image: 222
    with pytest.raises(DriverError, match=r"nvrtc 1\d.* PTX \d\.\d.* CUDA 12.4. Update the driver"):
        build(arch="sm_90", kind="ptx").load()


@pytest.mark.parametrize(
    ("version", "message"),
    [(None, "needs a GPU, and an NVIDIA driver for CUDA 12.4"), (11080, "runs CUDA 11.8, .* 12.4")],
)
def test_a_missing_or_old_driver_is_named(version, message, driver):
    artifact = build(arch="sm_90")
    driver.version = version
    with pytest.raises(DriverError, match=message):
        artifact.load()


def test_lto_ir_is_refused(driver):
    with pytest.raises(InputError, match="must be linked"):
        build(arch="sm_90", kind="ltoir").load()


def test_a_policy_can_refuse_an_artifact_before_the_driver_sees_it(driver):
    @identity.record("test.closed")
    class Closed:
        revision: int = 1

        def refusal(self, candidate):
            return f"{candidate.code.kind} is not verified"

    policies.declare("closed", Closed())
    with pytest.raises(PolicyError, match=r"refuses to load kernel.cu: cubin is not verified"):
        build(arch="sm_90").load()
    assert driver.images == []


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_kernels_and_globals_work_on_raw_pointers(kind):
    module = build(kind=kind).load()
    out, host = call("cuMemAlloc", 16), numpy.zeros(4, "f")
    module.variable("table").write(numpy.arange(4, dtype="f"))
    module["lookup"](int(out), 1.5, 4, grid=1, block=4)
    module["twice"](out, grid=1, block=4)
    assert module.variable("ns::calls").read() == struct.pack("i", 1)
    call("cuMemcpyDtoH", host, out, 16)
    assert host.tolist() == [0, 3, 6, 9]
    assert build(kind=kind).load() is module


@pytest.mark.gpu
def test_a_launch_follows_the_current_stream_of_pytorch_and_of_cupy():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    module, tensor, array = build().load(), torch.zeros(4, device="cuda"), cupy.zeros(4)
    # Only a launch on the capturing stream is held back until the replay.
    with torch.cuda.graph(torch_graph := torch.cuda.CUDAGraph()):
        module["fill<float>"](tensor, 3, grid=1, block=4)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        module["fill<double>"](array, 0.1, grid=1, block=4)
        cupy_graph = stream.end_capture()
    assert (tensor.tolist(), array.tolist()) == ([0] * 4, [0] * 4)
    torch_graph.replay()
    cupy_graph.launch()
    assert (tensor.tolist(), array.tolist()) == ([3] * 4, [0.1] * 4)
    with pytest.raises(InputError, match="argument 0 of twice: the tensor is on cpu"):
        module["twice"](tensor.cpu(), grid=1, block=4)


@pytest.mark.gpu
def test_a_mistake_in_a_launch_is_named():
    module = build().load()
    with pytest.raises(InputError, match=r"no kernel 'fill<int>'; it has fill<double>, "):
        module["fill<int>"]
    with pytest.raises(InputError, match="no variable 'absent'"):
        module.variable("absent")
    with pytest.raises(InputError, match="takes 1 arguments, not 2"):
        module["twice"](0, 0, grid=1, block=1)
    with pytest.raises(InputError, match="1048576 bytes of shared memory"):
        module["twice"](0, grid=1, block=1, shared_memory=1 << 20)
    with pytest.raises(DriverError, match="block 4096"):
        module["twice"](0, grid=1, block=4096)
    twice = module["twice"]
    module.unload()
    with pytest.raises(InputError, match="was unloaded"):
        twice(0, grid=1, block=1)


@pytest.mark.gpu
def test_the_real_driver_rejects_images_and_each_gets_its_remedy():
    good = build()
    assert damaged(good).load().artifact.data == good.data
    other = "sm_80" if device.describe(0).capability[0] != 8 else "sm_90"
    with pytest.raises(DriverError, match=f"compiled for {other}, and the "):
        build(arch=other).load()
    ptx = build(kind="ptx")
    future = ptx.data.replace(b"\n.version ", b"\n.version 9.9 //")
    with pytest.raises(DriverError, match=r"PTX 9.9, which is newer than the driver's CUDA"):
        attrs.evolve(ptx, data=future).load()
