"""What `identity run` adds to a job, how large its report is, and how `diff` grows."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.running import REPO, table
from identity import audit
from identity.audit.model import Graph, Kernel
from identity.cuda import device
from identity.graph.launches import LaunchSet
from identity.records import replace

RUN = ["-m", "identity", "run", "-o", "report.json"]
SERVER = """
import time, torch
from transformers import LlamaConfig, LlamaForCausalLM
sizes = dict(hidden_size=512, intermediate_size=1024, num_attention_heads=4, vocab_size=1000)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=32, **sizes)).to("cuda", torch.bfloat16)
graphs, pool = [], torch.cuda.graph_pool_handle()
with torch.no_grad():
    for size in reversed([1, 2, 4, *range(8, 257, 8), *range(272, 513, 16)]):
        tokens = torch.zeros(size, 1, dtype=torch.long, device="cuda")
        model.eval()(tokens, use_cache=False)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
            graphs.append((graph, tokens, model(tokens, use_cache=False).logits))
        graph.replay()
torch.cuda.synchronize()
"""


def timed(folder, script, command):
    """The seconds until the script's last line, and from there to the end of the process."""
    Path(folder, "job.py").write_text(f"{script}\nimport time; print(time.time())")
    environment = os.environ | {
        "IDENTITY_CACHE_DIR": f"{folder}/store",
        "PYTHONPATH": os.pathsep.join([str(REPO), os.environ.get("PYTHONPATH", "")]),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    began = time.time()
    last = subprocess.check_output(
        [sys.executable, *command, "job.py"], cwd=folder, env=environment
    )
    return float(last) - began, time.time() - float(last)


def job(name, script, runs):
    with tempfile.TemporaryDirectory() as folder:
        rounds = [(*timed(folder, script, []), *timed(folder, script, RUN)) for _ in range(runs)]
        began, report = time.perf_counter(), audit.read(path := Path(folder, "report.json"))
        reading, size = time.perf_counter() - began, path.stat().st_size
    plain, plain_exit, ours, our_exit = map(statistics.median, zip(*rounds, strict=True))
    nodes = sum(len(graph.launches) for graph in report.runtime.live.graphs)
    times = (f"{t:.2f} s" for t in (plain, ours - plain, our_exit - plain_exit, reading))
    return name, f"{nodes:,}", *times, f"{size / 2**20:.2f} MiB"


def changed(count, mark):
    """A report with this many kernels, in a graph, of Triton and as artifacts."""
    report = audit.read(REPO / "fixtures/reports-v1/fp32.json")
    launch = report.runtime.live.graphs[0].launches.kernels[0]
    names = [f"kernel_{mark}_{number}" for number in range(count)]
    graph = Graph(LaunchSet(tuple(replace(launch, name=n, symbol=n) for n in names)), "job.py:1")
    kernels = tuple(Kernel("triton", f"kernel_{number}", mark) for number in range(count))
    ours = replace(report.runtime.live.artifacts[0], sha256=mark, key=mark, artifact=mark)
    artifacts = tuple(replace(ours, name=f"{number}.cu") for number in range(count))
    live = replace(report.runtime.live, graphs=(graph,), kernels=kernels, artifacts=artifacts)
    return replace(report, runtime=replace(report.runtime, live=live))


def diff_seconds(count):
    reports = changed(count, "a"), changed(count, "b")
    began = time.perf_counter()
    assert len(audit.compare(*reports)) > count
    return time.perf_counter() - began


def main():
    jobs = [job("an empty script", "", 7)]
    if importlib.util.find_spec("torch"):
        jobs.append(job("`import torch`", "import torch", 5))
    if device.devices() and importlib.util.find_spec("transformers"):
        jobs.append(job("a 32-layer Llama at 51 batch sizes", SERVER, 1))
    table(("job", "nodes", "plain", "added to the run", "to the exit", "reading", "report"), jobs)
    counts = 200, 2_000, 20_000
    times = [min(diff_seconds(count) for _ in range(3)) for count in counts]
    rows = [
        (f"{n:,}", f"{t:.3f} s", f"{t / times[0]:.0f}") for n, t in zip(counts, times, strict=True)
    ]
    table(("changed kernels", "`compare`", "ratio"), rows)


if __name__ == "__main__":
    main()
