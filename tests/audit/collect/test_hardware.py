"""When a process asks a child about the driver again."""

from pathlib import Path

from identity.audit.collect import hardware, process


def test_a_child_is_asked_again_only_when_it_could_answer_otherwise(workdir, monkeypatch):
    asked = []

    def ask(variables):
        asked.append(variables.get("CUDA_VISIBLE_DEVICES"))
        return hardware.Hardware(None, ())

    def children():
        hardware.seen_by(process.this(patterns=()))
        return len(asked)

    monkeypatch.setattr(hardware, "with_variables", ask)
    monkeypatch.setattr(hardware, "_is_initialised", lambda _: False)
    monkeypatch.setattr(hardware, "_last", None)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(workdir))
    assert children() == 1
    monkeypatch.setenv("EPOCH", "2")
    assert children() == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert (children(), asked[-1]) == (2, "7")
    Path("libcuda.so.1").write_text("a driver")
    assert (children(), children()) == (3, 3)
    Path("libcuda.so.1").write_text("a newer driver")
    assert children() == 4
