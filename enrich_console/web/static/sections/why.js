// What has become of one row.

import { el } from "../lib/dom.js";
import { clock, moment } from "../lib/format.js";
import { lookup } from "../lib/lookup.js";
import { badge, card, choice, form, table } from "../lib/widgets.js";

export const order = 52;
export const title = "Why";

const TONES = { done: "ok", running: "ok", dead: "bad", held: "warn", paused: "warn", backing_off: "warn", stale: "warn" };
const RESULT_CHARS = 5000;
const HISTORY = [
  { title: "Failed at", cell: (run) => moment(run.failed_at) },
  { title: "Cause", cell: (run) => [run.cause, " ", !run.charged && el("small", {}, "not charged")] },
  { title: "Error", kind: "wide", cell: error },
];

const answer = lookup();
// Kept apart from the input, which would drop a key's line breaks.
let key = "";

/** Fills in the form, and goes to its answer. */
export async function askWhy(view, task, chosen) {
  const section = document.querySelector("#why");
  const { elements } = section.querySelector("form");
  elements.task.value = task;
  elements.key.value = key = chosen;
  await ask(view, task);
  section.scrollIntoView({ block: "nearest" });
}

const ask = (view, task) => answer.load(view, `api/tasks/${encodeURIComponent(task)}/why`, { key });

export function render(view) {
  const tasks = view.status.tasks.map(({ name }) => [name, name]);
  const oninput = ({ target }) => void (key = target.value);
  return tasks.length > 0 && card("Why",
    form(({ task }) => ask(view, task),
      choice("task", "Task", tasks),
      el("input", { name: "key", placeholder: "Key", "aria-label": "Key", autocomplete: "off", autocapitalize: "none", oninput }),
      el("button", {}, "Look up")),
    answer.show('What has become of any row, and what to do next. A composite key is written ["a","1"].', draw));
}

function draw(why, at) {
  return [
    el("div", { class: "answer" },
      el("p", {}, badge(why.answer.replaceAll("_", " "), TONES[why.answer]), " ", el("code", {}, why.key), " ",
        el("small", {}, `of ${why.task}, read at ${clock(at)}`)),
      el("p", {}, why.explanation),
      el("p", {}, el("strong", {}, "Next: "), why.next_action),
      why.result && result(why.result)),
    why.history.length > 0 && table(HISTORY, why.history, { key: (run) => run.failed_at }),
  ];
}

function result({ value, version, model, enriched_at: at, visible }) {
  const text = JSON.stringify(value, null, 2);
  const facts = [`Result of ${moment(at)}`, version && `version ${version}`, model && `model ${model}`, !visible && "hidden from the view"];
  return el("div", {},
    el("small", {}, facts.filter(Boolean).join(", ")),
    el("pre", {}, text.length > RESULT_CHARS ? `${text.slice(0, RESULT_CHARS)}…` : text));
}

function error(run) {
  return el("details", {}, el("summary", {}, run.error ?? "No message"), run.raw_reply && el("pre", {}, run.raw_reply));
}
