// What every page does: keep its live parts current, and send its forms to the API.

import {call, dropKey, hasKey, isBeingRead, keepKey, keepUp, request, showSignIn} from "./api.js";
import {drawCharts} from "./charts.js";
import {submitting} from "./forms.js";

const CLOCK = new Intl.DateTimeFormat(undefined, {year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23", timeZoneName: "short"});
const FOCUSABLE = "a, button, input, [tabindex]";
const live = (page) => [...page.querySelectorAll("[data-live]")];
const served = new Map(live(document).map((part) => [part.id, part.innerHTML]));
const servedForms = new Map([...document.querySelectorAll("[data-live] form[id]")].map((form) => [form.id, form.outerHTML]));

function localize(part) {
  for (const time of part.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = CLOCK.format(new Date(time.dateTime));
  }
}

let actions = 0;

/** After the reader's own action, nothing that was selected, cached or asked for earlier may hide it. */
export async function refresh(hasActed = false) {
  const asOf = hasActed ? ++actions : actions;
  const page = new DOMParser().parseFromString(await request(location.href, {headers: hasActed ? {"Tidecell-Fresh": "1"} : {}}), "text/html");
  if (asOf !== actions) return;
  if (hasActed) getSelection().removeAllRanges();
  if (page.body.dataset.session !== document.body.dataset.session) return location.reload();
  for (const fresh of live(page)) {
    const part = document.getElementById(fresh.id);
    if (part && !isBeingRead(part) && served.get(fresh.id) !== fresh.innerHTML) {
      served.set(fresh.id, fresh.innerHTML);
      replace(part, fresh);
    }
  }
}

/** It keeps what the reader has done there: typing, focus and scrolling. */
function replace(part, fresh) {
  const [chart, newChart] = [part, fresh].map((each) => each.querySelector(".chart"));
  if (chart && newChart) {
    chart.dataset.figure = newChart.dataset.figure;
    return drawCharts(part);
  }
  const focused = document.activeElement;
  const hadFocus = part.contains(focused);
  const scrolled = [...part.querySelectorAll(".scrolls")].map((each) => each.scrollLeft);
  const unchanged = [...fresh.querySelectorAll("form[id]")].filter((form) => !takeOver(form));
  localize(fresh);
  for (const form of unchanged) form.replaceWith(document.getElementById(form.id));
  part.replaceChildren(...fresh.childNodes);
  drawCharts(part);
  part.querySelectorAll(".scrolls").forEach((each, index) => (each.scrollLeft = scrolled[index] ?? 0));
  if (hadFocus) {
    // Never another form's button, where the next Enter would approve something else.
    const isSame = (each) => ["tagName", "href", "name"].every((key) => each[key] === focused[key]) && each.form?.id === focused.form?.id;
    const now = [...part.querySelectorAll(FOCUSABLE)];
    (now.includes(focused) ? focused : (now.find(isSame) ?? document.querySelector("main"))).focus({preventScroll: true});
  }
}

/** Whether a form is new or says something new. If so, it gets what was typed in the old one. */
function takeOver(form) {
  const old = document.getElementById(form.id);
  if (old && servedForms.get(form.id) === form.outerHTML) return false;
  servedForms.set(form.id, form.outerHTML);
  for (const input of form.querySelectorAll("input")) {
    const typed = old?.elements[input.name];
    if (typed && typed.value !== typed.defaultValue) input.value = typed.value;
  }
  return true;
}

/** A field named `a.b` goes in as `{a: {b}}`. */
function bodyOf(form) {
  const body = {};
  for (const [name, value] of new FormData(form)) {
    const [, outer, inner] = name.match(/([^.]*)\.?(.*)/);
    body[outer] = inner ? {...body[outer], [inner]: value} : value;
  }
  return body;
}

async function act(form, button) {
  if (button?.dataset.assess) {
    const {fits, reason, plan} = await call(button.dataset.assess);
    if (!fits) return `It does not fit: ${reason.message}.`;
    const affected = plan.map((each) => each.message);
    return affected.length ? ["It fits. If it began now:", ...affected].join("\n") : "It fits, and no work would be affected.";
  }
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  await call(button?.dataset.action ?? form.dataset.action, bodyOf(form));
  if (form.dataset.action === "/sign-out") dropKey();
  form.dataset.then ? location.assign(form.dataset.then) : await refresh(true);
}

async function signIn(secret) {
  keepKey((await call("/sign-in", {secret})).key);
  goOn();
}

function goOn() {
  const next = new URL(new URLSearchParams(location.search).get("next") ?? "/", location.origin);
  location.replace(next.origin === location.origin ? next : "/");
}

function followLink(form) {
  const code = location.hash.slice(1);
  if (!code) return;
  history.replaceState(null, "", location.pathname + location.search);
  const isIn = hasKey();
  submitting(form, () => signIn(code).catch((error) => (isIn ? goOn() : Promise.reject(error))));
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.id === "sign-in" || form.dataset.action) {
    event.preventDefault();
    submitting(form, () => (form.id === "sign-in" ? signIn(form.elements.secret.value) : act(form, event.submitter)));
  }
});

const signInForm = document.getElementById("sign-in");
if (signInForm) {
  followLink(signInForm);
  addEventListener("hashchange", () => followLink(signInForm));
} else if (document.body.dataset.session) {
  // A cookie follows the server to a new port, but its key does not.
  if (!hasKey()) showSignIn();
  // Another tab has signed out, or in as someone else.
  addEventListener("storage", () => hasKey() || location.reload());
  // With nothing to refresh, a page would not learn that its session has ended.
  if (!served.size) keepUp(() => call("/v1/self"), 1500);
}
localize(document);
drawCharts(document);
if (served.size) keepUp(refresh, 1500);
