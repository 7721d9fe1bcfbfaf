import random

import pytest

from identity.cuda import device_code
from tests.audit.support import extension

pytestmark = pytest.mark.usefixtures("workdir")

PTX = r'const char ptx[] = ".version 8.0\n.target sm_90";'
LOADS = "int cuModuleLoadData(); int load() { return cuModuleLoadData(); }"


@pytest.mark.parametrize(
    ("section", "more", "expected"),
    [
        (".nv_fatbin", "", True),
        ("__nv_relfatbin", "", True),
        (".rodata.x", PTX + LOADS, True),
        (".rodata.x", PTX, False),
        (".rodata.x", LOADS, False),
    ],
)
def test_device_code_is_found_by_its_section_or_as_data_for_the_driver(section, more, expected):
    assert device_code.is_in_file(str(extension("x.so", 1, section, more))) is expected


def test_the_digest_covers_what_is_loaded_and_nothing_else():
    def digest(value, more=""):
        return device_code.loaded_digest(str(extension("x.so", value, more=more)))

    assert digest(1) == digest(1, '__asm__(".ident \\"tmpxft_123\\"");') != digest(2)
    assert digest(1, "int f() { return 1; }") != digest(1, "int f() { return 2; }")


def test_a_damaged_section_table_raises_nothing():
    path, chance = extension("x.so", 1), random.Random(0)
    whole, answers = path.read_bytes(), set()
    for _ in range(300):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        for _ in range(8):
            data[chance.randrange(-min(len(data), 1900), min(len(data), 64))] = chance.randrange(
                256
            )
        path.write_bytes(data)
        answers.add(device_code.is_in_file(str(path)))
        device_code.loaded_digest(str(path))
    assert answers == {False, True}
