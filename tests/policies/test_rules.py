import re
from pathlib import Path

import pytest

from identity.errors import InputError
from identity.policies import rules
from tests.support import REPO, write

pytestmark = pytest.mark.usefixtures("workdir")

SAMPLE = REPO / "fixtures/rules-v1.toml"


def test_kernels_become_builds_with_paths_relative_to_the_file():
    write({"conf/rules.toml": SAMPLE.read_text()})
    [kernel] = rules.read("conf/rules.toml").kernels
    assert list(kernel.builds()) == [
        {
            "source": Path("conf/kernels/gemm.cu"),
            "arch": arch,
            "kind": "cubin",
            "include_dirs": ("conf/include",),
            "options": ("-DBK=32", "--use_fast_math"),
            "names": ("gemm<float>",),
            "compiler": "nvrtc",
        }
        for arch in ("sm_80", "sm_90")
    ]


def test_a_file_saved_on_windows_reads_the_same():
    Path("rules.toml").write_bytes(SAMPLE.read_bytes())
    clean = rules.read("rules.toml")
    Path("rules.toml").write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert rules.read("rules.toml") == clean
    assert clean.policies == {"torch.matmul_precision": "ieee", "torch.cudnn_benchmark": False}


def test_the_nearest_pyproject_is_found_from_a_folder_below(monkeypatch):
    write({"pyproject.toml": '[[tool.identity.kernels]]\nsource = "k.cu"', "a/b/x": ""})
    monkeypatch.chdir("a/b")
    assert rules.find().kernels[0].source == "../../k.cu"
    write({"pyproject.toml": '[project]\nname = "inner"'})
    assert rules.find() == rules.Rules()


@pytest.mark.parametrize("name", ["identiy", "Identity", "kernel-identity", "kernel_identity"])
def test_rules_under_a_misspelt_name_are_not_passed_over(name):
    others = "[tool.ruff]\n[tool.isort]\n[tool.bandit]\n[tool.azure-identity]\n"
    write({"pyproject.toml": others})
    assert rules.find() == rules.Rules()
    write({"pyproject.toml": f'{others}[tool.{name}.versions]\ntorch = "2"'})
    with pytest.raises(InputError, match=f"tool.{name}; did you mean tool.identity"):
        rules.find()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[verisons]", "unknown key, 'verisons'; did you mean 'versions'?"),
        (
            '[[kernels]]\nsource = "k"\ninclude-dirs = []',
            "'include-dirs'; did you mean 'include_dirs'",
        ),
        ("[[kernels]]\nnames = []", "kernel 1 has no source"),
        ('[[kernels]]\nsource = "k"\noptions = "-G"', "kernels[0].options should be a list"),
        ('[severity]\ndrift = "fatal"', "severity[drift] should be one of error, warning, info"),
        ("[versions]\ntorch = 2.10", "versions[torch] should be text in quotes"),
        ('[version]\ntorch = "2"', "did you mean 'versions'?"),
        ('version = "1"', "version should be a whole number"),
        ('[kernels]\nsource = "k"', "in double brackets"),
        ('kernels = ["k.cu"]', "in double brackets"),
        ('[[kernels]]\nsource = "k\\u0000"', "holds a NUL"),
        ('[versions]\ntorch = "latest"', "versions.torch is 'latest'"),
        ('[versions]\ntorch = ""', "versions.torch is ''"),
        ('[digests]\nk.cu = "abc"', "digests.k.cu is 'abc'"),
        ("", "holds no rules"),
        ("version = 2", "rules of version 2"),
        ("versions = [", "is not TOML"),
        ("#" * (rules.MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(text, message):
    Path("rules.toml").write_text(text)
    with pytest.raises(InputError, match=f"^rules.toml.*{re.escape(message)}"):
        rules.read("rules.toml")
