// A form while it waits for the server.

import {Refusal} from "./api.js";

/** The form's output shows what the step returns, or why it was refused. */
export async function submitting(form, step) {
  if (form.ariaBusy) return;
  const output = form.querySelector("output");
  form.ariaBusy = "true";
  output.className = "quiet";
  output.textContent = "Asking the server…";
  try {
    output.textContent = (await step()) ?? "";
    output.className = "";
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    output.textContent = withLabel(form, error.message);
    output.className = "bad";
  } finally {
    form.ariaBusy = null;
  }
}

/** The server names a key, such as `resources.gpu`, where the reader sees a label. */
function withLabel(form, message) {
  const [, key, rest] = message.match(/^(?:[\w-]+: )?(?:\w+\.)*(\w+): (.*)/s) ?? [];
  const label = key && form.querySelector(`[name="${key}" i]`)?.labels?.[0];
  return label ? `${label.firstChild.textContent.trim()}: ${rest}` : message;
}

/** Those that are filled in, by name. */
export const fieldsOf = (form) => Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value));
