"""The HTML report, in a real browser."""

import json
import shutil

import pytest
from conftest import torchparity
from made_up import FLIP, ROLL, counts, finding, results
from playwright.sync_api import expect, sync_playwright

from torchparity.calls.dtypes import COMMON
from torchparity.reports.html import render_html
from torchparity.results import SEVERAL_OPERATORS, BaselineOutcome, ReferenceFault

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.skipif(not BROWSER, reason="no Chromium on PATH"), pytest.mark.xdist_group("browser")]

CRASH = finding(FLIP, "crash", "empty", dtypes=("float32",))
STRIDE = finding(ROLL, "stride", "permuted", severity="warning")
KNOWN = finding(ROLL, "value", "NaN", dtypes=("float16",), known=True, reason="see https://example.org/7.")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Any error in the page, and any request but for the page itself, fails the test."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], offline=True)
    page, problems = context.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.partition("#")[0].endswith(".html") or problems.append(request.url))
    yield page
    context.close()
    assert problems == []


@pytest.fixture
def show(page, tmp_path):
    def show(*runs):
        (tmp_path / "report.html").write_text(render_html({run.target: run for run in runs}), "utf-8")
        page.goto((tmp_path / "report.html").as_uri())

    return show


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    ops = "diagonal_scatter.default,reflection_pad1d.out,index_add.default,add.Tensor,flip.default,addmm.default"
    ops += ",select_scatter.default,nan_to_num.default,histc.default"
    return torchparity("check", "decomp", "--op", ops, "--effort", "quick", cwd=tmp_path_factory.mktemp("real"))


def choose(page, label, value):
    page.get_by_role("combobox", name=label, exact=True).select_option(value)


def cell(page, op, dtype):
    return page.locator(f"[data-op='{op}'] td[data-dtype='{dtype}']")


_OPEN_EACH_CAUSE = """() => [...document.querySelectorAll(".cause")].flatMap((cause) => {
  if (!cause.open) cause.firstChild.click();
  return [...cause.querySelectorAll(".finding")].map((finding) => finding.dataset.id);
})"""
_CLICK_EACH_CELL = f"""() => [...document.querySelectorAll("#map td")].map((cell) => {{
  cell.click();
  const opened = document.querySelector(".finding[open]")?.dataset.id ?? null;
  return [cell.closest("tbody").dataset.op, cell.dataset.dtype, cell.className, opened, ({_OPEN_EACH_CAUSE})()];
}})"""


def listed(page):
    return page.evaluate(_OPEN_EACH_CAUSE)


def state_in(results, op, dtype):
    """What results.json says of a cell: its colour, and its findings."""
    counts = results["ops"][op]
    findings = [f for f in results["findings"] if f["op"] == op and (not dtype or dtype in f["failing_dtypes"])]
    tally = counts["dtypes"].get(dtype, {}) if dtype else counts
    assert findings or not tally.get("failed")
    by_counts = "passed" if tally.get("passed") else "unsupported" if tally.get("unsupported") else ""
    return min((f["severity"] for f in findings), default=by_counts), [f["id"] for f in findings]


def test_a_real_run_opens_on_its_causes_and_broken_operators(page, real_run):
    page.goto((real_run.folder / "report.html").as_uri())
    causes = real_run.results["causes"]
    assert listed(page) == [found for cause in causes for found in cause["findings"]]
    expect(page.locator(".cause")).to_have_count(len(causes))
    broken = list(dict.fromkeys(found["op"].removeprefix("aten.") for found in real_run.findings))
    names = page.locator("#map button").all_text_contents()
    assert (names[: len(broken)], names[-1]) == (broken, "histc.default")


