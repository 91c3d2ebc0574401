// The list of what happened, with filters. Every event in the time range can be reached.

import { html } from "./dom.js";
import { KINDS, gravity } from "./events.js";
import { moment } from "./format.js";
import { chip, choose, dotted, name, prose } from "./marks.js";

const FIRST_EVENTS = 5;
const MORE_EVENTS = 200;

const FILTERS = new Map([
  ["all", () => true],
  ["trouble", (event) => gravity(event.states[0]) > 0],
  ...KINDS.map((kind) => [`${kind}s`, (event) => event.kind === kind]),
]);

/** Draw the list. `choices` is {filter, events}: which events to list, and how many. */
export function log(title, events, feed, { filter = "all", events: most = FIRST_EVENTS }) {
  const matching = events.filter(FILTERS.get(filter)).sort((a, b) => b.at - a.at);
  const hidden = matching.length - most;
  const isWhole = !(feed.historyProblem || feed.entries.isCut || feed.rolledUp);
  const isLong = most > FIRST_EVENTS;
  const more = `Show ${Math.min(hidden, MORE_EVENTS)} older`;
  return html(
    "section",
    "log",
    html("div", "head", html("h3", "", title), filters(events, filter)),
    html(
      "ol",
      isLong ? { class: "long", tabindex: 0, "aria-label": title } : "",
      matching.slice(0, most).map((event) => html("li", "", describe(event, feed.at))),
    ),
    !matching.length && html("p", "quiet", isWhole ? "Nothing in this time range." : "Not known."),
    hidden > 0
      ? choose({ events: most + MORE_EVENTS }, { class: "more" }, more)
      : isLong && choose({ events: FIRST_EVENTS }, { class: "more" }, "Show fewer"),
  );
}

/** One event in words, for the list and for the chart's readout. */
export function describe({ kind, name: subject, states, at, facts, sentence, ...rest }, now) {
  const repeats = rest.count > 1 && `${rest.count} times since ${moment(rest.first_at, now)}`;
  const figures = dotted(...facts, repeats);
  return [
    html(
      "div",
      "head",
      html("span", "kind", kind),
      subject && name(subject),
      states.map((state) => chip(state)),
      html("time", "aside", moment(at, now)),
    ),
    sentence && prose(sentence),
    figures.length > 0 && html("p", "quiet", figures),
  ];
}

function filters(events, chosen) {
  const buttons = [...FILTERS].map(([filter, matches]) => {
    const count = events.filter(matches).length;
    const pressed = { "aria-pressed": String(filter === chosen) };
    const words = [filter, " ", html("b", "", count.toLocaleString())];
    return (count > 0 || filter === chosen) && choose({ filter }, pressed, words);
  });
  const isNeeded = events.length > FIRST_EVENTS || chosen !== "all";
  return (
    isNeeded && html("div", { class: "filters", role: "group", "aria-label": "Show" }, buttons)
  );
}
