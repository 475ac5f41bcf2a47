// Talking to the server, and saying so when it cannot be reached.

const KEY = "tidecell-key";
const SHORTEST_PAUSE = 1500;
const RETRY_FOR = 30_000;
const PAUSE_FOR_EACH_MILLISECOND = 10;

export class Refusal extends Error {}

export const keepKey = (key) => localStorage.setItem(KEY, key);
export const dropKey = () => localStorage.removeItem(KEY);

/** Whether this origin holds the key of the session that the page was served to. */
export const hasKey = () => Boolean(localStorage.getItem(KEY)?.startsWith(`${document.body.dataset.session}.`));

/** Takes what the page shows off the screen at once, and comes back to it after signing in. */
export function showSignIn() {
  if (location.pathname === "/sign-in") return;
  document.body.hidden = true;
  location.replace(`/sign-in?${new URLSearchParams({next: location.pathname + location.search})}`);
}

/** A POST if there is a body. */
export async function call(path, body, moreHeaders = {}) {
  const headers = {"Content-Type": "application/json", "Tidecell-Key": localStorage.getItem(KEY) ?? "none", ...moreHeaders};
  return JSON.parse(await request(path, body ? {method: "POST", headers, body: JSON.stringify(body)} : {}));
}

const unanswered = new Map(); // The idempotency key of each request that may have been done.

export const isUnanswered = (path, body) => unanswered.has(JSON.stringify([path, body]));

/** A POST that the server does only once. It is sent again while no answer comes. */
export async function callOnce(path, body) {
  const [asked, until] = [JSON.stringify([path, body]), performance.now() + RETRY_FOR];
  const key = unanswered.get(asked) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  unanswered.set(asked, key);
  for (;;) {
    try {
      const answer = await call(path, body, {"Idempotency-Key": key});
      unanswered.delete(asked);
      return answer;
    } catch (error) {
      if (error.status < 500) unanswered.delete(asked);
      if (!(error instanceof Refusal) || error.status < 500 || performance.now() > until) throw error;
      await pause(SHORTEST_PAUSE / 3);
    }
  }
}

export async function request(path, options) {
  const unreachable = () => Promise.reject(new Refusal("The server cannot be reached. Look whether it runs, and try again."));
  const answer = await fetch(path, options).catch(unreachable);
  if (answer.ok) return answer.text().catch(unreachable);
  const {code, message} = await answer.json().catch(() => ({message: `the server answered ${answer.status}`}));
  if (answer.status === 401 || code === "cross_site") showSignIn();
  throw Object.assign(new Refusal(sentence(message)), {status: answer.status});
}

export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

/** Runs a step again and again while the page is seen, until it returns false. */
export async function keepUp(step, first = 0) {
  await pause(first);
  for (let goesOn = true; goesOn; ) {
    const began = performance.now();
    if (!document.hidden) {
      try {
        goesOn = (await step()) !== false;
        tell(step, null);
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        tell(step, error);
      }
    }
    // A server that is slow to answer is asked less often.
    const took = performance.now() - began;
    await pause(Math.min(15000, Math.max(SHORTEST_PAUSE, took * PAUSE_FOR_EACH_MILLISECOND)));
  }
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const isBeingRead = (part) => !getSelection().isCollapsed && part.contains(getSelection().anchorNode);

const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
const faults = new Map();

function tell(step, error) {
  error ? faults.set(step, error) : faults.delete(step);
  const [fault] = faults.values();
  const banner = document.getElementById("banner");
  const words = !fault ? [] : adviceFor(fault);
  if (banner.dataset.fault !== String(fault)) banner.replaceChildren(...words);
  banner.dataset.fault = fault;
  banner.hidden = !fault;
  document.body.classList.toggle("stale", Boolean(fault));
}

function adviceFor(fault) {
  if (fault.status === 404) return [`${fault.message} `, element("a", {href: "/workloads"}, "See what there is now.")];
  if (fault.status) return [`${fault.message} This page is out of date, and keeps trying.`];
  return ["The server cannot be reached, so this page is out of date. It keeps trying. If tidecell up has stopped, start it and open the link that it prints."];
}
