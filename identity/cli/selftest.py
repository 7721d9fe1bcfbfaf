"""`identity selftest`"""

import click

from identity.cli import flags
from identity.cli.terminal import print_json, say

_TIMES = {
    "to_device": "copying a and b to the device",
    "kernel": "the kernel",
    "to_host": "copying c back",
    "cpu": "NumPy on one CPU core",
}


@click.command("selftest")
@click.option("--bench", is_flag=True, help="Also time the kernel, its transfers and the CPU.")
@flags.as_json
def command(bench: bool, as_json: bool) -> None:
    """Take a kernel to a known answer on the GPU, then catch a planted fault."""
    # These imports are slow, and listing the commands imports this module, so they are made here.
    from identity.verify import known_answers
    from identity.verify.selftest import SelfTest

    gpu, test, steps = known_answers.gpu("the self-test"), SelfTest(), []
    for step in test.run():
        steps.append(step._asdict())
        if not as_json:
            say(f"{step.name:8} {'ok' if step.passed else 'FAILED':6} {step.evidence}")
    passed = all(step["passed"] for step in steps)
    times = test.bench() if bench and passed else {}
    if as_json:
        print_json({"device": gpu.name, "passed": passed, "steps": steps, "microseconds": times})
    else:
        for name, microseconds in times.items():
            say(f"{microseconds:12.1f} us  {_TIMES[name]}")
        say(f"The self-test {'passed' if passed else 'failed'} on {gpu.name}.")
    raise SystemExit(0 if passed else 1)
