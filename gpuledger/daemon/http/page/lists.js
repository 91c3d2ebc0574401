// What needs attention on a GPU now: its open findings and its queue, in the daemon's own words.

import { html } from "./dom.js";
import { atTheTime, holds } from "./events.js";
import { duration } from "./format.js";
import { chip, choose, dotted, name, prose } from "./marks.js";
import { whichLease } from "./tenants.js";

const FIRST_ITEMS = 6;

export function findings(open, choices) {
  const items = [...open.filter(holds), ...open.filter((x) => !holds(x))].map((finding) => {
    const { code, severity, message } = finding;
    return holds(finding)
      ? item(severity, [html("code", "", code), chip(severity)], message)
      : item("clearing", [html("code", "", code), chip("clearing")], atTheTime(message));
  });
  return list("findings", "Findings", items, choices);
}

export function queue(waiting, leases, choices) {
  const items = waiting.map((lease) => {
    const { gpu_count, gpus, priority, state_seconds, reason } = lease;
    const facts = dotted(
      `for ${duration(state_seconds)}`,
      whichLease(lease, leases),
      gpu_count < gpus.length && `any ${gpu_count} of ${gpus.length} GPUs`,
      priority && `priority ${priority}`,
    );
    const head = [name(lease.name), html("small", "", facts)];
    return item("starting", head, reason);
  });
  return list("queue", "Queue", items, choices);
}

const item = (state, head, sentence) =>
  html("li", `is-${state}`, html("div", "head", head), prose(sentence));

function list(kind, title, items, choices) {
  const [shown, button] = firstOf(items, FIRST_ITEMS, kind, choices);
  return (
    items.length > 0 && html("section", kind, html("h3", "", title), html("ol", "", shown), button)
  );
}

/** Return the first items and a button for the rest, or all of them once `choice` is made. */
export function firstOf(items, count, choice, choices) {
  const isOpen = choices[choice];
  const words = isOpen ? "Show fewer" : `Show all ${items.length}`;
  return [
    isOpen ? items : items.slice(0, count),
    items.length > count && choose({ [choice]: !isOpen }, { class: "more" }, words),
  ];
}
