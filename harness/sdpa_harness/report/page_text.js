// Builds elements. Text reaches the page only as text nodes, so that a kernel's message can never become markup.
const byId = (id) => document.getElementById(id);
const formatNumber = (number) => number.toLocaleString("en");
const formatCount = (number, noun) => `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

// A URL does not end in the punctuation of the sentence around it.
const WEB_ADDRESS = /(\bhttps?:\/\/[^\s<>"'`]*[^\s<>"'`.,;:!?)\]}])/i;

function linkAddresses(element) {
  const parts = element.textContent.split(WEB_ADDRESS);
  if (parts.length === 1) return;
  element.replaceChildren();
  parts.forEach((part, index) => {
    if (index % 2) Object.assign(add(element, "a", part), { href: part, rel: "noreferrer" });
    else element.append(part);
  });
}

async function copy(element) {
  try {
    await navigator.clipboard.writeText(element.textContent);
    return true;
  } catch {
    // A page that CI serves over plain HTTP has no clipboard API.
    getSelection().selectAllChildren(element);
    return document.execCommand("copy");
  }
}

function prepareCommand(command) {
  // A line may break between words, and not at the dashes inside one.
  const code = command.querySelector("code");
  const words = code.textContent.split(/(?<= )/);
  code.replaceChildren();
  for (const word of words) add(code, "span", word);

  const button = add(command, "button", "Copy");
  button.setAttribute("aria-live", "polite");
  button.onclick = async () => {
    button.textContent = (await copy(code)) ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
}

function addLinksAndButtons(root) {
  root.querySelectorAll(".text").forEach(linkAddresses);
  root.querySelectorAll(".command").forEach(prepareCommand);
}

addLinksAndButtons(document);
