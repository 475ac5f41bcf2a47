// The cluster's map. Only the nodes that have changed are drawn anew.

import {element, keepUp, request} from "./api.js";

const PALETTE = ["#1687c9", "#e69f00", "#00a878", "#cc79a7", "#d55e00", "#8a6fdf", "#56b4e9", "#9a9a1f", "#a5673f", "#e0527a"];
const NAMES = new Intl.Collator(undefined, {numeric: true});
const FIGURES = new Intl.NumberFormat(undefined, {maximumFractionDigits: 2});
const NARROWEST_NAMED = 0.15;
const OTHERS = "other tenants";
const PLACES = {seat: "in a seat", loan: "on loan", leaving: "leaving", held: "held for it while it waits"};

const [map, legend, zoom, pointed, totals] = ["map", "legend", "zoom", "pointed", "totals"].map((id) => document.getElementById(id));
const colours = new Map([[OTHERS, "#8c8c8c"]]);
const [drawn, classes, sheet] = [new Map(), new Map(), new CSSStyleSheet()];
document.adoptedStyleSheets.push(sheet);
let [nodes, served, outline, chosen] = [[], "", "", null];

const workOf = ([kind, gpus, share, online, id, name, tenant = OTHERS, priority]) => ({kind, gpus, share, online, id, name, tenant, priority});
const figure = (number) => FIGURES.format(number);
const isDown = (node) => ["broken", "lost", "unready"].includes(node.state);

async function refresh() {
  const text = await request("/map.json");
  if (text === served) return;
  [served, nodes] = [text, JSON.parse(text)];
  if (map.ariaBusy) {
    const gpus = nodes.reduce((sum, node) => sum + (node.gpus || 1), 0);
    zoom.value = gpus <= 48 ? "large" : gpus <= 2048 ? "medium" : "small";
  }
  draw();
  map.ariaBusy = null;
}

function draw() {
  map.className = zoom.value;
  const focused = document.activeElement;
  const [place, tenant] = [map.contains(focused) && links().indexOf(focused), legend.contains(focused) && focused.value];
  drawFigures();
  drawDomains();
  for (const node of nodes) {
    const [slot, state] = [drawn.get(node.name), JSON.stringify([node, chosen, zoom.value])];
    if (slot.state !== state) drawNode(Object.assign(slot, {state}).box, node);
  }
  const all = links();
  if (!map.querySelector("a[tabindex='0']") && all.length) all[0].tabIndex = 0;
  if (place !== false && !focused.isConnected) moveTo(all[Math.min(place, all.length - 1)]);
  [...legend.children].find((button) => button.value === tenant)?.focus();
}

function drawFigures() {
  const sums = {GPUs: 0, "In seats": 0, "On loan": 0, Leaving: 0, Idle: 0, Unusable: 0};
  const tenants = new Map();
  for (const node of nodes) {
    let used = 0;
    for (const {kind, gpus, share, tenant} of node.work.map(workOf)) {
      const amount = kind === "seat" || kind === "loan" ? gpus.length * share : 0;
      sums[kind === "loan" ? "On loan" : "In seats"] += amount;
      tenants.set(tenant, (tenants.get(tenant) ?? 0) + amount);
      used += amount;
    }
    const left = node.gpus - used - node.leaving;
    sums.Leaving += node.leaving;
    const unusable = node.state === "ready" ? Math.min(left, new Set([...node.broken, ...node.outside]).size) : left;
    sums.GPUs += node.gpus;
    sums.Unusable += unusable;
    sums.Idle += left - unusable;
  }
  totals.replaceChildren(...Object.entries(sums).map(([name, sum]) => element("div", {}, element("dt", {}, name), element("dd", {}, figure(sum)))));
  if (!tenants.has(chosen)) chosen = null;
  legend.replaceChildren(...[...tenants.keys()].sort(NAMES.compare).map((tenant) => {
    // A tenant keeps its colour while the page is open.
    if (!colours.has(tenant)) colours.set(tenant, PALETTE[colours.size - 1] ?? `hsl(${colours.size * 137.5} 50% 52%)`);
    const button = element("button", {value: tenant, ariaPressed: String(tenant === chosen)}, tenant, element("span", {}, ` (${figure(tenants.get(tenant))})`));
    button.style.setProperty("--tenant", colours.get(tenant));
    return button;
  }));
}

function drawDomains() {
  const wanted = JSON.stringify(nodes.map((node) => [node.name, node.pool, node.domains]));
  if (wanted === outline) return;
  outline = wanted;
  drawn.clear();
  const hasPools = nodes.some((node) => node.pool !== nodes[0].pool);
  map.replaceChildren(...boxesOf(nodes, (node) => (hasPools ? [`pool ${node.pool}`, ...node.domains] : node.domains)));
  if (!nodes.length) map.append(element("p", {className: "empty"}, "No node has joined yet. The server's output says what it has found."));
}

/** A box for each smallest domain, inside boxes for the larger ones that have several. */
function boxesOf(some, pathOf, depth = 0, titles = []) {
  const groups = [...Map.groupBy(some, (node) => pathOf(node)[depth] ?? "")].sort(([one], [other]) => !one - !other || NAMES.compare(one, other));
  return groups.flatMap(([name, own]) => {
    const isLoose = !name && groups.length > 1;
    const title = [...titles, isLoose ? "other nodes" : name].filter(Boolean);
    const [heading, inner] = [title.length ? element("h2", {}, title.join(", ")) : "", new Set(own.map((node) => pathOf(node)[depth + 1]))];
    if (inner.size > 1) return element("section", {className: "domain"}, heading, element("div", {className: "domains"}, ...boxesOf(own, pathOf, depth + 1)));
    if (!inner.has(undefined)) return boxesOf(own, pathOf, depth + 1, title);
    for (const node of own) drawn.set(node.name, {box: element("div")});
    const inside = element("div", {className: "nodes"}, ...own.map((node) => drawn.get(node.name).box));
    const kind = isLoose ? "loose" : own[0].domains.length && own.length < nodes.length ? "racked" : "";
    return element("section", {className: `rack ${kind}`}, heading, inside);
  });
}

