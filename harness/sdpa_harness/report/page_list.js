// Draws the list of single checks.
const LISTED = 100;
const FACTS = ["cause", "run", "status", "kernel", "change", "side change", "known issue"];

function errorText(ratio) {
  if (ratio === "inf") return "not finite";
  if (ratio <= 1) return `${ratio > 0 && ratio < 0.01 ? "<1" : Math.round(100 * ratio)}% of budget`;
  return `${ratio < 1e6 ? formatNumber(ratio) : ratio.toExponential(1)}× budget`;
}

function drawCheck(parent, checks, row) {
  const value = (name) => checks.value(name, row);
  const check = add(parent, "details", "", "check");
  const summary = add(check, "summary");
  add(summary, "span", value("verdict"), `badge ${checks.verdicts[value("verdict")].style}`);
  add(summary, "span", value("backend") + (value("guard") === "none" ? "" : ` with ${value("guard")}`), "who");
  add(summary, "code", value("case"));
  // A check can be wrong with every number in budget, so its kind of failure comes first.
  const error = value("ratio") === null ? "" : errorText(value("ratio"));
  add(summary, "span", [value("what"), error].filter(Boolean).join(", "), "error");
  summary.addEventListener("click", () => drawDetails(check, value), { once: true });
}

function drawDetails(check, value) {
  const body = add(check, "div", "", "explanation");
  const words = add(body, "div");
  const facts = FACTS.filter((name) => value(name) !== "none");
  add(words, "p", facts.map((name) => `${name}: ${value(name)}`).join(" · "), "quiet");
  for (const line of value("why")) add(words, "p", line, "text");
  if (value("lines").length) add(words, "pre", value("lines").join("\n"), "text");
  if (value("in baseline")) add(words, "p", value("in baseline"), "quiet");
  if (value("rerun")) add(add(words, "div", "", "command"), "code", value("rerun"));
  addLinksAndButtons(words);
  const pictures = add(body, "div", "", "pictures");
  for (const picture of value("pictures")) drawPicture(pictures, JSON.parse(picture));
}

function drawList(checks, rows) {
  const [list, more] = [byId("list"), byId("more")];
  const extend = () => {
    const from = list.children.length;
    for (const row of rows.slice(from, from + LISTED)) drawCheck(list, checks, row);
    const listed = list.children.length;
    const part = listed < rows.length ? `; the worst ${formatNumber(listed)} are listed` : "";
    byId("count").textContent = `${formatNumber(rows.length)} of ${formatCount(checks.count, "check")}${part}`;
    more.hidden = listed === rows.length;
    return list.children[from];
  };
  list.replaceChildren();
  extend();
  more.onclick = () => extend().firstChild.focus();
}
