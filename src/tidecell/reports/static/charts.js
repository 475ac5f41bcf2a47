// Drawing the figures of reports/charts.py as SVG. The console loads this file and a report has it
// inline, so it imports nothing. Names come from users, and only ever become text nodes.

const [LEFT, RIGHT, TOP, BOTTOM] = [60, 16, 8, 44];
const [LETTER_WIDTH, LONGEST_LABEL] = [7, 18];
const DASHES = {dot: "2 4", dash: "8 5"};
const SYMBOLS = {triangle: "l-6 10h12z", diamond: "l-6 6l6 6l6-6z", cross: "m0 3l-4-4l-3 3l4 4l-4 4l3 3l4-4l4 4l3-3l-4-4l4-4l-3-3z"};
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 2 * 86400, 7 * 86400];
const MOMENT = new Intl.DateTimeFormat(undefined, {year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short"});
const resizes = new ResizeObserver((entries) => entries.forEach(({target}) => draw(target)));

export function drawCharts(part) {
  for (const chart of part.querySelectorAll(".chart")) {
    draw(chart);
    resizes.observe(chart);
  }
}

function draw(chart) {
  if (!chart.isConnected) return resizes.unobserve(chart);
  const figure = JSON.parse(chart.dataset.figure);
  const {series, panes, labels, band} = figure;
  const readouts = series.map(() => html("b"));
  const legend = html("ul", ...series.map((each, index) => html("li", sampleOf(each), each.name, readouts[index])));
  chart.replaceChildren(legend);
  const [width, height] = [chart.clientWidth, chart.clientHeight - legend.offsetHeight];
  const times = series.flatMap((each) => each.x);
  const [first, last] = figure.span ?? [Math.min(...times), Math.max(...times)];
  const x = scale(first, last, LEFT, width - RIGHT);
  const longest = LETTER_WIDTH * Math.max(0, ...labels.map((label) => shortened(label).length));
  const slant = longest > (width - LEFT - RIGHT) / labels.length ? 0.7 * longest : 0;
  const floor = height - BOTTOM - slant;
  const picture = shape("svg", {width, height});
  if (band) picture.append(shape("rect", {class: "band", x: x(band[0]), y: TOP, width: x(Math.min(band[1], last)) - x(band[0]), height: floor - TOP}));
  for (const each of series.filter(({kind, dash}) => kind in SYMBOLS && dash)) {
    picture.append(lineOf(each, each.x.map((at) => `M${x(at)} ${TOP}V${floor}`).join(""), 1));
  }
  const pitch = (floor - TOP + 16) / panes.length;
  for (const [index, title] of panes.entries()) {
    const own = series.filter((each) => (each.pane ?? 0) === index);
    picture.append(...pane(figure, own, title, x, width, TOP + (index + 1) * pitch - 16, TOP + index * pitch));
  }
  if (labels.length) picture.append(...labelsOf(labels, x, floor, slant));
  else for (const [at, words] of timeTicks(first, last, (width - LEFT) / 90, figure.dates)) picture.append(shape("text", {x: x(at), y: floor + 18}, words));
  // The ticks are too short for a year or a zone, so the axis ends with a whole date.
  const atRest = figure.dates && !labels.length ? `to ${MOMENT.format(1000 * last)}` : "";
  const place = shape("text", {class: "end", x: width - RIGHT, y: height - 6}, atRest);
  picture.append(shape("text", {x: (LEFT + width) / 2, y: height - 6}, figure.x_title), place);
  picture.onpointermove = ({clientX}) => {
    const at = scale(LEFT, width - RIGHT, first, last)(clientX - picture.getBoundingClientRect().left);
    series.forEach((each, index) => (readouts[index].textContent = valueAt(each, at, last - first) ?? ""));
    place.textContent = labels.length ? (labels[Math.round(at)] ?? "") : figure.dates ? MOMENT.format(1000 * at) : at.toFixed(2);
  };
  picture.onpointerleave = () => [place, ...readouts].forEach((each) => (each.textContent = each === place ? atRest : ""));
  chart.append(picture);
}

function valueAt(series, at, span) {
  const reach = series.kind === "bar" ? span / series.x.length / 2 : 0;
  return series.kind in SYMBOLS ? null : series.y[series.x.findLastIndex((time) => time - reach <= at)];
}

function* pane({stacked, top}, series, title, x, width, low, high) {
  // Stacked series have the same x. Each is drawn from the floor up to the running total, the tallest first.
  let below = [];
  const drawn = stacked ? series.map((each) => ({...each, y: (below = each.y.map((value, i) => value + (below[i] ?? 0)))})).reverse() : series;
  const most = Math.max(top, ...drawn.flatMap((each) => each.y)) || 1;
  const step = roundStep((most * 40) / Math.max(40, low - high));
  const y = scale(0, 1.05 * most, low, high);
  for (let value = 0; value <= 1.05 * most; value += step) {
    yield shape("path", {class: "rule", d: `M${LEFT} ${y(value)}H${width - RIGHT}`});
    yield shape("text", {class: "end", x: LEFT - 6, y: y(value) + 4}, value.toLocaleString(undefined, {notation: "compact", maximumSignificantDigits: 3}));
  }
  yield shape("text", {transform: `translate(16 ${(low + high) / 2}) rotate(-90)`}, title);
  for (const [index, each] of drawn.entries()) {
    if (each.kind in SYMBOLS) {
      for (const [i, at] of each.x.entries()) yield markOf(each, x(at), low - 12, shape("title", {}, each.texts[i]));
    } else if (each.kind === "bar") {
      const group = (0.8 * (width - LEFT - RIGHT)) / each.x.length;
      const [thickness, position] = stacked ? [group, 0] : [group / drawn.length, index];
      for (const [i, value] of each.y.entries()) {
        if (value > 0) yield shape("rect", {x: x(each.x[i]) - group / 2 + position * thickness, y: y(value), width: thickness, height: low - y(value), fill: each.colour});
      }
    } else {
      // A value holds until the next time, and a missing one leaves a gap.
      const d = each.y.map((value, i) => (value === null ? "" : `${each.y[i - 1] == null ? `M${x(each.x[i])} ` : "V"}${y(value)}H${x(each.x[i + 1] ?? each.x[i])}`)).join("");
      if (each.kind === "area") yield shape("path", {d: `${d}V${low}H${x(each.x[0])}z`, fill: each.colour, opacity: stacked ? 1 : 0.3});
      if (!stacked) yield lineOf(each, d, each.x.length > 1000 ? 1 : 2);
    }
  }
}

/** Labels that do not fit side by side are slanted, and then thinned. The pointer reads any of them. */
function labelsOf(labels, x, floor, slant) {
  const every = slant ? Math.ceil(16 / Math.max(0.01, x(1) - x(0))) : 1;
  const placed = (at) => (slant ? {class: "end", transform: `translate(${at + 4} ${floor + 14}) rotate(-45)`} : {x: at, y: floor + 18});
  return labels.flatMap((label, i) => (i % every ? [] : [shape("text", placed(x(i)), shortened(label))]));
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

function html(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function sampleOf(series) {
  const block = shape("rect", {x: 5, width: 12, height: 12, fill: series.colour});
  return shape("svg", {width: 22, height: 12}, series.kind in SYMBOLS ? markOf(series, 11, 0) : series.kind === "line" ? lineOf(series, "M0 6H22", 2) : block);
}

// Tenants' names differ at their ends.
const shortened = (label) => (label.length > LONGEST_LABEL ? `…${label.slice(1 - LONGEST_LABEL)}` : label);
const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from || 1)) * (end - start);
const lineOf = ({colour, dash}, d, width) => shape("path", {d, fill: "none", stroke: colour, "stroke-width": width, "stroke-dasharray": DASHES[dash] ?? "none"});
const markOf = ({kind, colour}, x, y, ...words) => shape("path", {d: `M${x} ${y}${SYMBOLS[kind]}`, fill: colour}, ...words);
