// The node at a glance: one headline, and a row with each GPU's room and trouble.

import { html } from "./dom.js";
import { gravity, holds } from "./events.js";
import { counted, size } from "./format.js";
import { bar } from "./holdings.js";
import { chip, dotted } from "./marks.js";

const MAX_NAMED_GPUS = 3;

const isTrouble = (finding) => holds(finding) && gravity(finding.severity) > 0;

/** What is wrong now, as {state, words}. Its state is `clean` if nothing is. */
export function headline({ gpus, findings }) {
  const open = findings.filter(isTrouble);
  const troubled = gpus.filter((gpu) => gpu.stale || open.some((x) => x.gpu === gpu.uuid));
  if (!gpus.length) return { state: "critical", words: "No GPU" };
  if (!open.length && !troubled.length) return { state: "clean", words: "No trouble now" };
  const isCritical = gpus.some((x) => x.stale) || open.some((x) => x.severity === "critical");
  let where = new Intl.ListFormat("en").format(troubled.map((gpu) => gpu.label)) || "this node";
  if (troubled.length > MAX_NAMED_GPUS) where = counted(troubled.length, "GPU");
  return { state: isCritical ? "critical" : "warning", words: `Trouble on ${where}` };
}

export function summary(status, views, range) {
  const { state, words } = headline(status);
  const rooms = status.gpus.filter((gpu) => !gpu.stale);
  const [most] = rooms.sort((a, b) => b.available_bytes - a.available_bytes);
  const waiting = status.leases.filter((lease) => lease.state === "queued").length;
  const facts = dotted(
    status.daemon.node,
    counted(status.gpus.length, "GPU"),
    counted(status.leases.length - waiting, "lease"),
    waiting && `${waiting} waiting`,
    rooms.length > 1 && `most room on ${most.label}`,
  );
  const rows = views.map((view) => html("li", "", row(view, range)));
  return [
    html("header", "", html("h2", `dotted is-${state}`, words), html("p", "quiet", facts)),
    html("ol", "", rows),
  ];
}

function row(view, range) {
  const { gpu, findings, waiting } = view;
  // The gravest come first, and the last of each code wins.
  const open = new Map(
    findings
      .filter(isTrouble)
      .reverse()
      .map((x) => [x.code, x.severity]),
  );
  const starting = gpu.tenants.filter((tenant) => tenant.starting).length;
  const marks = [
    gpu.stale && !open.has("gpu_unreadable") && chip("stale"),
    [...open].reverse().map(([code, severity]) => chip(severity, code)),
    starting > 0 && chip("starting", `${starting} starting`),
    waiting.length > 0 && chip("starting", `${waiting.length} waiting`),
    html("small", "", setbacks(view.events, range)),
  ];
  return html(
    "button",
    { "data-go": gpu.uuid },
    html("b", "", gpu.label),
    gpu.stale ? html("span", "quiet", "not read") : bar(view),
    html("span", "room", html("b", "", size(gpu.available_bytes)), !gpu.stale && " available"),
    html("span", "trouble", marks),
  );
}

/** Count what went wrong in the time range, and is over. */
function setbacks(events, range) {
  const counts = new Map();
  for (const { kind, states, count } of events) {
    if (!gravity(states[0]) || ["open", "worsened"].includes(states[1])) continue;
    const noun = { refusal: kind, finding: "past finding" }[kind] ?? `${states[0]} ${kind}`;
    counts.set(noun, (counts.get(noun) ?? 0) + count);
  }
  const parts = [...counts].sort().map(([noun, count]) => counted(count, noun));
  return parts.length > 0 && `Last ${range}: ${parts.join(", ")}`;
}
