// One figure over time, from zero. Where it could not be read, the line has a gap.

import { el, svg } from "./dom.js";
import { clock, duration, number } from "./format.js";

const [WIDTH, HEIGHT] = [300, 100];

/** `read(point)` gives the figure at a point of the history, or null. */
export function sparkline(view, read, tone = "") {
  return plot(view, series(view, read, 40), { class: `spark ${tone}` });
}

/** A sparkline with its scale, and a reading under the pointer. `limit` draws a ceiling. */
export function chart(view, read, { tone = "", limit = null, format = number }) {
  const points = series(view, read, 150);
  const known = points.filter((point) => point.value != null);
  const peak = known.length ? Math.max(...known.map((point) => point.value)) : null;

  function show({ currentTarget: box, clientX }) {
    const { left, width } = box.getBoundingClientRect();
    const at = view.since + ((clientX - left) / width) * (view.until - view.since);
    const nearest = points.reduce((a, b) => (Math.abs(b.at - at) < Math.abs(a.at - at) ? b : a), points[0]);
    // An attribute that no render sets, so a refresh leaves it alone.
    if (nearest) box.dataset.reading = `${format(nearest.value)} at ${clock(nearest.at)}`;
  }

  return el("div", { class: "chart", onpointermove: show, onpointerdown: show },
    plot(view, points, { class: tone }, limit),
    el("div", { class: "scale" },
      el("span", {}, `last ${duration(view.until - view.since)}`),
      peak ? el("span", {}, `peak ${format(peak)}`) : null));
}

/** At most about `most` points. Each is the highest of its stretch, so that a spike is never thinned away. */
function series(view, read, most) {
  const stretch = view.history.length > most ? (view.until - view.since) / most : 1;
  const points = new Map();
  for (const point of view.history) {
    const [slot, value] = [Math.floor(point.at / stretch), read(point)];
    if (!points.has(slot) || (value ?? -1) >= (points.get(slot).value ?? -1)) points.set(slot, { at: point.at, value });
  }
  return [...points.values()];
}

function plot(view, points, props, limit = null) {
  const top = Math.max(1, limit, ...points.map((point) => point.value));
  const x = (at) => (((at - view.since) / (view.until - view.since)) * WIDTH).toFixed(1);
  const y = (value) => (HEIGHT * (1 - (0.92 * value) / top)).toFixed(1);
  const runs = [[]];
  points.forEach((point, index) => {
    // A reading comes at least once a minute, so a longer silence means that the console was not running.
    if (point.value == null || point.at - points[index - 1]?.at > 120) runs.push([]);
    if (point.value != null) runs.at(-1).push(point);
  });
  const drawn = runs.filter((run) => run.length);
  const along = (run) => [run[0], ...run].map((point) => `${x(point.at)},${y(point.value)}`).join("L");
  const area = (run) => `M${x(run[0].at)},${HEIGHT}L${along(run)}V${HEIGHT}Z`;
  return svg("svg", { ...props, viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path", { class: "axis", d: `M0,${HEIGHT}H${WIDTH}` }),
    svg("path", { class: "limit", d: limit ? `M0,${y(limit)}H${WIDTH}` : "" }),
    svg("path", { class: "area", d: drawn.map(area).join("") }),
    svg("path", { class: "line", d: drawn.map((run) => `M${along(run)}`).join("") }));
}
