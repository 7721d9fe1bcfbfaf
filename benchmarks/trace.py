"""What a trace costs: a training step, plain, traced, and under PyTorch's DebugMode.

The ways take turns in one process, so that the GPU's clock treats them alike.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch.utils._debug_mode import DebugMode

from benchmarks.running import table
from identity.trace import folder, recording
from identity.trace.fingerprints import tensors

ROUNDS, WARM_UP = 3, 3


def gpt2(batch):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).cuda()
    ids = torch.randint(50257, (batch, 1024), device="cuda")

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            return model(ids, labels=ids).loss

    return model, loss


def small():
    layers = [part for _ in range(4) for part in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    model, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(32, 256, device="cuda")
    return model, lambda: model(batch).square().mean()


@contextlib.contextmanager
def traced(operations):
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as undo:
        plan = folder.begin(Path(scratch, "run.json"), operations)
        writer = recording.start(plan, "benchmark", undo)
        yield contextlib.nullcontext
        assert writer.is_open
        writer.end(None, is_natural=True)


@contextlib.contextmanager
def debug_mode():
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


# Each is a block around the run, which gives a block for around each step.
WAYS = {
    "plain": lambda: contextlib.nullcontext(contextlib.nullcontext),
    "--trace": lambda: traced(()),
    "--trace-ops": lambda: traced([(0, 10**9)]),
    "DebugMode.log_tensor_hashes": lambda: contextlib.nullcontext(debug_mode),
}


def seconds_a_step(way, model, loss, steps):
    with way() as around:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        for count in WARM_UP if around is not debug_mode else 1, steps:
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(count):
                with around():
                    optimizer.zero_grad()
                    loss().backward()
                    optimizer.step()
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps


def rows(title, model, loss, steps, ways=WAYS):
    times = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name in ways:
            count = steps // 5 if name.startswith("Debug") else steps
            times[name].append(seconds_a_step(WAYS[name], model, loss, count))
    for name, measured in times.items():
        ratio = statistics.median(a / b for a, b in zip(measured, times["plain"], strict=True))
        yield title, name, f"{statistics.median(measured) * 1e3:.2f} ms", f"{ratio:.3f}"


def bandwidth():
    big = torch.ones(1 << 30, device="cuda")
    for name, read in ("fingerprint", lambda: tensors.take([big])), ("sum()", big.sum):
        for count in 2, 20:
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(count):
                read()
            torch.cuda.synchronize()
        yield name, f"{big.nbytes * count / (time.perf_counter() - began) / 1e12:.2f} TB/s"


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), torch.__version__, "\n")
    table(["4 GiB", "speed"], list(bandwidth()))
    found = [*rows("GPT-2 small, 16 x 1,024", *gpt2(16), 15)]
    found += rows("4 layers of 256", *small(), 200)
    # With a larger batch the host keeps ahead, so this shows the cost on the GPU.
    found += rows("GPT-2 small, 32 x 1,024", *gpt2(32), 8, ["plain", "--trace-ops"])
    table(["model", "way", "a step", "ratio"], found)
