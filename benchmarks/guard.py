"""What the replay guard costs: `python benchmarks/guard.py`. Needs a GPU and PyTorch."""

import statistics
import time
import timeit

import torch
from cuda.core import Device

import identity
from identity.graph.recording import Options
from identity.graph.torch import begin, capture, finish

# PyTorch's check_input_liveness for 144 parameters under AdamW, on an H200. It needs PyTorch 2.13.
PYTORCH_US = 76


def microseconds(function, number=200, repeat=200):
    """The best of many short rounds, since other work on the host only ever adds time."""
    return min(timeit.repeat(function, number=number, repeat=repeat)) / number * 1e6


def report(what, value, unit, limit=None):
    verdict = "" if limit is None else f"{'ok' if value <= limit else 'OVER':4} (at most {limit:g})"
    print(f"{what:62} {value:9.3f} {unit:2} {verdict}", flush=True)


def transformer():
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return torch.nn.TransformerEncoder(layer, num_layers=12).cuda()


def record(step, pool=None, **options):
    """A plain graph, its guard, and the milliseconds that recording added to its capture."""
    graph, clock = torch.cuda.CUDAGraph(), time.perf_counter
    with torch.cuda.stream(STREAM):
        started = clock()
        recording = begin(Options(**options))
        paused = clock()
        graph.capture_begin(pool)
        graph.output = step()
        resumed = clock()
        recording.read()
        read = clock()
        graph.capture_end()
        ended = clock()
        guard = finish(recording, graph)
    return graph, guard, (paused - started + read - resumed + clock() - ended) * 1e3


def small_graphs():
    x = torch.ones(256, device="cuda")
    for nodes in (1, 10_000):
        with capture() as graph:
            for _ in range(nodes):
                x.add_(1)
        report(f"check, {nodes} kernels, PyTorch", microseconds(graph.check), "us", 3)

    Device().set_current()
    stream = Device().create_stream()
    add = identity.compile("__global__ void add(float* a, float* b) { *a += *b; }").load()["add"]
    a, b = (Device().allocate(4, stream=stream) for _ in range(2))
    with identity.graph.capture(stream, policies=False) as graph:
        add(a, b, grid=1, block=1, stream=stream)
    report("check, 1 kernel on 2 cuda.core buffers", microseconds(graph.check), "us", 3)


def training_step():
    model, batch = transformer(), torch.randn(8, 128, 256, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(STREAM):
        for _ in range(3):
            step()
    runs = [record(step, watch=[model, optimizer]) for _ in range(6)]
    graph, guard, _ = runs[-1]
    nodes = len(guard.launches)
    report(f"recording {nodes} nodes, the first time", runs[0][2], "ms")
    later = min(run[2] for run in runs[1:])
    report("recording, later, for each 1,000 nodes", later * 1000 / nodes, "ms", 50)

    _graph, memory_only, _ = record(step, policies=False)
    title = f"check, {len(list(model.parameters()))} parameters under AdamW"
    report(f"{title}, memory alone", microseconds(memory_only.check), "us", PYTORCH_US / 4)
    report(f"{title}, both watched", microseconds(guard.check, 20), "us", PYTORCH_US)

    def replays(check, wait):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(10):
            check()
            graph.replay()
            wait()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    for name, wait, limit in [
        ("", lambda: None, 1.005),
        (", waiting for each", torch.cuda.synchronize, None),
    ]:
        pairs = [
            (replays(guard.before_replay, wait), replays(lambda: None, wait)) for _ in range(9)
        ]
        guarded, plain = map(min, zip(*pairs, strict=True))
        title = f"guarded step / plain replay of {plain * 100:.1f} ms{name}"
        report(title, guarded / plain, "x", limit)


@torch.no_grad()
def many_graphs(count=2000):
    weights = [torch.ones(256, device="cuda") for _ in range(144)]
    pool, inputs = torch.cuda.graph_pool_handle(), []

    def step():
        return torch.stack([inputs[-1], *weights]).sum(0)

    runs = []
    for _ in range(count):
        inputs.append(torch.ones(256, device="cuda"))
        runs.append(record(step, pool, policies=False))
    first, last = (statistics.median(run[2] for run in part) for part in (runs[:200], runs[-200:]))
    report(
        f"recording the last of {count} graphs / the first ({first:.1f} ms)", last / first, "x", 1.5
    )
    for what, guards in [("the same one", runs[-1:] * count), ("each in turn", runs)]:
        checks = [guard.check for _, guard, _ in guards]
        each = microseconds(lambda checks=checks: [check() for check in checks], 1, 30) / count
        report(f"check, {count} graphs over 144 weights, {what}", each, "us", 3)


def eager_work():
    """An allocation, a kernel and a free."""
    x = torch.ones(256, device="cuda")
    return microseconds(lambda: x + 1)


if __name__ == "__main__":
    STREAM = torch.cuda.Stream()
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    before = eager_work()
    small_graphs()
    training_step()
    many_graphs()
    report(f"eager operation after guarding / before ({before:.1f} us)", eager_work() / before, "x")
