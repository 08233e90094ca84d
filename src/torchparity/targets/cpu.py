"""CPU eager: the reference, and a target that should never have a finding."""

from torchparity.calls.custom import is_custom
from torchparity.targets.base import Target
from torchparity.targets.script import Harness, Script, ScriptParts


class _ImportsLast(Harness):
    """The user's imports are what is being checked, so the expected result is taken before them."""

    def __init__(self, script: Script, device: str) -> None:
        super().__init__(Script(), device)
        self._imports = script.setup

    def lines(self, parts: ScriptParts) -> list[str]:
        if is_custom(parts.call.op) and not parts.call.callee:  # they define it
            return Harness(Script(self._imports), self._device).lines(parts)
        return super().lines(parts)

    def _before_the_target(self, parts: ScriptParts) -> list[str]:
        return [*self._imports, *super()._before_the_target(parts)]


class Cpu(Target):
    exact_strides = has_every_dtype = True
    _harness = _ImportsLast

    def script(self) -> Script:
        return Script()
