// Resumes, reruns and retries a run. A form names its route in data-action.

import { newKey, onSubmit, post } from "./forms.js";

// One key for each form and request, so that a second click or a lost answer starts no second run.
const keys = new Map();

onSubmit("[data-action]", async (form) => {
  const { action } = form.dataset;
  const budget = form.elements.budget?.value;
  const request = `${action} ${budget}`;
  if (!keys.has(request)) keys.set(request, newKey());
  const headers = { "idempotency-key": keys.get(request) };
  const { answer, refusal } = await post(action, budget ? { budget: Number(budget) } : {}, "It is safe to try again.", headers);
  // The hint of a refusal names a command, for which this page has a button.
  if (refusal) throw new Error(answer.hint ? refusal.replace(` (${answer.hint})`, "") : refusal);
  location.assign(`/console/runs/${answer.id}`);
});

// Going back to this page is a new visit, and may start another run.
window.addEventListener("pageshow", () => keys.clear());
