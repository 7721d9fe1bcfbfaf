"""Findings and rules, on reports that were recorded on a GPU."""

import re
from pathlib import Path

import pytest

from identity.artifacts import Kind
from identity.audit.checks import enforcement, general
from identity.audit.model import StoreHealth
from identity.errors import InputError
from identity.policies import rules
from identity.records import replace
from tests.audit.support import recorded, with_runtime
from tests.support import REPO


def found(report):
    return [(finding.code, finding.severity) for finding in general.check(report)]


def with_driver(report, **changes):
    return with_runtime(report, driver=replace(report.runtime.driver, **changes))


def broken(text, report):
    Path("rules.toml").write_text(text)
    findings = enforcement.enforce(replace(report, findings=()), rules.read("rules.toml")).findings
    return [f"{finding.severity}: {finding.message}" for finding in findings]


def test_a_sound_machine_has_no_finding():
    assert found(recorded("machine")) == found(recorded("outside")) == []


def test_a_libcuda_whose_name_holds_no_release_is_no_mismatch():
    assert found(with_driver(recorded("machine"), libcuda_path="/tegra/libcuda.so.1.1")) == []


def test_a_kernel_module_and_libcuda_that_disagree_are_an_error_unless_meant():
    machine = recorded("machine")
    assert found(with_driver(machine, kernel_module="575.57.08")) == [("driver-mismatch", "error")]
    compatible = with_driver(machine, libcuda_path="/usr/local/cuda/compat/libcuda.so.590.44.01")
    assert found(compatible) == [("driver-mismatch", "info")]
    assert found(with_runtime(compatible, devices=())) == [("driver-mismatch", "error")]


@pytest.mark.parametrize(
    ("version", "kind", "severity"),
    [
        ("13.2.1", Kind.CUBIN, "warning"),
        ("13.2.1", Kind.PTX, "error"),
        ("14.0", Kind.CUBIN, "error"),
    ],
)
def test_a_compiler_newer_than_the_driver_is_an_error_where_its_output_cannot_load(
    version, kind, severity
):
    machine = recorded("machine")
    newer = replace(
        machine,
        compilers=(replace(machine.compilers[0], version=version),),
        sources=(replace(machine.sources[0], kind=kind),),
    )
    assert found(newer) == [("compiler-newer-than-driver", severity)]


def test_the_nvrtc_that_another_process_loaded_is_held_against_the_driver():
    assert ("compiler-newer-than-driver", "error") in found(
        with_driver(recorded("outside"), api=(12, 8))
    )


def test_a_variable_that_makes_results_vary_is_found_only_when_it_is_on():
    for value, expected in (("1", [("varying-setting", "warning")]), ("0", [])):
        variables = {"TORCHINDUCTOR_MAX_AUTOTUNE": value}
        assert found(with_runtime(recorded("machine"), environment=variables)) == expected


def test_a_store_that_cannot_take_new_kernels_is_found():
    for health in (StoreHealth("/c", free_bytes=1 << 40), StoreHealth("/c", writable=True)):
        assert found(replace(recorded("machine"), store=health)) == [
            ("store-unwritable", "warning")
        ]


def test_rules_that_hold_add_nothing(workdir):
    job = recorded("fp32")
    text = f"""
        versions = {{ torch = "2.11.*", driver = ">=580", cuda = "13.0", libcublas = ">=13,<14" }}
        environment = {{ NVIDIA_TF32_OVERRIDE = false }}
        policies.torch = {{ matmul_precision = "ieee", fp16_reduced_reduction = [true, true] }}
        [digests]
        identity = "{job.digest}"
        "scale.cu sm_90" = "{job.built[0].artifact.upper()}"
    """
    assert broken(text, job) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('versions.torch = "2.12.*"', "but the rule is 2.12.*"),
        (
            'versions.torhc = "2"',
            "torhc is pinned, but is not in this report; did you mean 'torch'?",
        ),
        ('versions.libcupti = "12.*"', "libcupti is 13.0.85"),
        (f'digests.libcublas = "{"0" * 64}"', "but the rule is 0000"),
        (f'digests.scale.cu = "{"0" * 64}"', "scale.cu is "),
        ('environment.CUBLAS_WORKSPACE_CONFIG = ":4096:8"', "is unset, but must be :4096:8"),
        ("environment.PYTHONHASHSEED = true", "is unset, but must be set"),
        ('policies.torch.matmul_precision = "ieee"', "matmul_precision is tf32, but must be ieee"),
        ("policies.torch.cudnn = [1979-05-27]", 'must be ["1979-05-27"]'),
        ("policies.torch.determinstic = true", "did you mean 'torch.deterministic'?"),
    ],
)
def test_a_broken_rule_is_an_error_that_says_what_is_there(workdir, text, message):
    errors = broken(text, recorded("tf32"))
    assert errors
    assert all(error.startswith("error: ") and message in error for error in errors)


@pytest.mark.parametrize("text", ["policies.torch.cudnn = true", 'versions.libcublas = "13.*"'])
def test_a_rule_that_an_audit_cannot_see_is_not_passed_in_silence(workdir, text):
    [finding] = broken(text, recorded("machine"))
    assert re.match("warning: .* cannot be checked", finding)


def test_a_misspelt_library_is_an_error_even_where_none_is_loaded(workdir):
    [finding] = broken('versions.libncl = "2.*"', recorded("machine"))
    assert finding.startswith("error: libncl is pinned")


@pytest.mark.parametrize(
    ("text", "hint"),
    [('severity.drfit = "info"', "drift"), ("environment.NCCL_ALGOO = true", "NCCL_ALGO")],
)
def test_a_misspelt_code_or_variable_is_named(workdir, text, hint):
    with pytest.raises(InputError, match=f"unknown key.*did you mean '{hint}'"):
        broken(text, recorded("machine"))


def test_the_rules_know_every_code_that_a_report_can_hold():
    folders = (
        "identity/audit",
        "identity/headers",
        "identity/integrations",
        "identity/launcher",
        "identity/toolchain",
        "cache",
    )
    source = "".join(p.read_text() for folder in folders for p in (REPO / folder).rglob("*.py"))
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', source)) <= enforcement.CODES
    documented = set(re.findall(r"`([a-z-]+)`", (REPO / "docs/findings.md").read_text()))
    assert documented >= enforcement.CODES
