// Every figure and answer is already in the page. This draws the charts and grids, pages the
// answers, and stacks a table that is too wide for its place.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function onWidth(element, action) {
  let width = 0; // As it stays while the element is folded away.
  new ResizeObserver(() => {
    if (element.clientWidth && element.clientWidth !== width) {
      width = element.clientWidth;
      requestAnimationFrame(action);
    }
  }).observe(element);
}

function setUpChart(figure) {
  const plot = figure.querySelector(".plot");
  const boxes = all(".legend input", figure);
  let drawing = Promise.resolve();

  async function redraw(previous) {
    previous?.finalize();
    const spec = JSON.parse(figure.querySelector("script").textContent);
    spec.data.values = spec.data.values.filter((line) => boxes[line.series].checked);
    if (!spec.data.values.length) return plot.replaceChildren();
    const size = { width: plot.clientWidth, height: plot.clientHeight };
    // With `ast`, Vega interprets its expressions. The page's policy forbids compiling them.
    const options = { mode: "vega-lite", renderer: "svg", actions: false, ast: true };
    return vegaEmbed(plot, { ...spec, ...size }, options);
  }

  const draw = () => (drawing = drawing.then(redraw));
  onWidth(plot, draw);
  figure.querySelector(".legend").addEventListener("change", draw);
}

function drawGrids(answer) {
  const [puzzle, reference, prediction] = all("dd", answer);
  const clues = puzzle.textContent;
  for (const field of [reference, prediction]) {
    const digits = field.textContent;
    if (field.children.length || digits.length !== clues.length) continue;
    const cells = [...digits].map((digit, place) => {
      const cell = document.createElement("i");
      cell.textContent = digit;
      if (digit !== reference.textContent[place]) cell.className = "bad";
      else if (clues[place] !== "0") cell.className = "given";
      return cell;
    });
    field.className = `grid side-${Math.sqrt(cells.length)}`;
    field.replaceChildren(...cells);
  }
}

function setUpListing(listing) {
  const list = listing.querySelector(".answers");
  const [filter, count, previous, next] = listing.querySelector(".pager").children;
  const sudoku = list.classList.contains("sudoku");
  const answers = [...list.children];
  const size = sudoku ? 6 : 10;
  let texts;
  let found = answers;
  let start = 0;

  function show(first) {
    start = first;
    const page = found.slice(start, start + size);
    list.replaceChildren(...page);
    if (sudoku) page.forEach(drawGrids);
    const [from, to, total] = [start + 1, start + page.length, found.length].map((n) =>
      n.toLocaleString("en"),
    );
    count.value = found.length ? `${from} to ${to} of ${total}` : "No match";
    previous.disabled = start === 0;
    next.disabled = start + size >= found.length;
  }

  filter.addEventListener("input", () => {
    const text = (answer) => all("p, dd", answer).map((part) => part.textContent);
    texts ??= answers.map((answer) => text(answer).join("\n").toLowerCase());
    const wanted = filter.value.toLowerCase();
    found = answers.filter((_, index) => texts[index].includes(wanted));
    show(0);
  });
  previous.addEventListener("click", () => show(start - size));
  next.addEventListener("click", () => show(start + size));
  show(0);
  list.classList.add("paged");
}

function fit(box) {
  box.classList.remove("stacked");
  box.classList.toggle("stacked", box.scrollWidth > box.clientWidth);
}

all(".listing").forEach(setUpListing);
all(".traced.sudoku li").forEach(drawGrids);
all(".fitted").forEach((box) => onWidth(box, () => fit(box)));
all(".chart").forEach(setUpChart);
