// Decides gates. A decision names the gates that the reader saw, and a gate that has closed stays in place.

import { localTimes, refresh } from "./console.js";
import { onSubmit, post } from "./forms.js";
import { hasJustMoved } from "./pointer.js";

const OPEN = "[data-gate]:not([data-settled])";
const IDS_PER_REQUEST = 100;
const missing = new Set();

const boxesIn = (section) => [...section.querySelectorAll(`${OPEN} > input`)];

function chosenIn(section) {
  if (section.dataset.gate) return [section];
  return boxesIn(section).filter((box) => box.checked).map((box) => box.parentElement);
}

function count(section) {
  const chosen = chosenIn(section).length;
  const all = section.querySelector("[data-all]");
  if (!all) return;
  const text = `${chosen || "None"} selected`;
  const label = section.querySelector(".chosen");
  if (label.textContent !== text) label.textContent = text;
  all.checked = chosen > 0 && chosen === boxesIn(section).length;
  all.indeterminate = chosen > 0 && !all.checked;
}

function settle(gate, outcome) {
  const section = gate.closest("section");
  const line = gate.querySelector(".outcome");
  const hadFocus = gate.contains(document.activeElement) && !document.activeElement.matches("textarea, a");
  line.replaceChildren(...outcome.childNodes);
  gate.dataset.settled = "";
  for (const box of gate.querySelectorAll("input")) Object.assign(box, { checked: false, disabled: true });
  if (hadFocus) line.focus({ preventScroll: true });
  count(section);
}

// A gate may have left the page only because the list is cut short, so the server is asked what became of it.
async function explain(gates) {
  for (const [run, own] of Map.groupBy(gates, (gate) => gate.dataset.run)) {
    for (let start = 0; start < own.length; start += IDS_PER_REQUEST) {
      const some = own.slice(start, start + IDS_PER_REQUEST);
      const query = new URLSearchParams(some.map((gate) => ["gate", gate.dataset.gate]));
      const response = await fetch(`/console/runs/${run}/outcomes?${query}`);
      if (!response.ok) continue;
      const page = localTimes(new DOMParser().parseFromString(await response.text(), "text/html"));
      for (const outcome of page.querySelectorAll("[data-of]")) {
        const gate = some.find(({ dataset }) => dataset.gate === outcome.dataset.of);
        if (gate.matches(OPEN)) settle(gate, outcome);
      }
    }
  }
}

// The run's own card may be far below the one that the reader has just decided.
function showStall(form) {
  const decided = form.closest("section").matches("[data-settled], :has([data-settled])");
  const stall = decided && document.querySelector(`#stalled-${form.dataset.decides.split("/")[2]} pre`);
  const feedback = form.querySelector(".feedback");
  const text = stall ? `The decision is saved, but the run cannot go on: ${stall.textContent}` : "";
  if (text !== (feedback.dataset.stall ?? "")) feedback.textContent = feedback.dataset.stall = text;
}

document.addEventListener("missing", ({ target }) => {
  for (const gate of [target, ...target.querySelectorAll(OPEN)]) if (gate.matches(OPEN)) missing.add(gate);
});

document.addEventListener("updated", () => {
  document.querySelectorAll(".selection").forEach(count);
  document.querySelectorAll("[data-decides]").forEach(showStall);
  explain([...missing]).catch(() => {}); // the next update finds them missing again
  missing.clear();
});

document.addEventListener("change", ({ target }) => {
  const section = target.closest(".selection");
  if (!section) return;
  if (target.matches("[data-all]")) for (const box of boxesIn(section)) box.checked = target.checked;
  count(section);
});

async function decide(form, verb) {
  const section = form.closest("section");
  const gates = chosenIn(section);
  if (!gates.length) throw new Error("Select the items first.");
  const ids = gates.map((gate) => gate.dataset.gate);
  const words = form.elements.words.value;
  const body = {
    [verb === "approve" || verb === "reject" ? "note" : "text"]: words,
    ...(section.dataset.gate ? { gate: ids[0] } : { gates: ids }),
  };
  const { status, refusal } = await post(form.dataset.decides + verb, body, "If it got your decision, that will show here.");
  await explain(gates).catch(() => {});
  if (status === 409 && !gates.every((gate) => gate.matches(OPEN))) {
    const what = gates.length > 1 ? "Some of these were" : "This was";
    throw new Error(`${what} no longer waiting, so your click decided nothing.`);
  }
  if (refusal) throw new Error(refusal);
  if (!section.dataset.gate && form.elements.words.value === words) form.elements.words.value = "";
  await refresh().catch(() => {}); // the page's own polling reports a server that is gone
}

onSubmit("[data-decides]", decide);

document.addEventListener("click", (event) => {
  const form = event.target.closest("button")?.form;
  if (!form?.dataset.decides || !hasJustMoved(event)) return;
  event.preventDefault();
  form.querySelector(".feedback").textContent =
    "The page moved as you clicked, so nothing was decided. Check that this is the one you meant, and click again.";
});

// A note may be meant for either verdict, so the shortcut only ever sends an answer or a payload.
document.addEventListener("keydown", (event) => {
  const { form } = event.target;
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || !form?.dataset.decides) return;
  event.preventDefault();
  const first = form.querySelector("button");
  if (event.target.matches("textarea") && ["answer", "send"].includes(first.value)) first.click();
});
