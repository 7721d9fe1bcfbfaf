"""tests/cli/test_run.py has the scripts whose modules are named like ours."""

import builtins
import os
import sys

from identity.audit.running import namesakes


def test_a_working_directory_that_was_removed_has_no_modules(workdir, monkeypatch):
    os.mkdir("gone"), monkeypatch.chdir("gone"), os.rmdir(workdir / "gone")
    monkeypatch.setattr(sys, "argv", ["-c"])
    before = builtins.__import__
    namesakes.keep_apart((), ())
    assert builtins.__import__ is before
