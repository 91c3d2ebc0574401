// The findings, the queue and the latest turns, each with the daemon's own sentence.

import { html } from "./dom.js";
import { duration, moment } from "./format.js";
import { chip } from "./marks.js";

const MAX_ITEMS = 8;
const MAX_RECENT = 4;

export function findings(open) {
  const items = open.map(({ severity, code, message }) =>
    item(html("code", "", code), chip(severity), "", message),
  );
  return list("findings", "Findings", items, "None.");
}

export function queue(waiting) {
  const items = waiting.map(({ name, state_seconds, reason }) =>
    item(name, null, `for ${duration(state_seconds)}`, reason),
  );
  return list("queue", "Queue", items, "Nobody is waiting.");
}

export function recent(entries, now, known) {
  const items = entries
    .filter((entry) => entry.kind === "turn" || entry.kind === "refusal")
    .slice(0, MAX_RECENT)
    .map(({ lease, verdict, outcome, count, ended_at, message }) => {
      const marks = [chip(verdict ?? "refused"), outcome && outcome !== "ready" && chip(outcome)];
      const when = (count > 1 ? `${count} times, last ` : "") + moment(ended_at, now);
      return item(lease, marks, when, verdict !== "clean" && message);
    });
  return list("recent", "Latest turns", items, known ? "None in this time range." : "Not known.");
}

function item(name, marks, aside, sentence) {
  const head = html("div", "head", html("b", "", name), marks, html("span", "aside", aside));
  return html("li", "", head, sentence && html("p", "", sentence));
}

function list(kind, title, items, otherwise) {
  const more = items.length - MAX_ITEMS;
  return html(
    "section",
    kind,
    html("h3", "", title),
    items.length ? html("ol", "", items.slice(0, MAX_ITEMS)) : html("p", "quiet", otherwise),
    more > 0 && html("p", "quiet", `And ${more} more: see gpuledger status.`),
  );
}
