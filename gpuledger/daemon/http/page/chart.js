// Draws one GPU's memory by tenant over time, under lanes of its events, with a cursor's readout.

import { html, svg } from "./dom.js";
import { gravity } from "./events.js";
import { DAY, GIB, counted, day, minute, moment, percent, second, size, zone } from "./format.js";
import { label, lanes, span } from "./lanes.js";
import { describe } from "./log.js";
import { key } from "./marks.js";
import { title } from "./tenants.js";

const UNITS = 1000; // the plot's size in SVG units, stretched to fit the page
const HEIGHT = 168; // pixels
const NEAR = 8; // pixels from the cursor, within which an event is read out
const MAX_NEAR_EVENTS = 3;
const TICK_SECONDS = [5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, DAY, 2 * DAY];

/** Draw the chart, about `width` pixels wide. `cursor` is the time to read out, or null. */
export function chart(view, width, cursor) {
  const { gpu, marks, from, to } = view;
  const x = (at) => Math.min(1, Math.max(0, (at - from) / (to - from)));
  const stretches = view.samples
    .map((sample, i, all) => ({ ...sample, left: x(sample.at), right: x(all[i + 1]?.at ?? to) }))
    .filter(({ left, right }) => right > left);
  const above = lanes(marks, x, width, HEIGHT);
  const plot = { height: HEIGHT, viewBox: `0 0 ${UNITS} ${UNITS}`, preserveAspectRatio: "none" };
  const below = (...parts) => svg("g", { transform: `translate(0 ${above.height})` }, parts);
  const drawing = svg(
    "svg",
    { height: above.height + HEIGHT + 22, "aria-hidden": "true" },
    below(sizeAxis(gpu.capacity_bytes), timeAxis(from, to, x)),
    svg("g", "", above.drawing),
    below(svg("svg", plot, areas(stretches, view)), gaps(stretches)),
    cursor != null && verticalLine("cursor", x(cursor), above.height + HEIGHT),
  );
  const reading = cursor != null && readout(view, cursor, (NEAR / width) * (to - from));
  const slider = {
    class: "chart",
    tabindex: 0,
    role: "slider",
    "aria-label": `Memory and events on ${gpu.label} over time`,
    "aria-valuenow": Math.round(100 * x(cursor ?? to)),
    "aria-valuetext": reading ? spoken(reading) : "now",
  };
  const legend = view.layers.all.map((layer) => key(layer.colour, layer.name));
  const keys = "← → move · Page Up and Page Down jump between events · Esc closes";
  return html(
    "figure",
    "",
    html("div", slider, drawing),
    html("figcaption", "", legend, html("span", "keys hint", keys)),
    reading && html("div", `readout ${x(cursor) < 0.5 ? "right" : "left"}`, reading),
  );
}

function areas(stretches, { gpu, layers }) {
  const floors = stretches.map(() => 0);
  const y = (bytes) => (UNITS * (1 - bytes / gpu.capacity_bytes)).toFixed(1);
  return layers.all.map((layer) => {
    const boxes = stretches.map(({ tenants, left, right }, i) => {
      const own = tenants.filter((tenant) => layers.of(tenant) === layer);
      const floor = floors[i];
      floors[i] += own.reduce((sum, tenant) => sum + tenant.bytes, 0);
      const [x0, x1] = [left, right].map((share) => (UNITS * share).toFixed(1));
      return floors[i] > floor ? `M${x0} ${y(floor)}V${y(floors[i])}H${x1}V${y(floor)}Z` : "";
    });
    return svg("path", { class: `area ${layer.colour}`, d: boxes.join("") });
  });
}

function gaps(stretches) {
  const joined = [];
  for (const { used_bytes, left, right } of stretches) {
    if (used_bytes != null) continue;
    if (joined.at(-1)?.right === left) joined.at(-1).right = right;
    else joined.push({ left, right });
  }
  return joined.map(({ left, right }) => [
    svg("rect", { class: "gap", ...span(left, right), height: HEIGHT }),
    right - left > 0.2 && label("middle", percent((left + right) / 2), HEIGHT / 2, "not read"),
  ]);
}

function sizeAxis(capacityBytes) {
  const step = 2 ** Math.ceil(Math.log2(capacityBytes / 5));
  const levels = [capacityBytes];
  for (let bytes = 0; bytes < capacityBytes - step / 2; bytes += step) levels.push(bytes);
  return levels.map((bytes) => {
    const y = Math.round(HEIGHT * (1 - bytes / capacityBytes)) + 0.5;
    const full = bytes === capacityBytes;
    return [
      svg("line", { class: full ? "grid full" : "grid", x2: "100%", y1: y, y2: y }),
      label("end", -8, y, bytes ? size(bytes, full || step < GIB ? 1 : 0) : "0"),
    ];
  });
}

function timeAxis(from, to, x) {
  const step = TICK_SECONDS.find((seconds) => (to - from) / seconds <= 6) ?? 7 * DAY;
  const write = step < 60 ? second : step < DAY ? minute : day;
  const offset = new Date(to * 1000).getTimezoneOffset() * 60;
  const ticks = [];
  for (let at = Math.ceil((from - offset) / step) * step + offset; at < to; at += step) {
    const kind = Math.round(at / step) % 2 ? "tick minor" : "tick";
    const fits = 0.08 < x(at) && x(at) < 0.94;
    const words = fits && label("middle", percent(x(at)), HEIGHT + 14, write(at));
    ticks.push(svg("g", kind, verticalLine("grid", x(at), HEIGHT), words));
  }
  return [label("end", -8, HEIGHT + 14, zone(to)), ticks];
}

/** The tenants at a time, and the events within `nearSeconds` of it: the nearest and gravest. */
function readout({ samples, layers, marks, to }, at, nearSeconds) {
  const sample = samples.findLast((x) => x.at <= at);
  const figures = (sample?.tenants ?? []).map((tenant) => {
    const figure = html("b", "", tenant.estimated && "about ", size(tenant.bytes));
    return html("div", "figure", key(layers.of(tenant).colour, title(tenant)), figure);
  });
  let nothing = sample?.used_bytes == null ? "not read" : "empty";
  if (!sample) nothing = "before the history begins";
  const isNear = (x) => x.started_at - nearSeconds <= at && at <= x.ended_at + nearSeconds;
  const rank = (x) => (x.at === at ? 8 : 0) + (x.kind === "finding" ? 0 : 4) + gravity(x.states[0]);
  const near = marks.filter(isNear).sort((a, b) => rank(b) - rank(a));
  const more = near.length - MAX_NEAR_EVENTS;
  return [
    html("time", "", moment(at, to)),
    figures.length ? figures : html("p", "quiet", nothing),
    near.slice(0, MAX_NEAR_EVENTS).map((event) => html("div", "near", describe(event, to))),
    more > 0 && html("p", "near quiet", `And ${counted(more, "more event")} in the list.`),
  ].flat();
}

/** The readout's text, with a space between its elements, for a screen reader. */
const spoken = (nodes) =>
  [...nodes]
    .filter(Boolean)
    .map((node) => (node.matches?.(":not(.name)") ? spoken(node.childNodes) : node.textContent))
    .join(" ");

const verticalLine = (kind, share, bottom) =>
  svg("line", { class: kind, x1: percent(share), x2: percent(share), y2: bottom });
