// Redraws the page after each poll, and shows a notice when its figures are out of date.

import { trackCursor } from "./cursor.js";
import { html, show } from "./dom.js";
import { atTheTime, event, holds } from "./events.js";
import { Feed } from "./feed.js";
import { DAY, moment } from "./format.js";
import { gpuView, panel } from "./gpu.js";
import { log } from "./log.js";
import { notice } from "./marks.js";
import { headline, summary } from "./summary.js";

const [POLL_MS, MAX_POLL_MS] = [1500, 8000];
const RANGES = new Map([
  ["5m", 300],
  ["1h", 3600],
  ["6h", 21600],
  ["24h", DAY],
  ["7d", 7 * DAY],
]);
const MIN_CHART_SECONDS = 0.001; // a longer chart would show the time before the history as empty
const CHART_MARGINS = 100; // pixels of a panel's width

const feed = new Feed();
const part = (id) => document.getElementById(id);
const range = () => (RANGES.has(location.hash.slice(1)) ? location.hash.slice(1) : "1h");

const choices = new Map(); // by the id of a card: which lists the reader has opened or filtered
let views = new Map(); // by UUID, which is also the id of a GPU's card
let wake = () => {};

const cardOf = (element) => element.closest(".card").id;
const cursorOn = trackCursor(part("gpus"), (chart) => views.get(cardOf(chart)), drawPanel);

function draw() {
  const { status, problem } = feed;
  const now = status && headline(status);
  const alarm = problem ? "No answer" : now?.state !== "clean" && now?.words;
  const node = status?.daemon.node ?? location.host;
  document.title = [alarm, node, "gpuledger"].filter(Boolean).join(" · ");
  document.body.classList.toggle("old", Boolean(problem));
  show(part("state"), state());
  show(part("ranges"), [...RANGES.keys()].map(rangeLink));
  show(part("notices"), notices());
  if (!status) return;
  const from = chartsBegin();
  views = new Map(status.gpus.map((gpu) => [gpu.uuid, gpuView(gpu, feed, from)]));
  show(part("summary"), summary(status, [...views.values()], range()));
  part("welcome").hidden = !isUnused();
  show(part("gpus"), [...views.values()].map(card));
  show(part("elsewhere"), elsewhere());
  const { version, driver_version } = status.daemon;
  show(part("about"), `gpuledger ${version}`, driver_version && ` · driver ${driver_version}`);
}

function card({ gpu }) {
  const attributes = { id: gpu.uuid, class: `card gpu${gpu.stale ? " stale" : ""}`, tabindex: -1 };
  return html("article", attributes, contents(gpu.uuid));
}

const contents = (uuid) =>
  panel(views.get(uuid), {
    choices: choices.get(uuid) ?? {},
    chartWidth: part("summary").clientWidth - CHART_MARGINS,
    cursor: cursorOn(uuid),
  });

function drawPanel(uuid) {
  if (views.has(uuid)) show(part(uuid), contents(uuid));
}

/** The events of the node itself, and of GPUs that it no longer has. */
function elsewhere() {
  const entries = feed.entries.all.filter((x) => !x.gpus.some((uuid) => views.has(uuid)));
  const events = entries.map((entry) => event(entry, entry.gpus[0], feed));
  const chosen = choices.get("elsewhere") ?? {};
  return events.length > 0 && log("What else happened on this node", events, feed, chosen);
}

function isUnused() {
  const { gpus, leases } = feed.status;
  const hasEngine = gpus.some((gpu) => gpu.tenants.some((x) => x.engine || x.claimed_bytes));
  const hasPast = feed.historyProblem || feed.entries.all.length;
  return gpus.length > 0 && !(leases.length || hasEngine || hasPast);
}

/** The start of the range, or of the history if that is shorter. */
function chartsBegin() {
  const sampled = feed.status.gpus.map((gpu) => feed.samples(gpu.uuid)[0].at);
  const least = Math.min(...sampled, feed.at - MIN_CHART_SECONDS);
  const first = feed.entries.all.reduce((at, entry) => Math.min(at, entry.first_at), least);
  return Math.max(feed.at - RANGES.get(range()), first);
}

function state() {
  let [kind, word] = feed.status ? ["live", "live"] : ["unknown", "connecting"];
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
      .map((x) =>
        holds(x)
          ? notice(x.severity, `${x.code}:`, x.message)
          : notice("clearing", `${x.code} is clearing.`, atTheTime(x.message)),
      ),
    !status.gpus.length &&
      notice("critical", "The daemon has found no GPU.", "Run gpuledger doctor on the node."),
    historyProblem &&
      notice(
        "warning",
        `History is unavailable (${historyProblem}).`,
        "Events may be missing, and the charts go on from what this page sees.",
      ),
    feed.entries.isCut &&
      notice(
        "info",
        `Only the newest ${feed.entries.all.length.toLocaleString()} events are shown.`,
        "gpuledger history --around TIME has the older ones.",
      ),
    feed.rolledUp &&
      notice(
        "info",
        "Some events are not marked.",
        "They were rolled up to save space, and are counted at the foot of this page.",
      ),
  ];
}

addEventListener("click", ({ target }) => {
  const { go, choose } = target.closest("button")?.dataset ?? {};
  if (go) {
    part(go).scrollIntoView();
    part(go).focus();
  } else if (choose) {
    choices.set(cardOf(target), { ...choices.get(cardOf(target)), ...JSON.parse(choose) });
    draw();
  }
});
addEventListener("hashchange", () => {
  draw();
  wake();
});
document.addEventListener("visibilitychange", () => wake());

draw();
for (;;) {
  let drawMs = 0;
  if (!document.hidden) {
    await feed.refresh(RANGES.get(range()));
    try {
      const began = performance.now();
      draw();
      drawMs = performance.now() - began;
    } catch (error) {
      reportError(error); // keep polling: the next status may draw without an error
    }
  }
  await new Promise((resolve) => {
    wake = resolve;
    // A range with thousands of events is slow to draw, and is polled less often.
    setTimeout(resolve, Math.min(MAX_POLL_MS, Math.max(POLL_MS, 10 * drawMs)));
  });
}
