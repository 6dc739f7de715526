// Who holds the workers, and the rules that share them out.

import { el } from "../lib/dom.js";
import { number, plural } from "../lib/format.js";
import { card, count, table } from "../lib/widgets.js";

export const order = 35;
export const title = "Workers";

const COUNTS = [
  { title: "Pending", hint: "Rows that wait for a worker", kind: "num", cell: (group) => count(group.pending) },
  { title: "Running", hint: "Workers that its jobs hold", kind: "num", cell: (group) => count(group.running) },
];
const LANES = [
  { title: "Lane", cell: (lane) => [lane.name, " ", el("small", {}, kindOf(lane))] },
  ...COUNTS,
  { title: "Held back by", kind: "wide", cell: (lane) => lane.held_back.map((rule) => el("p", { class: "warn" }, rule)) },
];
const POOLS = [
  { title: "Pool", cell: (pool) => pool.name },
  ...COUNTS,
  { title: "Budget", hint: "In workers. Unknown while no runner is live", kind: "num", cell: budget },
];

export function render({ status: { lanes, pools, workers, hot_spare: spare } }) {
  const key = (group) => group.name;
  const summary = workers ? `${number(workers)}, with ${spare ? plural(spare, "hot spare") : "no hot spare"}` : "none";
  return lanes.length > 0 && card(["Workers ", el("small", { title: "A hot spare is kept for interactive jobs" }, summary)], null,
    el("div", { class: "pair" }, table(LANES, lanes, { key }), table(POOLS, pools, { key: (pool) => `pool ${pool.name}` })));
}

function kindOf(lane) {
  return [lane.pool, lane.interactive && "interactive", lane.best_effort && "best effort"].filter(Boolean).join(", ");
}

function budget(pool) {
  return pool.name === "acquisition" ? `floor ${number(pool.floor)}` : `cap ${number(pool.cap)}`;
}
