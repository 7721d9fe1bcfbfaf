"""What maths libraries ask the CPU before they choose their code."""

import re
from functools import cache
from pathlib import Path

# The vector and matrix instruction sets of x86 and Arm. Other flags come and go with microcode.
_VECTOR = re.compile(r"s+e\d|avx|amx|fma|f16c|asimd|sve|sme|i8mm|bf16|fphp")


@cache
def features() -> tuple[str, ...] | None:
    """The vendor, which MKL goes by too, and the instruction sets. None if they are not shown."""
    try:
        first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    except OSError:
        return None
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", first, re.MULTILINE))
    vendor = fields.get("vendor_id") or fields.get("CPU implementer") or ""
    flags = (fields.get("flags") or fields.get("Features") or "").split()
    return (*vendor.split(), *sorted(filter(_VECTOR.match, flags))) or None
