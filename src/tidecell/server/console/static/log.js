// The end of a workload's log, as it is written. It only ever becomes text.

import {call, isBeingRead, keepUp} from "./api.js";

const KEPT = 200_000;
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;
const CUT = "tidecell: earlier output is not shown here; “The whole log” above has all that is kept\n";

const log = document.getElementById("log");
const decoders = new Map();
const unfinished = new Map(); // Each stream of each replica goes on in its own line, wherever that is by now.
let [cursor, lines, isCut] = [-KEPT, [], false];

// A progress bar writes its line again and again.
const shown = (text) => text.slice(text.replace(/\r+$/, "").lastIndexOf("\r") + 1).replace(/\r+$/, "\r");

function add({role, replica, stream, data, gap}) {
  if (gap) {
    unfinished.clear();
    lines.push({label: "", text: atob(data).trimEnd()});
    return;
  }
  const writer = `[${role === "main" ? "" : `${role} `}${replica}] `;
  const source = writer + stream;
  if (!decoders.has(source)) decoders.set(source, new TextDecoder());
  const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
  for (const piece of decoders.get(source).decode(bytes, {stream: true}).split(/(?<=\n)/).filter(Boolean)) {
    const line = unfinished.get(source) ?? {label: "labelled" in log.dataset ? writer : "", text: ""};
    if (!unfinished.has(source)) lines.push(line);
    line.text = shown(line.text + piece.replace(/\n$/, "")).slice(-KEPT);
    piece.endsWith("\n") ? unfinished.delete(source) : unfinished.set(source, line);
  }
}

function dropOldest() {
  let size = 0;
  const dropped = new Set(lines.splice(0, 1 + lines.findLastIndex((line) => (size += line.text.length + 1) > KEPT + 1)));
  for (const [source, line] of unfinished) if (dropped.has(line)) unfinished.delete(source);
  isCut ||= dropped.size > 0;
}

// It goes on after the job has finished, since the job may be run again.
keepUp(async () => {
  if (isBeingRead(log)) return;
  let page = await call(`${log.dataset.path}/logs?cursor=${cursor}`);
  if (page.more) {
    // It writes faster than it could be read.
    page = await call(`${log.dataset.path}/logs?cursor=${-KEPT}`);
    lines = [];
    unfinished.clear();
  }
  if (!lines.length) isCut ||= page.start > 0;
  const isNew = page.next !== cursor;
  cursor = page.next;
  log.dataset.empty = page.complete ? "It wrote nothing." : "It has written nothing yet. Lines appear here as it does.";
  if (page.items.length && isNew) {
    page.items.forEach(add);
    dropOldest();
    const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    log.textContent = (isCut ? CUT : "") + lines.map(({label, text}) => `${label}${text.replace(ESCAPES, "").replace("\r", "")}\n`).join("");
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
});
