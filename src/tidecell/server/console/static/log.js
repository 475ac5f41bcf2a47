// The end of a workload's log, as it is written. It only ever becomes text.

import {call, isBeingRead, keepUp} from "./api.js";

const KEPT = 200_000;
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

const log = document.getElementById("log");
const decoders = new Map();
const CUT = `tidecell: earlier output is not shown here; \`tidecell logs ${log.dataset.path.split("/").pop()}\` prints all that is kept\n`;
let [cursor, text, isCut] = [-KEPT, "", false];

// A progress bar writes its line again and again.
const shown = (line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1);

function add({role, replica, stream, data, gap}) {
  if (gap) {
    text += (!text || text.endsWith("\n") ? "" : "\n") + atob(data);
    return;
  }
  const writer = `[${role === "main" ? "" : `${role} `}${replica}] `;
  if (!decoders.has(writer + stream)) decoders.set(writer + stream, new TextDecoder());
  const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
  const more = decoders.get(writer + stream).decode(bytes, {stream: true}).replace(ESCAPES, "");
  const lines = more.split(/(?<=\n)/).map((line, index) => ("labelled" in log.dataset && (index || !text || text.endsWith("\n")) ? writer : "") + line);
  text += lines.join("");
}

keepUp(async () => {
  if (isBeingRead(log)) return;
  let page = await call(`${log.dataset.path}/logs?cursor=${cursor}`);
  if (page.more) {
    // It writes faster than it could be read.
    page = await call(`${log.dataset.path}/logs?cursor=${-KEPT}`);
    text = "";
  }
  if (!text) isCut ||= page.start > 0;
  cursor = page.next;
  log.dataset.empty = page.complete ? "It wrote nothing." : "It has written nothing yet. Lines appear here as it does.";
  if (page.items.length) {
    page.items.forEach(add);
    text = text.split("\n").map(shown).join("\n");
    isCut ||= text.length > KEPT;
    text = text.slice(-KEPT);
    const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    log.textContent = (isCut ? CUT : "") + text;
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
  return !page.complete;
});
