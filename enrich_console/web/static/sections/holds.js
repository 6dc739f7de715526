// What stops the whole fleet, or a model's part of it.

import { totals } from "../lib/figures.js";
import { duration, plural } from "../lib/format.js";
import { banner } from "../lib/widgets.js";

export const order = 10;

export function render({ status, now }) {
  const missing = (role) => !status.replicas.some((replica) => replica.live && replica.role === role);
  const { left } = totals(status);
  return [
    [...Map.groupBy(status.holds, (hold) => JSON.stringify([hold.model, hold.kind, hold.reason])).values()].map((alike) => {
      const [{ model, kind, reason, since }] = alike;
      const tasks = alike.map((hold) => hold.task).filter(Boolean);
      const scope = tasks.length ? `, for ${tasks.length > 3 ? plural(tasks.length, "task") : tasks.join(", ")}` : "";
      const age = duration(now - Date.parse(since) / 1000);
      return banner("warn", `Model "${model}" has been on hold for ${age} (${kind}${scope}).`, reason);
    }),
    left > 0 && missing("runner") && banner("warn", "No runner is live.", `Nothing works on the ${plural(left, "row")} left.`),
    status.tasks.length > 0 && missing("scheduler") &&
      banner("warn", "No scheduler is live.", "New rows are not swept, and failed ones are not retried."),
    Object.entries(status.unknown_tasks).map(([task, requests]) =>
      banner("warn", `No app has the task "${task}".`, `It has ${plural(requests, "request")} waiting.`)),
  ];
}
