import os
from unittest import mock

import pytest

from identity import InputError, settings
from tests.support import build, finish, start


def test_settings_follow_an_environment_that_the_program_has_replaced(monkeypatch, store_dir):
    monkeypatch.setenv("IDENTITY_FAIL_ON_MISS", "1")
    elsewhere = store_dir.with_name("elsewhere")
    with mock.patch("os.environ", {"IDENTITY_CACHE_DIR": str(elsewhere), "IDENTITY_STRICT": "1"}):
        assert (settings.flag("IDENTITY_STRICT"), settings.flag("IDENTITY_FAIL_ON_MISS")) == (1, 0)
        assert (elsewhere / f"{build().key}.artifact").exists()
    assert (settings.flag("IDENTITY_STRICT"), settings.flag("IDENTITY_FAIL_ON_MISS")) == (0, 1)


def test_the_package_can_be_imported_while_the_environment_is_replaced():
    code = """
        import os
        from unittest import mock
        for name in [name for name in sys.modules if name.startswith("identity")]:
            del sys.modules[name]
        with mock.patch("os.environ", {"IDENTITY_STRICT": "1"}):
            from identity import audit, policies, settings
            print(settings.flag("IDENTITY_STRICT"))
        os.environ["IDENTITY_NO_CACHE"] = "1"
        print(settings.flag("IDENTITY_STRICT"), settings.flag("IDENTITY_NO_CACHE"))
    """
    assert finish(start(code)).split() == ["True", "False", "True"]


@pytest.mark.parametrize("value", ["/päth", os.fsdecode(b"/\xff"), ""])
def test_text_is_what_the_environment_holds_and_empty_is_unset(value, monkeypatch):
    monkeypatch.setenv("IDENTITY_CACHE_DIR", value)
    assert settings.text("IDENTITY_CACHE_DIR") == (value or None)


def test_a_switch_that_is_neither_on_nor_off_is_named(monkeypatch):
    monkeypatch.setenv("IDENTITY_STRICT", "maybe")
    with pytest.raises(InputError, match="IDENTITY_STRICT is 'maybe'"):
        settings.flag("IDENTITY_STRICT")


@pytest.mark.parametrize(("real", "replaced"), [("nvvm70", ""), ("", "nvvm70")])
def test_nvrtc_sees_the_variables_of_its_key_whatever_os_environ_is(real, replaced, monkeypatch):
    monkeypatch.delenv("NV_NVVM_VERSION", raising=False)
    if real:
        monkeypatch.setenv("NV_NVVM_VERSION", real)
    code = """
        import os
        from unittest import mock
        with mock.patch("os.environ", {**os.environ, "NV_NVVM_VERSION": sys.argv[1]}):
            artifact = build(arch="sm_100", kind="cubin", cache=False)
        print(artifact.key, artifact.digest)
    """
    mocked = finish(start(code, replaced))
    monkeypatch.setenv("NV_NVVM_VERSION", replaced)
    assert mocked == finish(start(code, replaced))
