from tests.support import finish, start

HEAVY = ("torch", "cupy", "triton", "cryptography", "fsspec", "rich", "click", "psutil")
# cuda-bindings 12.9 imports the empty package `cuda` as Python starts.
HEAVY += ("cuda.bindings.driver", "cuda.core", "cuda.pathfinder")


def test_a_cache_hit_imports_no_framework_and_nothing_heavy():
    code = f"print(build().origin, [name for name in {HEAVY} if name in sys.modules])"
    finish(start(code))
    assert finish(start(code)) == "disk []"
