// Draws where in a tensor the wrong elements lie.
const MARKS = new Map([
  ["#", ["wrong", "wrong"]],
  ["+", ["partly", "partly wrong"]],
  ["!", ["nonfinite", "NaN or infinity"]],
]);
const MAX_NAMED = 8;
const PLOT = { left: 48, top: 28, width: 160, height: 96, margin: 14 };

function addShape(parent, tag, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

// Returns a cell's first index. In a strip (a bar for one dim) the cell size is fractional, and multiples may round up.
const startOf = (dim, cell) => Math.min(dim.size, Math.ceil(cell * dim.cell - 1e-6));

function spanOf(dim, from, to) {
  const [first, last] = [startOf(dim, from), startOf(dim, to) - 1];
  return first === last ? `${dim.name.replace(/s$/, "")} ${first}` : `${dim.name} ${first}-${last}`;
}

// Returns the cell edges to label: those between wrong and right cells, if few, and both ends if there is room.
function labelledEdges(edges, cells, length, room) {
  const inner = edges.filter((edge) => edge > 0);
  const chosen = [];
  for (const edge of [...(inner.length <= MAX_NAMED ? inner : []), 0, cells]) {
    if (chosen.every((other) => (Math.abs(edge - other) * length) / cells >= room)) chosen.push(edge);
  }
  return chosen;
}

function drawPlane(parent, { rows, columns, bands }) {
  const { left, top, width, height, margin } = PLOT;
  const lines = bands.reduce((sum, [count]) => sum + count, 0);
  const cells = bands[0][1].length;
  const x = (cell) => left + (cell * width) / cells;
  const y = (line) => top + (line * height) / lines;
  const size = { width: left + width + margin, height: top + height + margin / 2 };
  const svg = addShape(parent, "svg", { ...size, role: "img" });
  addShape(svg, "rect", { x: left, y: top, width, height, class: "right" });

  const isWrong = (cell) => bands.some(([, marks]) => MARKS.has(marks[cell]));
  const columnEdges = [...Array(cells).keys()].filter((cell) => isWrong(cell) !== isWrong(cell - 1));
  const rowEdges = [];
  let [line, wasWrong] = [0, false];
  for (const [count, marks] of bands) {
    const runs = [...marks.matchAll(/([#+!])\1*/g)];
    for (const { 0: run, 1: mark, index: from } of runs) {
      const [to, [className, meaning]] = [from + run.length, MARKS.get(mark)];
      const box = { x: x(from), y: y(line), width: x(to) - x(from), height: y(line + count) - y(line) };
      const place = `${spanOf(rows, line, line + count)}, ${spanOf(columns, from, to)}`;
      addShape(addShape(svg, "rect", { ...box, class: className }), "title", {}, `${place}: ${meaning}`);
    }
    const hasWrong = runs.length > 0;
    if (hasWrong !== wasWrong) rowEdges.push(line);
    line += count;
    wasWrong = hasWrong;
  }
  const places = [...svg.querySelectorAll("title")].map((title) => title.textContent);
  svg.setAttribute("aria-label", places.length > MAX_NAMED ? "scattered wrong elements" : places.join("; "));

  for (const edge of labelledEdges(rowEdges, lines, height, 11)) {
    addShape(svg, "line", { x1: left - 4, x2: left, y1: y(edge), y2: y(edge) });
    addShape(svg, "text", { x: left - 6, y: y(edge) + 3.5, class: "row-edge" }, startOf(rows, edge));
  }
  for (const edge of labelledEdges(columnEdges, cells, width, 26)) {
    addShape(svg, "line", { x1: x(edge), x2: x(edge), y1: top - 4, y2: top });
    addShape(svg, "text", { x: x(edge), y: top - 6, class: "column-edge" }, startOf(columns, edge));
  }
  const title = (dim) => formatCount(dim.size, dim.name.replace(/s$/, ""));
  addShape(svg, "text", { x: left + width / 2, y: 9 }, title(columns));
  addShape(svg, "text", { transform: `translate(9 ${top + height / 2}) rotate(-90)` }, title(rows));
}

// A report can have thousands of pictures, so each is drawn only when its <details> is opened.
function drawUnfoldedPictures(root) {
  for (const place of root.querySelectorAll("[data-picture]:empty")) {
    if (!place.closest("details:not([open])")) drawPicture(place, JSON.parse(place.dataset.picture));
  }
}

function drawPicture(parent, picture) {
  const frame = add(parent, "figure", "", "picture");
  add(frame, "figcaption", `Where in ${picture.tensor}`);
  if (picture.bands.length) drawPlane(frame, picture);
  for (const [dim, marks] of picture.strips) {
    const strip = add(add(frame, "div", dim.name, "dim"), "div", "", "strip");
    [...marks].forEach((mark, part) => {
      add(strip, "i", "", mark === "#" ? "wrong" : "right").title = spanOf(dim, part, part + 1);
    });
  }
  const key = add(frame, "div", "", "key");
  for (const [mark, [className, meaning]] of MARKS) {
    if (picture.bands.some(([, marks]) => marks.includes(mark))) add(add(key, "span", meaning), "i", "", className);
  }
}
