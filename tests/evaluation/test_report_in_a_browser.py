"""The report in Chromium, at a desktop's width and on a phone, in light and in dark mode."""

import json
import math
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from reports import GPU, SOLVED, save, save_sweep, save_training, sudokus

from diffcanvas.common.intervals import wilson
from diffcanvas.common.storage.files import write_lines
from diffcanvas.evaluation import CountdownScorer, report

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

# Text with less contrast than WCAG asks for, 4.5, and lines with less than 2.5.
FAINT = """() => {
  const parts = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
  const light = (colour) =>
    [0.2126, 0.7152, 0.0722].reduce((sum, w, i) => sum + w * linear(parts(colour)[i] / 255), 0.05);
  const ground = (x) => {
    const colour = getComputedStyle(x).backgroundColor;
    return parts(colour)[3] === 0 ? ground(x.parentElement) : colour;
  };
  const found = new Set();
  for (const x of document.querySelectorAll("body *:not(svg *), svg text, .mark-line path")) {
    const isLine = x.tagName === "path", style = getComputedStyle(x);
    const hasText = [...x.childNodes].some((y) => y.nodeType === 3 && y.data.trim());
    if (!x.checkVisibility() || x.disabled || !(isLine || hasText)) continue;
    const own = isLine ? style.stroke : x instanceof SVGElement ? style.fill : style.color;
    const [low, high] = [own, ground(x)].map(light).sort((a, b) => a - b);
    if (high / low < (isLine ? 2.5 : 4.5)) found.add(`${x.tagName} ${own} on ${ground(x)}`);
  }
  return [...found];
}"""

# The charts in which a point lies beyond the last tick, or far beyond the last label.
BEYOND_THE_TICKS = """() => [...document.querySelectorAll(".plot")].filter((plot) => {
  const data = (selector, root) => [...root.querySelectorAll(selector)].map((x) => x.__data__);
  const points = data(".mark-symbol path", plot);
  return [...plot.querySelectorAll(".role-axis-label")].some((axis, index) => {
    const field = "xy"[index], all = data("text", axis), shown = all.filter((x) => x.opacity);
    const values = points.map((x) => x.datum[field]);
    if (typeof values[0] !== "number") return shown.length < all.length;
    const ticks = all.map((x) => x.datum.value);
    const hidden = all.slice(-2).every((x) => !x.opacity);
    return hidden || values.some((x) => x < Math.min(...ticks) || x > Math.max(...ticks));
  });
}).map((plot) => plot.parentElement.firstElementChild.textContent)"""
PUZZLES = sudokus([17 + i % 33 for i in range(99)])
SMALL = [
    (" ".join(x), " ".join("1234341223414123")) for x in ("1004301003400103", "0234301223014120")
]
SUMS = [(f"1,2,{n},{n + 3}", f"1+2=3,3+{n}={n + 3}") for n in range(3, 9)]


