"""The shape of the source: which package may import which, and what each may know of a target."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import torchparity

ROOT = Path(torchparity.__file__).parent
SOURCES = sorted(ROOT.rglob("*.py"))
# Each may import only those before it. The modules at the top of the package come before them all.
LAYERS = """
    calls sources variations targets judge workers planning findings scripts checks baselines reports runs live
    dtype_matrix releases sharding testing cli
""".split()


def package_of(path):
    return path.relative_to(ROOT).parts[0] if path.parent != ROOT else None


def imported_packages(path):
    """Imports inside functions count, and so do modules that are named in strings."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []
        yield from (match[1] for name in names if (match := re.fullmatch(r"torchparity\.(\w+)[\w.:]*", name)))


def test_every_package_has_its_place():
    assert set(map(package_of, SOURCES)) == {None, "ocl", *LAYERS}


@pytest.mark.parametrize("layer", [None, *LAYERS])
def test_a_layer_imports_only_those_above_it(layer):
    later = set(LAYERS[LAYERS.index(layer) + 1 :] if layer else LAYERS)
    entry_points = (ROOT / "__init__.py", ROOT / "__main__.py")
    files = [path for path in SOURCES if package_of(path) == layer and path not in entry_points]
    assert {(path.name, name) for path in files for name in imported_packages(path) if name in later} == set()


def test_ocl_imports_nothing_of_the_checker():
    assert {name for path in SOURCES if package_of(path) == "ocl" for name in imported_packages(path)} == {"ocl"}


def test_no_package_is_crowded():
    files = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert {folder.name: count for folder, count in files.items() if count > 20} == {}


def test_only_targets_and_workers_ask_which_kind_a_target_is():
    asks = re.compile(
        r"facts\.compiler|isinstance\([\w.]*(backend|target), (?!str)|\bPREFIX\b|interpreter_of"
        r"""|(target|facts\.name)( [!=]= "(?!cpu")|\.(startswith|removeprefix)\()"""
    )
    files = [path for path in SOURCES if package_of(path) not in ("targets", "workers", "ocl")]
    assert [line for path in files for line in path.read_text().splitlines() if asks.search(line)] == []
