"""Stands in for the driver under Inductor's static launcher. All the rest is real."""

import os
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._inductor.runtime import static_triton_launcher, triton_helpers, triton_heuristics

loaded, launched, timed = [], [], []


def load(path, name, shared, device):
    loaded.append(Path(path).read_bytes())
    handles = (len(loaded), len(loaded)) if torch.__version__ >= "2.12" else (len(loaded),)
    return *handles, 32, 0


def bench(kernel, launcher, *arguments, **keywords):
    timed.append(size := launcher.config.kwargs["XBLOCK"])
    return abs(size - int(os.environ["FASTEST"])) + launcher.config.num_warps / 100


triton_helpers.set_driver_to_gpu = lambda: None
static_triton_launcher.StaticallyLaunchedCudaKernel.C_impl = SimpleNamespace(
    _load_kernel=load,
    _unload_kernel=lambda module: None,
    _launch_kernel=lambda function, blocks, *rest: launched.append(blocks),
)
triton_heuristics.CachingAutotuner.bench = bench
triton_heuristics.CachingAutotuner.get_device_interface = lambda kernel: SimpleNamespace(
    exchange_device=int, maybe_exchange_device=int
)