def save_other_tasks(folder):
    """4×4 Sudoku, Countdown with pass@k, and figures that are not finite."""
    save(folder, SMALL, {"margin": range(1)}, source="/data/small.csv")
    answers = {"margin": range(3), "margin4": range(1)}
    result = save(folder, SUMS, answers, scorer=CountdownScorer(), source="/data/sums.csv")
    metrics = json.loads((result / "metrics.json").read_text())
    metrics["margin"] |= {"samples": 8, "distinct_answers": 2.5, "odd": math.nan}
    for name in ("pass_at_k", "pass_at_1", "majority_accuracy"):
        metrics["margin"] |= {name: 5 / 6, f"{name}_low": wilson(5, 6)[0], f"{name}_high": 0.97}
    metrics["margin4"] |= {"output_tokens_per_second": math.inf, "accuracy_high": math.nan}
    (result / "metrics.json").write_text(json.dumps(metrics))
    losses = [{"step": n, "losses/total": x} for n, x in enumerate((66.0, 3.0, math.inf, math.nan))]
    write_lines(folder / "training.jsonl", losses)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    a, b = root / MARKUP, root / ("a_long_name_with_no_space" * 4)
    puzzles = PUZZLES
    texts = [(f"</script>{MARKUP} {'word ' * 30}{i}", "x" * 200) for i in range(25)]
    save_training(a, 0.01, data="/a/long/path" * 12)
    save_training(b, 0.003, steps=500)
    save(a, puzzles, {"margin": range(70), "margin16": range(50), "search1000": range(99)})
    save(a, puzzles, {"margin": range(20)}, step=50)
    save(b, puzzles, {"margin": ["12", *(answer for _, answer in puzzles[1:])]}, hardware=GPU)
    save(b, texts, {"margin": range(2)}, source="/data/" + "long" * 30 + ".jsonl")
    save_sweep(a)
    for seed in (1, 2):
        save_training(root / "seeds" / str(seed), steps=30 * seed, seed=seed)
        save(root / "seeds" / str(seed), texts, {"margin": range(5 * seed)})
        losses = [{"step": n, "losses/total": seed / (n + 1)} for n in range(30 * seed)]
        write_lines(root / "seeds" / str(seed) / "training.jsonl", losses)
    save_other_tasks(root / "others")
    report.write([a, b, root / "seeds", root / "others"], root / "report.html")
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
    pages, events = [], []

    def open_at(width, **options):
        size, is_phone = {"width": width, "height": 900}, width < 600
        page = browser.new_page(viewport=size, has_touch=is_phone, is_mobile=is_phone, **options)
        pages.append(page)
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(str(event)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_at
    for page in pages:
        page.close()
    assert set(events) == {file.as_uri()}


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (320, "dark")])
def test_all_of_it_is_drawn_and_can_be_read(open_at, width, scheme):
    page = open_at(width, color_scheme=scheme)
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    charts = page.locator(".chart").count()
    assert charts > 15
    expect(page.locator(".plot > svg:has(.mark-symbol path)")).to_have_count(charts, timeout=60_000)
    assert page.evaluate(CUT_OFF) == page.evaluate(FAINT) == page.evaluate(BEYOND_THE_TICKS) == []
    ground = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(ground[4:].split(",")[0]) < 64) == (scheme == "dark")
    loss = page.locator("#training .chart").first
    expect(loss.locator(".mark-area path")).to_have_count(2)  # The seeds' two losses.
    expect(loss).to_contain_text("not finite are left out: 2 of others")
    expect(page.locator(".table", has_text="Over several samples")).to_contain_text("83.3%")
    expect(page.locator(".answers .side-4").first.locator("i")).to_have_count(16)
    expect(
        page.locator("section", has_text="sums.csv").last.locator(".answers").first
    ).to_contain_text("fault")
    assert page.locator("img").count() == 0
    expect(page.locator(".legend").first).to_contain_text(MARKUP)
    # A prediction has a column that is wide enough to read, not one of two letters.
    assert page.locator(".answers:not(.sudoku) dd").nth(2).bounding_box()["width"] > 250
    stacked = page.locator(".fitted").nth(2).evaluate("(x) => x.classList.contains('stacked')")
    assert stacked == (width == 320)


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


def test_a_tap_near_a_point_gives_its_figures_and_a_curve_has_a_table(open_at):
    page = open_at(320)
    chart = page.locator(".chart", has_text="the budget").first
    (symbol := chart.locator(".mark-symbol path").first).scroll_into_view_if_needed()
    box = symbol.bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] + 5, box["y"] + box["height"] / 2)
    expect(chart.locator(".readout")).to_contain_text("Passes allowed for a canvas: 16")
    expect(chart.locator(".readout")).to_contain_text("Accuracy: 50.51%")
    loss = page.locator("#training .chart").first
    loss.get_by_text("Figures", exact=True).tap()
    expect(loss.locator("tbody tr").first).to_contain_text("1.01")


def test_a_reader_steps_through_every_pass_of_a_right_and_of_a_wrong_answer(open_at):
    page = open_at(1280)
    for kind in ("right", "wrong"):
        trace = page.locator(".trace", has_text=f"a {kind} answer").first
        trace.evaluate("(x) => (x.open = true)")
        count, cells = trace.locator(".pager output"), trace.locator(".canvas i")
        expect(count).to_have_text("Pass 1 of 81")
        trace.get_by_role("slider").fill("78")
        trace.get_by_text("Next").click()
        expect(count).to_have_text("Pass 80 of 81")
        expect(cells).to_have_class(["kept"] * 79 + ["revealed", "masked"])
        expect(cells).to_have_text(list(SOLVED))
        trace.get_by_text("Previous").click()
        expect(trace.locator(".canvas .masked")).to_have_count(2)
    expect(page.locator(".tokens").first.locator("span")).to_have_text(["<b>", " a", "\n"])


def test_the_filter_takes_a_puzzle_as_a_file_spells_it_and_survives_going_back(open_at):
    page, (puzzle, solution) = open_at(1280), (x.replace(" ", "") for x in PUZZLES[82])
    listing = page.locator(".listing").first
    box, rows = listing.get_by_label("Filter"), listing.locator("li b")
    dotted = puzzle.replace("0", ".")
    for spelling in (f" {puzzle} ", " ".join(dotted), f"{dotted},{solution}", dotted):
        box.fill("no such text")
        box.fill(spelling)
        expect(rows).to_have_text(["Row 83"])
    page.locator(".chart").first.get_by_role("checkbox").first.uncheck()
    page.goto("about:blank")
    page.go_back()
    expect(box).to_have_value(dotted)
    expect(rows).to_have_text(["Row 83"])
    expect(page.locator(".chart").first.locator(".mark-line path")).to_have_count(1)
