// Brings part of the page up to date in place, so that focus, scrolling and typing survive.

// An update leaves these attributes alone, since they hold what the reader has opened or chosen.
const SET_BY_READER = new Set(["open", "selected"]);

const touched = new WeakSet();
document.addEventListener("input", ({ target }) => target.form && touched.add(target.form));

export function morph(old, fresh) {
  // A list follows the server's suggestion only until someone starts on its form.
  const suggested = old.matches("select") && !touched.has(old.form) && fresh.value;
  for (const { name } of [...old.attributes]) {
    // Without its tabindex, an element that was handed the focus would lose it.
    if (!SET_BY_READER.has(name) && name !== "tabindex" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (!SET_BY_READER.has(name) && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
  if (suggested) old.value = suggested;
}

export function morphChildren(old, fresh) {
  const wanted = keyed(fresh);
  const present = keyed(old);
  for (const [key, node] of present) if (!wanted.has(key)) retire(node);
  let previous = null;
  for (const [key, node] of wanted) {
    const match = present.get(key);
    // What is new goes after the gates that are shown, so that none of them is pushed down.
    const lastGate = !match && (holdsGate(node) || old.id === "gates") && [...old.children].findLast(holdsGate);
    if (lastGate) lastGate.after(node);
    else if (!match) previous ? previous.after(node) : old.prepend(node);
    else if (match.nodeType !== Node.ELEMENT_NODE) {
      if (match.data !== node.data) match.data = node.data;
    } else if (!match.matches("[data-keep], textarea")) morph(match, node);
    if (match && previous && isOutOfOrder(match, previous)) previous.after(match);
    previous = match ?? node;
  }
}

// What has an id, a gate or the focus stays where it is, since the reader may be using it.
function isOutOfOrder(node, previous) {
  if (node.id || holdsGate(node) || node.contains(document.activeElement)) return false;
  return Boolean(previous.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_PRECEDING);
}

// A node is known by its id, or else by its place among siblings of its kind.
function keyed(parent) {
  const counts = {};
  const place = (kind) => `${kind} ${(counts[kind] = (counts[kind] ?? 0) + 1)}`;
  const kindOf = (node) => node.nodeName + (node.hasAttribute?.("data-keep") ? " kept" : "");
  return new Map([...parent.childNodes].map((node) => [node.id || place(kindOf(node)), node]));
}

const holdsGate = (node) => Boolean(node.matches?.("[data-gate], :has([data-gate])"));

function retire(node) {
  // Were a gate to vanish, the next one would slide under the pointer.
  if (holdsGate(node)) return node.dispatchEvent(new Event("missing", { bubbles: true }));
  const drafts = [...(node.querySelectorAll?.("textarea") ?? [])].filter((box) => box.value);
  if (!drafts.length) return node.remove();
  for (const { form } of drafts) {
    for (const button of form.querySelectorAll("button")) button.disabled = true;
    form.classList.add("outdated");
  }
}
