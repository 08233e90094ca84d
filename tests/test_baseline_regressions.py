"""Known faults that get worse, and support that is lost: the rules on made-up results, and then real runs."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import made_up
import pytest
from conftest import BACKENDS, torchparity
from made_up import FLIP

from torchparity.baselines.gate import Gate
from torchparity.baselines.syntax import parse_baseline
from torchparity.settings import Settings


def fault(calls, *traits, kind="value", **fields):
    return made_up.finding(FLIP, kind, *traits, cases=calls, covered=calls, **fields)


def run(*findings, seed=0, effort="normal", **figures):
    counts = replace(made_up.counts(), **{"cases": 1000, "compared": 900, "checksum": "aaaaaa"} | figures)
    return made_up.results(*findings, ops={FLIP: counts}, seed=seed, effort=effort)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "known.txt"


@pytest.fixture
def judge(path):
    def judge(results, update=False, strict=False, again=None, shards=()):
        rerun = again and (lambda ops, scope: again)
        Gate(path, update, strict).apply(results, asdict(Settings("mine")), rerun, shards)
        return results

    return judge


LONG = fault(40, "long", smallest=1000, error_sizes={"0.001": 30, "0.003": 8, "inf": 2})
NAN = fault(10, "NaN", dtypes=("int8", "float16"))
CRASH = fault(25, "empty", kind="crash")
DTYPE = fault(50, "0-d", kind="dtype")
FIRST = [LONG, NAN, CRASH, DTYPE]


@pytest.mark.parametrize(
    ("findings", "figures", "words"),
    [
        (FIRST, {}, None),
        ([fault(41, "long", smallest=1000), *FIRST[1:]], {}, "fails in 41 of 1,000 calls, up from 40"),
        ([replace(LONG, smallest=900), *FIRST[1:]], {}, "from size 900, down from 1,000"),
        ([replace(LONG, error_sizes={"0.001": 37, "0.1": 3}), *FIRST[1:]], {}, "error of up to 0.1, up from 0.003"),
        ([replace(NAN, dtypes=("int8", "int32", "float16")), LONG, CRASH, DTYPE], {}, "now fails in int32 too"),
        (FIRST, {"valid_skipped": 5}, "has 5 calls skipped, up from 0"),
        # A second fault behind an entry, and one fault spreading while another is fixed.
        ([fault(3, "long", "expanded", smallest=1000), *FIRST], {}, "fails in 43 of"),
        ([fault(45, "long", smallest=1000), CRASH, DTYPE], {}, "fails in 45 of"),
        ([replace(CRASH, cases=26), LONG, NAN], {}, "crash error (needs empty) fails in 26"),
        # Improvements: fewer calls, even from another example or with larger errors left, and calls uncovered by a fix.
        ([fault(10, "long", smallest=700, error_sizes={"0.003": 8, "inf": 2}), *FIRST[1:]], {}, None),
        ([fault(2, "long", smallest=1000, error_sizes={"inf": 2}), *FIRST[1:]], {}, None),
        ([fault(60, "long", smallest=20), NAN, CRASH], {}, None),
        ([fault(91, "long", smallest=1000), NAN, CRASH], {}, "fails in 91 of"),
        # Another release planned other cases, or a compiler chose others.
        ([fault(60, "long", smallest=700), *FIRST[1:]], {"checksum": "bbbbbb"}, None),
        ([fault(60, "long", smallest=700), *FIRST[1:]], {"cases": 990}, None),
        ([fault(200, "long", smallest=1000), *FIRST[1:]], {"checksum": "bbbbbb"}, "up from 40 of 1,000"),
        ([replace(LONG, smallest=33), *FIRST[1:]], {"checksum": "bbbbbb"}, "from size 33"),
    ],
)
def test_what_counts_as_worse(judge, path, findings, figures, words):
    judge(run(*FIRST), update=True)
    assert "needs long | fails 40 calls, from 1000 elements, off by 0.003, 2 by more\n" in path.read_text()
    later = judge(run(*findings, **figures))
    assert (later.failed, bool(later.failures)) == (bool(words), bool(words))
    assert (words or "") in later.baseline.worse.get(FLIP, "")
    assert not judge(run(*findings, **figures), update=True).failed
    accepted = path.read_text()
    assert not judge(run(*findings, **figures)).failed
    judge(run(*findings, **figures), update=True)
    assert path.read_text() == accepted


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"unsupported": 101, "unsupported_example": "flip(x, [1])"}, "up from 100, such as flip(x, [1])"),
        ({"unsupported": 30, "unsupported_traits": ("rank 5",)}, "now every call with the trait 'rank 5'"),
        ({"unsupported": 30}, None),
        ({"unsupported": 130, "unsupported_traits": ("rank 5",), "checksum": "bbbbbb"}, None),
        ({"unsupported": 400, "checksum": "bbbbbb"}, "400 of 1,000 calls are unsupported"),
        ({"unsupported": 104, "unsupported_traits": ("rank 5",), "cases": 900}, "'rank 5'"),
    ],
)
def test_what_counts_as_lost(judge, figures, words):
    judge(run(unsupported=100, unsupported_traits=("expanded",)), update=True)
    later = judge(run(**figures))
    assert later.failed == bool(words)
    assert (words or "") in later.baseline.lost.get(FLIP, "")


@pytest.mark.parametrize("figures", [{"unsupported": 10}, {"valid_skipped": 10}])
def test_a_fault_whose_calls_are_not_run_is_not_fixed(judge, path, figures):
    judge(run(NAN), update=True)
    path.write_text(path.read_text().rstrip() + "  # ours\n")
    for update in (False, True, True, False):
        assert judge(run(**figures), update=update).baseline.fixed == []
    assert path.read_text().endswith("| fails 10 calls | not run  # ours\n")
    assert not judge(run(NAN)).failed
    assert len(judge(run()).baseline.fixed) == 1


def test_a_fault_whose_trigger_widened_is_not_fixed_and_keeps_its_reason(judge, path):
    judge(run(fault(10, "expanded")), update=True)
    path.write_text(path.read_text().rstrip() + "  # ours\n")
    wider = judge(run(fault(30, "non-contiguous")))
    assert (wider.failed, wider.baseline.fixed) == (True, [])
    judge(run(fault(30, "non-contiguous")), update=True)
    assert path.read_text().splitlines()[6:] == [
        f"{FLIP} | value error | needs non-contiguous | fails 30 calls  # ours"
    ]


def test_hand_edits(judge, path):
    judge(run(LONG), update=True)
    written = path.read_text()
    for text, later, is_red in [
        (written.replace("40 calls", "50 calls"), [replace(LONG, cases=50)], False),
        (written.replace("40 calls", "50 calls"), [replace(LONG, cases=51)], True),
        (written.partition(" | fails")[0], [fault(900, "long")], False),
        (written + f"{FLIP} | dtype error", [LONG, DTYPE], False),
    ]:
        path.write_text(text)
        assert judge(run(*later)).failed == is_red


def test_warnings_get_worse_only_when_strict(judge):
    judge(run(fault(5, severity="warning")), update=True)
    assert [judge(run(fault(9, severity="warning")), strict=strict).failed for strict in (False, True)] == [False, True]


def test_failures_that_come_and_go_may_vary(judge, path):
    judge(run(fault(5, "intermittent"), LONG), update=True)
    before = path.read_text()
    for update in (False, True):
        assert not judge(run(fault(12, "intermittent"), replace(LONG, covered=43)), update=update).failed
    assert path.read_text() == before
    assert judge(run(fault(300, "intermittent"), LONG)).failed


def test_slight_growth_must_repeat(judge):
    judge(run(fault(40)), update=True)
    assert judge(run(fault(42)), again=run(fault(42))).failed
    assert not judge(run(fault(42)), again=run(fault(39))).failed
    assert judge(run(fault(400)), again=run(fault(390))).failed


def test_a_new_release_may_reach_a_rare_fault(judge):
    judge(run(LONG), update=True)
    assert judge(run(LONG, fault(2, "NaN"))).failed
    changed = judge(run(LONG, fault(2, "NaN"), checksum="bbbbbb"))
    assert (changed.failed, changed.findings[1].discovered, changed.baseline.loosely_compared) == (False, True, [FLIP])
    assert judge(run(LONG, fault(20, "NaN"), checksum="bbbbbb")).failed


@pytest.mark.parametrize("options", [{"seed": 3}, {"effort": "quick"}, {"effort": "deep"}])
def test_other_cases_are_judged_by_the_baselines_own(judge, options):
    def other():
        return run(fault(70), checksum="bbbbbb", **options)

    judge(run(fault(40)), update=True)
    assert not judge(other(), again=run(fault(40))).failed
    assert "new dtype error" in judge(other(), again=run(fault(40), DTYPE)).baseline.worse[FLIP]
    shard = judge(other(), again=run(fault(41)))
    merged = judge(other(), shards=[shard])
    assert "up from 40 (on the baseline's cases" in merged.baseline.worse[FLIP]
    assert (merged.baseline.worse, merged.failures) == (shard.baseline.worse, shard.failures)


def test_an_update_with_another_seed_only_adds_what_it_discovers(judge, path):
    judge(run(LONG), update=True)
    before = path.read_text()
    judge(run(fault(55, "long"), DTYPE, seed=3, checksum="bbbbbb"), update=True, again=run(LONG))
    added = f"{FLIP} | dtype error | needs 0-d | fails 50 calls | with seed 3\n"
    assert added in path.read_text() and path.read_text().replace(added, "") == before
    assert "up from 0" in judge(run(LONG, DTYPE)).baseline.worse[FLIP]


CHANGES = {
    "aten.flip.default": ("worse", "calls, up from"),
    "aten.neg.default": ("worse", "elements"),
    "aten.atan.default": ("worse", "relative error of up to 1, up from 0.003"),
    "aten.sign.default": ("worse", "in int16 too"),
    "aten.ceil.default": ("lost", "calls are unsupported, up from"),
    "aten.floor.default": ("lost", "every call with the trait '0-d'"),
}
RELEASED = Path(__file__).parent / "fixtures" / "91c50d1" / "baseline.txt"


def check(folder, version, *options):
    target, ops = f"{BACKENDS / 'changing.py'}:run", ",".join(CHANGES)
    arguments = "check", target, "--op", ops, "--effort", "quick", "--jobs", 1, "--baseline", "known.txt", *options
    return torchparity(*arguments, cwd=folder, env={"VERSION": version, "COLUMNS": "400"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a baseline that the released version wrote, and this one migrated."""
    folder = tmp_path_factory.mktemp("team")
    shutil.copy(RELEASED, folder / "known.txt")
    assert check(folder, "first", "--out", "first").status == 0
    merge = "merge", "first", "--out", "whole", "--baseline", "known.txt", "--update-baseline"
    assert torchparity(*merge, cwd=folder).status == 0
    return folder


