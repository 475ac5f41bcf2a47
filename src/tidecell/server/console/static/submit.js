// The form for a job, which is tried as a dry run before it can be submitted.

import {call, callOnce, sentence} from "./api.js";
import {submitting} from "./forms.js";

const form = document.getElementById("submit");
const button = form.querySelector("button");
let tried = null;

function job() {
  const filled = [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
  const {gpu, ...rest} = Object.fromEntries(filled);
  return gpu ? {...rest, resources: {gpu}} : rest;
}

const isTried = () => JSON.stringify(job()) === tried;
const label = () => (button.textContent = isTried() ? "Submit" : "Try it first");

async function send() {
  const [wanted, dry_run] = [job(), !isTried()];
  const change = await (dry_run ? call : callOnce)("/v1/jobs", {job: wanted, dry_run});
  if (!dry_run) return location.assign(`/workloads/${change.documents[0].id}`);
  tried = JSON.stringify(wanted);
  label();
  const waits = change.waits.flatMap((why) => [`It would wait: ${why.reason.message}`, ...(why.remedy ? [sentence(why.remedy.message)] : [])]);
  return ["If it were submitted now:", ...change.plan.map((each) => each.message), ...waits].join("\n");
}

form.addEventListener("input", () => {
  form.querySelector("output").textContent = "";
  tried = null;
  label();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitting(form, send);
});
