"""A choice that a tuner made by timing, and that can therefore differ from run to run."""

import enum
from collections.abc import Mapping

from identity.records import incidental, label, record

Value = Mapping[str, str]


class Tuner(enum.StrEnum):
    TRITON = "triton"  # a config of `triton.autotune`
    INDUCTOR = "inductor"  # the block sizes of one of Inductor's kernels
    TEMPLATE = "template"  # the kernel for a matmul, a convolution or an attention
    FUSION = "fusion"  # the matmul templates of a graph, and what is fused with them
    PADDING = "padding"  # whether a matmul's operands are padded


@record("identity.choice")
class Choice:
    """No field depends on a folder, a rank or the ordinal of a GPU."""

    tuner: Tuner = label()
    name: str = label()  # of the kernel or the operation
    case: str = label()  # what it was tuned for, such as shapes and types
    # A report has these two elsewhere too, as its kernels and its devices.
    code: str = incidental()  # a digest of the kernel's source, or of the graph
    arch: str = incidental()
    value: Value  # It is empty while the choice is still to be made.
    # A digest of the candidates, and of how they are searched.
    among: str = incidental(default="")

    @property
    def subject(self) -> tuple[str, ...]:
        """A pinned choice can stand in for any other of its subject, if it is a candidate there."""
        return self.tuner, self.name, self.case, self.code, self.arch

    @property
    def question(self) -> tuple[str, ...]:
        """A tuner that is asked the same question again would be right to give the same answer."""
        return *self.subject, self.among

    @property
    def is_compiled_in(self) -> bool:
        """Whether it is made while Inductor writes a graph's code, which then holds it."""
        return self.tuner not in (Tuner.TRITON, Tuner.INDUCTOR)

    @property
    def shown(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.value.items())
