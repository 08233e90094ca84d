"""CPU eager in another interpreter. The worker itself runs there: see `workers.launchers`."""

import sys

from torchparity.targets.base import Target
from torchparity.targets.interpreter import OTHER_VARIABLE
from torchparity.targets.script import Harness, Script, ScriptParts, indented

_THERE = "TORCHPARITY_IN_OTHER"


class _TwoInterpreters(Harness):
    """The script runs the call here, and then itself in the other interpreter, which gets the expected result."""

    def lines(self, parts: ScriptParts) -> list[str]:
        handover = [
            f'env = os.environ | {{"{_THERE}": "1", "PYTHONPATH": "", "PYTHONHOME": ""}}',
            "sys.exit(subprocess.run([other, __file__], env=env, input=pickle.dumps(expected)).returncode)",
        ]
        on_cpu = [
            f'if "{_THERE}" not in os.environ:',
            *indented([*(parts.on_cpu or ["expected = None"]), *handover]),
            "expected = pickle.load(sys.stdin.buffer)",
        ]
        return super().lines(parts._replace(on_cpu=on_cpu))


class OtherPython(Target):
    has_every_dtype = True
    _harness = _TwoInterpreters

    def script(self) -> Script:
        return Script(
            setup=(
                "import os, pickle, subprocess, sys",
                f"other = os.environ.get({OTHER_VARIABLE!r}, {sys.executable!r})",
                *(['os.environ["PYTHONNOUSERSITE"] = "1"'] if sys.flags.no_user_site else []),
            )
        )
