// Filters and page turns change the page in place, so that the keyboard's focus stays where it was.

import { complain, refresh } from "./console.js";

const main = document.getElementById("main");
const TYPING_PAUSE_MS = 300;
let typing;
let shownQuery = location.search;

function show(address, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address);
  shownQuery = location.search;
  return refresh().catch(complain);
}

function applyFilters(form, options) {
  clearTimeout(typing);
  if (!form.checkValidity()) return;
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  // The list shows times in the reader's zone, so its days are the reader's too.
  if (!query.has("since") && !query.has("until")) query.delete("zone");
  else if (!query.has("zone")) query.set("zone", Intl.DateTimeFormat().resolvedOptions().timeZone);
  show(query.size ? `/?${query}` : "/", options);
}

main.addEventListener("submit", (event) => {
  if (event.target.id !== "filters") return;
  event.preventDefault();
  event.stopPropagation();
  applyFilters(event.target);
});

main.addEventListener("input", ({ target }) => {
  if (target.form?.id !== "filters") return;
  clearTimeout(typing);
  if (target.matches("select")) applyFilters(target.form);
  else typing = setTimeout(applyFilters, TYPING_PAUSE_MS, target.form, { replace: true });
});

main.addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-in-place][href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  await show(link.href);
  if (link.closest("#pager")) document.getElementById("summary")?.scrollIntoView({ block: "nearest" });
});

// An update in place leaves the filters as they were typed, so going back to others loads the page again.
addEventListener("popstate", () => {
  if (location.search === shownQuery) return;
  shownQuery = location.search;
  if (document.getElementById("filters")) location.reload();
  else refresh().catch(complain);
});

// On a slow connection, a filter may have been set before this script arrived.
const filters = document.getElementById("filters");
const defaultOf = (control) => control.defaultValue ?? control.querySelector("[selected]")?.value ?? "";
const controls = [...(filters?.querySelectorAll("input, select") ?? [])];
if (controls.some((control) => control.value && control.value !== defaultOf(control))) applyFilters(filters);
