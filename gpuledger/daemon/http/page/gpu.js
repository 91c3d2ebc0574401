// One GPU's panel, and the facts that it and the summary are drawn from.

import { chart } from "./chart.js";
import { html } from "./dom.js";
import { event, inProgress } from "./events.js";
import { size } from "./format.js";
import { holdings } from "./holdings.js";
import { findings, queue } from "./lists.js";
import { log } from "./log.js";
import { chip, notice } from "./marks.js";
import { Layers } from "./tenants.js";

/** Gather what is known of a GPU from the time `from` until now. */
export function gpuView(gpu, feed, from) {
  const leases = feed.status.leases.filter((lease) => lease.gpus.includes(gpu.uuid));
  const samples = feed.samples(gpu.uuid).filter((_, i, all) => !(all[i + 1]?.at <= from));
  const where = (test, uuid) => feed.entries.all.filter(test).map((x) => event(x, uuid, feed));
  const events = where((entry) => entry.gpus.includes(gpu.uuid), gpu.uuid);
  const ofNode = where((entry) => entry.kind === "finding" && !entry.gpus.length);
  return {
    gpu,
    feed,
    from,
    to: feed.at,
    samples,
    layers: new Layers(gpu.uuid, samples),
    events,
    marks: [...events, ...ofNode, ...inProgress(leases, feed.at)],
    findings: feed.status.findings.filter((finding) => finding.gpu === gpu.uuid),
    waiting: leases.filter((lease) => lease.state === "queued"),
  };
}

/** Draw the panel's parts. Each keeps its place when another is empty, so that focus stays put. */
export function panel(view, { choices, chartWidth, cursor }) {
  const { gpu, feed, events, marks, samples } = view;
  const isUnused = !marks.length && samples.every((x) => x.used_bytes != null && !x.tenants.length);
  const attention = [
    caveat(gpu),
    findings(view.findings, choices),
    queue(view.waiting, feed.status.leases, choices),
  ];
  const body = isUnused
    ? html("p", "quiet", "Nothing is on this GPU, and none of its memory was used in this range.")
    : [
        chart(view, chartWidth, cursor),
        holdings(view, choices),
        log("What happened", events, feed, choices),
      ];
  return [heading(gpu), html("div", "attention", attention), html("div", "memory", body)];
}

function heading(gpu) {
  const names = ["available", "claimed", gpu.reserved_bytes && "reserved", "used", "capacity"];
  const figures = names
    .filter(Boolean)
    .map((x) => html("div", x, html("dt", "", x), html("dd", "", size(gpu[`${x}_bytes`]))));
  const model = html("span", "model", gpu.name, gpu.unified && " (unified memory)");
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
