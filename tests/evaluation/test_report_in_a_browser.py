"""The report in Chromium, at a desktop's width and at a phone's."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from reports import GPU, SOLVED, save, save_sweep, save_training, sudokus

from diffcanvas.evaluation import report

BROWSER = os.environ.get("DIFFCANVAS_BROWSER") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium, or DIFFCANVAS_BROWSER")
MARKUP = "<img src=x onerror=alert(1)><!--<script>"

# What a reader could not see whole: it is outside the window or its panel, scrolls, is tiny, or
# stands in a chart over other text or the data.
CUT_OFF = """() => {
  const found = [], name = (x) => `${x.tagName} ${x.textContent.slice(0, 40)}`;
  const box = (x) => x.getBoundingClientRect();
  const inside = (a, b) => a.left >= b.left - 1 && a.right <= b.right + 1;
  const meet = (a, b) =>
    a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  const shown = (x) => x.checkVisibility({ opacityProperty: true }) && box(x).width;
  if (document.documentElement.scrollWidth > innerWidth) found.push("the page scrolls");
  for (const x of document.querySelectorAll("body *:not(svg *), svg text")) {
    if (!shown(x)) continue;
    if (!inside(box(x), box(x.parentElement.closest("svg, .panel, body")))) found.push(name(x));
    if (x instanceof HTMLElement && x.clientWidth && x.scrollWidth > x.clientWidth + 1)
      found.push(`scrolls: ${name(x)}`);
    if (parseFloat(getComputedStyle(x).fontSize) < 12) found.push(`tiny: ${name(x)}`);
  }
  for (const plot of document.querySelectorAll(".plot")) {
    const texts = [...plot.querySelectorAll("text")].filter(shown);
    const data = [...plot.querySelectorAll(".mark-line path")];
    const legend = plot.parentElement.querySelector(".legend");
    for (const x of [legend, ...texts]) {
      if (x.textContent.includes("…")) found.push(`shortened: ${name(x)}`);
      if (box(x).bottom > box(plot).bottom + 1) found.push(`below: ${name(x)}`);
      if ([...texts, ...data].some((y) => y !== x && meet(box(x), box(y))))
        found.push(`covers: ${name(x)}`);
    }
  }
  return found;
}"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    a, b = root / MARKUP, root / ("a_long_name_with_no_space" * 4)
    puzzles = sudokus([17 + i % 33 for i in range(99)])
    texts = [(f"</script>{MARKUP} {'word ' * 30}{i}", "x" * 200) for i in range(25)]
    save_training(a, 0.01, data="/a/long/path" * 12)
    save_training(b, 0.003, steps=500)
    save(a, puzzles, {"margin": range(70), "margin16": range(50), "search1000": range(99)})
    save(a, puzzles, {"margin": range(20)}, step=50)
    save(b, puzzles, {"margin": ["12", *(answer for _, answer in puzzles[1:])]}, hardware=GPU)
    save(b, texts, {"margin": range(2)}, source="/data/" + "long" * 30 + ".jsonl")
    save_sweep(a)
    report.write([a, b], root / "report.html")
    return root / "report.html"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so not even a faulty page would reach a server.
        yield playwright.chromium.launch(
            executable_path=BROWSER, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def open_at(browser, file):
    """Afterwards, there must have been no message in the console and no other request."""
    page, events = browser.new_page(), []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(str(event)))
    page.on("request", lambda request: events.append(request.url))

    def open_at(width):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(file.as_uri())
        return page

    yield open_at
    page.close()
    assert events == [file.as_uri()]


@pytest.mark.parametrize("width", [1280, 390])
def test_all_of_it_is_drawn_and_nothing_is_cut_off(open_at, width):
    page = open_at(width)
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    charts = page.locator(".chart").count()
    assert charts > 15
    expect(page.locator(".plot > svg:has(.mark-symbol path)")).to_have_count(charts, timeout=60_000)
    assert page.evaluate(CUT_OFF) == []
    assert page.locator("img").count() == 0
    expect(page.locator(".legend").first).to_contain_text(MARKUP)
    # A prediction has a column that is wide enough to read, not one of two letters.
    assert page.locator(".answers:not(.sudoku) dd").nth(2).bounding_box()["width"] > 280
    stacked = page.locator(".fitted").nth(2).evaluate("(x) => x.classList.contains('stacked')")
    assert stacked == (width == 390)


def test_a_reader_pages_filters_hovers_and_hides_a_line(open_at):
    page = open_at(1280)
    listing = page.locator(".listing").first
    rows, count = listing.locator("li b"), listing.locator("output")
    for _ in range(4):
        listing.get_by_text("Next").click()
    expect(count).to_have_text("25 to 29 of 29")
    expect(rows).to_have_text([f"Row {n}" for n in range(95, 100)])
    expect(listing.get_by_text("Next")).to_be_disabled()
    listing.get_by_label("Filter").fill("ROW 83")
    expect(rows).to_have_text(["Row 83"])
    differing = sum(a != b for a, b in zip(SOLVED, SOLVED[::-1], strict=True))
    expect(listing.locator(".bad")).to_have_count(differing)
    listing.get_by_label("Filter").fill("no such text")
    expect(count).to_have_text("No match")

    for title, levels in {"at fixed rates": "58.2 102", "the budget": "16 64 1,000"}.items():
        chart = page.locator(".chart", has_text=title).first
        expect(chart.locator(".role-axis-label").first.locator("text")).to_have_text(levels.split())
    expect(symbols := chart.locator(".mark-symbol path")).to_have_count(4)
    symbols.first.hover(force=True)
    expect(page.locator("#vg-tooltip-element")).to_contain_text(f"{MARKUP}: margin16")
    expect(page.locator("#vg-tooltip-element")).to_contain_text("50.51%")
    chart.get_by_role("checkbox").first.uncheck()
    expect(symbols).to_have_count(2)
