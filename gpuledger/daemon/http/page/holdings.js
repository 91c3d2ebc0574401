// Who holds a GPU's memory now: as one bar, and as a table.

import { html, svg } from "./dom.js";
import { duration, percent, size } from "./format.js";
import { firstOf } from "./lists.js";
import { chip, dotted, key, name } from "./marks.js";
import { isUnnamed, tenantsNow, title, whichLease } from "./tenants.js";

const FIRST_ROWS = 12;
const MAX_PIDS = 3;

/** Draw the capacity as a bar. The empty part is what a new lease could claim. */
export function bar({ gpu, layers }) {
  let filled = 0;
  const part = (colour, bytes, words) => {
    const [x, width] = [filled, bytes].map((n) => percent(n / gpu.capacity_bytes));
    filled += bytes;
    return (
      bytes > 0 && svg("rect", { class: colour, x, width, height: "100%" }, svg("title", "", words))
    );
  };
  const tenants = tenantsNow(gpu);
  const unused = (tenant) => Math.max(0, (tenant.claimed_bytes ?? 0) - tenant.bytes);
  // Unused claims may overlap, or exceed what is free. They are squeezed into what they withhold.
  const withheld = Math.max(0, gpu.free_bytes - gpu.available_bytes);
  const wanted = tenants.reduce((sum, tenant) => sum + unused(tenant), gpu.reserve_bytes);
  const scale = Math.min(1, withheld / wanted || 0);
  const parts = tenants.map((tenant) => {
    const [{ colour }, rest] = [layers.of(tenant), unused(tenant)];
    return [
      part(colour, tenant.bytes, `${title(tenant)}: ${size(tenant.bytes)}`),
      part(
        `${colour} unused`,
        scale * rest,
        `${title(tenant)}: ${size(rest)} claimed and not used`,
      ),
    ];
  });
  const words = `reserve: ${size(gpu.reserve_bytes)}`;
  const reserve = part("tenant-unleased unused", scale * gpu.reserve_bytes, words);
  return svg("svg", { class: "bar", "aria-hidden": "true" }, parts, reserve);
}

export function holdings(view, choices) {
  const { gpu, layers, feed } = view;
  const rows = gpu.tenants.map((tenant) => {
    const lease = feed.status.leases.find(({ id }) => id === tenant.lease_id);
    // A lease that waits for its first turn, and uses nothing yet, is only in the queue.
    if (lease?.turn === 0 && !tenant.used_bytes) return null;
    const isOwn = lease?.gpus.includes(gpu.uuid); // its turn and its cache are where it claimed
    const cache = isOwn && !isAsleep(lease) ? lease.kv_cache_bytes : null;
    const cells = [
      (tenant.estimated ? "about " : "") + size(tenant.used_bytes),
      (lease || tenant.claimed_bytes > 0) && size(tenant.claimed_bytes),
      cache != null && size(cache, 2),
      isOwn && lastTurn(lease),
    ];
    const note = lease ? leaseNote(lease, view) : otherNote(tenant, view);
    return row(layers.of(tenant), isUnnamed(tenant) ? "processes" : tenant.name, note, cells);
  });
  if (gpu.unattributed_bytes > 0) {
    const [layer, used] = [layers.of({ kind: "unattributed" }), size(gpu.unattributed_bytes)];
    rows.push(row(layer, layer.name, "no visible process", [used, "", "", ""]));
  }
  const [shown, button] = firstOf(rows.filter(Boolean), FIRST_ROWS, "tenants", choices);
  const keys = [html("span", "", "faint: claimed, not used"), key("available", "available")];
  return html(
    "section",
    "holdings",
    html("div", "head", html("h3", "", "Now"), !gpu.stale && html("span", "keys", keys)),
    !gpu.stale && bar(view),
    shown.length
      ? table(shown)
      : html("p", "quiet", gpu.stale ? "No leases." : "Nothing is on this GPU."),
    button,
  );
}

function table(rows) {
  const titles = ["Tenant", "Used", "Claim", "KV cache", "Last turn"];
  const head = titles.map((words) => html("th", { scope: "col" }, words));
  return html("table", "", html("thead", "", html("tr", "", head)), html("tbody", "", rows));
}

/** A lease that drains may have failed in a clean turn, so it gets no green chip. */
function lastTurn({ state, reason_code, verdict }) {
  if (verdict === "disturbed") return chip(verdict);
  if (reason_code === "turn_overdue") return chip("overdue");
  return verdict && state !== "draining" && chip(verdict);
}

const isAsleep = (lease) => lease.asleep && lease.state === "running";

function leaseNote(lease, { gpu, feed }) {
  const state = isAsleep(lease) ? "asleep" : lease.state;
  const full = lease.asleep && lease.full_bytes?.[gpu.uuid];
  return dotted(
    state === "running" ? state : chip(state),
    full && `wakes to ${size(full)}`,
    !lease.gpus.includes(gpu.uuid) && chip("warning", "outside its claim"),
    whichLease(lease, feed.status.leases),
  );
}

function otherNote({ kind, name, engine, starting, pids }, view) {
  const more = pids.length > MAX_PIDS ? ` and ${pids.length - MAX_PIDS} more` : "";
  return dotted(
    starting && chip("starting"),
    kind === "reservation" ? reservationNote(name, view) : "no lease",
    engine,
    pids.length > 0 && `pid ${pids.slice(0, MAX_PIDS).join(", ")}${more}`,
  );
}

function reservationNote(name, { gpu, feed }) {
  const found = feed.status.reservations.filter(
    (x) => x.name === name && gpu.uuid in x.reserved_bytes,
  );
  if (found.length !== 1) return "reservation";
  const [{ origin, selectors, left_seconds }] = found;
  const purpose = selectors.length ? `reservation for ${selectors.join(", ")}` : "reservation";
  return dotted(
    ["kept", "handed"].includes(origin) ? "room kept for its next lease" : purpose,
    left_seconds != null && `${duration(left_seconds)} left`,
  );
}

function row(layer, words, note, cells) {
  const tenant = key(layer.colour, name(words), " ", html("small", "", note));
  const figures = cells.map((x) => html("td", "", x));
  return html("tr", "", html("th", { scope: "row" }, tenant), figures);
}
