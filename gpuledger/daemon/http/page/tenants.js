// Who holds a GPU's memory, and the coloured layer that each is drawn in.

const COLOURS = 8;
const OTHERS = { name: "others", colour: "tenant-other" };
const UNNAMED = { name: "no lease", colour: "tenant-unleased" }; // on a listener that hides processes
const UNATTRIBUTED = { name: "unattributed", colour: "tenant-unattributed" };
const SUFFIXES = { unleased: " (no lease)", reservation: " (reservation)" };

const coloursByGpu = new Map();

/** Convert the status's figures to the tenants of a history sample. */
export function tenantsNow(gpu) {
  if (gpu.stale) return [];
  const rest = {
    kind: "unattributed",
    name: UNATTRIBUTED.name,
    used_bytes: gpu.unattributed_bytes,
  };
  return [...gpu.tenants, rest]
    .filter((tenant) => tenant.used_bytes || tenant.claimed_bytes)
    .map((tenant) => ({ ...tenant, bytes: tenant.used_bytes ?? 0 }));
}

/** What tells a lease from others: its pod, and its id if another lease has the same name. */
export function whichLease(lease, leases) {
  const pod = [lease.labels.namespace, lease.labels.pod].filter(Boolean).join("/");
  const hasTwin = leases.some((other) => other !== lease && other.name === lease.name);
  return [pod, hasTwin && `id ${lease.id}`].filter(Boolean).join(" · ");
}

export const isUnnamed = ({ kind, name }) => kind === "unleased" && name === UNNAMED.name;

/** A tenant's name in a legend, where a lease and a process may have the same one. */
export const title = (tenant) =>
  sharedLayer(tenant)?.name ?? tenant.name + (SUFFIXES[tenant.kind] ?? "");

function sharedLayer(tenant) {
  if (tenant.kind === "unattributed") return UNATTRIBUTED;
  if (tenant.kind === "other") return OTHERS;
  return isUnnamed(tenant) ? UNNAMED : null;
}

/** A GPU's layers, bottom first. The present tenants, then the largest, get stable colours. */
export class Layers {
  #own = new Map();

  constructor(uuid, samples) {
    const tenants = samples.flatMap((sample) => sample.tenants);
    const named = tenants.filter((tenant) => !sharedLayer(tenant));
    const present = samples.at(-1).tenants.filter((tenant) => !sharedLayer(tenant));
    const ranked = [...present, ...[...named].sort((a, b) => b.bytes - a.bytes)];
    const chosen = new Set([...new Set(ranked.map(title))].slice(0, COLOURS));
    const colours = new Map([...(coloursByGpu.get(uuid) ?? [])].filter(([x]) => chosen.has(x)));
    for (const name of new Set(named.map(title))) {
      if (!chosen.has(name) || colours.has(name)) continue;
      const taken = [...colours.values()];
      colours.set(
        name,
        [...Array(COLOURS).keys()].find((index) => !taken.includes(index)),
      );
    }
    coloursByGpu.set(uuid, colours);
    for (const [name, index] of colours) this.#own.set(name, { name, colour: `tenant-${index}` });
    const used = new Set(tenants.map((tenant) => this.of(tenant)));
    this.all = [...this.#own.values(), OTHERS, UNNAMED, UNATTRIBUTED].filter((x) => used.has(x));
  }

  of(tenant) {
    return sharedLayer(tenant) ?? this.#own.get(title(tenant)) ?? OTHERS;
  }
}
