"""The HTML report, in a real browser."""

import shutil

import pytest
from made_up import FLIP, ROLL, counts, finding, results
from playwright.sync_api import expect, sync_playwright

from torchparity.calls.dtypes import COMMON
from torchparity.reports.html import render_html
from torchparity.results import BaselineOutcome, ReferenceFault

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
    page.on("request", lambda request: "report.html" in request.url or problems.append(request.url))
    yield page
    context.close()
    assert problems == []


@pytest.fixture
def show(page, tmp_path):
    def show(*runs):
        (tmp_path / "report.html").write_text(render_html({run.target: run for run in runs}), "utf-8")
        page.goto((tmp_path / "report.html").as_uri())

    return show


def test_a_real_run_from_the_map_to_the_clipboard(page, check, backend):
    target = backend("if args[0].dtype == torch.float16:\n    return op(*args) * 2")
    run = check(target, "--op", FLIP, "--effort", "quick")
    (found,) = run.findings
    page.goto((run.folder / "report.html").as_uri())
    expect(page.locator("#map td.error")).to_have_count(2)  # overall, and float16
    page.locator("#map td[data-dtype=float32]").click()
    expect(page.locator(".finding")).to_have_count(0)
    page.locator("#map td.error[data-dtype=float16]").click()
    expect(page.locator(".side mark")).to_have_text(["1.0", "2.0"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == run.script(found).read_text()


def test_filters_and_search(page, show):
    ops = {FLIP: counts(1), ROLL: counts(2), "aten.abs.default": counts(lacking=COMMON)}
    show(results(CRASH, STRIDE, KNOWN, ops=ops, baseline=BaselineOutcome("known.txt")))
    for label, value, kinds, operators in [
        ("Severity", "warning", ["stride"], ["roll.default"]),
        ("Kind", "crash", ["crash"], ["flip.default"]),
        ("Baseline", "known", ["value"], ["roll.default"]),
        ("Dtype", "float16", ["value"], ["abs.default", "flip.default", "roll.default"]),
        ("Operators", "unchecked", ["crash", "stride", "value"], ["abs.default"]),
    ]:
        page.get_by_role("combobox", name=label, exact=True).select_option(value)
        expect(page.locator("#map button")).to_have_text(operators)
        assert [
            text.split("default ")[1].split()[0] for text in page.locator("#list summary").all_inner_texts()
        ] == kinds
        page.get_by_role("button", name="Clear").click()
    page.get_by_role("searchbox").fill(" nan  ROLL")
    page.reload()  # the address holds the filters
    expect(page.locator(".finding p a")).to_have_attribute("href", "https://example.org/7")


def test_what_was_not_checked_is_in_view_and_our_own_bug_is_no_pass(page, show):
    show(results(ops={FLIP: counts(), ROLL: counts(lacking=COMMON)}, internal_errors={FLIP: "Traceback"}))
    expect(page.get_by_text("1 operator: the target does not implement it")).to_be_visible()
    expect(page.locator("#runs")).to_contain_text("torchparity itself failed on 1 operator")
    expect(page.locator("#runs .passed")).to_have_count(0)


def test_by_keyboard_alone(page, show):
    show(results(CRASH, STRIDE))
    page.keyboard.press("/")
    page.keyboard.type("default")
    while not page.evaluate("document.activeElement.matches('#map button, body')"):
        page.keyboard.press("Tab")
    for key in ("ArrowDown", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".finding[open] > summary")).to_be_focused()
    expect(page.locator(".listing")).to_be_visible()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == STRIDE.script
    page.keyboard.press("Escape")
    expect(page.locator(".finding")).to_have_count(2)


def test_runs_side_by_side(page, show):
    show(results(CRASH, STRIDE, target="old"), results(STRIDE, target="new"), results(ops=[ROLL], target="part"))
    expect(page.locator(f"[data-op='{FLIP}'] [data-dtype=float32]")).to_have_text(["✕", "✓", ""])
    expect(page.locator("#list summary").first.locator("div .tag")).to_have_text(
        ["old: found", "new: not found", "part: not checked"]
    )
    show(results(CRASH, STRIDE, target="old"), results(STRIDE, target="new"))
    page.get_by_role("combobox", name="Runs").select_option("differ")
    expect(page.locator(".finding > summary code")).to_have_text([FLIP])


def test_a_targets_words_stay_text(page, show):
    text = "</script><!--<script><img src=x> $data &amp; \u2028 \"'"
    fields = dict.fromkeys(("call", "expected", "actual", "trigger", "stderr", "script", "reason", "stage"), text)
    run = results(finding(text, attachments={".txt": text}, **fields), ops=[text, "__proto__"], target=text)
    run.reference_faults, run.internal_errors = [ReferenceFault(text, "value", text, text)], {text: text}
    show(run)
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
    show(results(*(finding(ops[n % 2000], "value", f"trait{n}x") for n in range(5000)), ops=ops))
    expect(page.locator("h2")).to_have_text(["Operators: 2,000", "Findings: 5,000"])
    drawn = page.locator(".finding").count()
    assert page.locator("*").count() < 5000
    page.locator("#more-findings").scroll_into_view_if_needed()
    expect(page.locator(".finding")).to_have_count(2 * drawn)
    page.get_by_role("searchbox").fill("trait4999x")
    expect(page.locator("#map button")).to_have_text(["op999.default"])
