"""Recording, sharing and pinning, with the real tuners. Triton's interpreter runs the kernels."""

import copy
import json
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

import identity
from identity import audit
from identity.cache.choices import sharing
from identity.choices import Choice, Tuner
from identity.records import replace
from identity.runtime import registry
from tests.integrations.support import PROGRAMS
from tests.integrations.tuning.support import Ended, Machine, needs_triton

pytestmark = needs_triton
pytest.importorskip("torch")

SUM = PROGRAMS / "tuned_sum.py"
INTERPRETED = {"TRITON_INTERPRET": "1"}


@pytest.fixture
def job(monkeypatch, workdir):
    """Starts what stands for a new process, in this one, and gives the program's globals."""
    import triton

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for name in "sum", "zeros":  # Triton was imported without its interpreter.
        monkeypatch.setattr(triton.language, name, triton.jit(getattr(triton.language, name).fn))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(workdir / "triton"))
    jobs = []

    def start(fastest=128, blocks="128 1024", program=SUM, **keywords):
        identity.uninstall()
        jobs.append(workdir / f"store{len(jobs)}")
        variables = {"FASTEST": fastest, "BLOCKS": blocks, "IDENTITY_CACHE_DIR": jobs[-1]}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(registry, "_choices", {})
        monkeypatch.setattr(sharing, "_tokens", {})
        identity.install(**keywords)
        return runpy.run_path(str(program))

    yield start
    identity.uninstall()


def blocks():
    return [choice.value["BLOCK"] for choice in registry.choices()]


@pytest.fixture
def pinned(job, workdir):
    job(fastest=1024)["run"]()
    audit.write(audit.report(), workdir / "pin.json")
    return workdir / "pin.json"


def test_a_report_or_its_file_pins_and_uninstall_lets_go(job, pinned):
    for pin in pinned, str(pinned), audit.read(pinned):
        program = job(pin=pin, strict=True)
        program["run"]()
        assert (blocks(), program["timings"]) == (["1024"], [])
    job()["run"]()
    assert blocks() == ["128"]


def edited(workdir):
    (workdir / "edited.py").write_text(SUM.read_text().replace("n, 0.0)", "n, 0.0) * 2"))
    return workdir / "edited.py"


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("size", "it has no such choice"),
        ("candidates", r"its choice \(BLOCK 1024, .*\) is no candidate here"),
        ("code", "its choice is for other code"),
        ("arch", "its choice is for sm_80, and this is cpu"),
    ],
)
def test_a_choice_that_is_lacking_or_unfit_is_tuned_warned_of_and_recorded(
    job, pinned, workdir, case, why
):
    report = audit.read(pinned)
    if case == "arch":
        live = report.runtime.live
        live = replace(live, choices=(replace(live.choices[0], arch="sm_80"),))
        report = replace(report, runtime=replace(report.runtime, live=live))
    keywords = {"candidates": {"blocks": "128 256"}, "code": {"program": edited(workdir)}}
    size = 3000 if case == "size" else 5000
    program = job(pin=report, **keywords.get(case, {}))
    with pytest.warns(identity.IdentityWarning, match=f"does not pin total for .*{why}") as warned:
        program["run"](size), program["run"](size), program["run"](2000)
    assert sum(w.category is identity.IdentityWarning for w in warned) == 1
    assert blocks() == ["128", "128"]

    program = job(pin=report, strict=True, **keywords.get(case, {}))
    with pytest.raises(identity.PinError, match=why):
        program["run"](size)
    assert program["timings"] == []


def test_a_kernel_that_only_moved_down_its_file_stays_pinned(job, pinned, workdir):
    (workdir / "moved.py").write_text("\n\n" + SUM.read_text())
    job(program=workdir / "moved.py", pin=pinned, strict=True)["run"]()
    assert blocks() == ["1024"]


def test_a_program_that_clears_the_tuners_cache_gets_new_timings(job, monkeypatch):
    program = job()
    program["run"](), program["total"].cache.clear()
    monkeypatch.setenv("FASTEST", "1024")
    program["run"]()
    assert blocks() == ["128", "1024"]
    with pytest.raises(identity.PinError, match="tuned it more than once"):
        job(pin=audit.report(), strict=True)["run"]()


def test_a_config_that_a_library_puts_in_the_cache_is_recorded_and_checked(job, pinned):
    def fill(tuner, number):
        tuner.cache.update({(5000, "torch.float32", "torch.float32"): tuner.configs[number]})
        assert type(copy.deepcopy(tuner.cache)) is dict

    fill(job()["total"], 0)
    assert blocks() == ["128"]
    fill(job(pin=pinned, strict=True)["total"], 1)
    with pytest.raises(identity.PinError):
        fill(job(pin=pinned, strict=True)["total"], 0)


