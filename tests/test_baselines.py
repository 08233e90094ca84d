"""Baselines: the file, and which findings its entries cover."""

from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import FLIP, ROLL, counts, finding, results

from torchparity import TorchparityError
from torchparity.baselines.entries import Baseline, Coverage, Extent, Fault, Scope, Support
from torchparity.baselines.gate import Gate
from torchparity.baselines.syntax import format_baseline, parse_baseline
from torchparity.calls.dtypes import COMMON, DTYPES
from torchparity.results import KINDS, SEVERITIES
from torchparity.settings import Settings

OFFSET = finding(FLIP, "value", "storage offset")
EMPTY = finding(FLIP, "value", "empty")
CLEAN = """\
format 2
target mine

aten.flip.default | supported | in floats
# Ask the kernel team.
aten.flip.default | value error | needs 0-d, NaN | in float16 | with effort quick, seed 3  # https://example.org/7#c2
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "known.txt"


@pytest.fixture
def judge(path):
    def judge(run, update=False, strict=False, rerun=None, **settings):
        Gate(path, update, strict).apply(run, asdict(Settings("mine", **settings)), rerun)
        return run

    return judge


words = (
    st.text(st.characters(exclude_categories=["Cs"]), min_size=1).map(lambda text: " ".join(text.split())).filter(bool)
)
dtype_lists = st.sets(st.sampled_from(list(DTYPES))).map(lambda chosen: tuple(d for d in DTYPES if d in chosen))
scopes = st.builds(
    Scope, st.sampled_from(["quick", "normal", "deep"]), st.integers(), dtype_lists, st.booleans(), st.integers(2, 8)
)
traits = st.lists(words, max_size=3).map(sorted).map(tuple)
numbers = st.integers(0, 10**12)
errors = st.sampled_from([None, 1e-16, 0.003, 1.0, 3e6])
extents = st.none() | st.builds(Extent, numbers, numbers, errors, numbers)
coverages = st.none() | st.builds(Coverage, st.integers(1, 10**6), numbers, numbers, st.sampled_from(["", "0a12ef"]))
sorts = st.sampled_from(KINDS), st.sampled_from(SEVERITIES)
faults = st.builds(Fault, st.just(FLIP), *sorts, traits, dtype_lists, scopes, extents, st.booleans())


@given(faults | st.builds(Support, st.just(FLIP), dtype_lists, scopes, traits, coverages), words)
def test_any_entry_and_target_read_back(entry, target):
    baseline = Baseline((entry,), targets=(target,), imports=(target,))
    assert parse_baseline(format_baseline(baseline), "file") == baseline


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace(" | ", "|").replace(", ", ",").rstrip().encode(),
        CLEAN.replace(" ", " \t\xa0").replace("\n", "  \n\n  ").encode(),
        CLEAN.replace("float16", "torch.half,").replace("format 2", "").encode(),
    ],
)
def test_files_as_people_save_them(path, judge, content):
    path.write_bytes(content)
    (found,) = judge(results(finding(FLIP, "value", "NaN", "0-d", dtypes=("float16",)))).findings
    assert (found.known, found.reason.lower()) == (True, "https://example.org/7#c2")
    assert judge(results(ops={FLIP: counts(lacking=COMMON)})).failed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"aten.flip.default | vaule error", "The nearest is 'value'"),
        (b"aten.flip.default | value", "'value error' or 'value warning'"),
        (b"aten.flip.default | value error | in flaot16", "The nearest is 'float16'"),
        (b"aten.flip.default | value error | see the tracker", "A reason goes after a #"),
        (b"aten.flip.default | value error | needs", "Nothing follows"),
        (b"aten.flip.default | value error | with seed x", "seed N"),
        (b"flip value", "is not an entry"),
        (b"<<<<<<< HEAD", "merge conflict"),
        (b"aten.flip.default | value error | fails often", "N calls"),
        (b"aten.flip.default | value error | fails from 9 elements", "the number of calls"),
        (b"aten.flip.default | supported | has 0 cases", "the number of cases"),
        (b"format 3", "reads up to 2"),
        ("# Ours.".encode("utf-16"), "not UTF-8"),
        (b"# caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_and_the_file_is_kept(path, line, cause):
    path.write_bytes(content := CLEAN.encode() + line)
    with pytest.raises(TorchparityError, match=f"known.txt, line 7: .*{cause}"):
        Gate(path, update=True).validate("mine", ())
    assert path.read_bytes() == content


def test_a_baseline_that_cannot_be_used_is_refused_before_the_run(path):
    with pytest.raises(TorchparityError, match="Add --update-baseline"):
        Gate(path).validate("mine", ())
    with pytest.raises(TorchparityError, match="needs --baseline"):
        Gate(update=True).validate("mine", ())
    path.touch()
    with pytest.raises(TorchparityError, match="Cannot write"):
        Gate(path / "inside.txt", update=True).validate("mine", ())


def test_updates_keep_reasons_comments_and_line_ends(path, judge):
    path.write_bytes(("# Ours.\n" + CLEAN + "# The end.\n").replace("\n", "\r\n").encode())
    spread = finding(FLIP, "value", "0-d", "NaN", dtypes=("float16", "bfloat16"))
    assert not judge(results(spread, EMPTY), update=True).failed
    first = path.read_bytes()
    assert first.decode().split("\r\n") == [
        "# Ours.",
        "format 2",
        "target mine",
        "",
        "aten.flip.default | supported | in floats, integers, bool, complexes",
        "# Ask the kernel team.",
        CLEAN.splitlines()[-1].replace("float16", "float16, bfloat16"),
        "aten.flip.default | value error | needs empty",
        "aten.roll.default | supported | in floats, integers, bool, complexes",
        "# The end.",
        "",
    ]
    judge(results(EMPTY, spread), update=True)
    assert path.read_bytes() == first


@pytest.mark.parametrize(
    ("later", "is_known"),
    [
        (finding(FLIP, "value", "0-d", dtypes=("float16",)), True),
        (finding(FLIP, "value", "0-d", "size 1", dtypes=("uint8",)), True),
        (finding(FLIP, "value", example_traits=("0-d",), dtypes=("float16",)), True),
        (finding(FLIP, "value", dtypes=("float16",)), False),
        (finding(FLIP, "value", "empty", dtypes=("float16",)), False),
        (finding(FLIP, "value", "0-d", dtypes=("float16", "bfloat16")), False),
        (finding(FLIP, "value", "0-d"), False),
        (finding(FLIP, "crash", "0-d", dtypes=("float16",)), False),
        (finding(ROLL, "value", "0-d", dtypes=("float16",)), False),
    ],
)
def test_what_an_entry_covers(judge, later, is_known):
    judge(results(finding(FLIP, "value", "0-d", dtypes=("float16", "int8"))), update=True)
    run = judge(results(later))
    assert (run.findings[0].known, run.failed) == (is_known, not is_known)


def test_a_known_warning_does_not_cover_an_error(judge):
    judge(results(finding(severity="warning")), update=True)
    assert not judge(results(finding(severity="warning")), strict=True).failed
    assert judge(results(finding())).failed


def test_only_a_run_that_covers_an_entry_removes_it(path, judge):
    judge(results(OFFSET), update=True)
    before = path.read_text()
    preflight = counts()
    preflight.preflight = True
    for run, settings in [
        (results(ops=[ROLL]), {}),
        (results(effort="quick"), {}),
        (results(), {"dtypes": ("float16",)}),
        (results(), {"calls": "model.calls"}),
        (results(EMPTY, complete=False), {}),
        (results(internal_errors={FLIP: "Traceback"}), {}),
        (results(ops={FLIP: preflight}), {}),
    ]:
        judge(run, update=True, **settings)
        assert path.read_text() == before
    assert judge(results(effort="quick")).baseline.unseen == [f"{FLIP} | value error | needs storage offset"]
    assert judge(results(), update=True).baseline.fixed == [f"{FLIP} | value error | needs storage offset"]
    assert "storage offset" not in path.read_text()


@pytest.mark.parametrize(("with_first_seed", "fixed"), [([OFFSET], 0), ([], 1)])
def test_another_seed_asks_the_first_whether_a_fault_is_gone(judge, with_first_seed, fixed):
    def rerun(ops, scope):
        assert (ops, scope) == ([FLIP], Scope(seed=4))
        return results(*with_first_seed, seed=4)

    judge(results(OFFSET, seed=4), update=True)
    outcome = judge(results(seed=5), rerun=rerun).baseline
    assert (len(outcome.fixed), outcome.unseen) == (fixed, [])


def test_a_discovery_is_told_from_a_regression(judge):
    def unchanged(ops, scope):
        return results(OFFSET)

    judge(results(OFFSET), update=True)
    run = judge(results(OFFSET, EMPTY, seed=1), rerun=unchanged)
    assert (run.failed, [found.discovered for found in run.findings]) == (False, [False, True])
    assert judge(results(OFFSET, EMPTY, seed=1), rerun=lambda ops, scope: results(OFFSET, EMPTY)).failed
    assert judge(results(OFFSET, EMPTY, seed=1), rerun=unchanged, strict=True).failed
    assert judge(results(OFFSET, EMPTY), rerun=unchanged).failed
    assert judge(results(OFFSET, EMPTY, effort="deep"), rerun=unchanged).failed
    assert judge(results(OFFSET, finding(ROLL), seed=1), rerun=unchanged).failed
    assert judge(results(OFFSET, EMPTY, seed=1)).failed


def test_lost_support(judge):
    def run(*lacking):
        return results(ops={FLIP: counts(lacking=lacking)})

    judge(run("float64"), update=True)
    assert not judge(run("float64")).failed
    assert not judge(run(*COMMON), dtypes=("float64",)).failed
    assert judge(run("float64", "int8")).baseline.lost == {FLIP: "it is no longer supported in int8"}
    assert judge(run(*COMMON)).failed
    assert not judge(run(*COMMON), update=True).failed
    assert not judge(run(*COMMON)).failed


FAULTS = """
if "crash" in os.environ["FAULTS"] and args[0].dim() == 0:
    os.abort()
if "offset" in os.environ["FAULTS"] and args[0].storage_offset():
    os.abort()
if "lost" in os.environ["FAULTS"]:
    raise NotImplementedError
"""


def test_a_team_lives_with_a_baseline(check, backend, path):
    def run(faults, *options):
        target = backend(FAULTS)
        return check(target, "--op", FLIP, "--effort", "quick", "--baseline", path, *options, env={"FAULTS": faults})

    assert run("crash", "--update-baseline").status == 0
    path.write_text(path.read_text().rstrip() + "  # the driver's fault\n")
    red = run("crash offset", "--seed", 1)
    assert red.status == 1
    assert {(*f["traits"], f["known"], f["reason"]) for f in red.findings} == {
        ("0-d", True, "the driver's fault"),
        ("storage offset", False, ""),
    }
    assert "storage offset" in red.output and "0-d" not in red.output
    lost = run("lost")
    assert (lost.status, "no longer supported" in lost.output) == (1, True)
    fixed = run("")
    assert (fixed.status, "Fixed" in fixed.output, len(fixed.results["baseline"]["fixed"])) == (0, True, 1)