def test_migration_keeps_every_word(folder):
    old, new = (parse_baseline(path.read_text("utf-8"), "file") for path in (RELEASED, folder / "known.txt"))
    assert (new.heading, new.ending, len(new.targets)) == (old.heading, old.ending, 1)
    assert {(e.op, e.reason, e.comments) for e in new.entries} >= {(e.op, e.reason, e.comments) for e in old.entries}
    assert all(getattr(entry, "extent", None) or entry.coverage for entry in new.entries)


def test_an_unchanged_target_leaves_the_file_as_it_is(folder):
    before = (folder / "known.txt").read_bytes()
    assert check(folder, "first", "--update-baseline").status == 0
    assert (folder / "known.txt").read_bytes() == before


def test_improvements_are_green(folder):
    better = check(folder, "better")
    assert (better.status, "Improved" in better.output, "Fixed" in better.output) == (0, True, True)


def test_every_report_says_what_got_worse_with_another_seed_and_in_merge(folder):
    shard = check(folder, "worse", "--seed", 2, "--out", "shard")
    merged = torchparity(
        "merge", "shard", "--out", "whole", "--baseline", "known.txt", cwd=folder, env={"COLUMNS": "400"}
    )
    assert (shard.status, merged.status) == (1, 1)
    outcome = json.loads((folder / "whole" / "results.json").read_text())["baseline"]
    assert outcome["fixed"] == []
    reports = [(folder / "whole" / name).read_text() for name in ("summary.md", "junit.xml", "report.html")]
    for op, (how, words) in CHANGES.items():
        assert words in outcome[how][op]
        assert all(words in text for text in (shard.output, merged.output, *reports))
