"""What maths libraries ask the CPU before they choose their code."""

import re
from functools import cache
from pathlib import Path

# The vector and matrix instruction sets of x86 and Arm. Other flags come and go with microcode.
# They are told apart, since "sme" multiplies matrices on Arm and encrypts memory on x86.
_X86 = re.compile(r"s+e\d|avx|amx|fma|f16c")
_ARM = re.compile(r"asimd|sve|sme|i8mm|bf16|fphp")


@cache
def features() -> tuple[str, ...] | None:
    """The vendor, which MKL goes by too, and the instruction sets. None if they are not shown."""
    try:
        return features_in(Path("/proc/cpuinfo").read_text(errors="replace")) or None
    except OSError:
        return None


def features_in(cpuinfo: str) -> tuple[str, ...]:
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", cpuinfo.partition("\n\n")[0], re.MULTILINE))
    vendor = fields.get("vendor_id") or fields.get("CPU implementer") or ""
    x86 = filter(_X86.match, fields.get("flags", "").split())
    arm = filter(_ARM.match, fields.get("Features", "").split())
    return (*vendor.split(), *sorted([*x86, *arm]))
