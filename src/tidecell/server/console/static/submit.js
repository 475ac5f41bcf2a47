// The form for a job, which is tried as a dry run before it can be submitted.

import {call, callOnce, isUnanswered, sentence} from "./api.js";
import {fieldsOf, submitting} from "./forms.js";

const RESOURCES = ["gpu", "cpu", "memory"];
const HARMS = ["stopped", "finished", "shrank", "unseated", "replica_lost", "moving"];

const form = document.getElementById("submit");
const button = form.querySelector("button");
let tried = null; // The job as it was tried, and the harm that its reader was shown.

function job() {
  // With an image, `workdir` would name a folder of that, and the user's own is `folder`.
  const given = fieldsOf(form);
  const fields = Object.entries(given).map(([name, value]) => [name === "workdir" && given.image ? "folder" : name, value]);
  const [resources, rest] = [true, false].map((is) => Object.fromEntries(fields.filter(([name]) => RESOURCES.includes(name) === is)));
  return Object.keys(resources).length ? {...rest, resources} : rest;
}

const label = () => (button.textContent = tried ? "Submit" : "Try it first");

/** Without the reasons, which have numbers that change by themselves. */
const harmsOf = (change) => change.plan.filter((each) => HARMS.includes(each.kind)).map((each) => each.message.split(": ")[0]);
const countOf = (harms, harm) => harms.filter((each) => each === harm).length;

async function submit(body) {
  const change = await callOnce("/v1/jobs", body);
  location.assign(`/workloads/${change.documents[0].id}`);
}

/** The cluster may have changed since the dry run, so each submission has a new one just before it. */
async function send() {
  const body = {job: job()};
  if (isUnanswered("/v1/jobs", body)) return submit(body);
  const [asked, change] = [JSON.stringify(body), await call("/v1/jobs", {...body, dry_run: true})];
  const [harms, known] = [harmsOf(change), tried?.asked === asked && tried.harms];
  if (known && harms.every((harm) => countOf(harms, harm) <= countOf(known, harm))) return submit(body);
  tried = asked === JSON.stringify({job: job()}) ? {asked, harms} : null;
  label();
  const waits = change.waits.flatMap((why) => [`It would wait: ${why.reason.message}`, ...(why.remedy ? [sentence(why.remedy.message)] : [])]);
  const heading = known ? "It was not submitted, since it would now disturb more work. If it were submitted now:" : "If it were submitted now:";
  return [heading, ...change.plan.map((each) => each.message), ...waits].join("\n");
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
