// Drawing the server's figures with plotly, which is loaded only by pages that have one.

import {element} from "./api.js";

let loading;

export async function drawCharts(part) {
  const charts = part.querySelectorAll(".chart");
  if (!charts.length) return;
  // The rest of the page comes first, since plotly is large.
  if (document.readyState !== "complete") await new Promise((done) => addEventListener("load", done));
  loading ??= new Promise((onload, onerror) => document.head.append(element("script", {src: "/static/plotly.js", onload, onerror})));
  try {
    await loading;
  } catch {
    loading = null;
    return charts.forEach((chart) => (chart.firstChild.textContent = "The chart could not be loaded. Reload the page."));
  }
  for (const chart of charts) {
    const {data, layout} = JSON.parse(chart.dataset.figure);
    if (layout.xaxis.type === "date") {
      for (const trace of data) trace.x = trace.x.map(local);
      layout.xaxis.range = layout.xaxis.range.map(local);
    }
    layout.font = {color: getComputedStyle(chart).color, family: "system-ui, sans-serif"};
    layout.margin = {l: 64, r: 20, t: 44, b: 64};
    layout.uirevision = "kept";
    chart.querySelector(".empty")?.remove();
    Plotly.react(chart, data, layout, {responsive: true, displayModeBar: false, showTips: false});
  }
}

// Plotly shows a Date by the reader's clock.
const local = (seconds) => new Date(1000 * seconds);

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts(document));