def test_every_cell_of_a_real_run_has_its_colour_and_opens_its_findings(page, real_run):
    page.goto((real_run.folder / "report.html").as_uri())
    cells, results = page.evaluate(_CLICK_EACH_CELL), real_run.results
    for op, dtype, state, opened, shown in cells:
        colour, findings = state_in(results, op, dtype)
        assert (state, opened, sorted(shown)) == (colour, next(iter(findings), None), sorted(findings)), (op, dtype)
    assert {state for _, _, state, _, _ in cells} >= {"error", "warning", "passed", "unsupported"}
    expect(cell(page, "aten.diagonal_scatter.default", "float16")).to_have_class("error")
    expect(page.get_by_role("combobox", name="Dtype")).to_have_value("")


def test_every_filter_of_a_real_run_lists_its_findings(page, real_run):
    page.goto((real_run.folder / "report.html").as_uri())
    for label, field in (("Severity", "severity"), ("Kind", "kind"), ("Dtype", "failing_dtypes")):
        options = page.get_by_role("combobox", name=label, exact=True).locator("option")
        for value in options.evaluate_all("options => options.map((option) => option.value)")[1:]:
            choose(page, label, value)
            wanted = [f["id"] for f in real_run.findings if value == f[field] or value in f["failing_dtypes"]]
            assert sorted(listed(page)) == sorted(wanted), value
        choose(page, label, "")
    choose(page, "Operators", "unchecked")
    expect(page.locator("#map button")).to_have_text(["histc.default"])


