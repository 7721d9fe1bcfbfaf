"""Every released name can be imported, and takes the arguments that it was released with."""

import inspect
import re
from pkgutil import resolve_name

import pytest

from tests.support import REPO, finish, start

# A parameter with "=" has a default, and one with "*" is given by keyword. None marks a name whose
# parameters are not ours to keep.
RELEASED = {
    "identity.trace": {"fingerprint": "tensor", "note": "name tensor", "step": ""},
    "identity": {
        **dict.fromkeys(["audit", "cache", "graph", "policies", "trace", "verify", "__version__"]),
        **dict.fromkeys(["Artifact", "IdentityError", "IdentityWarning", "PolicyError"]),
        **dict.fromkeys(["CacheMissError", "CaptureError", "PinError", "VerificationError"]),
        **dict.fromkeys(["DriverError", "InputError", "ToolchainError"]),
        "ArtifactSet": "members",
        "ArtifactSet.of": "members",
        "CompileError": "message log=",
        "DisagreementError": "message differences=",
        "StaleGraphError": "message changes=",
        "UncacheableError": "message findings=",
        "agree": "values= *launches= *ignore= *group=",
        "compile": "source name= arch= kind= include_dirs= options= headers= names= compiler= "
        "revisions= *cache= *strict=",
        "install": "*watch= *on_stale= *policies= *pin= *strict=",
        "record": "domain",
        "uninstall": "",
    },
    "identity.audit": {
        **dict.fromkeys(["Change", "Report", "Runtime"]),
        "compare": "before after",
        "read": "path",
        "report": "pid=",
        "runtime": "",
        "write": "report path",
    },
    "identity.cache": {
        **dict.fromkeys(["Artifact", "Origin"]),
        "compile": "source name= arch= kind=",
        "get_or_build": "record build *kind= *name=",
    },
    "identity.errors": dict.fromkeys(["DriverError", "InputError", "StoreError", "ToolchainError"]),
    "identity.graph": {
        **dict.fromkeys(["Cause", "Change", "Graph"]),
        "LaunchSet": "nodes",
        "LaunchSet.load": "path",
        "Manifest": "kernels=",
        "capture": "stream",
        "eager": "",
        "live": "",
    },
    "identity.graph.recapture": {"Graphed": "step *watch= *warmup= *max_recaptures= *window="},
    "identity.graph.recording.lifecycle": {
        "Options": "watch= on_stale= expect= pin_stream= policies="
    },
    "identity.graph.torch": {
        "Graph": None,
        "begin": "options stream=",
        "capture": "cuda_graph= pool= stream= capture_error_mode=",
        "finish": "recording graph",
    },
    "identity.headers": {"REVISION": None},
    "identity.policies": {
        "Candidate": "stage name code route=",
        "Contracts": "allowed revision=",
        "LivePolicy": "name revision digest fields per_device=",
        "Route": "operation contract dtypes= shape= strides= tile= conversion=",
        "Verified": "ledger= claims= revision=",
        "declare": "name policy",
        "get": "name ordinal=",
        "live": "ordinal=",
        "withdraw": "name",
    },
    "identity.records": {
        **dict.fromkeys(["incidental", "label", "or_unknown"], "*default="),
        **dict.fromkeys(["digest", "is_record", "replace", "to_json"], "value"),
        "added": "*default *role=",
        "Difference": "path before after matters= unknown=",
        "diff": "before after",
        "from_json": "cls data",
        "record": "domain",
    },
    "identity.verify": {
        "DTYPES": None,
        "Probe": "dtype seed",
        "Verdict": "name results",
        "check": "code probes *reference= *reference_probes= *rtol= *atol= *dtypes= *claims= "
        "*arrays= *grid= *block= *cluster= *shared_memory= *seed= *name= *ledger= *force=",
    },
}
NEED_TORCH = ("identity.graph.recapture", "identity.graph.torch")
# These look like names, but are a file, a format and two tables.
NOT_NAMES = {"identity.lock", "identity.launch", "identity.ledger", "identity.kernels"}


def spelled(parameter):
    star = "*" if parameter.kind is parameter.KEYWORD_ONLY else ""
    return star + parameter.name + ("" if parameter.default is parameter.empty else "=")


def in_the_manual():
    text = "\n".join(page.read_text() for page in [REPO / "README.md", *REPO.glob("docs/*.md")])
    names = set(re.findall(r"\bidentity(?:\.[A-Za-z_]\w*)+", text)) - NOT_NAMES
    for module, imported in re.findall(r"^from (identity[\w.]*) import (.+)", text, re.MULTILINE):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    return sorted(names)


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_name_keeps_its_parameters_in_their_order(module):
    if module in NEED_TORCH:
        pytest.importorskip("torch")
    for name, released in RELEASED[module].items():
        found = resolve_name(f"{module}:{name}")
        if released is not None:
            parameters = inspect.signature(found).parameters.values()
            now, before = list(map(spelled, parameters)), released.split()
            assert now[: len(before)] == before, name
            for later in list(parameters)[len(before) :]:
                assert later.default is not later.empty or later.kind is later.VAR_KEYWORD, name


@pytest.mark.parametrize("name", in_the_manual())
def test_every_name_in_the_manual_can_be_imported(name):
    if name.startswith(NEED_TORCH):
        pytest.importorskip("torch")
    assert resolve_name(name) is not None


def test_the_root_package_exports_what_is_released():
    exported = {}
    exec("from identity import *", exported)
    assert exported.keys() - {"__builtins__"} == {n for n in RELEASED["identity"] if "." not in n}


def test_import_identity_alone_leads_to_the_names_in_the_manual():
    names = [name for name in in_the_manual() if not name.startswith(NEED_TORCH)]
    names.remove("identity.headers.REVISION")
    names = [name for name in names if not name.startswith("identity.records")]
    assert finish(start(f"print(len([{', '.join(names)}]))")) == str(len(names))
