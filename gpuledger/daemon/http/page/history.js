// Reads the history's entries page by page, and keeps them current with small queries.

const MAX_ENTRIES = 20_000;
const PAGE_ENTRIES = 1000;
const LATE_SECONDS = 600; // an exit is written once its memory is back, and dated earlier

const end = (entry) => entry.ended_at ?? Infinity;

/** A repeat replaces its entry's times and message, and keeps these. */
const identity = (x, at = x.first_at) => [x.kind, at, x.lease, x.tenant, x.code, x.gpus].join();

export class Entries {
  all = []; // newest first
  isCut = false; // whether the range has older entries that were not read
  readAt = -Infinity; // by the daemon's clock

  #read;
  #since = Infinity;
  #identities = new Set();

  /** `read` takes a path, and returns the reply's JSON. */
  constructor(read) {
    this.#read = read;
  }

  /** Read the whole range at the next refresh. */
  forget() {
    [this.#since, this.readAt] = [Infinity, -Infinity];
  }

  async refresh(since) {
    const from = since < this.#since ? since : Math.max(since, this.readAt - LATE_SECONDS);
    const { entries, isCut, now } = await this.#pages(from);
    const fresh = new Set(entries.map((x) => identity(x)));
    const kept = this.all.filter(
      (x) => since <= end(x) && end(x) < from && !fresh.has(identity(x)),
    );
    const all = [...entries, ...kept];
    this.isCut = isCut || all.length > MAX_ENTRIES || (this.isCut && kept.length > 0);
    [this.all, this.#since, this.readAt] = [all.slice(0, MAX_ENTRIES), since, now];
    this.#identities = new Set(this.all.map((x) => identity(x)));
  }

  /** A finding that grows more severe ends its entry, and begins another at the same instant. */
  hasWorsened(entry) {
    return this.#identities.has(identity(entry, entry.ended_at));
  }

  /**
   * Replies are sorted by end, but `until` selects by beginning. So a page also repeats the long
   * entries of earlier pages. Each entry is taken from the one page whose span holds its end.
   */
  async #pages(since) {
    const path = `v1/history?since=${since}&limit=${PAGE_ENTRIES}`;
    let page = await this.#read(path);
    const [entries, now] = [[], page.now];
    for (let until = Infinity; ; page = await this.#read(`${path}&until=${until}`)) {
      const own = page.entries.filter((entry) => end(entry) <= until);
      const oldest = Math.min(...own.map(end));
      if (!page.truncated || oldest >= until || entries.length + own.length >= MAX_ENTRIES) {
        return { entries: [...entries, ...own], isCut: page.truncated, now };
      }
      entries.push(...own.filter((entry) => end(entry) > oldest));
      until = oldest;
    }
  }
}
