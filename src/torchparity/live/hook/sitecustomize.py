"""Python runs this at the start of each process of a tracked program, because its folder leads PYTHONPATH.

It waits for the program to import torch. It may run in any interpreter, so it uses only old syntax and cheap modules.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))
_OLDEST_PYTHON = (3, 11)


def _start():
    # type: () -> None
    from contextlib import suppress
    from importlib import util

    try:
        if sys.version_info < _OLDEST_PYTHON:
            raise RuntimeError("it needs Python 3.11 or newer")
        if "torchparity" not in sys.modules:  # the program's environment need not have it
            spec = util.spec_from_file_location("torchparity", os.path.join(_PACKAGE, "__init__.py"))
            assert spec is not None and spec.loader is not None
            sys.modules["torchparity"] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["torchparity"])
        from torchparity.live.activation import activate

        activate()
    except Exception as error:
        spool = os.environ["TORCHPARITY_TRACKING"]
        try:
            with open(os.path.join(spool, "errors"), "a", errors="backslashreplace") as errors:
                errors.write("Cannot follow " + sys.executable + ": " + " ".join(str(error).split()) + "\n")
        except OSError:  # as `launch.writing_to` does
            with suppress(OSError):
                os.unlink(os.path.join(spool, "intact"))


class _AfterTorch:
    """A finder that leaves the finding to the others, and adds a step to loading torch."""

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        loader = spec.loader
        load = loader.exec_module  # type: ignore[union-attr]

        def load_and_start(module):  # type: ignore[no-untyped-def]
            load(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _start()

        loader.exec_module = load_and_start  # type: ignore[method-assign, union-attr]
        return spec


def _run_the_one_that_this_hides():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


# torchparity's own helper processes carry `-X torchparity`.
if os.path.isdir(os.environ.get("TORCHPARITY_TRACKING", "")) and "torchparity" not in sys._xoptions:
    sys.meta_path.insert(0, _AfterTorch())
_run_the_one_that_this_hides()
