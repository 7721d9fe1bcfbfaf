import os
import shutil

import attrs

from identity.artifacts import Kind
from identity.cache.keys import CompileKey, Location, Request
from identity.headers.manifest import Manifest
from identity.libraries import Binary
from identity.records import digest, replace
from identity.toolchain.job import Compiler
from tests.support import REPO, build, value

COMPILER = Compiler("nvrtc", (Binary("libnvrtc", "aa"),), {}, "13.0", "pip wheel")
REQUEST = Request("bb", "k.cu", ("-DA", "-DB"), "sm_90", Kind.CUBIN, (), {}, 2, COMPILER, 1, {})
MANIFEST = Manifest({"1:a.h": "cc"}, ("0:a.h",), {})
KEY = CompileKey(REQUEST, MANIFEST, None)


def test_the_key_is_pinned():
    assert digest(KEY) == "1cee7f296387fc2c483820da8983c8ea540528e4f61b3e9fc13d444b51e524da"


def test_every_field_is_in_the_key():
    requests = {
        "source": "00",
        "name": "j.cu",
        "options": ("-DB", "-DA"),
        "arch": "sm_90a",
        "kind": Kind.PTX,
        "names": ("k<int>",),
        "headers": {"a.h": "00"},
        "folders": 3,
        "compiler": replace(COMPILER, parts=(Binary("libnvrtc", "ab"),)),
        "analyser": 2,
        "revisions": {"r": "1"},
        "is_command": True,
    }
    manifests = {"files": {"1:a.h": "cd"}, "absent": (), "aliases": {"1:b.h": "1:a.h"}}
    manifests["encoding"] = "ascii"
    assert requests.keys() == attrs.fields_dict(Request).keys()
    assert manifests.keys() == attrs.fields_dict(Manifest).keys()
    keys = [
        KEY,
        replace(KEY, location=Location(("",), None)),
        replace(KEY, location=Location(("",), "/")),
        replace(KEY, location=Location(("",), None, "k.cu, k.o")),
        *(replace(KEY, request=replace(REQUEST, **{n: v})) for n, v in requests.items()),
        *(replace(KEY, manifest=replace(MANIFEST, **{n: v})) for n, v in manifests.items()),
    ]
    assert len(set(map(digest, keys))) == len(keys)


def test_revisions_of_different_types_are_different():
    revisions = [None, *({"r": r} for r in (1, True, 1.0, "1", b"1", None, (1,), 1 << 80))]
    assert len({build(revisions=r).key for r in revisions}) == len(revisions)
    assert {build(revisions=r).origin for r in revisions} == {"memory"}


def test_a_store_of_format_1_can_be_used(store_dir):
    shutil.copytree(REPO / "fixtures/store-v1", store_dir)
    for path in (store_dir, *store_dir.iterdir()):
        os.chmod(path, 0o700 if path.is_dir() else 0o600)
    assert value(build("#define V 8")) == 8
