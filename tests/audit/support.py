import json
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from identity import audit
from identity.cli import main
from identity.records import replace
from tests.support import REPO

RECORDED = REPO / "fixtures/reports-v1"


def run(*arguments, status=0):
    """A command, in this process: its JSON document, or else all that it printed."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments and status < 2 else result.output


def run_apart(*arguments, status=0, **keywords):
    """A command's JSON document, from a new process."""
    command = [sys.executable, "-m", "identity", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr
    return json.loads(result.stdout)


def recorded(name):
    return audit.read(RECORDED / f"{name}.json")


def with_runtime(report, **changes):
    return replace(report, runtime=replace(report.runtime, **changes))


def codes(report):
    """Those of a report or its document, less the note that a machine without a GPU adds."""
    if isinstance(report, dict):
        return [f["code"] for f in report["findings"] if f["code"] != "target-assumed"]
    return [finding.code for finding in report.findings]


def extension(path, value, section=".nv_fatbin", more=""):
    """A shared library that has `value` where nvcc would put its device code."""
    Path(path).parent.mkdir(exist_ok=True)
    source = f'__attribute__((section("{section}"))) const int code = {value};\n{more}'
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return Path(path).absolute()
