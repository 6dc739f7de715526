// Figures as text. A dash means unknown, which is not zero.

const UNKNOWN = "–";
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const number = (value) => (value == null ? UNKNOWN : whole.format(value));
export const rate = (value) => (value > 0 && value < 10 ? value.toFixed(1) : number(value));
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const moment = (iso) => new Date(iso).toLocaleString([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${number(Math.max(1, seconds / size))} ${unit}`;
}

/** A measured time, which may be far below a second. */
export function timing(seconds) {
  if (seconds == null || seconds >= 120) return duration(seconds);
  return seconds >= 1 ? `${Number(seconds.toPrecision(3))} s` : `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}
