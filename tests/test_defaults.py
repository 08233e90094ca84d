"""`[tool.torchparity]`."""

import pytest

from torchparity import TorchparityError
from torchparity.cli.check import command

CLEAN = """\
[project]
name = "mine"

[tool.torchparity]
target = "kernels.py:run"
op = ["flip", "roll"]
exit-zero = true  # for now
baseline = "known.txt"
"""


@pytest.fixture
def options(tmp_path, monkeypatch):
    def options(content, *arguments, folder="."):
        (tmp_path / "pyproject.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        given = command.make_context("check", list(arguments)).params
        return given["target"], given["patterns"], given["exit_zero"], given["baseline"] and str(given["baseline"])

    return options


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \r\n\t"),
        CLEAN.replace("tool.torchparity", " Tool . TorchParity ").replace("exit-zero", "Exit_Zero"),
        CLEAN.replace("op =", "ops =").replace('"roll"', '" roll ",').replace('"known.txt"', "' known.txt'"),
    ],
)
def test_files_as_people_save_them(options, content):
    assert options(content) == ("kernels.py:run", ("flip", "roll"), True, "known.txt")


def test_the_command_line_wins(options):
    assert options(CLEAN, "cpu", "--op", "add") == ("cpu", ("add",), True, "known.txt")
    assert options(CLEAN, "cpu", "--no-defaults") == ("cpu", (), False, None)


def test_paths_are_relative_to_the_file(options):
    assert options(CLEAN, folder="docs") == ("../kernels.py:run", ("flip", "roll"), True, "../known.txt")


def test_a_broken_file_without_the_table_is_no_obstacle(options):
    assert options('[project\ndependencies = [\n"torchparity==1"]', "cpu") == ("cpu", (), False, None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("efort = 'quick'", "The nearest is 'effort'"),
        ("effort = 'quik'", "The nearest is 'quick'"),
        ("dtype = 'float32, flaot16'", "The nearest is 'float16'"),
        ("seed = true", "a whole number"),
        ("strict = 'no'", "true or false"),
        ("import = [1]", "list of texts"),
        ("jobs = 0", "positive"),
        ("OP = 'add'", "set twice"),
        ("update-baseline = true", "cannot be a default"),
        ("effort = quick", "not valid TOML"),
    ],
)
def test_a_bad_line_is_named(options, line, cause):
    with pytest.raises(TorchparityError, match=cause) as error:
        options(f"{CLEAN}{line}\n")
    assert "pyproject.toml" in str(error.value) and "line 9" in str(error.value)