def test_a_cell_opens_both_results_and_a_script_to_copy(page, real_run):
    page.goto((real_run.folder / "report.html").as_uri())
    choose(page, "Dtype", "bool")  # it would hide the cell's findings
    cell(page, "aten.diagonal_scatter.default", "float32").click()
    expect(page.locator(".side mark")).to_have_text(["1.0", "2.0"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    found = next(found for found in real_run.findings if found["op"] == "aten.diagonal_scatter.default")
    assert page.evaluate("navigator.clipboard.readText()") == real_run.script(found).read_text()


def test_the_address_restores_the_view_and_back_stays_on_the_page(page, real_run):
    def view():
        chosen = page.locator("#map [aria-current]").evaluate_all("nodes => nodes.map((node) => node.title)")
        return page.locator("#findings").inner_text(), chosen, page.get_by_role("searchbox").input_value()

    page.goto((real_run.folder / "report.html").as_uri())
    views = [view()]
    for step in (
        lambda: page.locator(".cause > summary").nth(1).click(),
        lambda: page.get_by_role("searchbox").press_sequentially("pad"),
        lambda: cell(page, "aten.reflection_pad1d.out", "bfloat16").click(),
    ):
        step()
        views.append(view())
    assert len(set(map(repr, views))) == 4
    expect(page.locator(".finding[open] .listing")).to_be_visible()
    page.reload()
    assert view() == views.pop()
    while views:
        page.go_back()
        expect(page.locator("#findings")).to_have_text(views[-1][0], use_inner_text=True)
        assert view() == views.pop()


@pytest.mark.parametrize("search", ["add", "torch.add", "aten::add", "torch.ops.aten.add.Tensor", " Tensor.add() "])
def test_search_takes_any_spelling_and_puts_the_exact_name_first(page, real_run, search):
    page.goto((real_run.folder / "report.html").as_uri())
    page.get_by_role("searchbox").fill(search)
    expect(page.locator("#map button").first).to_have_text("add.Tensor")
    page.get_by_role("searchbox").fill(f"{search} zzz")
    expect(page.locator("#no-operators")).to_contain_text("No operator matches")
    expect(page.locator("#no-findings")).to_contain_text("zzz")


def test_a_phone_shows_every_cell_and_both_results(page, real_run):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((real_run.folder / "report.html").as_uri())
    cell(page, "aten.reflection_pad1d.out", "float16").click()
    boxes = page.locator("#map td, #map th[scope=col], .side").evaluate_all(
        "nodes => nodes.map((node) => node.getBoundingClientRect())"
    )
    assert all(box["left"] >= 0 and box["right"] <= 390 and box["width"] >= 16 for box in boxes)
    assert all(side.bounding_box()["width"] > 300 for side in page.locator(".side").all())
    expect(page.locator(".side").last).to_be_in_viewport()


_CHANGING = """
def run(op, args, kwargs):
    name, dtype, is_new = op.__name__.partition(".")[0], args[0].dtype, "NEW" in __import__("os").environ
    if is_new and dtype == torch.float16 and name in ("tril", "triu"):
        raise NotImplementedError
    halves = [torch.float16, torch.bfloat16][: 1 + is_new]
    wrong = {"flip": halves, "roll": halves * is_new, "neg": halves * (not is_new)}
    wrong["tril"] = wrong["abs"] = [torch.float16]
    result = op(*args, **kwargs)
    return result + 1 if dtype in wrong.get(name, ()) else result
"""


def test_a_real_comparison_lists_each_kind_of_change(page, tmp_path):
    (tmp_path / "backend.py").write_text(f"import torch\n{_CHANGING}")
    ops = ",".join(f"aten.{name}.default" for name in ("flip", "roll", "neg", "tril", "triu", "abs"))
    for out, env in (("before", {}), ("after", {"NEW": "1"})):
        torchparity("check", "backend.py:run", "--op", ops, "--effort", "quick", "--out", out, cwd=tmp_path, env=env)
    report = torchparity("report", "before", "after", cwd=tmp_path)
    assert "From before to after: 1 new, 1 worse, 1 fixed, 2 no longer checked" in report.output
    runs = [json.loads((tmp_path / out / "results.json").read_text()) for out in ("before", "after")]
    ids = {found["op"].split(".")[1]: found["id"] for run in runs for found in run["findings"]}
    page.goto((tmp_path / "torchparity-report.html").as_uri())
    expect(page.locator("#runs b")).to_have_text(["1. before", "2. after"])
    expect(page.locator("#trends button")).to_have_text(["1 new", "1 worse", "1 fixed", "2 no longer checked"])
    for number, (op, dtype, state, _, _) in enumerate(cells := page.evaluate(_CLICK_EACH_CELL)):
        assert state == state_in(runs[number // (len(cells) // 12) % 2], op, dtype)[0], (op, dtype)
    lost = "no longer checked aten.triu.default unsupported in float16"
    for trend, name, words, others in [
        ("new", "roll", "found in after", [lost]),
        ("worse", "flip", "now fails in bfloat16 too", []),
        ("fixed", "neg", "found in before", []),
        ("no longer checked", "tril", "unsupported in float16", [lost]),
    ]:
        page.locator(f"#trends button[value='{trend}']").click()
        assert listed(page) == [ids[name]]
        expect(page.locator(".finding > summary")).to_contain_text(words)
        expect(page.locator("#operator-changes li")).to_have_text(others)


def test_changes_since_a_baseline(page, show):
    outcome = BaselineOutcome("known.txt", lost={FLIP: "it is no longer supported"}, fixed=[f"{ROLL}  shape error"])
    show(results(CRASH, KNOWN, baseline=outcome))
    expect(page.locator("#trends button")).to_have_text(["1 new", "0 worse", "1 fixed", "1 no longer checked"])
    page.locator("#trends button[value=new]").click()
    assert listed(page) == [CRASH.id]
    expect(page.locator("#operator-changes")).to_contain_text("it is no longer supported")
    page.get_by_role("button", name="Clear").click()
    choose(page, "Baseline", "known")
    assert listed(page) == [KNOWN.id]
    expect(page.locator(".finding p a")).to_have_attribute("href", "https://example.org/7")


def test_a_program_shows_its_operators_in_order(page, show):
    call = "x0 = float32[3]\ny0 = flip(x0, [0])\ny1 = roll(y0, [1])\nreturn y1"
    program = finding(ROLL, call=call, ops=(FLIP, ROLL), first_differing=1, example_traits=(SEVERAL_OPERATORS,))
    show(results(program, programs=counts(1)))
    cell(page, FLIP, "").click()
    expect(page.locator(".program li")).to_have_text(["y0 = flip(x0, [0])", "y1 = roll(y0, [1]) first to differ"])


def test_what_was_not_checked_is_in_view_and_our_own_bug_is_no_pass(page, show):
    show(results(ops={FLIP: counts(), ROLL: counts(lacking=COMMON)}, internal_errors={FLIP: "Traceback"}))
    expect(page.get_by_text("1 operator: the target does not implement it")).to_be_visible()
    expect(page.locator("#runs")).to_contain_text("torchparity itself failed on 1 operator")
    expect(page.locator("#runs .passed")).to_have_count(0)


def test_by_keyboard_alone(page, show):
    show(results(CRASH, STRIDE))
    page.keyboard.press("/")
    page.keyboard.type("default")
    while not page.evaluate("document.activeElement.matches('#map *, body')"):
        page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    assert not page.evaluate("document.activeElement.matches('#map *')")
    page.locator("#map [tabindex='0']").focus()
    for key in ("ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#findings-title")).to_contain_text(f"{ROLL} in float32")
    for key in ("ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowDown", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == STRIDE.script
    page.keyboard.press("Escape")
    expect(page.locator(".cause")).to_have_count(2)


def test_a_targets_words_stay_text(page, show):
    text = "</script><!--<script><img src=x> $data &amp; \u2028 \"'"
    fields = dict.fromkeys(
        ("call", "expected", "actual", "trigger", "stderr", "script", "reason", "stage", "cause"), text
    )
    run = results(finding(text, attachments={".txt": text}, **fields), ops=[text, "__proto__"], target=text)
    run.reference_faults, run.internal_errors = [ReferenceFault(text, "value", text, text)], {text: text}
    show(run)
    page.locator(".cause > summary").click()
    expect(page.locator(".listing pre")).to_have_count(3)
    assert page.locator(".listing pre, .side pre").all_text_contents() == [text] * 5
    assert (page.locator("img").count(), page.locator("script").count(), page.locator("#map tbody").count()) == (
        0,
        2,
        2,
    )


_CONTRASTS = """() => [...document.querySelectorAll("h1, .tag, .faint, .legend b")].map((node) => {
  const light = (colour) => colour.match(/\\d+/g).slice(0, 3).map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, n) => sum + c * [0.2126, 0.7152, 0.0722][n], 0.05);
  const { color, backgroundColor } = getComputedStyle(node);
  const behind = backgroundColor.startsWith("rgba") ? getComputedStyle(document.body).backgroundColor : backgroundColor;
  return light(color) / light(behind);
})"""


def test_both_colour_schemes_are_legible(page, show):
    show(results(CRASH, STRIDE, KNOWN))
    assert max(page.evaluate(_CONTRASTS)) < 1 / 4.5
    page.emulate_media(color_scheme="dark")
    assert min(page.evaluate(_CONTRASTS)) > 4.5


def test_a_large_run_is_drawn_as_it_is_scrolled(page, show):
    ops = [f"aten.op{n}.default" for n in range(2000)]
    findings = [finding(ops[n % 2000], "value", f"trait{n}x") for n in range(5000)]
    show(results(*findings, ops=ops))
    expect(page.locator("h2")).to_have_text(["Causes: 5,000 · Findings: 5,000", "Operators: 2,000"])
    drawn = page.locator(".cause").count()
    assert page.locator("*").count() < 5000
    page.locator("#more-findings").scroll_into_view_if_needed()
    expect(page.locator(".cause")).to_have_count(2 * drawn)
    page.goto(f"{page.url}#finding={findings[400].id}")
    expect(page.locator(".finding[open]")).to_be_in_viewport()
    page.get_by_role("searchbox").fill("trait4999x")
    expect(page.locator("#map button")).to_have_text(["op999.default"])
