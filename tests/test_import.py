from tests.support import finish, start

HEAVY = ("torch", "cupy", "triton", "cuda", "cryptography", "fsspec", "rich", "click", "psutil")


def test_a_cache_hit_imports_no_framework_and_nothing_heavy():
    code = f"print(build().origin, [name for name in {HEAVY} if name in sys.modules])"
    finish(start(code))
    assert finish(start(code)) == "disk []"
