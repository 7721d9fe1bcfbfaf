import pytest

from identity.cuda.demangling import prototype


@pytest.mark.parametrize(
    ("symbol", "name", "types"),
    [
        ("f", "f", None),
        ("_Znonsense", "_Znonsense", None),
        ("_Z1kv", "k", ""),
        ("_Z4fillIfEvPT_S0_", "fill<float>", "pointer float"),
        ("_ZN12_GLOBAL__N_11kEPKfjb", "(anonymous namespace)::k", "pointer unsigned unsigned"),
        ("_Z1kSt5arrayIPcLm3EESt4pairIilEPFviE", "k", "pointers opaque opaque"),
    ],
)
def test_a_symbol_gives_its_name_and_parameter_types(symbol, name, types):
    assert prototype(symbol)[:2] == (name, None if types is None else tuple(types.split()))
