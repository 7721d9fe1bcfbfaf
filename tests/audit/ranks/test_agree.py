import json
import socket
from pathlib import Path

import msgpack
import pytest

pytest.importorskip("torch")

import identity
from identity.audit.model import Host, Library, Live, Module, Runtime
from identity.audit.ranks.agree import disagreements
from identity.audit.ranks.facts import of_runtime
from identity.audit.ranks.model import Rank
from identity.cuda.device import Device, Driver
from identity.errors import InputError
from identity.records import replace
from tests.audit.support import extension
from tests.support import finish, start

H100 = Device("H100", "GPU-1", (9, 0), 132, 80 << 30, 232448, True)
NCCL = Library("libnccl", "aa", "2.28.9", "nvidia-nccl-cu13", "/env/libnccl.so.2")
DRIVER = Driver((13, 0), "580.65.06", None, "dd", "/lib/libcuda.so.1")
USUAL = Runtime(None, {}, (NCCL,), {}, DRIVER, (H100,), Host("x86_64", "3.12", "", ""), {})


def lines(odd, among=8, at=(5,)):
    runtimes = (odd if number in at else USUAL for number in range(among))
    ranks = (
        Rank(dict(of_runtime(runtime, runtime.devices)), None, f"node-{number // 2 + 1}")
        for number, runtime in enumerate(runtimes)
    )
    return list(disagreements(enumerate(ranks)))


def with_nccl(**changes):
    return replace(USUAL, libraries=(replace(NCCL, **changes),))


@pytest.mark.parametrize(
    ("odd", "line"),
    [
        (with_nccl(sha256="bb", version="2.27.3"), "libnccl 2.27.3, 7 others: 2.28.9"),
        (with_nccl(sha256="bb"), "libnccl 2.28.9 ("),
        (with_nccl(sha256=None), "libnccl is unknown"),
        (replace(USUAL, libraries=()), "libnccl absent, 7 others: 2.28.9"),
        (replace(USUAL, driver=replace(DRIVER, kernel_module="575.1")), "driver 575.1 for CUDA"),
        (replace(USUAL, driver=replace(DRIVER, libcuda=None)), "driver is unknown"),
        (replace(USUAL, devices=(replace(H100, multiprocessors=114),)), "device H100 (114 SMs"),
        (replace(USUAL, environment={"NCCL_ALGO": "Ring"}), "NCCL_ALGO Ring, 7 others: absent"),
    ],
)
def test_the_odd_rank_is_named_with_what_differs(odd, line):
    (said,) = lines(odd)
    assert said.startswith(f"rank 5 (node-3): {line}")


def test_places_serial_numbers_and_the_drivers_helpers_may_differ():
    helper = replace(NCCL, name="libnvidia-ml")
    libraries = (replace(NCCL, path="/other/libnccl.so.2", version="2"),)
    devices = (replace(H100, uuid="GPU-2"), replace(H100, uuid="GPU-3"))
    assert lines(replace(USUAL, libraries=libraries, helpers=(helper,), devices=devices)) == []


def test_a_thousand_ranks_give_a_short_line():
    (said,) = lines(with_nccl(sha256="bb", version="2.27.3"), among=1000, at=range(8))
    assert said.endswith("3 (node-2) and 4 more: libnccl 2.27.3, 992 others: 2.28.9")


def test_without_a_process_group_it_does_not_pass():
    with pytest.raises(InputError, match="init_process_group"):
        identity.agree()


JOB = """
import argparse, ctypes, json, os, warnings, numpy, torch, torch.distributed as dist
from identity.graph.launches import KernelLaunch, LaunchSet

backend, rank, size, meeting = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
if backend == "nccl":
    torch.cuda.set_device(0)
dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=size)
odd, said, sent, all_gather = rank == size - 1, {}, [], dist.all_gather
dist.all_gather = lambda into, mine, **k: sent.append(len(mine)) or all_gather(into, mine, **k)

def ask(case, *arguments, **keywords):
    try:
        said[case] = identity.agree(*arguments, **keywords)
    except identity.DisagreementError as error:
        said[case] = str(error)
    except identity.InputError as error:
        said[case] = f"InputError: {error}"

def launches(blocks):
    kernel = KernelLaunch("k", "gemm", (), (blocks, 1, 1), (32, 1, 1), None, 0, (), None)
    return {"step": LaunchSet((kernel,))}

build().load() if backend == "nccl" else build()
ask("same", {"tiles": {(128, 64): 32}}, launches=launches(1))
said["bytes sent"], children = sent[:], []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and children.append(event))
modules = {"q_proj", "k_proj", "v_proj", "o_proj"}  # Each process has a hash seed of its own.
config = argparse.Namespace(modules=modules, out=Path("runs"), dtype=torch.half, local_rank=rank)
ask("own rank", {"config": config})
ask("config", {"config": config}, ignore=["value config.local_rank"])
said["children"] = len(children)
ask("value", {"tiles": {(128, 64): 64 if odd else 32}})
ask("numbers", {"stages": [{"steps": numpy.int64(8) if odd else 8}]})
ask("launches", launches=launches(1 + odd))
ask("failure", {"x": object() if odd else 1})
if size > 1:
    pair = dist.new_group([1, size - 1])
    if rank in (1, size - 1):
        ask("group", {"x": odd}, group=pair)
torch.backends.cudnn.benchmark = odd
ask("policy")
build(f"#define V {2 + odd}", name="tail.cu")
ask("artifact")
ignore = ["artifact tail*", "policy torch", "value tiles", "launches step"]
ask("ignored", {"tiles": {(1, 1): odd}}, launches=launches(1 + odd), ignore=ignore)
if len(sys.argv) > 5:
    with warnings.catch_warnings(record=True) as heard:
        os.environ["NCCL_IB_TC"] = str(int(odd))
        ask("unknown variable", ignore=ignore)
    said["warned"] = [str(warning.message) for warning in heard]
    ctypes.CDLL(sys.argv[5 + odd])
    ask("library")
    if rank:
        ctypes.CDLL(sys.argv[7])
    ask("extension on some", ignore=[*ignore, "libnvcomp"])
    if not rank:
        ctypes.CDLL(sys.argv[8])
    ask("extension", ignore=[*ignore, "libnvcomp"])
if backend == "nccl":
    from identity.graph.torch import capture
    x = torch.ones(8, device="cuda")
    dist.all_reduce(x)
    ask("before")
    with capture() as graph:
        x.add_(1)
    ask("no graphs"), ask("graphs", launches=True), ask("named", launches={"#0": graph.launches})
dist.destroy_process_group()
print(json.dumps(said))
"""


