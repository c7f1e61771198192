// The form that starts a flow. It sends its fields as typed, and the server reads them.

import { newKey, post } from "./forms.js";

const holder = document.getElementById("form-holder");
const edited = new WeakSet();
// Every click sends the same key, so a click that follows a lost answer finds the run that it started.
let key = newKey();
let isSending = false;

class Refusal extends Error {
  constructor(message, fields = {}) {
    super(message);
    this.fields = fields;
  }
}

function upload(file, name) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve({ content: reader.result.split(";base64,")[1] ?? "", encoding: "base64" });
    reader.onerror = () => reject(new Refusal("Nothing was started.", { [name]: "This file cannot be read. Choose it again." }));
  });
}

function refuseLargeFiles(form) {
  const limit = Number(form.dataset.largestUpload);
  const chosen = [...form.querySelectorAll("[type=file]")].filter(({ files }) => files.length);
  if (chosen.reduce((sum, { files }) => sum + files[0].size, 0) <= limit) return;
  const message = `${chosen.length > 1 ? "Together the files" : "The file"} may have ${limit / 2 ** 20} MB at most.`;
  const names = chosen.map((input) => input.closest(".field").dataset.input);
  throw new Refusal("Nothing was started.", Object.fromEntries(names.map((name) => [name, message])));
}

async function bodyOf(form) {
  refuseLargeFiles(form);
  const fields = [];
  for (const field of form.querySelectorAll(".field:not([data-input^=':'])")) {
    const { input: name, kind } = field.dataset;
    const control = field.querySelector("input, select, textarea");
    if (kind === "choices") fields.push([name, [...field.querySelectorAll(":checked")].map(({ value }) => value)]);
    else if (kind !== "file") fields.push([name, control.value]);
    else if (control.files.length) fields.push([name, await upload(control.files[0], name)]);
  }
  const { task, sample, test, fresh, batch } = form.elements;
  const options = { sample: sample?.value, test: test.checked, fresh: fresh?.checked, batch: batch?.checked };
  return { flow: form.dataset.flow, key, fields: Object.fromEntries(fields), task: task.value, ...options };
}

async function start(form) {
  const ifLost = "Press Run again: it will not start a second run.";
  const { status, answer, refusal } = await post("/console/start", await bodyOf(form), ifLost);
  if (!refusal) return location.assign(`/console/runs/${answer.id}`);
  if (status === 409) key = newKey();
  throw new Refusal(refusal, answer.fields);
}

function showFault(field, message) {
  const place = field.querySelector(".fault");
  if (place) place.textContent = message;
  for (const control of field.querySelectorAll("input, select, textarea")) control.setAttribute("aria-invalid", Boolean(message));
}

function showRefusal({ message = "", fields = {} }) {
  const faults = new Map(Object.entries(fields));
  for (const field of holder.querySelectorAll(".field")) showFault(field, faults.get(field.dataset.input) ?? "");
  holder.querySelector(".feedback").textContent = message;
  holder.querySelector("[aria-invalid=true]")?.focus();
}

// Not `disabled`, which would take the keyboard's focus away from the button.
function setSending(value) {
  isSending = value;
  const button = holder.querySelector("#run");
  button.setAttribute("aria-disabled", value);
  button.textContent = value ? "Starting…" : "Run";
}

holder.addEventListener("submit", (event) => {
  event.preventDefault();
  event.stopPropagation();
  if (isSending) return;
  setSending(true);
  showRefusal({});
  // After a start, the form stays locked until the run's page has loaded.
  start(event.target).catch((error) => {
    setSending(false);
    showRefusal(error);
  });
});

holder.addEventListener("input", ({ target }) => {
  const field = target.closest(".field");
  edited.add(field);
  showFault(field, "");
});

addEventListener("pageshow", ({ persisted }) => {
  if (!persisted || !isSending) return;
  key = newKey();
  setSending(false);
});

function carryOver(old, fresh) {
  for (const control of old.querySelectorAll("input, select, textarea")) {
    const twin = fresh.querySelector(`#${control.id}`);
    const property = { checkbox: "checked", file: "files" }[control.type] ?? "value";
    if (twin) twin[property] = control[property];
  }
  edited.add(fresh);
}

// An edit of the flow replaces the form. What was typed stays, and the other fields take their new defaults.
let shownVersion = holder.dataset.version;
async function followEdit() {
  if (!holder.dataset.version || holder.dataset.version === shownVersion) return;
  const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  const { version } = page.getElementById("form-holder").dataset;
  if (!version || version === shownVersion) return;
  const form = document.adoptNode(page.querySelector("form.start"));
  for (const old of [...holder.querySelectorAll(".field")].filter((field) => edited.has(field))) {
    const isSame = ({ dataset }) => dataset.input === old.dataset.input && dataset.kind === old.dataset.kind;
    const fresh = [...form.querySelectorAll(".field")].find(isSame);
    if (fresh) carryOver(old, fresh);
  }
  const { id, selectionStart, selectionEnd } = holder.contains(document.activeElement) ? document.activeElement : {};
  holder.firstElementChild.replaceChildren(form);
  shownVersion = version;
  setSending(isSending);
  const focused = document.getElementById(id);
  focused?.focus({ preventScroll: true });
  if (selectionStart != null && focused?.selectionStart != null) focused.setSelectionRange(selectionStart, selectionEnd);
}

const tryToFollow = () => followEdit().catch(() => setTimeout(tryToFollow, 2000));
new MutationObserver(tryToFollow).observe(holder, { attributeFilter: ["data-version"] });
