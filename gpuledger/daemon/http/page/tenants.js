// Who holds a GPU's memory, and the coloured layer that each is drawn in.

const COLOURS = 8;
const SHARED_LAYERS = {
  other: { name: "others", colour: "tenant-other" },
  unleased: { name: "no lease", colour: "tenant-unleased" },
  unattributed: { name: "unattributed", colour: "tenant-unattributed" },
};

const coloursByGpu = new Map();

/** The leases that claim or use anything on a GPU. Some of them may be in its queue too. */
export const holders = (gpu, leases) =>
  leases.filter((x) => x.gpus.includes(gpu.uuid) && (x.turn > 0 || usedBy(x, gpu) > 0));

/** A lease's use, measured or estimated, or null. */
export const usedBy = (lease, gpu) =>
  lease.used_bytes[gpu.uuid] ?? lease.estimated_bytes[gpu.uuid] ?? null;

/** Convert the status's figures to the tenants of a history sample. */
export function tenantsNow(gpu, leases) {
  if (gpu.stale) return [];
  const leased = holders(gpu, leases).map((lease) => ({
    kind: "lease",
    name: lease.name,
    bytes: usedBy(lease, gpu) ?? 0,
    claimed_bytes: lease.claimed_bytes[gpu.uuid],
    estimated: gpu.uuid in lease.estimated_bytes,
  }));
  const rest = ["unleased", "unattributed"].map((kind) => ({
    kind,
    name: SHARED_LAYERS[kind].name,
    bytes: gpu[`${kind}_bytes`],
  }));
  return [...leased, ...rest.filter((tenant) => tenant.bytes)];
}

/** A GPU's layers, bottom first. Each recent lease name gets a layer with a stable colour. */
export class Layers {
  #leases = new Map();

  constructor(uuid, samples) {
    const names = (some) =>
      new Set(some.flatMap((x) => x.tenants.filter((t) => t.kind === "lease").map((t) => t.name)));
    const latest = new Set([...names([...samples].reverse())].slice(0, COLOURS));
    const before = coloursByGpu.get(uuid) ?? [];
    const colours = new Map([...before].filter(([name]) => latest.has(name)));
    for (const name of names(samples)) {
      if (!latest.has(name) || colours.has(name)) continue;
      const taken = [...colours.values()];
      colours.set(
        name,
        [...Array(COLOURS).keys()].find((index) => !taken.includes(index)),
      );
    }
    coloursByGpu.set(uuid, colours);
    for (const [name, index] of colours)
      this.#leases.set(name, { name, colour: `tenant-${index}` });
    const used = new Set(samples.flatMap((sample) => sample.tenants.map((t) => this.of(t))));
    this.all = [...this.#leases.values(), ...Object.values(SHARED_LAYERS)].filter((x) =>
      used.has(x),
    );
  }

  of({ kind, name }) {
    return (kind === "lease" ? this.#leases.get(name) : SHARED_LAYERS[kind]) ?? SHARED_LAYERS.other;
  }
}
