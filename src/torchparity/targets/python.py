"""CPU eager in another interpreter. The worker itself runs there: see `workers.launchers`."""

import sys

from torchparity.targets.base import Script, Target
from torchparity.targets.interpreter import OTHER_VARIABLE


class OtherPython(Target):
    def script(self) -> Script:
        return Script(
            setup=(
                "import os, pickle, subprocess, sys",
                f"other = os.environ.get({OTHER_VARIABLE!r}, {sys.executable!r})",
                *(['os.environ["PYTHONNOUSERSITE"] = "1"'] if sys.flags.no_user_site else []),
            )
        )
