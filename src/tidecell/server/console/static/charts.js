// Drawing the server's figures, which are lines in steps, as SVG. They come in plotly's form, as
// for reports, but plotly itself takes two seconds to load.

import {element} from "./api.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [60, 16, 8, 44];
const DASHES = {dot: "2 4", dash: "8 5"};
const SYMBOLS = {"triangle-up": "l-6 10h12z", diamond: "l-6 6l6 6l6-6z"};
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 2 * 86400, 7 * 86400];
const resizes = new ResizeObserver((entries) => entries.forEach(({target}) => draw(target)));

export function drawCharts(part) {
  for (const chart of part.querySelectorAll(".chart")) {
    draw(chart);
    resizes.observe(chart);
  }
}

function draw(chart) {
  if (!chart.isConnected) return resizes.unobserve(chart);
  const {data, layout} = JSON.parse(chart.dataset.figure);
  const readouts = data.map(() => element("b"));
  const legend = element("ul", {}, ...data.map((trace, index) => element("li", {}, sampleOf(trace), trace.name, readouts[index])));
  chart.replaceChildren(legend);
  const [width, height] = [chart.clientWidth, chart.clientHeight - legend.offsetHeight];
  const times = data.flatMap((trace) => trace.x);
  const [first, last] = layout.xaxis.range ?? [Math.min(...times), Math.max(...times)];
  const x = scale(first, last, LEFT, width - RIGHT);
  const picture = shape("svg", {width, height});
  for (const {x0, x1} of layout.shapes ?? []) {
    picture.append(shape("rect", {class: "band", x: x(x0), y: TOP, width: x(Math.min(x1, last)) - x(x0), height: height - TOP - BOTTOM}));
  }
  for (const [name, axis] of Object.entries(layout).filter(([name]) => name.startsWith("yaxis"))) {
    const own = data.filter((trace) => (trace.yaxis ?? "y") === name.replace("axis", ""));
    const [low, high] = (axis.domain ?? [0, 1]).map(scale(0, 1, height - BOTTOM, TOP));
    picture.append(...pane(own, axis.title.text, x, width, low, high));
  }
  for (const [at, words] of timeTicks(first, last, (width - LEFT) / 90, layout.xaxis.type === "date")) {
    picture.append(shape("text", {x: x(at), y: height - BOTTOM + 18}, words));
  }
  picture.append(shape("text", {x: (LEFT + width) / 2, y: height - 6}, layout.xaxis.title?.text ?? ""));
  picture.onpointermove = ({clientX}) => {
    const at = scale(LEFT, width - RIGHT, first, last)(clientX - picture.getBoundingClientRect().left);
    data.forEach((trace, index) => (readouts[index].textContent = trace.marker ? "" : (trace.y[trace.x.findLastIndex((time) => time <= at)] ?? "")));
  };
  picture.onpointerleave = () => readouts.forEach((each) => (each.textContent = ""));
  chart.append(picture);
}

function* pane(traces, title, x, width, low, high) {
  const most = Math.max(0, ...traces.flatMap((trace) => trace.y)) || 1;
  const step = roundStep((most * 40) / (low - high));
  const y = scale(0, 1.05 * most, low, high);
  for (let value = 0; value <= 1.05 * most; value += step) {
    yield shape("path", {class: "rule", d: `M${LEFT} ${y(value)}H${width - RIGHT}`});
    yield shape("text", {class: "end", x: LEFT - 6, y: y(value) + 4}, value.toLocaleString(undefined, {notation: "compact"}));
  }
  yield shape("text", {transform: `translate(16 ${(low + high) / 2}) rotate(-90)`}, title);
  for (const trace of traces) {
    if (trace.marker) {
      for (const [index, at] of trace.x.entries()) yield markOf(trace, x(at), low - 12, shape("title", {}, trace.text[index]));
      continue;
    }
    // A value holds until the next time, and a missing one leaves a gap.
    const d = trace.y.map((value, i) => (value === null ? "" : `${trace.y[i - 1] == null ? `M${x(trace.x[i])} ` : "V"}${y(value)}H${x(trace.x[i + 1] ?? trace.x[i])}`)).join("");
    if (trace.fill) yield shape("path", {d: `${d}V${low}H${x(trace.x[0])}z`, fill: trace.line.color, opacity: 0.3});
    yield lineOf(trace, d);
  }
}

function timeTicks(first, last, count, areDates) {
  const least = (last - first) / count || 1;
  const step = areDates ? (TIME_STEPS.find((each) => each >= least) ?? 14 * 86400) : roundStep(least);
  const zone = areDates ? 60 * new Date().getTimezoneOffset() : 0;
  const [day, hour] = [{month: "short", day: "numeric"}, {hour: "2-digit", minute: "2-digit", hourCycle: "h23"}];
  const parts = step >= 86400 ? day : step < 60 ? {...hour, second: "2-digit"} : last - first > 86400 ? {weekday: "short", ...hour} : hour;
  const ticks = [];
  for (let at = Math.ceil((first - zone) / step) * step + zone; at <= last - least / 4; at += step) {
    ticks.push([at, areDates ? new Date(1000 * at).toLocaleString(undefined, parts) : (at || 0).toLocaleString()]);
  }
  return ticks;
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from || 1)) * (end - start);
const lineOf = ({line}, d) => shape("path", {class: "line", d, stroke: line.color, "stroke-dasharray": DASHES[line.dash] ?? "none"});
const markOf = ({marker}, x, y, ...words) => shape("path", {d: `M${x} ${y}${SYMBOLS[marker.symbol]}`, fill: marker.color}, ...words);
const sampleOf = (trace) => shape("svg", {width: 22, height: 12}, trace.marker ? markOf(trace, 11, 0) : lineOf(trace, "M0 6H22"));
