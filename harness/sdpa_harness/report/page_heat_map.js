// Draws the heat map. It ignores the filters on its row and column axes, since clicking a cell sets those filters.
const MAX_SIDE = 60;

function tallyCells(checks, view) {
  const others = [...view.filters].filter(([name]) => name !== view.rows && name !== view.columns);
  const [ys, xs, verdicts] = [view.rows, view.columns, "verdict"].map((name) => checks.numbers(name));
  const [lines, columns] = [new Map(), new Set()];
  for (const row of checks.matching(others, view.search)) {
    if (!lines.has(ys[row])) lines.set(ys[row], new Map());
    const cells = lines.get(ys[row]);
    // Checks come worst first, so the first of a cell is its worst.
    if (!cells.has(xs[row])) cells.set(xs[row], { worst: row, count: 0, ran: 0, sameVerdict: 0 });
    const cell = cells.get(xs[row]);
    cell.count += 1;
    if (checks.value("executed", row)) cell.ran += 1;
    if (verdicts[row] === verdicts[cell.worst]) cell.sameVerdict += 1;
    columns.add(xs[row]);
  }
  return { lines, columns };
}

function drawCell(parent, checks, { worst, count, ran, sameVerdict }) {
  const verdict = checks.value("verdict", worst);
  const { style, one, many } = checks.verdicts[verdict];
  const ratio = verdict === "pass" ? checks.value("ratio", worst) : null;
  const button = add(parent, "button", "", style);
  const countText = `${formatNumber(sameVerdict)} ${sameVerdict === 1 ? one : many}`;
  add(button, "b", ratio === null ? countText : errorText(ratio));
  add(button, "span", `${formatNumber(ran)} of ${formatNumber(count)} ran`);
  button.style.setProperty("--depth", verdict === "pass" ? Math.min(ratio ?? 0, 1) : sameVerdict / count);
  button.tabIndex = -1;
  return button;
}

function drawHeatMap(checks, view) {
  const table = byId("heat");
  const focused = table.contains(document.activeElement) && document.activeElement.dataset.cell;
  const { lines, columns } = tallyCells(checks, view);
  const [rowNames, columnNames] = [checks.values(view.rows), checks.values(view.columns)];
  const shown = (numbers, names) =>
    [...numbers].slice(0, MAX_SIDE).sort((one, other) => compareNaturally(names[one], names[other]));
  const [ys, xs] = [shown(lines.keys(), rowNames), shown(columns, columnNames)];
  const isCut = Math.max(lines.size, columns.size) > MAX_SIDE;
  byId("cut").textContent = isCut ? `A side shows only the ${MAX_SIDE} values with the worst checks.` : "";

  table.replaceChildren();
  if (!lines.size) return;
  const head = add(table, "tr");
  const addLabel = (line, scope, text) => add(Object.assign(add(line, "th"), { scope }), "div", text);
  addLabel(head, "", `${view.rows} \\ ${view.columns}`).className = "quiet";
  for (const x of xs) addLabel(head, "col", columnNames[x]);
  for (const y of ys) {
    const line = add(table, "tr");
    addLabel(line, "row", rowNames[y]);
    for (const x of xs) {
      const [place, cell] = [add(line, "td"), lines.get(y).get(x)];
      if (!cell) continue;
      const button = drawCell(place, checks, cell);
      const filters = [[view.rows, rowNames[y]], [view.columns, columnNames[x]]];
      const isChosen = filters.every(([name, value]) => view.filters.get(name) === value);
      button.dataset.cell = `${y},${x}`;
      button.setAttribute("aria-pressed", isChosen);
      button.onclick = () => changeView(filters.map(([name, value]) => [name, isChosen ? null : value]));
    }
  }
  const again = focused && table.querySelector(`[data-cell="${focused}"]`);
  // The map opens on the chosen cell, or else on the first one of the worst colour.
  const wanted = ["[aria-pressed=true]", ...Object.values(checks.verdicts).map(({ style }) => `.${style}`)];
  const pageTop = scrollY;
  enterAt(again || wanted.map((selector) => table.querySelector(selector)).find(Boolean));
  scrollTo(scrollX, pageTop); // Only the map scrolls, since the reader may be elsewhere on the page.
  if (again) again.focus({ preventScroll: true });
}

const currentCell = () => byId("heat").querySelector("[tabindex='0']");

// Makes a cell the map's one stop for Tab, and scrolls it into view, clear of the labels.
function enterAt(cell) {
  if (!cell) return;
  currentCell()?.setAttribute("tabindex", -1);
  cell.tabIndex = 0;
  const corner = byId("heat").rows[0].cells[0];
  byId("map").style.scrollPadding = `${corner.offsetHeight}px 0 0 ${corner.offsetWidth}px`;
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Left and right stay in a row. Up and down go to the nearest cell of the next row, so gaps cut no cell off.
function moveInHeatMap(event) {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const from = event.target.closest("td");
  if (!step || !from || event.altKey || event.metaKey) return;
  event.preventDefault();
  const [next] = [...byId("heat").querySelectorAll("td:has(button)")]
    .map((to) => ({ to, y: to.parentElement.rowIndex - from.parentElement.rowIndex, x: to.cellIndex - from.cellIndex }))
    .filter(({ y, x }) => (y ? y * step[0] : x * step[1]) > 0)
    .sort((one, other) => Math.abs(one.y) - Math.abs(other.y) || Math.abs(one.x) - Math.abs(other.x));
  next?.to.firstChild.focus({ preventScroll: true });
  enterAt(next?.to.firstChild);
}
