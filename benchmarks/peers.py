"""Each cache as its users call it, in a process of its own.

python -m benchmarks.peers PEER FOLDER SOURCE REPEATS [INCLUDE_DIR...]
"""

import os
import sys
import time

ARCH = "sm_90"


def identity(folder, text, name, includes, toolkit):
    os.environ["IDENTITY_CACHE_DIR"] = folder
    from identity import compile

    return lambda: compile(text, name, ARCH, include_dirs=includes)


def nvrtc(folder, text, name, includes, toolkit):
    """No cache at all."""
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(name=name, arch=ARCH, include_path=includes + toolkit, no_cache=True)
    return lambda: bytes(Program(text, "c++", options).compile("cubin").code)


def cuda_core(folder, text, name, includes, toolkit):
    from cuda.core import Program, ProgramOptions, utils

    cache = utils.FileStreamProgramCache(folder)
    paths = includes + toolkit if "#include" in text else includes
    options = ProgramOptions(name=name, arch=ARCH, include_path=paths or None)

    def plain():
        return bytes(Program(text, "c++", options).compile("cubin", cache=cache).code)

    def unchecked():
        # It refuses an include path unless the caller vouches for the headers with a digest.
        key = utils.make_program_cache_key(
            code=text, code_type="c++", options=options, target_type="cubin", extra_digest=b"same"
        )
        if (data := cache.get(key)) is None:
            data = cache[key] = bytes(Program(text, "c++", options).compile("cubin").code)
        return data

    return unchecked if paths and not includes else plain


def cupy(folder, text, name, includes, toolkit):
    os.environ["CUPY_CACHE_DIR"] = folder
    import cupy

    out, options = cupy.zeros(1024, "i"), ("-std=c++17", *(f"-I{path}" for path in includes))

    def get():
        module = cupy.cuda.compiler._compile_module_with_cache(text, options)
        if name == "value.cu":  # it does not hand out the binary, so ask the kernel
            module.get_function("k")((1,), (1,), (out,))
            return out.get().tobytes()
        return b""

    return get


def ccache(folder, text, name, includes, toolkit):
    import subprocess

    output = f"{name}.{os.getpid()}.cubin"
    command = ["ccache", "nvcc", "-c", "-cubin", f"-arch={ARCH}", name, "-o", output]
    command += [f"-I{path}" for path in includes]

    def get():
        subprocess.run(command, env=os.environ | {"CCACHE_DIR": folder}, check=True)
        with open(output, "rb") as file:
            return file.read()

    return get


def main(peer, folder, name, repeats, *includes):
    with open(name) as file:
        text = file.read()
    toolkit = os.environ["BENCH_TOOLKIT"].split(os.pathsep)
    started = time.perf_counter()
    get = globals()[peer](folder, text, name, list(includes), toolkit)
    imported, cpu = time.perf_counter(), sum(os.times()[:4])
    data = get()
    first, cpu = time.perf_counter(), sum(os.times()[:4]) - cpu

    import hashlib
    import json
    import statistics
    import timeit

    repeat = statistics.median(timeit.repeat(get, number=1, repeat=int(repeats)) or [0])
    answer = {"first": first - imported, "whole": first - started, "repeat": repeat, "cpu": cpu}
    if peer == "identity":  # Its compiler runs in a worker, whose CPU time is not counted here.
        data, answer["compiled"] = data.data, data.origin == "compiled"
    print(json.dumps(answer | {"result": hashlib.sha256(data).hexdigest()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
