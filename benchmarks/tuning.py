"""Start-up with Triton and torch.compile: cold, warm, and on a second machine. And a launch.

Each start is a process of its own, and only one runs at a time.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.running import REPO, table

WARM_STARTS, LAYERS = 3, 4
PROGRAMS = {
    "triton": "a Triton kernel in 24 specialisations",
    "default": f"GPT-2 of {LAYERS} layers, compiled",
    "max-autotune-no-cudagraphs": "the same, with max-autotune",
}


def kernels():
    import triton
    import triton.language as tl

    @triton.jit
    def softmax(x, WIDTH: tl.constexpr):
        places = x + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        values = tl.exp(tl.load(places))
        tl.store(places, values / tl.sum(values))

    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    return softmax, triton.autotune(configs, key=[])(softmax)


def first_step(program):
    """Gives the step, once all is imported and the model is made."""
    import torch

    if program == "triton":
        x, (softmax, _) = torch.ones(1 << 14, device="cuda"), kernels()
        cases = [(64 << power, 1 << warps) for power in range(8) for warps in range(3)]
        return lambda: [softmax[(1,)](x, width, num_warps=warps) for width, warps in cases]
    import transformers

    config = transformers.GPT2Config(n_layer=LAYERS, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).cuda().bfloat16()
    ids = torch.randint(50257, (8, 512), device="cuda")
    return lambda: torch.compile(model, mode=program)(ids, labels=ids).loss.backward()


def child(program, way):
    began = time.perf_counter()
    if way != "plain":
        import identity

        identity.install(pin=os.environ.get("BENCH_PIN"), strict=True)
    import torch

    step, ready = first_step(program), time.perf_counter()
    step()
    torch.cuda.synchronize()
    print(json.dumps([time.perf_counter() - ready, time.perf_counter() - began]))
    if way == "reporting":
        identity.audit.write(identity.audit.report(), "report.json")


def call(folder, *arguments, **variables):
    folder.mkdir(exist_ok=True)
    caches = "IDENTITY_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
    variables |= {name: str(folder / name) for name in caches}
    variables["PYTHONPATH"] = os.pathsep.join([str(REPO), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def start(folder, program, way, **variables):
    return json.loads(call(folder, "benchmarks.tuning", program, way, **variables))


def shown(times):
    return "{:.2f} s ({:.1f} s)".format(*times)


def start_ups(scratch, program):
    plain, ours, second = (scratch / f"{program}-{name}" for name in ("plain", "ours", "second"))
    cold = start(ours, program, "reporting")
    call(ours, "identity", "keygen", "key")
    call(ours, "identity", "cache", "export", "bundle", "--key", "key")
    call(second, "identity", "cache", "import", ours / "bundle", "--trust", ours / "key.pub")
    pinned = {"BENCH_PIN": str(ours / "report.json"), "IDENTITY_FAIL_ON_MISS": "1"}
    row = [PROGRAMS[program], shown(cold), shown(start(second, program, "ours", **pinned))]
    if program.startswith("max"):  # Its warm start is that of the row above.
        return [*row, "", "", "", ""]
    row.append(shown(start(plain, program, "plain")))
    turns = [
        (start(plain, program, "plain"), start(ours, program, "ours")) for _ in range(WARM_STARTS)
    ]
    theirs, warm = ([*map(statistics.median, zip(*side))] for side in zip(*turns))  # noqa: B905
    return [
        *row,
        shown(theirs),
        shown(warm),
        f"{warm[0] / theirs[0]:.2f} ({warm[1] / theirs[1]:.2f})",
    ]


def launches():
    """The two ways take turns. Each has kernels of its own, which were first launched that way."""
    import torch

    import identity

    @contextlib.contextmanager
    def installed():
        identity.install()
        yield
        identity.uninstall()

    def made(number):
        x, (plain, tuned) = torch.ones(64, device="cuda"), kernels()
        compiled = torch.compile([lambda x: x.sin(), lambda x: x.cos()][number])
        large = torch.ones(1 << 16, device="cuda")
        return {
            "`triton.jit`": lambda: plain[(1,)](x, 64),
            "`triton.autotune`": lambda: tuned[(1,)](x, 64),
            "a compiled function of one kernel": lambda: compiled(large),
        }

    ways = [(contextlib.nullcontext, made(0)), (installed, made(1))]
    times = {name: ([], []) for name in ways[0][1]}
    for _ in range(60):
        for number, (way, calls) in enumerate(ways):
            with way():
                for name, launch in calls.items():
                    launch()
                    torch.cuda.synchronize()
                    began = time.perf_counter()
                    for _ in range(500):
                        launch()
                    times[name][number].append((time.perf_counter() - began) / 500 * 1e6)
    medians = {name: list(map(statistics.median, both)) for name, both in times.items()}
    rows = [
        (name, f"{a:.2f} µs", f"{b:.2f} µs", f"{b / a:.3f}") for name, (a, b) in medians.items()
    ]
    table(["launch", "plain", "under `install()`", "ratio (target 1.02)"], rows)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        print(call(Path(scratch), "benchmarks.tuning", "launches").decode(), flush=True)
        header = ["", "cold", "second machine", "cold, plain", "warm, plain", "warm"]
        rows = (start_ups(Path(scratch), program) for program in PROGRAMS)
        table([*header, "warm ratio (target 1.1)"], rows)


if __name__ == "__main__":
    {0: main, 1: launches, 2: lambda: child(*sys.argv[1:])}[len(sys.argv) - 1]()
