// Holds the checks and the view (filters, search and heat map axes). Only the URL stores the view, so nothing is stale.
const VIEW_PREFIX = "#checks?";
const SEARCHED_DETAILS = ["case", "what", "why", "lines", "in baseline"];
const compareNaturally = new Intl.Collator("en", { numeric: true }).compare;

// Each column has its distinct `values`, and in `rows` the number of each check's value. The worst check is first.
class Checks {
  static async read(element) {
    const text = atob(element.textContent);
    const bytes = new Uint8Array(text.length);
    // Uint8Array.from takes twenty times as long as this loop.
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return new Checks(await new Response(stream).json());
  }

  constructor({ facets, details, axes, verdicts }) {
    this.verdicts = verdicts;
    this.count = details.case.rows.length;
    this.facets = Object.keys(facets);
    this.axes = Object.keys(axes);
    this.columns = new Map(Object.entries({ ...facets, ...details }));
    this.axisColumns = new Map(Object.entries(axes));
  }

  canFilterBy(name) {
    return this.facets.includes(name) || this.axes.includes(name);
  }

  values(name) {
    return (this.axisColumns.get(name) ?? this.columns.get(name)).values;
  }

  // An axis is stored once for each case, and spread over the checks when it is first used.
  numbers(name) {
    if (!this.columns.has(name)) {
      const { values, rows } = this.axisColumns.get(name);
      this.columns.set(name, { values, rows: this.numbers("case").map((number) => rows[number]) });
    }
    return this.columns.get(name).rows;
  }

  value(name, row) {
    return this.values(name)[this.numbers(name)[row]];
  }

  containsWord(word) {
    const columns = [...this.facets, ...SEARCHED_DETAILS].map((name) => {
      const column = this.columns.get(name);
      column.lowercase ??= column.values.map((value) => String(value).toLowerCase());
      return [column.rows, column.lowercase.map((text) => text.includes(word))];
    });
    return (row) => columns.some(([numbers, matches]) => matches[numbers[row]]);
  }

  matching(filters, search) {
    let rows = Array.from({ length: this.count }, (_, row) => row);
    for (const [name, value] of filters) {
      const [numbers, wanted] = [this.numbers(name), this.values(name).indexOf(value)];
      rows = rows.filter((row) => numbers[row] === wanted);
    }
    for (const word of search.toLowerCase().match(/[^\s"]+/g) ?? []) rows = rows.filter(this.containsWord(word));
    return rows;
  }
}

const viewParameters = () =>
  new URLSearchParams(location.hash.startsWith(VIEW_PREFIX) ? location.hash.slice(VIEW_PREFIX.length) : "");

function currentView(checks) {
  const given = viewParameters();
  const side = (name, otherwise) => (checks.canFilterBy(given.get(name)) ? given.get(name) : otherwise);
  return {
    filters: new Map([...given].filter(([name]) => checks.canFilterBy(name))),
    search: given.get("search") ?? "",
    rows: side("rows", "dtype"),
    columns: side("columns", "kv_len range"),
  };
}

// Accepts pairs of a name and its new value, or null to drop it. Back undoes the change, unless it replaces the last one.
function changeView(changes, { replaceLast = false } = {}) {
  const parameters = viewParameters();
  for (const [name, value] of changes) {
    if (value === null) parameters.delete(name);
    else parameters.set(name, value);
  }
  if (replaceLast) location.replace(VIEW_PREFIX + parameters);
  else location.hash = VIEW_PREFIX + parameters;
}
