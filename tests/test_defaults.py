"""`[tool.torchparity]`."""

import pytest
from made_up import results

from torchparity import TorchparityError
from torchparity.cli.check import command
from torchparity.cli.merge import command as merge
from torchparity.reports.folder import OutputFolder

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
        CLEAN.replace("\n", " \r\n\t"),
        CLEAN.replace("tool.torchparity", ' tool . "torchparity" ').rstrip(),
    ],
)
def test_files_as_people_save_them(options, content):
    assert options(content) == ("kernels.py:run", ("flip", "roll"), True, "known.txt")


def test_the_command_line_wins(options):
    assert options(CLEAN, "cpu", "--op", "add") == ("cpu", ("add",), True, "known.txt")
    assert options(CLEAN, "cpu", "--no-defaults") == ("cpu", (), False, None)


def test_paths_are_relative_to_the_file(options):
    assert options(CLEAN, folder="docs") == ("../kernels.py:run", ("flip", "roll"), True, "../known.txt")


def test_one_text_stands_for_a_list_and_merge_takes_its_own_keys(options):
    assert options(CLEAN.replace('["flip", "roll"]', '"flip"'))[1] == ("flip",)
    given = merge.make_context("merge", ["part", "--out", "all"]).params
    assert (given["exit_zero"], str(given["baseline"])) == (True, "known.txt")


def test_a_bad_default_leaves_no_verdict_in_the_tables_folder(options, tmp_path):
    OutputFolder(tmp_path / "parity").write_results(results())
    with pytest.raises(TorchparityError, match="seed"):
        options(f"{CLEAN}out = 'parity'\nseed = 'many'\n")
    assert not (tmp_path / "parity" / "summary.md").exists()


def test_a_nearer_file_without_the_table_is_passed_over(options, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "pyproject.toml").write_text("[tool.ruff]")
    assert options(CLEAN, folder="docs")[0] == "../kernels.py:run"
    (tmp_path / "docs" / ".git").touch()
    assert options(CLEAN, "cpu", folder="docs") == ("cpu", (), False, None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("efort = 'quick'", "The nearest is 'effort'"),
        ("dtypes = ['half']", "The nearest is 'dtype'"),
        ("seed = true", "seed: 'True' is not a valid integer"),
        ("seed = 1.5", "seed: '1.5' is not a valid integer"),
        ("strict = 'perhaps'", "strict: 'perhaps' is not a valid boolean"),
        ("out = ['a', 'b']", "out takes one plain value"),
        ("import = [['a']]", "import takes a list of plain values"),
        ("update-baseline = true", "cannot be a default"),
        ("effort = quick", "not valid TOML.*line 9"),
        pytest.param("dtype = " + "[" * 9999, "nested too deeply", id="deep list"),
        pytest.param("dtype" + ".a" * 2000 + " = 1", "plain values", id="deep table"),
        ("# \udce9", "line 9: the text is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(options, line, cause):
    content = f"{CLEAN}{line}\n".encode(errors="surrogateescape")
    with pytest.raises(TorchparityError, match=rf"^pyproject\.toml.*{cause}"):
        options(content)
    assert options(content, "cpu", "--no-defaults") == ("cpu", (), False, None)
