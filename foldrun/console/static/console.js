import { onSubmit, post } from "./forms.js";
import { morph, morphChildren } from "./morph.js";

const SHORTEST_PAUSE_MS = 700;
const main = document.getElementById("main");
const connection = document.getElementById("connection");
const HALF_A_YEAR_MS = 182 * 86_400_000;
const DAY = { month: "short", day: "numeric" };
const near = new Intl.DateTimeFormat(undefined, { ...DAY, hour: "numeric", minute: "2-digit" });
const far = new Intl.DateTimeFormat(undefined, { ...DAY, year: "numeric", hour: "numeric", minute: "2-digit" });
const inFull = new Intl.DateTimeFormat(undefined, { dateStyle: "full", timeStyle: "long" });
const newestRequest = new WeakMap();

export function localTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.textContent = (Math.abs(date - Date.now()) < HALF_A_YEAR_MS ? near : far).format(date);
    time.title = inFull.format(date);
  }
  return root;
}

// Resolves to null when a later request for the same element has overtaken this one.
async function fetchFor(element, address) {
  const request = fetch(address, { cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer. Trying again…");
  });
  newestRequest.set(element, request);
  const response = await request;
  if (response.status === 401) throw new Error("You are signed out. Open a new sign-in link.");
  if (!response.ok) throw new Error(`The page cannot be updated (${response.status}).`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return newestRequest.get(element) === request ? localTimes(page) : null;
}

// Whatever can move things on the page goes through here, so that a gate's buttons can tell.
function update(change) {
  document.dispatchEvent(new Event("updating"));
  change();
  document.dispatchEvent(new Event("updated"));
}

async function load(body) {
  const page = await fetchFor(body, body.dataset.src);
  if (page) update(() => morphChildren(body, page.body));
}

export function complain(error) {
  update(() => (connection.textContent = error.message));
}

export async function refresh() {
  const page = await fetchFor(main, location.href);
  if (!page) return;
  document.title = page.title;
  update(() => {
    for (const id of ["nav", "main"]) morph(document.getElementById(id), page.getElementById(id));
    connection.textContent = "";
  });
  const shown = [...main.querySelectorAll("[data-src]")].filter((body) => !body.closest("details:not([open])"));
  await Promise.all(shown.map(load));
}

// The pause grows with the page's cost, so that watching a large run takes little from it.
async function follow() {
  let took = 0;
  while (main.hasAttribute("data-live")) {
    await new Promise((wake) => setTimeout(wake, Math.min(Math.max(SHORTEST_PAUSE_MS, took * 10), 10000)));
    const start = performance.now();
    if (!document.hidden) await refresh().catch(complain);
    took = performance.now() - start;
  }
}

// Steers, stops or carries on a run. The form's fields are the request's.
onSubmit("[data-post]", async (form) => {
  const body = Object.fromEntries([...form.querySelectorAll("[name]")].map(({ name, value }) => [name, value]));
  const { refusal } = await post(form.dataset.post, body, "If it got your request, that will show here.");
  if (refusal) throw new Error(refusal);
  for (const box of form.querySelectorAll("textarea")) if (box.value === body[box.name]) box.value = "";
  await refresh().catch(complain);
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  const { form } = event.target;
  if (!form || form.dataset.decides || event.target.matches("button")) return;
  form.querySelector("button:not(.danger)")?.click();
});

document.addEventListener(
  "toggle",
  ({ target }) => {
    const body = target.open && target.querySelector(":scope > [data-src]");
    if (body) load(body).catch(complain);
  },
  true,
);

document.addEventListener("click", (event) => {
  // The second click of a double one could land on a button that has taken the place of the first.
  if (event.detail > 1 && event.target.matches("form button")) return event.preventDefault();
  const { turn, show } = event.target.dataset;
  if (turn) {
    const body = event.target.closest("[data-src]");
    body.dataset.src = turn;
    load(body).catch(complain);
  } else if (show) {
    const rows = [...main.querySelectorAll("#steps > .step")];
    const row =
      rows.findLast(({ dataset }) => dataset.place === show) ??
      rows.find(({ dataset }) => dataset.place.startsWith(`${show}/`) || show.startsWith(`${dataset.place}/`));
    if (!row) return;
    event.preventDefault();
    row.open = true;
    row.querySelector("summary").focus();
  }
});

localTimes(document);
follow();
