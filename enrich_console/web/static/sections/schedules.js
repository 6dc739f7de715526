// The app's schedules, and their switches.

import { api } from "../lib/api.js";
import { notify } from "../lib/dialogs.js";
import { el } from "../lib/dom.js";
import { duration, moment } from "../lib/format.js";
import { badge, card, remark, table } from "../lib/widgets.js";

export const order = 45;
export const title = "Schedules";

const TONES = { done: "ok", failed: "warn", dead: "bad" };

export function render(view) {
  const schedules = view.reports.schedules?.schedules ?? [];
  const columns = [
    { title: "Schedule", cell: (schedule) => [schedule.name, " ", el("small", {}, schedule.task)] },
    { title: "When", cell: when },
    { title: "Next", cell: (schedule) => next(schedule, view.now) },
    { title: "Last tick", cell: (schedule) => lastTick(schedule, view.now) },
    { title: "", kind: "actions", cell: (schedule) => [runButton(view, schedule), " ", pauseButton(view, schedule)] },
  ];
  const under = (schedule) => schedule.last_error && remark(columns, schedule.last_error);
  return schedules.length > 0 && card("Schedules", null, table(columns, schedules, { key: (schedule) => schedule.name, under }));
}

/** Exact, where `duration` would round 150 s to 3 min. */
function when({ every_s: seconds, cron, timezone }) {
  if (cron) return [el("code", {}, cron), " ", el("small", {}, timezone)];
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds % size === 0) ?? ["s", 1];
  return `every ${seconds / size} ${unit}`;
}

function next({ paused, active, next_at: at }, now) {
  if (paused) return badge("paused", "warn");
  if (!active) return el("span", { class: "warn" }, "no live scheduler has it");
  const inS = Date.parse(at) / 1000 - now;
  return inS > 0 ? el("span", { title: moment(at) }, `in ${duration(inS)}`) : "due";
}

function lastTick({ last_tick: tick, last_state: state }, now) {
  if (!tick) return el("span", { class: "dim" }, "none");
  const age = duration(now - Date.parse(tick.split("@")[1]) / 1000);
  return [el("span", { title: tick }, `${age} ago`), " ", state && badge(state, TONES[state])];
}

function pauseButton(view, { name, paused }) {
  const label = paused ? "Resume" : "Pause";
  async function action() {
    await api("POST", `api/schedules/${encodeURIComponent(name)}/${label.toLowerCase()}`);
    return `The schedule ${name} is ${paused ? "resumed" : "paused"}.`;
  }
  return view.button(label, action, { class: paused && "primary", "aria-label": `${label} schedule ${name}` });
}

function runButton(view, { name }) {
  async function action() {
    const { added, broker_problem: problem } = await api("POST", `api/schedules/${encodeURIComponent(name)}/run`);
    if (problem) notify(`A scheduler will publish it later: ${problem}`, "warn");
    return added ? `Added a tick of ${name}.` : `A tick of ${name} is waiting already.`;
  }
  return view.button("Run now", action, { "aria-label": `Run ${name} now` });
}
