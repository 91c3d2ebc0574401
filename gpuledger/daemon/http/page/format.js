// Formats sizes, times and shares. An unknown figure is never shown as zero.

export const GIB = 2 ** 30;
export const DAY = 86400;
const MIB = 2 ** 20;

/** A tie goes to the even digit, as it does in the daemon's sentences. */
const FIXED = [0, 1, 2].map((decimals) => {
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  return new Intl.NumberFormat("en", { ...digits, roundingMode: "halfEven", useGrouping: false });
});

export function size(bytes, decimals = 1) {
  if (bytes == null) return "unknown";
  if (bytes > 0 && bytes < GIB - MIB / 2) return `${FIXED[0].format(Math.max(1, bytes / MIB))} MiB`;
  return `${FIXED[decimals].format(bytes / GIB)} GiB`;
}

export function duration(seconds) {
  if (seconds < 10) return `${Math.max(0, seconds).toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 2 * DAY) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / DAY)} d`;
}

const formatter = (options) => {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (at) => format.format(at * 1000);
};

export const minute = formatter({ hour: "2-digit", minute: "2-digit" });
export const second = formatter({ hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const day = formatter({ month: "short", day: "numeric" });

const zoned = new Intl.DateTimeFormat(undefined, { timeZoneName: "short" });
export const zone = (at) =>
  zoned.formatToParts(at * 1000).find((part) => part.type === "timeZoneName").value;

/** A time of day and its zone, with its date unless that is the date of `now`. */
export const moment = (at, now) =>
  `${day(at) === day(now) ? "" : `${day(at)} `}${second(at)} ${zone(at)}`;

export const percent = (share) => `${(100 * share).toFixed(3)}%`;

export const counted = (count, noun) =>
  `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
