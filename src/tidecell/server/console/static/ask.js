// The form for a quota request.

import {Refusal, call, callOnce} from "./api.js";
import {fieldsOf, submitting} from "./forms.js";

const form = document.getElementById("ask");

function request() {
  const {count, cell, type, pool, gpu, cpu, memory, start, ...rest} = fieldsOf(form);
  const guarantee = count ? [{count, cell, type, pool}] : [];
  return {kind: "QuotaRequest", ...rest, guarantee, limit: {gpu, cpu, memory}, start: start && new Date(start).toISOString()};
}

async function send() {
  const documents = [request()];
  // Applying replaces a request of the same name, which may be a colleague's.
  const [{result, tenant, name}] = (await call("/v1/apply", {documents, dry_run: true})).documents;
  if (result === "changed" && !confirm(`${tenant} already has a request called ${name}. Replace it?`)) throw new Refusal("Nothing was asked for. Give it another name.");
  await callOnce("/v1/apply", {documents});
  location.assign("/costs");
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitting(form, send);
});
