// Starts the page, and keeps its controls in sync with the view (the filters, search and axes in the URL).
const ALWAYS_OFFERED = ["backend", "verdict", "dtype"];
const OFFERED_IF_VARIED = ["run", "guard", "status", "change", "side change", "known issue", "head_dim", "mask", "grads"];

function addFilter(checks, name) {
  const select = add(add(byId("filters"), "label", name), "select");
  const values = checks.values(name).toSorted(compareNaturally);
  select.name = name;
  select.add(new Option("any"));
  for (const value of values) select.add(new Option(value, value));
  select.onchange = () => changeView([[name, select.selectedIndex ? select.value : null]]);
}

function addControls(checks) {
  const varies = (name) => checks.values(name).length > 1;
  for (const name of [...ALWAYS_OFFERED, ...OFFERED_IF_VARIED.filter(varies)]) addFilter(checks, name);

  // A search adds one entry to the browser's history, however many keys were typed.
  byId("search").oninput = ({ target: { value } }) =>
    changeView([["search", value || null]], { replaceLast: Boolean(value) && viewParameters().has("search") });

  for (const side of ["rows", "columns"]) {
    for (const [label, names] of [["Case", checks.axes.toSorted(compareNaturally)], ["Check", checks.facets]]) {
      const group = Object.assign(add(byId(side), "optgroup"), { label });
      for (const name of names) group.append(Object.assign(new Option(name, name), { hidden: !varies(name) }));
    }
    byId(side).onchange = () => changeView([[side, byId(side).value]]);
  }
  byId("heat").onkeydown = moveInHeatMap;
}

function drawChips(view) {
  const chips = byId("chips");
  const active = [...view.filters];
  if (view.search) active.push(["search", view.search]);
  const addChip = (text, className, dropped) => {
    const chip = add(chips, "button", text, className);
    chip.onclick = () => {
      byId("count").focus({ preventScroll: true });
      changeView(dropped.map(([name]) => [name, null]));
    };
    return chip;
  };
  chips.replaceChildren();
  for (const [name, value] of active) addChip(`${name}: ${value}`, "chip", [[name]]).title = "Remove this filter";
  if (active.length > 1) addChip("Clear all", "", active);
}

function draw(checks) {
  const view = currentView(checks);
  for (const select of byId("filters").querySelectorAll("select")) {
    if (view.filters.has(select.name)) select.value = view.filters.get(select.name);
    else select.selectedIndex = 0;
  }
  for (const name of ["search", "rows", "columns"]) if (byId(name).value !== view[name]) byId(name).value = view[name];
  drawChips(view);
  drawHeatMap(checks, view);
  drawList(checks, checks.matching(view.filters, view.search));
}

function goTo(element) {
  element.scrollIntoView();
  element.focus({ preventScroll: true });
  if (element.id === "checks") enterAt(currentCell()); // On a phone, the filters may fill the screen.
}

// A link to a part of the page leaves the URL unchanged, since the URL holds the reader's filters.
function followLink(checks, event) {
  const target = event.target.closest("a[href^='#']")?.getAttribute("href");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (target.startsWith(VIEW_PREFIX)) {
    location.hash = target;
    draw(checks); // The event comes too late for goTo, which needs the new map.
  }
  goTo(byId(target.slice(1).split("?")[0]));
}

async function start() {
  drawUnfoldedPictures(document);
  addEventListener("toggle", (event) => drawUnfoldedPictures(event.target), { capture: true });
  if (!byId("checks")) return;
  const checks = await Checks.read(byId("data"));
  addControls(checks);
  byId("explorer").hidden = false;
  draw(checks);
  addEventListener("hashchange", () => draw(checks));
  addEventListener("click", (event) => followLink(checks, event));
  if (location.hash.startsWith(VIEW_PREFIX)) goTo(byId("checks"));
}

start();
