// The figures of a set of tasks: one task, a lane, or the whole fleet.

import { sparkline } from "./chart.js";
import { duration, rate } from "./format.js";
import { count } from "./widgets.js";

/** Unknown if any part is. */
const sum = (values) => values.reduce((total, value) => (total == null || value == null ? null : total + value), 0);

const rowsLeft = ({ unswept, inbox, states }) =>
  unswept + inbox + states.pending + states.queued + states.running + states.failed;

/** The rate is an average, so it outlives the start of an outage. A time to finish must not. */
export const isStalled = ({ holds, broker, replicas }) =>
  (holds.length > 0 || broker.state === "unreachable") && !replicas.some((replica) => replica.live && replica.busy);

export function totals(status, tasks = status.tasks) {
  const of = (read, among = tasks) => sum(among.map(read));
  // Workers move to whichever task still has rows, so together they finish at their joint rate. A pause never ends.
  const going = tasks.filter((task) => !task.paused);
  const [goingLeft, perMinute] = [of(rowsLeft, going), of((task) => task.per_minute)];
  return {
    ready: of((task) => task.ready),
    unacked: of((task) => task.unacked),
    dlq: of((task) => task.dlq),
    unswept: of((task) => task.unswept),
    unsent: of((task) => task.inbox + task.states.pending - task.awaiting),
    awaiting: of((task) => task.awaiting),
    backingOff: of((task) => task.states.failed),
    done: of((task) => task.states.done),
    left: of(rowsLeft),
    leftPaused: of(rowsLeft) - goingLeft,
    perMinute,
    etaS: goingLeft && perMinute && !isStalled(status) ? (60 * goingLeft) / perMinute : null,
    queues: tasks.flatMap((task) => task.queues),
  };
}

/** Reads a point of the history: the sum of "ready" or "unacked" over `queues`. */
export function depthOf(queues, figure = "ready") {
  const index = figure === "ready" ? 0 : 1;
  return (point) => point.queues && sum(queues.map(({ name }) => (point.queues[name] ?? [0, 0])[index]));
}

export const workQueues = (queues) => queues.filter((queue) => queue.kind !== "dlq");

/** The columns that lanes and tasks share, for rows that are totals(). */
export function depthColumns(view) {
  const num = (title, hint, cell) => ({ title, hint, kind: "num", cell });
  const minor = (...column) => ({ ...num(...column), kind: "num minor" });
  const history = (row) => sparkline(view, depthOf(workQueues(row.queues)));
  const awaiting = minor("Awaiting", "Rows that wait for the result of an earlier task", (row) => count(row.awaiting));
  return [
    { title: "History", hint: "Ready messages over time", kind: "history", cell: history },
    num("Ready", "Messages waiting in RabbitMQ", (row) => count(row.ready)),
    num("Unacked", "Messages that runners hold", (row) => count(row.unacked)),
    num("DLQ", "Messages in the dead-letter queue", (row) => count(row.dlq, "bad")),
    minor("Not swept", "Source rows that the sweep has yet to reach: an estimate", (row) => count(row.unswept)),
    ...(view.status.tasks.some((task) => task.after) ? [awaiting] : []),
    minor("Not sent", "Rows recorded in Postgres and not yet published", (row) => count(row.unsent)),
    minor("Backing off", "Rows that failed and wait in Postgres to be retried", (row) => count(row.backingOff, "warn")),
    minor("Done", "Rows with a result", (row) => count(row.done)),
    minor("Per min", "Jobs finished per minute", (row) => count(row.perMinute, "", rate)),
    minor("Time left", "At the current rate", (row) => count(row.etaS, "", duration)),
  ];
}
