"use strict";
// Filters, heat map and list of checks. Text reaches the page only through textContent.
const { checks, cases } = JSON.parse(document.getElementById("data").textContent);
const LISTED = 100;
const FAILURES = ["error", "fail", "timeout", "crash"];
const FILTERS = ["run", "backend", "guard", "verdict", "status", "known issue", "change", "dtype", "grads"];
const byId = (id) => document.getElementById(id);
const total = checks.case ? checks.case.rows.length : 0;
const column = (name) => checks[name] || cases[name];
const numberAt = (name, row) => column(name).rows[name in checks ? row : checks.case.rows[row]];
const valueAt = (name, row) => column(name).values[numberAt(name, row)];
const fails = (row) => FAILURES.includes(valueAt("status", row));
const choices = {};
let search;
let cell = null;

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  element.className = className;
  return element;
}

function inOrder(name) {
  const { values } = column(name);
  return [...values.keys()].sort((one, other) => values[one].localeCompare(values[other]));
}

function filtered() {
  const wanted = Object.entries(choices).filter(([, select]) => select.value !== "");
  const tests = wanted.map(([name, select]) => [name, Number(select.value)]);
  const words = search.value.trim().split(/\s+/);
  const found = checks.case.values.map((id) => words.every((word) => id.includes(word)));
  const rows = [];
  for (let row = 0; row < total; row++) {
    if (found[checks.case.rows[row]] && tests.every(([name, number]) => numberAt(name, row) === number)) rows.push(row);
  }
  return rows;
}

const cellOf = (row) => `${numberAt(byId("across").value, row)},${numberAt(byId("along").value, row)}`;

function drawHeatMap(rows) {
  const cells = new Map();
  for (const row of rows) {
    if (!fails(row) && valueAt("status", row) !== "pass") continue;
    const key = cellOf(row);
    const tally = cells.get(key) || cells.set(key, { count: 0, failing: 0, ratio: 0 }).get(key);
    tally.count += 1;
    tally.failing += fails(row);
    tally.ratio = Math.max(tally.ratio, valueAt("ratio", row) || 0);
  }
  const [across, along, table] = [byId("across").value, byId("along").value, byId("heat")];
  const columns = inOrder(along).filter((x) => column(across).values.some((_, y) => cells.has(`${y},${x}`)));
  table.replaceChildren();
  const head = add(table, "tr");
  for (const text of ["", ...columns.map((x) => column(along).values[x])]) add(head, "th", text);
  for (const y of inOrder(across)) {
    const line = add(table, "tr");
    add(line, "th", column(across).values[y]);
    for (const x of columns) drawCell(add(line, "td"), `${y},${x}`, cells.get(`${y},${x}`));
  }
}

function drawCell(element, key, tally) {
  if (!tally) return;
  element.textContent = tally.failing ? `${tally.failing} of ${tally.count}` : tally.ratio.toFixed(2);
  element.title = `${tally.count} checks; the largest finite error is ${tally.ratio} times its budget`;
  element.classList.toggle("failing", tally.failing > 0);
  element.style.background = tally.failing
    ? `rgb(225 60 45 / ${0.2 + (0.65 * tally.failing) / tally.count})`
    : `rgb(45 130 215 / ${0.05 + 0.7 * tally.ratio})`;
  element.classList.toggle("chosen", key === cell);
  element.tabIndex = 0;
  element.onclick = () => draw(key === cell ? null : key);
  element.onkeydown = (event) => event.key === "Enter" && element.click();
}

function drawList(rows) {
  const severity = (row) =>
    2 * (valueAt("verdict", row) === "fails the job") + fails(row) + Math.min(valueAt("ratio", row) || 0, 1) * !fails(row) / 2;
  const worst = rows.map((row) => [severity(row), row]).sort((one, other) => other[0] - one[0]);
  const shown = rows.length > LISTED ? `, of which the worst ${LISTED}` : "";
  byId("count").textContent = `${rows.length.toLocaleString("en")} of ${total.toLocaleString("en")} checks${shown}`;
  byId("checks").replaceChildren();
  for (const [, row] of worst.slice(0, LISTED)) drawCheck(add(byId("checks"), "details"), (name) => valueAt(name, row));
}

function drawCheck(element, value) {
  const guard = value("guard") === "none" ? "" : ` with ${value("guard")}`;
  add(element, "summary", `${value("status")} ${value("ratio") ?? ""} | ${value("backend")}${guard} | ${value("case")}`);
  const facts = ["run", "verdict", "known issue", "change"].map((name) => `${name}: ${value(name)}`);
  add(element, "pre", [facts.join("; "), ...value("lines")].join("\n"));
  const strips = add(element, "div", "", "strips");
  for (const [caption, parts] of value("strips")) {
    const strip = add(add(strips, "div", caption), "div", "", "strip");
    for (const part of parts) add(strip, "i", "", part === "#" ? "wrong" : "");
  }
}

function draw(chosenCell) {
  cell = chosenCell;
  const rows = filtered();
  drawHeatMap(rows);
  drawList(cell === null ? rows : rows.filter((row) => cellOf(row) === cell));
}

function start() {
  for (const name of FILTERS) {
    const select = (choices[name] = add(add(byId("filters"), "label", name), "select"));
    select.name = name;
    select.add(new Option("any", ""));
    for (const number of inOrder(name)) select.add(new Option(column(name).values[number], number));
  }
  search = add(add(byId("filters"), "label", "case id contains"), "input");
  search.type = "search";
  for (const [id, first] of [["across", "v_layout"], ["along", "mask"]]) {
    for (const name of Object.keys(cases)) byId(id).add(new Option(name, name, false, name === first));
    byId(id).oninput = () => draw(null);
  }
  byId("filters").oninput = () => draw(cell);
  byId("filters").onsubmit = (event) => event.preventDefault();
  draw(null);
}

if (total) start();
