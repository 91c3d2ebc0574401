// One GPU's panel.

import { chart } from "./chart.js";
import { html } from "./dom.js";
import { size } from "./format.js";
import { bar, table } from "./holdings.js";
import { findings, queue, recent } from "./lists.js";
import { chip, notice } from "./marks.js";
import { Layers } from "./tenants.js";

/** Draw the panel. `view` is {from, pointer}: the chart's start time, and the pointer's position. */
export function panel(gpu, feed, view) {
  const leases = feed.status.leases.filter((lease) => lease.gpus.includes(gpu.uuid));
  const entries = feed.history.entries.filter((entry) => entry.gpus.includes(gpu.uuid));
  const samples = feed.samples(gpu.uuid).filter((_, i, all) => !(all[i + 1]?.at <= view.from));
  const layers = new Layers(gpu.uuid, samples);
  const shown = turns(entries, leases, feed.at).filter((turn) => turn.ended_at > view.from);
  return html(
    "article",
    gpu.stale ? "gpu stale" : "gpu",
    heading(gpu),
    html(
      "div",
      "memory",
      caveat(gpu),
      chart({ ...view, gpu, samples, layers, turns: shown, to: feed.at }),
      !gpu.stale && bar(gpu, leases, layers),
      table(gpu, leases, layers),
    ),
    html(
      "div",
      "news",
      findings(feed.status.findings.filter((finding) => finding.gpu === gpu.uuid)),
      queue(leases.filter((lease) => lease.state === "queued")),
      recent(entries, feed.at, !(feed.historyProblem || feed.history.truncated || feed.rolledUp)),
    ),
  );
}

function heading(gpu) {
  const figures = ["available", "claimed", "used", "capacity"].map((name) =>
    html("div", name, html("dt", "", name), html("dd", "", size(gpu[`${name}_bytes`]))),
  );
  const model = html("span", "", gpu.name, gpu.unified && " (unified memory)");
  const title = html("h2", "", gpu.label, " ", model, " ", gpu.stale && chip("stale"));
  return html(
    "header",
    "",
    html("div", "", title, html("code", "", gpu.uuid)),
    html("dl", "", figures),
  );
}

function caveat(gpu) {
  if (gpu.stale) {
    const words = `${gpu.problem}. Its use is unknown, and nothing is granted on it.`;
    return notice("critical", "This GPU cannot be read:", words);
  }
  const words = "Each lease's use is an estimate, and verdicts are unknown.";
  return !gpu.per_process && notice("info", "The daemon cannot see this GPU's processes.", words);
}

function turns(entries, leases, now) {
  const current = leases
    .filter((lease) => lease.state === "starting")
    .map((x) => ({
      lease: x.name,
      verdict: "starting",
      started_at: now - x.turn_seconds,
      ended_at: now,
    }));
  return [...entries.filter((entry) => entry.kind === "turn").reverse(), ...current];
}
