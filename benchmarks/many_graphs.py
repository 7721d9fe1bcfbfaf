"""A server's worth of graphs over one model, under `install()`. Needs a GPU and PyTorch."""

import statistics
import time
import timeit

import identity
from benchmarks.running import table

GRAPHS, LAYERS = 2000, 72  # 144 weights
BUDGET_US = 3


def microseconds(functions):
    """For each, when they are called in turn, so that none finds its data in the nearest cache."""

    def each():
        for function in functions:
            function()

    return statistics.median(timeit.repeat(each, number=1, repeat=15)) / len(functions) * 1e6


def capture_many(torch, model, count):
    """Graphs with an input of their own, as a server has one for each shape, and their times."""
    pool, graphs, seconds = torch.cuda.graph_pool_handle(), [], []
    weights = list(model.parameters())
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(count):
            graph = torch.cuda.CUDAGraph()
            graph.input = torch.ones(256, device="cuda")
            started = time.perf_counter()
            graph.capture_begin(pool)
            graph.output = torch.stack([graph.input, *weights]).sum(0)
            graph.capture_end()
            seconds.append(time.perf_counter() - started)
            graphs.append(graph)
    return graphs, seconds


def main():
    import torch

    torch.set_grad_enabled(False)
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(256) for _ in range(LAYERS))).cuda()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {GRAPHS} graphs\n")

    _, plain = capture_many(torch, model, GRAPHS // 10)
    identity.install(policies=False)
    graphs, seconds = capture_many(torch, model, GRAPHS)
    assert all(len(graph.guard.bindings) == 2 * LAYERS + 1 for graph in graphs)
    # Means, since a median would hide a search of all objects in every tenth capture.
    first, *rest = seconds
    early, late = statistics.mean(rest[: GRAPHS // 2]), statistics.mean(rest[GRAPHS // 2 :])
    rows = [
        ["a plain capture", f"{statistics.median(plain) * 1e3:.2f} ms", ""],
        ["the first recorded capture", f"{first * 1e3:.0f} ms", ""],
        ["the median recorded capture", f"{statistics.median(rest) * 1e3:.2f} ms", ""],
        ["mean of the first half", f"{early * 1e3:.2f} ms", ""],
        ["mean of the second half", f"{late * 1e3:.2f} ms", ""],
        ["second / first", f"{late / early:.2f}", "1.5"],
    ]

    def check(title, graphs, limit=""):
        each = microseconds([graph.guard.before_replay for graph in graphs])
        rows.append([title, f"{each:.2f} µs", limit])

    check("memory check, all in turn", graphs, f"{BUDGET_US} µs")
    check("memory check, 48 in turn", graphs[:48] * 40, f"{BUDGET_US} µs")
    identity.install(policies=True)
    check("with PyTorch's settings", capture_many(torch, model, 48)[0] * 40)
    identity.install(watch=model)
    check("and with the model watched", capture_many(torch, model, 48)[0] * 40)
    identity.uninstall()
    table(["what", "measured", "at most"], rows)


if __name__ == "__main__":
    main()
