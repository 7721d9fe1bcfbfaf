import pytest

import identity
from identity.toolchain import tracked_options
from identity.toolchain.options import take
from tests.support import build


@pytest.mark.parametrize(
    "options",
    [
        ["-DA=--pch", "-D", "B", "-D C=1", "-UD", "--define-macro=E", "--std", "c++17"],
        ["-Xptxas", "-v", "-Xptxas=-O3,--warn-on-spills", "--ptxas-options", "-dlcm=ca"],
        ["--use_fast_math", "-ftz=true", "--device-as-default-execution-space", "-lineinfo", ""],
    ],
)
def test_ordinary_options_are_cacheable(options):
    assert tracked_options.untracked(options, tracked_options.NVRTC, "k.cu") == ()


def test_what_is_meant_for_another_program_is_not_taken():
    options = ["-Xcompiler", "-Ihost", "-I", "mine", "-O3"]
    assert take(options, "-I") == (["mine"], ("-Xcompiler", "-Ihost", "-O3"))


@pytest.mark.parametrize(
    ("names", "options", "named"),
    [
        (tracked_options.NVRTC, ["--pch"], "--pch"),
        (tracked_options.NVRTC, ["--use-pch", "a.pch"], "--use-pch a.pch"),
        (tracked_options.NVRTC, ["--device-stack-protector", "-pch"], "-pch"),
        (tracked_options.NVRTC, ["--time=times.csv"], "--time=times.csv"),
        (tracked_options.NVRTC, ["--made-up"], "--made-up"),
        (tracked_options.NVRTC, ["-Xptxas", "-v,-optf=more"], "-Xptxas -optf=more"),
        (tracked_options.NVCC, ["-w", "other.cu"], "-w other.cu"),
        (tracked_options.NVCC, ["-ccbin=/opt/gcc", "-ldir=/opt"], "-ldir=/opt"),
        (tracked_options.NVCC, ["-Xcompiler", "-Wall,-march=native"], "-Xcompiler -march=native"),
        (tracked_options.NVCC, ["-Xcompiler", "-Ihost"], "-Xcompiler -Ihost"),
        (tracked_options.NVCC, ["-Xcudafe", "--preinclude=a.h"], "-Xcudafe --preinclude=a.h"),
        (tracked_options.TILEIRAS, ["-O2", "--apply-controls=a.acf"], "--apply-controls=a.acf"),
    ],
)
def test_an_option_with_other_inputs_or_effects_is_named(names, options, named):
    (finding,) = tracked_options.untracked(options, names, "k.cu")
    assert f"the option {named} may" in finding.message


def test_a_side_effect_happens_on_every_compile(workdir):
    with pytest.warns(identity.IdentityWarning, match="untracked-option"):
        build(options=["--time=times.csv"])
    (workdir / "times.csv").unlink()
    assert build(options=["--time=times.csv"]).key is None
    assert (workdir / "times.csv").exists()
