// Marks events above the chart, in a lane for each kind that has any.

import { svg } from "./dom.js";
import { KINDS, gravity } from "./events.js";
import { percent } from "./format.js";

const [ROW, MARK, LANE_GAP] = [19, 17, 3]; // pixels
const [MIN_WIDTH, LETTER_WIDTH] = [6, 6.8];
const MAX_ROWS = 6;
const SHAPES = {
  refused: "M0 -6L7 6H-7Z",
  failed: "M-6 -4L-4 -6L0 -2L4 -6L6 -4L2 0L6 4L4 6L0 2L-4 6L-6 4L-2 0Z",
  other: "M-4.5 -4.5H4.5V4.5H-4.5Z",
};

/** Return the lanes' drawing and its height. `x` maps a time to a share of `width` pixels. */
export function lanes(events, x, width, plotHeight) {
  let height = 0;
  const placed = KINDS.map((kind) => {
    const rows = pack(events.filter((event) => event.kind === kind));
    const top = height;
    height += rows.length && rows.length * ROW + LANE_GAP;
    return { kind, rows, top };
  });
  height += 8;
  const drawing = placed.map(({ kind, rows, top }) => [
    rows.length > 0 && label("end", -8, top + MARK / 2, `${kind}s`),
    rows.map((row, index) =>
      distinct(row, x, width).map((event) =>
        mark(event, {
          x,
          width,
          top: top + index * ROW,
          bottom: height + plotHeight,
          isCrowded: index === MAX_ROWS - 1,
        }),
      ),
    ),
  ]);
  return { drawing, height };
}

/** Spread events that overlap in time over a few rows. The last takes all that are left. */
function pack(events) {
  const rows = [];
  for (const event of events.sort((a, b) => a.started_at - b.started_at)) {
    // A turn's start is worked out from its length, so it may precede the last one's end a little.
    const slack = event.kind === "turn" ? 0.5 : 0;
    const free = rows.find((row) => row.at(-1).ended_at <= event.started_at + slack);
    if (free || rows.length === MAX_ROWS) (free ?? rows.at(-1)).push(event);
    else rows.push([event]);
  }
  return rows;
}

/** Drop marks that would be drawn on the same pixels, and put the gravest last, so on top. */
function distinct(row, x, width) {
  const pixel = (at) => Math.round((x(at) * width) / MIN_WIDTH);
  const look = (event) => [event.states[0], ...[event.first_at, event.ended_at].map(pixel)].join();
  const kept = new Map(row.map((event) => [look(event), event]));
  return [...kept.values()].sort((a, b) => gravity(a.states[0]) - gravity(b.states[0]));
}

function mark(event, place) {
  const { kind, states, count, first_at, started_at } = event;
  const y = place.top + MARK / 2;
  const [x1, x2] = [first_at, started_at].map((at) => percent(place.x(at)));
  return svg(
    "g",
    `event ${kind} ${states.map((state, i) => (i ? state : `is-${state}`)).join(" ")}`,
    count > 1 && svg("line", { class: "repeats", x1, x2, y1: y, y2: y }),
    kind === "refusal" || kind === "exit" ? point(event, x2, y) : stretch(event, place),
  );
}

const point = ({ states }, x, y) =>
  svg("svg", { x, y }, svg("path", { class: "mark", d: SHAPES[states[0]] ?? SHAPES.other }));

function stretch({ kind, name, states, started_at, ended_at }, place) {
  const { x, width, top, bottom, isCrowded } = place;
  const left = Math.min(x(started_at), 1 - MIN_WIDTH / width);
  const right = Math.max(x(ended_at), left + MIN_WIDTH / width);
  const fits = (words) => (right - left) * width > LETTER_WIDTH * words.length + 6;
  const words = [gravity(states[0]) && kind !== "finding" && `${name}: ${states[0]}`, name];
  const fitting = !isCrowded && words.filter(Boolean).find(fits);
  const isShaded = kind !== "finding" && (gravity(states[0]) > 0 || fits("x"));
  const box = { ...span(left, right), y: top };
  return [
    isShaded && svg("rect", { class: "shade", ...box, height: bottom - top }),
    svg("rect", { class: "mark", ...box, height: MARK, rx: 3 }),
    fitting && label("middle", percent((left + right) / 2), top + MARK / 2, fitting),
  ];
}

export const span = (left, right) => ({ x: percent(left), width: percent(right - left) });

export const label = (anchor, x, y, words) => svg("text", { "text-anchor": anchor, x, y }, words);
