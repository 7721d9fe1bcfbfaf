import hashlib
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from identity.cli import main
from identity.cuda import device
from tests.support import KERNEL, write

BUILD = ("k.cu", "-I", "inc", "-D", "BK=32", "--arch", "sm_90")


@pytest.fixture(autouse=True)
def project(workdir):
    write({"k.cu": "#include <tile.h>" + KERNEL, "inc/tile.h": "#define V BK"})


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_compile_writes_the_artifact_that_it_describes():
    answer = run("compile", *BUILD, "-o", "k.cubin", "--json")
    assert answer["digest"] == hashlib.sha256(Path("k.cubin").read_bytes()).hexdigest()
    assert (answer["origin"], answer["findings"], len(answer["key"])) == ("compiled", [], 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("nothing.cu", "-o", "out", "--arch", "sm_90"), "nothing.cu cannot be read"),
        (("k.cu", "-o", "out", "--arch", "sm_90"), 'cannot open source file "tile.h"'),
        ((*BUILD, "-o", "no/such/out"), "no/such/out"),
        ((*BUILD, "-o", "inc"), "'inc' is a directory"),
        (("-o", "k.cu", "other.cu", "--arch", "sm_90"), "k.cu exists and is a source"),
        ((*BUILD, "-o", "./k.cu"), "is also an input"),
        ((*BUILD, "-o", "inc/tile.h"), "is a header of k.cu"),
        (("\x1b[2Jk.cu", "-o", "out"), "\\x1b[2Jk.cu"),
    ],
)
def test_a_failure_is_one_message_and_status_2(arguments, message):
    assert message in run("compile", *arguments, status=2)
    assert Path("k.cu").read_text().startswith("#include")
    assert Path("inc/tile.h").read_text() == "#define V BK"
    assert not Path("out").exists()


def test_without_a_gpu_compile_asks_for_a_target():
    if device.devices():
        pytest.skip("there is a GPU")
    assert "--arch sm_90" in run("compile", "k.cu", "-o", "out", status=2)


def test_explain_names_what_changed_and_compiles_nothing():
    key = run("compile", *BUILD, "-o", "out", "--json")["key"]
    assert f"hits {key[:12]}" in run("cache", "explain", *BUILD)
    write({"inc/tile.h": "#define V __DATE__[0]"})
    answer = run("cache", "explain", *BUILD, "--json")
    assert (answer["nearest"], answer["reasons"]) == (key, ["inc/tile.h changed"])
    assert "__DATE__" in answer["findings"][0]["message"]
    assert "inc/tile.h changed" in run("cache", "explain", *BUILD)
    assert run("cache", "stats", "--json")["misses"] == 1


def test_list_verify_prune_and_clear(store_dir):
    key = run("compile", *BUILD, "-o", "out", "--json")["key"]
    assert [entry["key"] for entry in run("cache", "list", "--json")["entries"]] == [key]
    assert "k.cu" in run("cache", "list")
    assert "5.0 GiB" in run("cache", "stats")
    assert "0 damaged" in run("cache", "verify")
    assert run("cache", "prune", "--json")["entries"] == 0

    (store_dir / f"{key}.artifact").write_bytes(b"junk")
    assert list(run("cache", "verify", "--json", status=1)["damaged"]) == [f"{key}.artifact"]
    run("cache", "verify", "--repair", status=1)
    run("cache", "verify")
    assert run("cache", "clear", "--json")["bytes_left"] == 0
    assert "empty" in run("cache", "list")


def test_clear_counts_what_it_removed():
    run("compile", *BUILD, "-o", "out")
    assert run("cache", "clear").startswith("Removed 1 entry (")
    assert run("cache", "clear") == "Removed 0 entries (0 B); 0 B left.\n"


def test_upkeep_of_a_refused_store_says_how_to_mend_it(store_dir):
    store_dir.mkdir()
    store_dir.chmod(0o777)
    assert "chmod 700" in run("cache", "clear", status=2)
