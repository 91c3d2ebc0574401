// Draws one GPU's memory by tenant over time, with a lane of its turns above.

import { html, svg } from "./dom.js";
import { DAY, GIB, day, duration, minute, moment, percent, second, size } from "./format.js";
import { GAP } from "./feed.js";
import { key } from "./marks.js";

const UNITS = 1000; // the plot's size in SVG units, stretched to fit the page
const [LANE, TOP, HEIGHT] = [18, 26, 168]; // pixels
const TICK_SECONDS = [10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, DAY, 2 * DAY];
const MIN_TURN = 0.008; // a turn's least share of the width, so that short turns stay visible

/**
 * Draw the chart. `view` is {gpu, samples, layers, turns, from, to, pointer}.
 * `pointer` is the pointer's position, as a share of the width.
 */
export function chart(view) {
  const { gpu, from, to, pointer } = view;
  const x = (at) => Math.min(1, Math.max(0, (at - from) / (to - from)));
  const stretches = [{ at: from, ...GAP }, ...view.samples]
    .map((sample, i, all) => ({ ...sample, left: x(sample.at), right: x(all[i + 1]?.at ?? to) }))
    .filter(({ left, right }) => right > left);
  const plot = { y: TOP, height: HEIGHT, viewBox: `0 0 ${UNITS} ${UNITS}` };
  const label = `Memory by tenant on ${gpu.label} over the last ${duration(to - from)}`;
  const drawing = svg(
    "svg",
    {
      class: "chart",
      "data-gpu": gpu.uuid,
      height: TOP + HEIGHT + 22,
      role: "img",
      "aria-label": label,
    },
    svg("g", "", sizeAxis(gpu.capacity_bytes), timeAxis(from, to, x)),
    svg(
      "g",
      "",
      view.turns.map((turn) => turnMark(turn, x)),
    ),
    svg("svg", { ...plot, preserveAspectRatio: "none" }, areas(stretches, view)),
    svg("g", "", gaps(stretches)),
    pointer != null && verticalLine("pointer", pointer, 0),
  );
  const sample = stretches.find(({ left, right }) => left <= pointer && pointer <= right);
  const caption =
    pointer == null ? legend(view) : readout(view, sample, from + pointer * (to - from));
  return html("figure", "", drawing, html("figcaption", "", caption));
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
    svg("rect", { class: "gap", ...span(left, right), y: TOP, height: HEIGHT }),
    right - left > 0.15 &&
      text("middle", percent((left + right) / 2), TOP + HEIGHT / 2, "not read"),
  ]);
}

function turnMark({ lease, verdict, started_at, ended_at }, x) {
  const left = Math.min(x(started_at), 1 - MIN_TURN);
  const right = Math.max(x(ended_at), left + MIN_TURN);
  const fits = right - left > 0.012 * (lease.length + 1);
  return svg(
    "g",
    `turn is-${verdict}`,
    svg("title", "", `${lease}: ${verdict}, ${duration(ended_at - started_at)}`),
    svg("rect", { class: "shade", ...span(left, right), y: LANE, height: TOP + HEIGHT - LANE }),
    svg("rect", { class: "mark", ...span(left, right), height: LANE, rx: 3 }),
    fits && text("middle", percent((left + right) / 2), LANE / 2, lease),
  );
}

function sizeAxis(capacityBytes) {
  const step = 2 ** Math.ceil(Math.log2(capacityBytes / 5));
  const levels = [capacityBytes];
  for (let bytes = 0; bytes < capacityBytes - step / 2; bytes += step) levels.push(bytes);
  const lines = levels.map((bytes) => {
    const y = Math.round(TOP + HEIGHT * (1 - bytes / capacityBytes)) + 0.5;
    const full = bytes === capacityBytes;
    return [
      svg("line", { class: full ? "grid full" : "grid", x2: "100%", y1: y, y2: y }),
      text("end", -8, y, bytes ? size(bytes, full || step < GIB ? 1 : 0) : "0"),
    ];
  });
  return [text("end", -8, LANE / 2, "turns"), lines];
}

function timeAxis(from, to, x) {
  const step = TICK_SECONDS.find((seconds) => (to - from) / seconds <= 6) ?? 7 * DAY;
  const write = step < 60 ? second : step < DAY ? minute : day;
  const zone = new Date(to * 1000).getTimezoneOffset() * 60;
  const ticks = [];
  for (let at = Math.ceil((from - zone) / step) * step + zone; at < to; at += step) {
    const kind = Math.round(at / step) % 2 ? "tick minor" : "tick";
    const label = x(at) < 0.96 && text("middle", percent(x(at)), TOP + HEIGHT + 14, write(at));
    ticks.push(svg("g", kind, verticalLine("grid", x(at), TOP), label));
  }
  return ticks;
}

function legend({ layers, turns }) {
  const verdicts = [...new Set(turns.map((turn) => turn.verdict))].sort();
  return [
    layers.all.map((layer) => key(layer.colour, layer.name)),
    html(
      "span",
      "keys",
      verdicts.map((verdict) => key(`is-${verdict} flat`, verdict)),
    ),
  ];
}

function readout({ layers, to }, sample, at) {
  const figures = (sample?.tenants ?? []).map((tenant) => {
    const figure = html("b", "", tenant.estimated && "about ", size(tenant.bytes));
    return key(layers.of(tenant).colour, tenant.name, " ", figure);
  });
  const nothing = sample?.used_bytes == null ? "not read" : "empty";
  return [html("b", "", moment(at, to)), figures.length ? figures : html("span", "", nothing)];
}

const span = (left, right) => ({ x: percent(left), width: percent(right - left) });

const text = (anchor, x, y, words) => svg("text", { "text-anchor": anchor, x, y }, words);

const verticalLine = (kind, share, top) =>
  svg("line", { class: kind, x1: percent(share), x2: percent(share), y1: top, y2: TOP + HEIGHT });