def test_diff_tells_two_kernels_of_one_name_apart(job, workdir):
    def report(*winners):
        made = []
        for program, winner in zip((SUM, edited(workdir)), winners, strict=True):
            job(fastest=winner, program=program)["run"]()
            made += registry.choices()
        for choice in made:
            registry.add_choice(choice)
        return audit.report()

    changes = audit.compare(report(128, 1024), report(1024, 128))
    told = {(change.before, change.after) for change in changes if change.area == "choice"}
    assert told == {("BLOCK 128", "1024"), ("BLOCK 1024", "128")}


def test_a_process_that_waited_in_vain_times_too_and_takes_the_first_winner(monkeypatch):
    monkeypatch.setenv("IDENTITY_LOCK_TIMEOUT", "0.05")
    monkeypatch.setattr(sharing, "_waited_in_vain", set())
    question, both_ranks = (
        Choice(Tuner.TRITON, "all_gather", "", "", "", {}),
        Barrier(2, timeout=20),
    )

    def rank(number):
        def tune():
            both_ranks.wait()
            return {"BLOCK": str(number)}

        return sharing.tune_once(question, tune, lambda value: value, list, may_communicate=True)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(rank, range(2))
    assert first == second


@pytest.mark.parametrize(
    ("pin", "message"),
    [("missing.json", "missing.json"), (SUM, "tuned_sum.py"), (7, "pin should be a report")],
)
def test_a_bad_pin_installs_nothing(workdir, pin, message):
    with pytest.raises(identity.InputError, match=message):
        identity.install(pin=pin)
    assert registry.search is None


def test_a_report_without_choices_cannot_be_pinned(workdir):
    with pytest.raises(identity.InputError, match="does not record tuning choices"):
        identity.install(pin=audit.report())


def test_diff_names_the_choice_and_a_pin_brings_the_bits_back(tmp_path):
    machine = Machine(tmp_path, **INTERPRETED)
    first = machine.identity("run", SUM).result
    second = machine.run("b.json", SUM, FASTEST="1024").result
    assert first["bits"] != second["bits"] and first["timings"] == second["timings"] == 2
    diff = machine.identity("diff", "identity-report.json", "b.json")
    assert diff.status == 1 and "total: BLOCK 128 -> 1024" in diff.output and "--pin" in diff.output

    pin = (tmp_path / "identity-report.json").read_bytes()
    again = machine.identity(
        "run", "--strict", "--pin", "identity-report.json", SUM, FASTEST="1024"
    )
    assert again.result == first | {"timings": 0}
    assert (tmp_path / "identity-report.json").read_bytes() == pin
    assert (
        machine.identity("diff", "identity-report.json", "identity-report-pinned.json").status == 0
    )
    assert "also an input" in machine.run("b.json", "--pin", "b.json", SUM).errors

    # A rank takes its own among a job's reports.
    shutil.copy(tmp_path / "b.json", tmp_path / "job.rank1.json")
    rank = machine.run("c.json", "--pin", "job.json", SUM, RANK="1", WORLD_SIZE="2")
    assert rank.result == second | {"timings": 0}


RANKS = """
import json, os, sys, torch, identity
identity.install()
sys.path.insert(0, sys.argv[1])
import tuned_sum
torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("ranks"),
                                     rank=int(os.environ["RANK"]), world_size=2)
shared = tuned_sum.run().tolist()
identity.agree()
timings = len(tuned_sum.timings)
os.environ["IDENTITY_CACHE_DIR"] += os.environ["RANK"]  # Now each is on a node of its own.
tuned_sum.run(3000)
try:
    identity.agree()
except identity.DisagreementError as error:
    print(json.dumps([shared, timings, str(error)]))
"""


def test_the_ranks_of_a_node_tune_once_and_agree_compares_choices(tmp_path):
    node = Machine(tmp_path, **INTERPRETED, PAUSE="0.2")
    ranks = [
        node.start("-c", RANKS, PROGRAMS, RANK=str(rank), FASTEST=fastest)
        for rank, fastest in enumerate(["128", "1024"])
    ]
    (ours, timings, told), (theirs, more, _) = (Ended(rank).result for rank in ranks)
    assert ours == theirs and timings + more == 2
    assert "choice total (3000, " in told and "BLOCK 128" in told and "BLOCK 1024" in told


def test_reproduce_tells_a_tuning_difference_and_names_the_remedy(tmp_path):
    ended = Machine(tmp_path, **INTERPRETED).identity(
        "reproduce", "--json", PROGRAMS / "tuned_steps.py"
    )
    divergence = json.loads(ended.output)["divergence"]
    assert (divergence["cause"], divergence["operation"]) == ("kernel", "total")
    assert "--pin" in divergence["remedy"]
    assert "the tuning of total differs" in divergence["explanation"][0]