function drawNode(box, node) {
  const state = node.state === "ready" ? "" : `, ${node.state}`;
  const cells = Array.from({length: node.gpus}, (_, gpu) => element("div", {className: "gpu", about: `${node.name}${state}, GPU ${gpu}`}));
  for (const work of node.work.map(workOf)) {
    for (const gpu of work.gpus) cells[gpu].append(pieceOf(work, cells[gpu].about));
  }
  cells.forEach((cell, gpu) => {
    const fault = isDown(node) || node.broken.includes(gpu) ? "broken" : node.outside.includes(gpu) ? "outside" : null;
    if (fault) cell.append(element("i", {className: fault, role: "img", ariaLabel: `${cell.about}: ${fault === "broken" ? fault : "used outside Tidecell"}`}));
    if (fault || node.work.some(([kind]) => kind === "held" || kind === "leaving")) cell.classList.add("layered");
  });
  const cpus = `${figure(node.cpu[0])} of ${figure(node.cpu[1])} CPUs`;
  if (!node.gpus) {
    const booked = element("i", {className: isDown(node) ? "broken" : "seat"});
    booked.style.cssText = `--tenant: ${colours.get(OTHERS)}; width: ${isDown(node) ? 100 : Math.min(100, (100 * node.cpu[0]) / node.cpu[1])}%`;
    cells.push(element("div", {className: "gpu cpus", about: `${node.name}${state}, with no GPU: ${cpus} booked`}, booked));
  }
  const grid = element("div", {className: "cards-of"}, ...cells);
  grid.style.cssText = `--across: ${Math.min(4, cells.length)}; --down: ${Math.ceil(cells.length / 4)}`;
  box.className = state ? "node closed" : "node";
  box.replaceChildren(element("b", {}, node.name + state, element("span", {className: "detail"}, `, ${cpus} booked`)), grid);
}

function pieceOf({kind, share, online, id, name, tenant, priority}, where) {
  const piece = document.createElement(id ? "a" : "i");
  const look = classFor(`--tenant: ${colours.get(tenant)}; width: ${kind === "held" ? 100 : 100 * share}%`);
  piece.className = `${kind} ${look}${online ? " online" : ""}${chosen && chosen !== tenant ? " dim" : ""}`;
  piece.ariaLabel = `${id ? `${tenant}/${name}, ${priority}` : "Another tenant's work"}, ${PLACES[kind]}\n${share < 1 ? `${share} of ` : ""}${where}`;
  Object.assign(piece, id ? {href: `/workloads/${id}`, tabIndex: -1} : {role: "img"});
  if (id && zoom.value === "large" && (kind === "held" || share >= NARROWEST_NAMED)) {
    const isNarrow = kind !== "held" && share < 0.5;
    piece.append(element("span", {className: isNarrow ? "upright" : ""}, element("b", {}, name), isNarrow ? "" : `\n${tenant}`));
  }
  return piece;
}

/** Thousands of pieces with a style each would be slow to lay out. */
function classFor(style) {
  if (!classes.has(style)) {
    classes.set(style, `look-${classes.size}`);
    sheet.insertRule(`#map .${classes.get(style)} { ${style} }`);
  }
  return classes.get(style);
}

const links = () => [...map.querySelectorAll("a")];

function moveTo(link) {
  if (!link) return;
  map.querySelector("a[tabindex='0']")?.setAttribute("tabindex", -1);
  link.tabIndex = 0;
  link.focus();
}

function point({target}) {
  const cell = target.closest(".gpu");
  pointed.hidden = !cell;
  if (!cell) return;
  pointed.textContent = target.closest("a, i")?.ariaLabel ?? cell.about;
  const {left, top, bottom} = cell.getBoundingClientRect();
  pointed.style.left = `${Math.max(4, Math.min(left, innerWidth - pointed.offsetWidth - 20))}px`;
  pointed.style.top = `${bottom + pointed.offsetHeight + 8 < innerHeight ? bottom + 6 : top - pointed.offsetHeight - 6}px`;
}

map.addEventListener("keydown", (event) => {
  const all = links();
  const here = all.indexOf(event.target);
  const own = all.map((link, index) => (link.closest(".node") === event.target.closest(".node") ? index : -1)).filter((index) => index >= 0);
  const there = {ArrowRight: here + 1, ArrowLeft: here - 1, ArrowDown: own.at(-1) + 1, ArrowUp: own[0] - 1, Home: 0, End: all.length - 1}[event.key];
  if (there === undefined || event.altKey) return;
  event.preventDefault();
  moveTo(all[there]);
});
for (const type of ["mouseover", "focusin"]) map.addEventListener(type, point);
for (const type of ["mouseleave", "focusout"]) map.addEventListener(type, () => (pointed.hidden = true));
legend.addEventListener("click", ({target}) => {
  if (target === legend) return;
  chosen = target.value === chosen ? null : target.value;
  draw();
});
zoom.addEventListener("change", draw);
keepUp(refresh);
