// Figures as text.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number) => compact.format(number);
export const rate = (counter) => (Number.isNaN(counter.rate) ? "–" : `${count(counter.rate)}/s`);
export const percent = (share) => (Number.isNaN(share) ? "–" : `${Math.round(100 * share)}%`);
export const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
export const rows = (counts) => counts.inserts + counts.updates + counts.deletes;

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, number)) / 10));
  return `${Number((number / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function span(seconds) {
  if (seconds == null) return "–";
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${(seconds / size).toFixed(seconds < 1 ? 2 : seconds < 10 ? 1 : 0)} ${unit}`;
}
