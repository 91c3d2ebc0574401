// Polls the daemon, and extends its history with the statuses that arrived since.

import { Entries } from "./history.js";
import { tenantsNow } from "./tenants.js";

const TIMEOUT_MS = 8000;
const MEMORY_SECONDS = 30;
const ENTRIES_SECONDS = 5;
const GAP_SECONDS = 15; // a longer pause between two polls is a gap
const MAX_TRAIL = 1800;

const GAP = { used_bytes: null, tenants: [] };

export class Feed {
  status = null;
  at = null; // the time of the status, by the daemon's clock
  problem = null; // why the status is old
  historyProblem = null;
  entries = new Entries(read);

  #history = { now: -Infinity, memory: {} };
  #trail = [];
  #skew = 0;
  #historyKey = null;

  async refresh(rangeSeconds) {
    let status;
    try {
      status = await read("v1/status");
    } catch (error) {
      this.problem = error.message;
      this.#forgetHistory();
      return;
    }
    await this.#refreshHistory(status, rangeSeconds);
    this.#remember(status);
    this.problem = null;
  }

  /** A GPU's samples, oldest first. Each holds until the next, and a null `used_bytes` is a gap. */
  samples(uuid) {
    const seen = this.#trail.map(({ at, gpus }) => ({ at, ...(gpus.get(uuid) ?? GAP) }));
    return [...(this.#history.memory[uuid] ?? []), ...seen];
  }

  /** Whether the daemon has replaced some entries of this time range by a count. */
  get rolledUp() {
    return this.entries.all.some((entry) => entry.kind === "summary");
  }

  #now() {
    return Date.now() / 1000 + this.#skew;
  }

  #remember(status) {
    const at = Math.max(this.#now(), this.#history.now, this.entries.readAt);
    const last = this.#trail.at(-1);
    if (last && (this.problem || at - last.at > GAP_SECONDS)) {
      this.#trail.push({ at: last.at, gpus: new Map() });
    }
    const gpus = status.gpus.map((gpu) => [
      gpu.uuid,
      { used_bytes: gpu.used_bytes, tenants: tenantsNow(gpu) },
    ]);
    this.#trail = [...this.#trail.slice(-MAX_TRAIL), { at, gpus: new Map(gpus) }];
    [this.status, this.at] = [status, at];
  }

  #forgetHistory() {
    this.#historyKey = null;
    this.entries.forget();
  }

  /**
   * History costs the daemon a query, so it is read when the status shows a change, and else
   * seldom. Entries are read more often than memory, since a refusal leaves no trace in the status.
   */
  async #refreshHistory(status, rangeSeconds) {
    if (status.findings.some((x) => x.code === "store_failing")) {
      this.historyProblem = "the store cannot be written";
      this.#forgetHistory();
      return;
    }
    const key = JSON.stringify([
      rangeSeconds,
      status.leases.map((x) => [x.id, x.state, x.turn]),
      status.findings.map((x) => [x.code, x.severity]),
      status.gpus.map((gpu) => gpu.tenants.filter((x) => x.starting).length),
    ]);
    const isDue = (at, seconds) => key !== this.#historyKey || this.#now() - at >= seconds;
    const since = () => Math.max(0, Math.floor(this.#now() - rangeSeconds));
    let drift = 0;
    try {
      if (isDue(this.#history.now, MEMORY_SECONDS)) {
        this.#history = await read(`v1/history?since=${since()}&points=600&limit=1`);
        drift = this.#history.now - this.#now();
        [this.#skew, this.#trail] = [this.#skew + drift, []];
      }
      // `since` came from this browser's clock. If that clock is far off, retry with the daemon's.
      if (Math.abs(drift) > GAP_SECONDS) this.#forgetHistory();
      if (isDue(this.entries.readAt, ENTRIES_SECONDS)) await this.entries.refresh(since());
    } catch (error) {
      this.historyProblem = error.message;
      return;
    }
    if (Math.abs(drift) <= GAP_SECONDS) this.#historyKey = key;
    this.historyProblem = null;
  }
}

async function read(path) {
  let response;
  try {
    response = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? "the request timed out" : "no connection");
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new Error(body?.detail ?? `unexpected reply, HTTP ${response.status}`);
}
