import base64
import json
import stat

import pytest

from identity import signing
from identity.errors import InputError


@pytest.fixture
def keys(tmp_path):
    public = signing.generate(tmp_path / "key")
    return signing.private_key(tmp_path / "key"), signing.public_key(public)


def test_a_private_key_is_private_and_plain_pkcs8(keys, tmp_path):
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    first, body, _ = (tmp_path / "key").read_text().splitlines()
    assert first == "-----BEGIN PRIVATE KEY-----"
    pkcs8 = bytes.fromhex("302e020100300506032b657004220420")
    assert base64.b64decode(body) == pkcs8 + keys[0].private_bytes_raw()


def test_a_tilde_means_a_home_and_never_the_working_folder(keys, workdir, monkeypatch):
    monkeypatch.setenv("HOME", str(workdir))
    assert signing.public_key("~/key.pub") == keys[1]
    (workdir / "~no-such-user").symlink_to(".")
    with pytest.raises(InputError, match="user no-such-user has no home folder"):
        signing.public_key("~no-such-user/key.pub")


@pytest.mark.parametrize("taken", ["key", "key.pub"])
def test_a_key_is_never_overwritten_and_no_half_pair_is_left(tmp_path, taken):
    (tmp_path / taken).write_text("precious")
    with pytest.raises(InputError, match="never overwritten"):
        signing.generate(tmp_path / "key")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {taken: "precious"}


def test_the_wrong_half_of_a_pair_is_named(keys, tmp_path):
    with pytest.raises(InputError, match="not an unencrypted Ed25519 private key"):
        signing.private_key(tmp_path / "key.pub")
    with pytest.raises(InputError, match="not an Ed25519 public key"):
        signing.public_key(tmp_path / "key")


def test_a_key_saved_on_windows_is_the_same_key(keys, tmp_path):
    path = tmp_path / "key.pub"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert signing.public_key(path) == keys[1]


def test_the_signature_covers_the_payload_and_its_type(keys):
    envelope = signing.Envelope.parse(signing.seal(keys[0], "text/plain", b"hello"), "it")
    assert envelope.is_from(keys[1])
    assert not envelope._replace(payload=b"hellO").is_from(keys[1])
    assert not envelope._replace(payload_type="text/html").is_from(keys[1])
    assert not envelope._replace(signatures=()).is_from(keys[1])


def test_both_base64_alphabets_are_read(keys):
    sealed = signing.seal(keys[0], "x", b"\xfb\xff\xfe?")
    sealed["payload"] = base64.urlsafe_b64encode(b"\xfb\xff\xfe?").decode().rstrip("=")
    assert signing.Envelope.parse(sealed, "it").is_from(keys[1])


@pytest.mark.parametrize(
    "damage",
    [
        {"payload": "!"},
        {"payload": 1},
        {"payloadType": None},
        {"signatures": [{}]},
        {"signatures": 1},
    ],
    ids=json.dumps,
)
def test_a_damaged_envelope_is_a_clear_error(keys, damage):
    with pytest.raises(InputError, match="it is damaged"):
        signing.Envelope.parse(signing.seal(keys[0], "x", b"y") | damage, "it")
