// Turns history entries, and starts in progress, into the events that the chart and the log show.

import { duration, size } from "./format.js";

const GRAVITY = { critical: 2, failed: 2, disturbed: 2, warning: 1, refused: 1, overdue: 1 };

/** How bad a state is: 2, 1, or 0 if it is no trouble. */
export const gravity = (state) => GRAVITY[state] ?? 0;

/** Whether an open finding's cause is still there. A daemon that does not say means that it is. */
export const holds = (finding) => finding.holds !== false;

export const KINDS = ["turn", "start", "refusal", "exit", "finding"];

/**
 * Describe an entry, as seen from one GPU. The event has the entry's own fields, and:
 *
 *   name      whom or what it is about
 *   states    its chips, of which the first gives it its colour
 *   at        when it is listed: a finding's opening, and anything else's end
 *   facts     a few short figures
 *   sentence  the daemon's words, unless they add nothing
 */
export function event(entry, uuid, feed) {
  const ended_at = entry.ended_at ?? feed.at;
  const common = {
    name: entry.lease,
    states: [],
    at: ended_at,
    facts: [],
    sentence: entry.message,
  };
  return { ...entry, ...common, ended_at, ...DETAILS[entry.kind]?.(entry, uuid, feed) };
}

/** The turns that have not ended. */
export const inProgress = (leases, now) =>
  leases
    .filter((lease) => lease.state === "starting")
    .map(({ name, turn_seconds }) => {
      const times = { first_at: now - turn_seconds, started_at: now - turn_seconds, ended_at: now };
      return { kind: "turn", name, states: ["starting"], count: 1, at: now, facts: [], ...times };
    });

const DETAILS = {
  turn: (entry, uuid) => ({
    states: audited(entry),
    facts: [
      entry.turn > 1 && `turn ${entry.turn}`,
      `took ${duration(entry.ended_at - entry.started_at)}`,
      figure("claim", entry.claimed_bytes?.[uuid]),
      // A later turn, such as a sleep, only repeats what the first one reported.
      entry.turn === 1 && figure("KV cache", entry.kv_cache_bytes, 2),
    ],
    sentence: entry.verdict !== "clean" && entry.message,
  }),
  start: (entry) => ({
    name: entry.tenant ?? "an engine",
    states: audited(entry),
    facts: [
      "no lease",
      `took ${duration(entry.ended_at - entry.started_at)}`,
      entry.lost_bytes > 0 && `lost about ${size(entry.lost_bytes)} of KV cache`,
      entry.lost_bytes < 0 && `gained about ${size(-entry.lost_bytes)} of KV cache`,
    ],
  }),
  refusal: (entry) => ({ states: ["refused"], facts: [entry.code] }),
  exit: (entry) => ({ states: [entry.outcome] }),
  finding: (entry, uuid, feed) => {
    const state = findingState(entry, uuid, feed);
    const lasted = entry.ended_at != null && duration(entry.ended_at - entry.started_at);
    return {
      name: entry.code,
      states: [entry.severity, state],
      at: entry.started_at,
      facts: [lasted && `${state} after ${lasted}`],
      sentence: state === "open" ? entry.message : atTheTime(entry.message),
    };
  },
  summary: () => ({ name: "Rolled up" }),
};

function findingState(entry, uuid, { entries, status }) {
  if (entry.ended_at != null) return entries.hasWorsened(entry) ? "worsened" : "cleared";
  const isSame = (x) => x.code === entry.code && x.lease === entry.lease && x.gpu == uuid;
  const open = status.findings.filter(isSame);
  return open.length > 0 && !open.some(holds) ? "clearing" : "open";
}

/** The daemon words a finding in the present tense. */
export const atTheTime = (message) => `At the time: ${message}`;

/** A verdict speaks only of the neighbours, so a start that did not become ready is never green. */
function audited({ outcome, verdict }) {
  if (outcome === "ready") return [verdict];
  if (verdict !== "disturbed") return [outcome];
  return outcome === "failed" ? [outcome, verdict] : [verdict, outcome];
}

const figure = (title, bytes, decimals) => bytes != null && `${title} ${size(bytes, decimals)}`;
