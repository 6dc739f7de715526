// Each task with its queues, what it waits on, and its switch.

import { api } from "../lib/api.js";
import { sparkline } from "../lib/chart.js";
import { el } from "../lib/dom.js";
import { depthColumns, depthOf, totals } from "../lib/figures.js";
import { number, plural } from "../lib/format.js";
import { badge, card, count, line, note, remark, table } from "../lib/widgets.js";

export const order = 40;
export const title = "Tasks";

const FEW_TASKS = 3;
let filter = "";
let queuesChosen = null;

export function render(view) {
  const { tasks } = view.status;
  if (!tasks.length) {
    return card("Tasks", null, note("No task is registered yet. Start a fleet with ", el("code", {}, "enrich up --app tasks.py"), "."));
  }
  const matches = (task) => [task.name, task.lane, ...task.waiting_on].some((text) => text.toLowerCase().includes(filter));
  const rows = tasks.filter(matches).map((task) => ({ task, ...totals(view.status, [task]) }));
  const withQueues = queuesChosen ?? rows.length <= FEW_TASKS;
  const columns = [
    { title: "Task", cell: ({ task }) => [task.name, " ", el("small", {}, task.lane), " ", badges(task)] },
    ...depthColumns(view),
    { title: "", kind: "actions", cell: ({ task }) => pauseButton(view, task) },
  ];
  const under = ({ task }) => [
    remarks(task).length > 0 && remark(columns, remarks(task).map((text) => el("p", {}, text))),
    withQueues && task.queues.map((queue) => queueLine(view, columns, queue)),
  ];
  const paused = tasks.filter((task) => task.paused).length;
  const shown = rows.length < tasks.length && `${rows.length} of `;
  return card(["Tasks ", el("small", {}, shown, tasks.length, paused > 0 && `, ${paused} paused`)], controls(view, withQueues),
    rows.length ? table(columns, rows, { key: (row) => row.task.name, under }) : note("No task matches."));
}

function badges({ paused_by: pausedBy, cancelled }) {
  const paused = pausedBy === "operator" ? badge("paused", "warn") : pausedBy && badge(`paused: ${pausedBy}`, "bad");
  return [paused, " ", cancelled && badge("cancelled", "warn")];
}

function remarks({ name, waiting_on: waits, stale, token_budget: budget, tokens_spent: spent }) {
  return [
    waits.length > 0 && `Waits on: ${waits.join(" · ")}`,
    stale > 0 && `${plural(stale, "stale result")}; \`enrich rerun ${name} --stale\` replaces them`,
    budget != null && `Budget: ${number(spent)} of ${plural(budget, "token")} spent`,
  ].filter(Boolean);
}

function controls(view, withQueues) {
  function oninput({ target }) {
    filter = target.value.trim().toLowerCase();
    view.redraw();
  }
  function onclick() {
    queuesChosen = !withQueues;
    view.redraw();
  }
  const searchable = view.status.tasks.length > FEW_TASKS || filter !== "";
  return [
    searchable && el("input", { type: "search", placeholder: "Task, lane or wait", "aria-label": "Filter tasks", oninput }),
    el("button", { onclick }, withQueues ? "Hide queues" : "Show queues"),
  ];
}

function queueLine(view, columns, queue) {
  const dead = queue.kind === "dlq";
  const cells = {
    Task: el("code", { title: queue.consumers != null && plural(queue.consumers, "consumer") }, queue.name),
    History: sparkline(view, depthOf([queue]), dead && queue.ready ? "bad" : ""),
    ...(dead ? { DLQ: count(queue.ready, "bad") } : { Ready: count(queue.ready), Unacked: count(queue.unacked) }),
  };
  const own = columns.map((column) => ({ ...column, cell: () => cells[column.title] }));
  return line(own, queue, { key: queue.name, class: "sub", "data-queue": queue.name });
}

function pauseButton(view, { name, paused }) {
  const label = paused ? "Resume" : "Pause";
  async function action() {
    await api("POST", `api/tasks/${encodeURIComponent(name)}/${label.toLowerCase()}`);
    return paused ? `${name} is resumed.` : `${name} is paused. Its running jobs will finish.`;
  }
  return view.button(label, action, { class: paused && "primary", "aria-label": `${label} ${name}` });
}