def job(backend, size, folder, *libraries):
    ranks = [start(JOB, backend, n, size, folder / "meeting", *libraries) for n in range(size)]
    try:
        return [json.loads(finish(rank).splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_four_gloo_ranks_agree_by_digest_or_all_raise_the_same_error(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    libraries = [tmp_path / f"libnvcomp.so.{version}" for version in ("12.0.9", "11.4.1")]
    for library in libraries:  # any shared object will do
        library.write_bytes(Path(msgpack._cmsgpack.__file__).read_bytes() + library.name.encode())
    extensions = (extension(tmp_path / f"{value}/myext.so", value) for value in (2, 3))
    ranks = job("gloo", 4, tmp_path, *libraries, *extensions)
    groups = [rank.pop("group", None) for rank in ranks]
    said, last = ranks[0], f"rank 3 ({socket.gethostname()})"
    assert ranks == [said] * 4
    assert len(said["same"]) == len(said["ignored"]) == len(said["numbers"]) == 64, said
    assert said["bytes sent"] == [32]
    assert f"{last}: value tiles[(128, 64)] 64, 3 others: 32" in said["value"]
    assert f"{last}: launches step gemm 1 launch (" in said["launches"]
    assert said["failure"].startswith("InputError: ")
    assert f"\n  {last}: value x cannot be compared: " in said["failure"]
    assert said["own rank"].endswith('its own: ignore=["value config.local_rank"].')
    assert (len(said["config"]), said["children"]) == (64, 0), said
    assert f"{last}: policy torch.cudnn_benchmark True, 3 others: False" in said["policy"]
    assert f"{last}: artifact tail.cu " in said["artifact"]
    assert f"{last}: libnvcomp 11.4.1, 3 others: 12.0.9" in said["library"]
    assert said["unknown variable"] == said["ignored"]
    assert f"{last}: NCCL_IB_TC 1, 3 others: 0" in said["warned"][0]
    assert len(said["extension on some"]) == 64, said
    assert f"rank 0 ({socket.gethostname()}): myext " in said["extension"]
    assert groups[1] == groups[3]
    assert f"{last}: value x True, 1 other: False" in groups[1]


@pytest.mark.gpu
def test_digests_and_details_travel_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    (said,) = job("nccl", 1, tmp_path)
    assert len(said["same"]) == 64, said
    assert said["bytes sent"] == [32]
    assert "value x cannot be compared" in said["failure"]
    assert said["before"] == said["no graphs"] != said["graphs"] == said["named"]


def running(*modules, libraries=()):
    live = Live((), (), (), modules=tuple(Module(*module) for module in modules))
    return replace(USUAL, live=live, libraries=(NCCL, *libraries))


def among(*runtimes):
    ranks = (Rank(dict(of_runtime(each, each.devices)), None, "node") for each in runtimes)
    return list(disagreements(enumerate(ranks)))


def test_code_is_compared_only_among_the_ranks_that_have_it():
    ours, other = (Library("ops._C", code * 2, None, None, "/_C.so", code) for code in "ab")
    trainer = running(("__main__", "1", "train.py"), ("model", "2", "model.py"), libraries=[ours])
    server = running(("__main__", "3", "serve.py"), ("web", "4", "web.py"))
    assert among(trainer, trainer, server) == []
    [said] = among(trainer, trainer, server, running(libraries=[other]))
    assert said == "rank 3 (node): ops._C b, 2 others: a"
    [said] = among(trainer, trainer, server, running(("model", "5", "model.py")))
    assert said == "rank 3 (node): code model 5, 2 others: 2"


def test_the_cpu_matters_only_to_a_job_without_a_gpu():
    def on(cpu, devices):
        names = "torch cpu_capability", "torch num_threads", "numpy cpu_features"
        live = Live((), (), (), dict.fromkeys(names, cpu))
        return replace(USUAL, live=live, devices=devices)

    assert among(on("AVX2", (H100,)), on("AVX512", (H100,))) == []
    [said] = among(on("AVX2", ()), on("AVX2", ()), on("AVX512", ()))
    assert said == "rank 2 (node): setting torch cpu_capability AVX512, 2 others: AVX2"
