// Resumes, reruns and retries a run. A form names its route in data-action.

// One key for each form and request, so that a second click or a lost answer starts no second run.
const keys = new Map();
const sending = new WeakSet();

function keyFor(request) {
  if (!keys.has(request)) keys.set(request, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  return keys.get(request);
}

async function send(form) {
  const { action } = form.dataset;
  const budget = form.elements.budget?.value;
  const body = JSON.stringify(budget ? { budget: Number(budget) } : {});
  const headers = { "content-type": "application/json", "idempotency-key": keyFor(action + body) };
  const response = await fetch(action, { method: "POST", headers, body }).catch(() => {
    throw new Error("The server does not answer. It is safe to try again.");
  });
  const answer = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) {
    const findings = (answer.findings ?? []).map(({ span, message }) => `${span.path}:${span.line}: ${message}`);
    throw new Error([answer.error, ...findings].join("\n"));
  }
  location.assign(`/console/runs/${answer.id}`);
}

document.getElementById("main").addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.action) return;
  event.preventDefault();
  if (sending.has(form)) return;
  const feedback = form.querySelector(".feedback");
  sending.add(form);
  feedback.textContent = "";
  await send(form).catch((error) => (feedback.textContent = error.message));
  sending.delete(form);
});

// Going back to this page is a new visit, and may start another run.
window.addEventListener("pageshow", () => keys.clear());
