// The whole fleet in six figures.

import { chart } from "../lib/chart.js";
import { el } from "../lib/dom.js";
import { depthOf, isStalled, totals, workQueues } from "../lib/figures.js";
import { duration, number, plural, rate } from "../lib/format.js";

export const order = 20;

export function render(view) {
  const { status } = view;
  const all = totals(status);
  const work = workQueues(all.queues);
  const dead = all.queues.filter((queue) => queue.kind === "dlq");
  const unread = status.broker.state === "unreachable" && "needs the broker";
  const behind = all.unswept + all.awaiting + all.unsent + all.backingOff;
  return el("div", { class: "tiles" },
    tile("Ready", number(all.ready), unread || (behind ? `${number(behind)} more in Postgres` : "waiting in RabbitMQ"),
      chart(view, depthOf(work), {})),
    tile("Unacked", number(all.unacked), unread || (all.unacked == null ? "no figure from the management API" : "held by runners"),
      chart(view, all.unacked == null && !unread ? () => null : depthOf(work, "unacked"), {})),
    tile("DLQ", el("span", { class: all.dlq ? "bad" : "" }, number(all.dlq)), unread || "dead letters",
      chart(view, depthOf(dead), { tone: all.dlq === 0 ? "" : "bad" })),
    tile("Calls in flight", [number(status.in_flight), el("small", {}, ` of ${number(status.cap)}`)], limit(status, all),
      chart(view, (point) => point.in_flight, { tone: "ok", limit: status.cap })),
    tile("Rate", rate(all.perMinute), "jobs a minute", chart(view, (point) => point.per_minute, { tone: "ok", format: rate })),
    finish(status, all));
}

function tile(title, figure, detail, picture) {
  return el("div", { class: "card tile", "data-tile": title },
    el("h2", {}, title), el("div", { class: "figure" }, figure), el("div", { class: "detail" }, detail), picture);
}

/** Why there are not more calls. */
function limit(status, all) {
  if (status.holds.length) return "a model is on hold";
  if (!status.workers) return "no runner is live";
  if (!status.in_flight && !status.replicas.some((replica) => replica.live && replica.busy)) {
    const going = status.tasks.filter((task) => !task.paused);
    const { left, backingOff } = totals(status, going);
    if (left && left === backingOff) return "idle: rows back off";
    if (left && all.perMinute && !isStalled(status)) return "between jobs";
    if (left || going.some((task) => task.waiting_on.length)) return "idle: see Tasks for why";
    return all.leftPaused ? "idle: paused" : "idle: no work";
  }
  const usable = `${status.usable_workers < status.workers ? `${status.usable_workers} of ` : ""}${plural(status.workers, "worker")}`;
  return {
    workers: `${status.in_flight < status.usable_workers ? "with" : "limited by"} ${usable}`,
    cap: status.in_flight < status.cap ? `with ${plural(status.workers, "worker")}` : "limited by the cap",
    overload: `overload allows ${status.allowed}`,
    ramp: `ramping up, at ${status.allowed}`,
  }[status.limited_by];
}

function finish(status, all) {
  const ended = status.tasks.reduce((rows, { states }) => rows + states.done + states.skipped + states.dead + states.cancelled, 0);
  const paused = all.leftPaused ? `, ${number(all.leftPaused)} paused` : "";
  const total = ended + all.left;
  const whileOpen = isStalled(status) ? "Stalled" : all.left === all.leftPaused ? "Paused" : duration(all.etaS);
  return tile("Time to finish", all.left ? whileOpen : ended ? "Done" : duration(null),
    all.left ? `${plural(all.left, "row")} left${paused}` : "no rows left",
    el("div", { class: "chart" },
      el("progress", { value: ended, max: total || 1, "aria-label": "Rows ended" }),
      el("div", { class: "scale" },
        el("span", {}, `${number(ended)} ended`), total > 0 && el("span", {}, `${Math.floor((100 * ended) / total)}%`))));
}
