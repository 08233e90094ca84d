"""The output folder, JUnit XML, the Markdown summary, and both sides of a finding."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from conftest import torchparity
from hypothesis import given
from hypothesis import strategies as st
from made_up import FLIP, ROLL, counts, finding, results
from markdown_it import MarkdownIt

from torchparity import TorchparityError
from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON
from torchparity.calls.elements import dtype_name, to_bytes
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.oracle import Trial
from torchparity.findings.sides import describe_sides
from torchparity.judge.observation import Observation, Outcome, Snapshot
from torchparity.judge.verdict import Difference, Place, failed
from torchparity.reports.folder import OutputFolder, read_results
from torchparity.reports.html import render_html
from torchparity.reports.junit import render_junit
from torchparity.reports.markdown import render_markdown
from torchparity.reports.terminal import print_summary
from torchparity.results import BaselineOutcome, OperatorResult
from torchparity.runs.configuration import Shard, describe
from torchparity.runs.journal import Entry, Journal
from torchparity.settings import Settings

PIECES = ["`", "```", "\n", "\n\n# ", "<b>", "]]>", "&", "[a](b)", "@team", "\x00", "\x1b[31m", "\ud800", "\uffff", "|"]
awkward = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join)


def write(folder, run):
    output = OutputFolder(folder)
    for found in run.findings:
        output.write_script(found)
    output.write_results(run)
    return folder


def test_a_folder_reads_back(tmp_path):
    found = finding(FLIP, "crash", "0-d", attachments={".mlir": "module {}"}, sides={"of": "x"}, sites=("a.py:1",))
    run = results(found, baseline=BaselineOutcome("known.txt", lost={ROLL: "gone"}))
    assert read_results(write(tmp_path, run)) == run


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(format=2), "has format 2"),
        (lambda document: document.pop("format"), "not written by torchparity"),
        (lambda document: document.pop("target"), "target is missing"),
        (lambda document: document["ops"][FLIP].update(cases="many"), "cases should be a whole number"),
        (lambda document: document["findings"][0].update(kind="odd"), "'odd'"),
        (lambda document: document["findings"][0].update(repro="repros/../../mine.py"), "not a file in repros/"),
        (lambda document: document["findings"][0].update(repro="repros/gone.py"), "Copy the whole folder"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, damage, message):
    path = write(tmp_path, results(finding())) / "results.json"
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(TorchparityError, match=message):
        read_results(tmp_path)


def test_a_users_file_is_never_replaced(tmp_path, caplog):
    (tmp_path / "junit.xml").write_text("mine")
    (tmp_path / "report.html").mkdir()
    write(tmp_path, results())
    write(tmp_path, results(finding()))
    assert (tmp_path / "junit.xml").read_text() == "mine"
    assert "junit.xml is not torchparity's" in caplog.text
    assert "1 error" in (tmp_path / "summary.md").read_text()


def test_the_report_command(tmp_path):
    old, new = write(tmp_path / "old", results(finding())), write(tmp_path / "new", results())
    run = torchparity("report", old, new, cwd=tmp_path)
    assert (run.status, "old  1 error" in run.output, "new  0 errors" in run.output) == (0, True, True)
    assert '"label":"new"' in (tmp_path / "torchparity-report.html").read_text()
    (tmp_path / "mine.html").write_text("mine")
    (new / "results.json").write_text('{"format": 1, "tar')
    for arguments, message in [
        ([old, "--out", "mine.html"], "not written by torchparity"),
        ([new], "is damaged"),
        ([tmp_path], "has no results.json"),
    ]:
        run = torchparity("report", *arguments, cwd=tmp_path)
        assert (run.status, message in run.output) == (2, True)
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.parametrize(("strict", "warned"), [(False, "system-out"), (True, "failure")])
def test_junit_has_a_test_for_each_operator(strict, warned):
    names = ["clean", "new", "warned", "known", "lost", "ours"]
    run = results(
        finding("new"),
        finding("warned", severity="warning"),
        finding("known", known=True),
        ops={name: counts() for name in names} | {"lacking": counts(lacking=COMMON)},
        baseline=BaselineOutcome("known.txt", lost={"lost": "gone"}),
        internal_errors={"ours": "Traceback"},
        complete=False,
        strict=strict,
    )
    (suite,) = ElementTree.fromstring(render_junit(run))
    outcomes = [case[0].tag if len(case) else None for case in suite.iter("testcase")]
    assert outcomes == [None, "failure", warned, "skipped", "failure", "error", "skipped", "error"]
    assert [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")] == [8, 2 + strict, 2, 2]


@given(awkward)
def test_a_targets_words_stay_text(text):
    def tags(words):
        run = results(finding(actual=words, call=words, summary=words, stderr=words, trigger=words), target=words)
        blocks = MarkdownIt().parse(render_markdown(run).encode().decode())
        markdown = [token.type for block in blocks for token in (block, *(block.children or ()))]
        return markdown, [element.tag for element in ElementTree.fromstring(render_junit(run).encode()).iter()]

    assert tags(text) == tags("plain")


def test_every_report_says_what_was_not_checked(capsys):
    ops = {FLIP: counts(lacking=["int8"]), ROLL: counts(lacking=COMMON)}
    ops[FLIP].not_checked.update({f"reason {n}": 1 for n in range(12)})
    run = results(ops=ops, set_apart={"aten.new.default": "schema changed: so and so"})
    print_summary(run, Path())
    terminal, summary, page = capsys.readouterr().out, render_markdown(run).replace("`", ""), render_html({"": run})
    lacking = "the target does not implement it"
    for line in (f"1 operator: {lacking}", f"10 cases: {lacking}", "1 operator: schema changed"):
        assert line in terminal and line in summary and line in page
    assert "9 cases: 9 other reasons" in terminal and "3 cases: 3 other reasons" in summary
    assert "1 case: reason 11" in page


def test_a_reason_that_the_terminal_cannot_encode(tmp_path):
    ops = {FLIP: counts(), ROLL: counts(lacking=COMMON)}
    ops[ROLL].not_checked["pas encore écrit → 未実装"] = 999
    write(tmp_path / "中", results(ops=ops, target="é中"))
    configuration = describe(Settings("é中"), "2.13.0", {}, [[FLIP, ROLL]], Shard()) | {"set apart": {}}
    Journal(tmp_path / "中").start(configuration, [Entry(0, [OperatorResult(*item) for item in ops.items()], 1.0)])
    for encoding, arguments, status in [
        ("ascii", ("merge", "中", "--out", "all"), 0),
        ("koi8-r", ("report", "中"), 0),
        ("koi8-r", ("report", "中", "無中"), 2),
    ]:
        run = torchparity(*arguments, cwd=tmp_path, env={"PYTHONIOENCODING": encoding})
        assert (run.status, "\\u4e2d" in run.output, "Traceback" in run.output) == (status, True, False), run.output


def test_the_summary_fits_a_comment_and_leaves_out_what_is_known():
    long = dict.fromkeys(("call", "expected", "actual", "trigger"), "`" * 999)
    sorts = [{}, {"severity": "warning"}, {"known": True, "discovered": True}]
    many = [finding(f"aten.op{n}.default", **long, **sort) for n in range(500) for sort in sorts]
    outcome = BaselineOutcome("known.txt", fixed=["x" * 999] * 500)
    summary = render_markdown(results(finding(ROLL, known=True), *many, baseline=outcome))
    assert len(summary) < 65_536
    assert "500 new errors, 500 new warnings, 1 known, 500 discovered" in summary and ROLL not in summary


def sides(want, got, kind="value", place=Place(False, 0), position=None):  # noqa: B008
    def observation(tensor):
        if tensor is None:
            return Observation(Outcome.RETURNED, inputs=(None,))
        snapshot = Snapshot(dtype_name(tensor.dtype), tuple(tensor.shape), (), to_bytes(tensor), None, False)
        return Observation(Outcome.RETURNED, results=(snapshot,), inputs=(snapshot,))

    call = Call.of(FLIP, TensorSpec.of([1, 2], "float32", (2,)), (0,))
    verdict = failed(Difference(kind, "", "", place=place, position=position))
    return describe_sides(Trial(call, observation(want), observation(got), verdict))


def marked(side):
    return [(*row["index"], side["columns"][n], row["cells"][n]) for row in side["rows"] for n in row["differing"]]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.data())
def test_the_differing_element_is_always_in_view(shape, data):
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    want, got = torch.zeros(shape), torch.zeros(shape)
    got[index] = 0.1
    shown = sides(want, got, position=int(got.flatten().argmax()))
    assert (marked(shown["cpu"]), marked(shown["target"])) == ([(*index, "0.0")], [(*index, "0.1")])


def test_what_is_marked():
    nan = float("nan")
    assert marked(sides(torch.tensor([nan, 0.0]), torch.tensor([nan, -0.0]))["target"]) == [(1, "-0.0")]
    assert marked(sides(torch.tensor([True, True]), torch.tensor([1.0, 2.0]), "dtype")["target"]) == [(1, "2.0")]
    assert marked(sides(None, torch.tensor([1.0, 5.0]), "mutation", Place(True, 0))["cpu"]) == [(1, "2.0")]
    assert sides(torch.ones(()), torch.ones(0), "shape")["target"]["rows"] == []
    assert sides(torch.ones(2), None, "raises", None)["target"] is None
