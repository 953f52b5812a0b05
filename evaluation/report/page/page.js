// Every figure and answer is already in the page. This draws the charts and grids, pages the
// answers, steps through passes, and stacks a table that is too wide for its place.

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

// After Back, a browser fills the controls in again, and need not send an event for that.
function onValue(control, action) {
  control.addEventListener("input", action);
  addEventListener("pageshow", () => setTimeout(action));
}

function nearestPoint(plot, { clientX, clientY }) {
  const distance = (symbol) => {
    const { x, y, width, height } = symbol.getBoundingClientRect();
    return Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
  };
  const found = all(".mark-symbol path", plot).map((symbol) => [distance(symbol), symbol]);
  return found.sort((a, b) => a[0] - b[0])[0]?.[1];
}

function setUpChart(figure) {
  const plot = figure.querySelector(".plot");
  const boxes = all(".legend input", figure);
  let drawing = Promise.resolve();
  let drawn;

  async function redraw(previous) {
    previous?.finalize();
    const spec = JSON.parse(figure.querySelector("script").textContent);
    spec.data.values = spec.data.values.filter((line) => boxes[line.series].checked);
    if (!spec.data.values.length) return plot.replaceChildren();
    const size = { width: plot.clientWidth, height: plot.clientHeight };
    // With `ast`, Vega interprets its expressions. The page's policy forbids compiling them.
    const options = { mode: "vega-lite", renderer: "svg", actions: false, ast: true };
    options.tooltip = matchMedia("(hover: hover)").matches;
    return vegaEmbed(plot, { ...spec, ...size }, options);
  }

  function draw() {
    const state = [plot.clientWidth, ...boxes.map((box) => box.checked)].join();
    if (plot.clientWidth && state !== drawn) drawing = drawing.then(redraw);
    drawn = state;
  }

  onWidth(plot, draw);
  onValue(figure.querySelector(".legend"), draw);
  // A finger cannot hover, and seldom hits a point. Vega keeps a mark's tooltip on its element.
  plot.addEventListener("click", (event) => {
    const figures = Object.entries(nearestPoint(plot, event)?.__data__.tooltip ?? {});
    figure.querySelector(".readout").value = figures
      .filter(([, text]) => text && text !== "null")
      .map((pair) => pair.join(": "))
      .join(" · ");
  });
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

// Drops the differences in case and spacing between a user's file and the page.
const plain = (text) =>
  text.toLowerCase().replace(/\s+/g, " ").replace(/ ?([^\p{L}\p{N} ]) ?/gu, "$1").trim();

// Returns a puzzle's digits, with any of the blanks and separators that `convert` reads.
function asDigits(text) {
  const cells = text.replace(/[\s,;:|!/+="'()[\]\u2500-\u257f]/g, "").replace(/[._*xX?·-]/g, "0");
  return /^[0-9]+$/.test(cells) ? cells : null;
}

function setUpListing(listing) {
  const list = listing.querySelector(".answers");
  const [filter, count, previous, next] = listing.querySelector(".pager").children;
  const sudoku = list.classList.contains("sudoku");
  const answers = [...list.children];
  const size = sudoku ? 6 : 10;
  let texts;
  let searched = "";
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

  function search() {
    if (filter.value === searched) return;
    searched = filter.value;
    const parts = (answer) => all("p, dd", answer).map((part) => plain(part.textContent));
    texts ??= answers.map(parts);
    const [wanted, digits] = [plain(searched), sudoku && asDigits(searched)];
    // A pasted line may have the solution beside the puzzle, which is the second part.
    const matches = (own) =>
      own.some((part) => part.includes(wanted)) ||
      (digits && (own[1].includes(digits) || digits.includes(own[1])));
    found = answers.filter((_, index) => matches(texts[index]));
    show(0);
  }

  onValue(filter, search);
  previous.addEventListener("click", () => show(start - size));
  next.addEventListener("click", () => show(start + size));
  show(0);
  list.classList.add("paged");
}

function setUpStepper(stepper) {
  const { states, passes } = JSON.parse(stepper.querySelector("script").textContent);
  const [slider, count, previous, next] = stepper.querySelector(".pager").children;
  const [canvas, readout] = all(".canvas, .readout", stepper);

  function token([text, state, sure]) {
    const element = document.createElement(canvas.classList.contains("grid") ? "i" : "span");
    element.textContent = text;
    element.className = states[state];
    element.title = sure === null ? states[state] : `${states[state]}, ${sure}% sure`;
    element.style.setProperty("--sure", `${sure ?? 0}%`);
    return element;
  }

  function show(index = slider.valueAsNumber) {
    const positions = []; // A pass lists only what it changed.
    for (const [, size, ...changes] of passes.slice(0, index + 1)) {
      positions.length = size;
      for (let i = 0; i < changes.length; i += 4) positions[changes[i]] = changes.slice(i + 1, i + 4);
    }
    canvas.replaceChildren(...positions.map(token));
    slider.value = index;
    count.value = `Pass ${passes[index][0]} of ${passes.at(-1)[0]}`;
    readout.value = "";
    previous.disabled = index === 0;
    next.disabled = index === passes.length - 1;
  }

  onValue(slider, () => show());
  previous.addEventListener("click", () => show(slider.valueAsNumber - 1));
  next.addEventListener("click", () => show(slider.valueAsNumber + 1));
  canvas.addEventListener("click", ({ target }) => {
    readout.value = target.title && `${target.textContent}: ${target.title}`;
  });
  show();
}

function fit(box) {
  box.classList.remove("stacked");
  box.classList.toggle("stacked", box.scrollWidth > box.clientWidth);
}

all(".listing").forEach(setUpListing);
all(".traced.sudoku li").forEach(drawGrids);
all(".stepper").forEach(setUpStepper);
all(".fitted").forEach((box) => onWidth(box, () => fit(box)));
all(".chart").forEach(setUpChart);
