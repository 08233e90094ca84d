"""CPU eager: the reference, and a target that should never have a finding."""

from torchparity.targets.base import Script, Target


class Cpu(Target):
    exact_strides = True

    def script(self) -> Script:
        return Script()
