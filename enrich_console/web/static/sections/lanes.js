// Depth per lane. A lane is the queues of its tasks, and shows whether or not it has work.

import { el } from "../lib/dom.js";
import { depthColumns, totals } from "../lib/figures.js";
import { plural } from "../lib/format.js";
import { card, table } from "../lib/widgets.js";

export const order = 30;
export const title = "Lanes";

export function render(view) {
  const lanes = [...Map.groupBy(view.status.tasks, (task) => task.lane)]
    .map(([name, tasks]) => ({ name, tasks, ...totals(view.status, tasks) }))
    .sort((a, b) => a.name.localeCompare(b.name));
  const columns = [
    { title: "Lane", cell: (lane) => [lane.name, " ", el("small", {}, plural(lane.tasks.length, "task"))] },
    ...depthColumns(view),
    { title: "", kind: "actions", cell: () => null }, // keeps the figures above those of the tasks
  ];
  return lanes.length > 0 && card("Lanes", null, table(columns, lanes, { key: (lane) => lane.name }));
}
