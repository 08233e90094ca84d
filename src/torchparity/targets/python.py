"""CPU eager in another interpreter. The worker itself runs there: see `engine.launchers`."""

import sys

from torchparity.releases.interpreter import OTHER_VARIABLE
from torchparity.targets.base import Script, Target


class OtherPython(Target):
    def script(self) -> Script:
        return Script(
            setup=(
                "import os, pickle, subprocess, sys",
                f"other = os.environ.get({OTHER_VARIABLE!r}, {sys.executable!r})",
            )
        )
