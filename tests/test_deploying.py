"""The Kubernetes recipe of the manual, on folders that are laid out as the kubelet does it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from identity import signing
from tests.cache.local.test_volumes import node, volume  # noqa: F401
from tests.support import KERNEL, REPO, write

PAGE = (REPO / "docs/deploying.md").read_text()
APP = {
    "k.cu": f"#define V 1{KERNEL}",
    "pyproject.toml": '[[tool.identity.kernels]]\nsource = "k.cu"\narchitectures = ["sm_90"]',
    "train.py": "import identity, pathlib\n"
    "print(identity.compile(pathlib.Path('k.cu'), arch='sm_90').origin)",
}


def projected(path, source, mode, group):
    """A secret or a config map: each file is a link through ..data."""
    volume(path, 0o3777, group)
    volume(path / "..2026_01_01", 0o2755, group)
    (path / "..data").symlink_to("..2026_01_01")
    (path / source.name).symlink_to(f"..data/{source.name}")
    (path / source.name).write_bytes(source.read_bytes())
    (path / source.name).chmod(mode | 0o440)
    path.chmod(0o2755)  # This stands for a read-only mount.


def user_of(context):
    """The pod's user, if this process can become it and it can run this Python. Else ours."""
    user = {"user": context["runAsUser"], "group": context["runAsGroup"]}
    user["extra_groups"] = [context["fsGroup"]]
    try:
        subprocess.run([sys.executable, "-c", "import identity"], check=True, **user)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return user


def test_the_init_container_signs_the_kernels_and_the_job_is_served(node):  # noqa: F811
    pytest.importorskip("fsspec")
    text = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    pod = pytest.importorskip("yaml").safe_load(text)["spec"]
    group, user = pod["securityContext"]["fsGroup"], user_of(pod["securityContext"])
    assert pod["securityContext"]["runAsUser"] != 0
    signing.generate(node / "ci.key")
    created = dict(re.findall(r"kubectl create .* (\S+) --from-file=(\S+)", PAGE))
    for each in pod["volumes"]:
        if source := each.get("secret") or each.get("configMap"):
            file = node / created[source.get("secretName") or source["name"]]
            projected(node / each["name"], file, source.get("defaultMode", 0o644), group)
        else:
            assert each["emptyDir"] == {}
            volume(node / each["name"], 0o2777, group)
    volume(node / "bucket", 0o777, group)
    write({node / "app" / name: content for name, content in APP.items()})

    def run(container):
        mounts = {mount["mountPath"]: node / mount["name"] for mount in container["volumeMounts"]}
        variables = {"TMPDIR": mounts["/tmp"], "PYTHONWARNINGS": "error::UserWarning"}
        for variable in container["env"]:
            if variable["value"].startswith("s3://"):
                variables[variable["name"]] = node / "bucket"
            else:
                _, top, *rest = Path(variable["value"]).parts
                variables[variable["name"]] = mounts[f"/{top}"].joinpath(*rest)
        program, *arguments = container["command"]
        start = {"identity": ["-m", "identity"], "python": []}[program]
        return subprocess.run(
            [sys.executable, *start, *arguments],
            cwd=f"{node}{container['workingDir']}",
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            **user,
        ).stdout

    (warm,), (train,) = pod["initContainers"], pod["containers"]
    run(warm)
    assert run(train) == "disk\n"
    (store,) = (node / "cache").iterdir()
    assert store.name == f"identity-{user.get('user', 0)}"
    store.rename(node / "gone")
    assert run(train) == "remote\n"
    assert "key" not in [mount["name"] for mount in train["volumeMounts"]]
