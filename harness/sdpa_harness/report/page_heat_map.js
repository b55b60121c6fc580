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
    if (!cells.has(xs[row])) cells.set(xs[row], { worst: row, count: 0, sameVerdict: 0 });
    const cell = cells.get(xs[row]);
    cell.count += 1;
    if (verdicts[row] === verdicts[cell.worst]) cell.sameVerdict += 1;
    columns.add(xs[row]);
  }
  return { lines, columns };
}

function drawCell(parent, checks, { worst, count, sameVerdict }) {
  const verdict = checks.value("verdict", worst);
  const { style, one, many } = checks.verdicts[verdict];
  const ratio = verdict === "pass" ? checks.value("ratio", worst) : null;
  const button = add(parent, "button", "", style);
  const countText = `${formatNumber(sameVerdict)} ${sameVerdict === 1 ? one : many}`;
  add(button, "b", ratio === null ? countText : errorText(ratio));
  add(button, "span", `${ratio === null ? "of" : "in"} ${formatCount(count, "check")}`);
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
  add(head, "th", `${view.rows} \\ ${view.columns}`, "quiet");
  for (const x of xs) add(head, "th", columnNames[x]).scope = "col";
  for (const y of ys) {
    const line = add(table, "tr");
    add(line, "th", rowNames[y]).scope = "row";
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
  const entry = again || table.querySelector("[aria-pressed=true]") || table.querySelector("button");
  if (entry) entry.tabIndex = 0;
  if (again) again.focus({ preventScroll: true });
}

// The whole map is one stop for Tab, and the arrow keys move within it.
function moveInHeatMap(event) {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const from = event.target.closest("td");
  if (!step || !from || event.altKey || event.metaKey) return;
  event.preventDefault();
  let [y, x, place] = [from.parentElement.rowIndex, from.cellIndex, from];
  do {
    y += step[0];
    x += step[1];
    place = byId("heat").rows[y]?.cells[x];
  } while (place && !place.querySelector("button"));
  if (!place) return;
  for (const stop of byId("heat").querySelectorAll("[tabindex='0']")) stop.tabIndex = -1;
  place.firstChild.tabIndex = 0;
  place.firstChild.focus();
}
