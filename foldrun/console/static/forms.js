// What every form that changes a run shares: one request at a time, and its refusal shown beside it.

const sending = new WeakSet();

export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// `ifLost` tells the reader what to do when no answer comes, since the server may have acted all the same.
export async function post(address, body, ifLost, headers = {}) {
  const request = { method: "POST", headers: { "content-type": "application/json", ...headers }, body: JSON.stringify(body) };
  const response = await fetch(address, request).catch(() => {
    throw new Error(`The server did not answer. ${ifLost}`);
  });
  const answer = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  return { status: response.status, answer, refusal: response.ok ? "" : refusal(response.status, answer) };
}

function refusal(status, { error, hint, findings = [] }) {
  if (status === 401) return "You are signed out. Sign in in another tab, then try again.";
  const lines = findings.map(({ span, message }) => `${span.path}:${span.line}: ${message}`);
  return [hint ? `${error} (${hint})` : error, ...lines].join("\n");
}

export function onSubmit(selector, send) {
  document.addEventListener("submit", async (event) => {
    const form = event.target;
    if (!form.matches(selector)) return;
    event.preventDefault();
    if (sending.has(form)) return;
    const feedback = form.querySelector(".feedback");
    sending.add(form);
    feedback.textContent = "";
    await send(form, event.submitter?.value).catch((error) => (feedback.textContent = error.message));
    sending.delete(form);
  });
}
