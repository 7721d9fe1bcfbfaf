"""The fixtures that verify. Every pytest run imports this, so all else waits for their use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from identity.verify.verdict import Verdict


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("identity", "kernel verification")
    group.addoption("--identity-ledger", metavar="FILE", help="default: identity-ledger.json")
    group.addoption("--identity-force", action="store_true", help="check passed claims again")


@pytest.fixture
def verify_kernel(request: pytest.FixtureRequest) -> "Callable[..., Verdict]":
    """identity.verify.check with the project's ledger. Fails the test unless the code passes."""
    from identity.cuda import device

    if not device.devices():
        pytest.skip("needs a CUDA device")
    return _verifier(request)


@pytest.fixture
def verify_batch_invariance(request: pytest.FixtureRequest) -> "Callable[..., Verdict]":
    """verify_kernel for a PyTorch callable's batch invariance. Without a GPU it uses the CPU."""
    # This is a fixture of its own, since verify_kernel must skip before a test loads its kernel.
    return _verifier(request, claims=["batch-invariant"], arrays="torch")


def _verifier(request: pytest.FixtureRequest, **preset: object) -> "Callable[..., Verdict]":
    from identity.policies.ledger import file as ledger_file
    from identity.verify.harness import check

    config = request.config
    ledger = config.getoption("--identity-ledger") or ledger_file.find(config.rootpath)
    defaults = {
        # The path is made absolute, because tests change the working directory.
        "ledger": config.invocation_params.dir / ledger,
        "force": config.getoption("--identity-force"),
        **preset,
    }

    def verify(code: Any, probes: Any, **keywords: Any) -> "Verdict":
        if getattr(code, "__name__", None) == "<lambda>":
            keywords.setdefault("name", request.node.name)
        verdict = check(code, probes, **defaults | keywords)
        if not verdict:
            pytest.fail(str(verdict), pytrace=False)
        return verdict

    return verify
