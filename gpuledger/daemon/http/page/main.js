// Redraws the page after each poll, and shows a notice when its figures are out of date.

import { html, show } from "./dom.js";
import { Feed } from "./feed.js";
import { DAY, moment } from "./format.js";
import { panel } from "./gpu.js";
import { notice } from "./marks.js";

const POLL_MS = 1500;
const RANGES = new Map([
  ["5m", 300],
  ["1h", 3600],
  ["6h", 21600],
  ["24h", DAY],
  ["7d", 7 * DAY],
]);
const MIN_CHART_SECONDS = 30;

const feed = new Feed();
const part = (id) => document.getElementById(id);
const range = () => (RANGES.has(location.hash.slice(1)) ? location.hash.slice(1) : "1h");

let pointer = null; // {uuid, share} while the pointer is over a chart
let wake = () => {};

function draw() {
  const { status, problem } = feed;
  document.title = `${problem ? "No answer · " : ""}gpuledger · ${location.host}`;
  document.body.classList.toggle("old", Boolean(problem));
  show(part("state"), state());
  show(part("ranges"), [...RANGES.keys()].map(rangeLink));
  show(part("notices"), notices());
  if (!status) return;
  const from = chartsBegin();
  const pointerOn = (gpu) => (pointer?.uuid === gpu.uuid ? pointer.share : null);
  show(
    part("gpus"),
    status.gpus.map((gpu) => panel(gpu, feed, { from, pointer: pointerOn(gpu) })),
  );
  const { version, driver_version } = status.daemon;
  show(part("about"), `gpuledger ${version}`, driver_version && ` · driver ${driver_version}`);
}

/** The start of the range, or of the history if that is shorter. */
function chartsBegin() {
  const first = Math.min(...feed.status.gpus.map((gpu) => feed.samples(gpu.uuid)[0].at));
  return Math.max(feed.at - RANGES.get(range()), Math.min(first, feed.at - MIN_CHART_SECONDS));
}

function state() {
  let [kind, word] = feed.status ? ["clean", "live"] : ["unknown", "connecting"];
  if (feed.problem) [kind, word] = ["critical", "no answer"];
  return [
    html("span", `chip dotted is-${kind}`, word),
    feed.status?.daemon.simulated &&
      html("span", "chip is-warning", "simulated cards, not real GPUs"),
  ];
}

const rangeLink = (name) =>
  html("a", { href: `#${name}`, "aria-current": String(name === range()) }, name);

function notices() {
  const { status, problem, historyProblem } = feed;
  if (problem) {
    const since =
      status && `This page shows how things stood at ${moment(feed.at, Date.now() / 1000)}. `;
    return notice("critical", `The daemon does not answer (${problem}).`, [since, "Still trying."]);
  }
  if (!status) return [];
  const placed = (finding) => status.gpus.some((gpu) => gpu.uuid === finding.gpu);
  return [
    status.findings
      .filter((x) => !placed(x))
      .map((x) => notice(x.severity, `${x.code}:`, x.message)),
    !status.gpus.length &&
      notice("critical", "The daemon has found no GPU.", "Run gpuledger doctor on the node."),
    historyProblem &&
      notice(
        "warning",
        `History is unavailable (${historyProblem}).`,
        "Turns may be missing, and the charts go on from what this page sees.",
      ),
    feed.history.truncated &&
      notice("info", "Older turns are not marked.", "Choose a shorter time range."),
    feed.rolledUp &&
      notice(
        "info",
        "Some turns are not marked.",
        "They were rolled up to save space, and gpuledger history counts them.",
      ),
  ];
}

function point(event) {
  const chart = event.type !== "pointerleave" && event.target.closest(".chart");
  if (!chart && !pointer) return;
  const box = chart && chart.getBoundingClientRect();
  const share = chart && Math.min(1, Math.max(0, (event.clientX - box.left) / box.width));
  pointer = chart ? { uuid: chart.dataset.gpu, share } : null;
  draw();
}

for (const type of ["pointermove", "pointerdown", "pointerleave"]) {
  part("gpus").addEventListener(type, point);
}
addEventListener("hashchange", () => {
  draw();
  wake();
});
document.addEventListener("visibilitychange", () => wake());

draw();
for (;;) {
  if (!document.hidden) {
    await feed.refresh(RANGES.get(range()));
    try {
      draw();
    } catch (error) {
      reportError(error); // keep polling: the next status may draw without an error
    }
  }
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, POLL_MS);
  });
}
