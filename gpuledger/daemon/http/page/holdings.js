// Who holds a GPU's memory now: as one bar, and as a table.

import { html, svg } from "./dom.js";
import { percent, size } from "./format.js";
import { chip, key } from "./marks.js";
import { holders, tenantsNow, usedBy } from "./tenants.js";

const MAX_PROCESSES = 6;

/** Draw the capacity as a bar. The empty part is what a new lease could claim. */
export function bar(gpu, leases, layers) {
  let filled = 0;
  const part = (colour, bytes, words) => {
    const [x, width] = [filled, bytes].map((n) => percent(n / gpu.capacity_bytes));
    filled += bytes;
    const title = svg("title", "", `${words}: ${size(bytes)}`);
    return bytes > 0 && svg("rect", { class: colour, x, width, height: "100%" }, title);
  };
  const parts = tenantsNow(gpu, leases).map((tenant) => {
    const { colour } = layers.of(tenant);
    const unused = Math.max(0, (tenant.claimed_bytes ?? 0) - tenant.bytes);
    return [
      part(colour, tenant.bytes, tenant.name),
      part(`${colour} unused`, unused, `${tenant.name}, claimed and not used`),
    ];
  });
  const reserve = part("tenant-unleased unused", gpu.reserve_bytes, "reserve");
  const keys = [html("span", "", "faint: claimed, not used"), key("available", "available")];
  const head = html("div", "head", html("h3", "", "Now"), html("span", "keys", keys));
  return html(
    "div",
    "now",
    head,
    svg("svg", { class: "bar", "aria-hidden": "true" }, parts, reserve),
  );
}

export function table(gpu, leases, layers) {
  const rows = [
    ...holders(gpu, leases).map((lease) => leaseRow(lease, gpu, layers)),
    ...outsiders(gpu).map(([kind, name, note, bytes]) =>
      row(layers.of({ kind }), name, note, [size(bytes), "", "", ""]),
    ),
  ];
  if (!rows.length) return html("p", "quiet", gpu.stale ? "No leases." : "Nothing is on this GPU.");
  const titles = ["Tenant", "Used", "Claim", "KV cache", "Last turn"];
  const head = html(
    "tr",
    "",
    titles.map((title) => html("th", { scope: "col" }, title)),
  );
  return html("table", "", html("thead", "", head), html("tbody", "", rows));
}

function leaseRow(lease, gpu, layers) {
  const pod = [lease.labels.namespace, lease.labels.pod].filter(Boolean).join("/");
  const cells = [
    (gpu.uuid in lease.estimated_bytes ? "about " : "") + size(usedBy(lease, gpu)),
    size(lease.claimed_bytes[gpu.uuid]),
    lease.kv_cache_bytes != null && size(lease.kv_cache_bytes, 2),
    lease.verdict && chip(lease.verdict),
  ];
  const note = [lease.state === "running" ? "running" : chip(lease.state), pod && ` · ${pod}`];
  return row(layers.of({ kind: "lease", name: lease.name }), lease.name, note, cells);
}

/** List memory with no lease as [kind, name, note, bytes]. A redacted status names no process. */
function outsiders(gpu) {
  const named = gpu.processes
    .filter((process) => process.lease == null)
    .sort((a, b) => b.used_bytes - a.used_bytes)
    .slice(0, MAX_PROCESSES);
  const rest = named.reduce((bytes, process) => bytes - process.used_bytes, gpu.unleased_bytes);
  return [
    ...named.map((p) => ["unleased", p.name, `no lease · pid ${p.pid}`, p.used_bytes]),
    rest > 0 && ["unleased", named.length ? "other processes" : "processes", "no lease", rest],
    gpu.unattributed_bytes > 0 && [
      "unattributed",
      "unattributed",
      "no visible process",
      gpu.unattributed_bytes,
    ],
  ].filter(Boolean);
}

function row(layer, name, note, cells) {
  const tenant = [key(layer.colour, html("b", "", name)), " ", html("small", "", note)];
  return html(
    "tr",
    "",
    html("th", { scope: "row" }, tenant),
    cells.map((x) => html("td", "", x)),
  );
}
