// The form that changes, holds, releases or reruns a job. Each button is named for its route.

import {Refusal, call, sentence} from "./api.js";
import {refresh} from "./console.js";
import {fieldsOf, submitting} from "./forms.js";

const OF_A_ROLE = ["replicas", "gpu", "cpu", "memory"];
const DONE = {update: "It was changed.", hold: "It is held.", release: "It was released.", rerun: "It is queued again."};

const form = document.getElementById("change");

async function send({name, dataset}) {
  if (dataset.confirm && !confirm(dataset.confirm)) return;
  const {role, ...changes} = fieldsOf(form);
  const takesChanges = name === "update" || name === "rerun";
  if (name === "update" && !Object.keys(changes).length) throw new Refusal("Fill in what to change.");
  const stated = takesChanges ? {changes, role: OF_A_ROLE.some((key) => key in changes) ? role : undefined} : {};
  const {jobs, warnings} = await call(`/v1/jobs/${name}`, {jobs: [form.dataset.job], ...stated});
  if (takesChanges) form.reset();
  await refresh(true);
  return [jobs.length ? DONE[name] : "It was so already.", ...warnings.map((each) => sentence(each.message))].join("\n");
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitting(form, () => send(event.submitter));
});
