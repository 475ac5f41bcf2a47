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
    output.textContent = error.message;
    output.className = "bad";
  } finally {
    form.ariaBusy = null;
  }
}
