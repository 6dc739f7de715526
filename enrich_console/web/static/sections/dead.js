// Dead rows by cause, and their replay.

import { api } from "../lib/api.js";
import { ask, notify } from "../lib/dialogs.js";
import { el } from "../lib/dom.js";
import { number, plural } from "../lib/format.js";
import { card, count, note, table } from "../lib/widgets.js";
import { askWhy } from "./why.js";

export const order = 50;
export const title = "Dead rows";

const isJunk = (group) => group.cause === "junk"; // it names no row, so there is nothing to replay

export function render(view) {
  const dead = view.reports.dlq;
  if (!dead || !view.status.tasks.length) return null;
  if (!dead.total) return card("Dead rows", null, note("None."));
  const replayButton = ({ task, cause }) =>
    view.button("Replay", () => replay({ task, cause }), { "aria-label": `Replay ${cause} of ${task}` });
  const columns = [
    { title: "Cause", cell: (group) => [group.cause, " ", el("small", {}, group.task)] },
    { title: "Rows", kind: "num", cell: (group) => count(group.rows, "bad") },
    { title: "No replays left", hint: "They have used up DLQ_MAX_REPLAYS", kind: "num", cell: (group) => count(group.exhausted) },
    { title: "Example", kind: "wide", cell: (group) => example(view, group) },
    { title: "", kind: "actions", cell: (group) => !isJunk(group) && replayButton(group) },
  ];
  const key = (group) => [group.task, group.cause, isJunk(group) ? group.example : ""].join(" ").trim();
  return card(["Dead rows ", el("small", {}, number(dead.total))],
    !dead.groups.every(isJunk) && view.button("Replay all", () => replay({})),
    table(columns, dead.groups, { key }));
}

function example(view, { task, example, keys }) {
  const link = (key) => el("button", { key, class: "link", title: "Why?", onclick: () => askWhy(view, task, key) }, el("code", {}, key));
  return el("details", {},
    el("summary", {}, example ?? "No message"),
    keys.length > 0 && el("div", { class: "keys" }, "Some keys: ", keys.map((key) => [link(key), " "])));
}

async function replay(selection) {
  const call = (options) => api("POST", "api/dlq/replay", { ...selection, ...options });
  const { replayed, exhausted } = await call({ dry_run: true });
  if (!replayed && !exhausted) return "Those rows are no longer dead.";
  const scope = selection.task ? `of ${selection.task} that died of ${selection.cause}` : "of all tasks";
  const form = await ask({
    title: "Replay dead rows?",
    yes: "Replay",
    body: [
      el("p", {}, replayed ? `${plural(replayed, "row")} ${scope} will get a fresh set of attempts.` : "None has a replay left."),
      exhausted > 0 && el("label", { class: "check" },
        el("input", { type: "checkbox", name: "force", required: !replayed }),
        `${replayed ? "Also replay" : "Replay"} the ${plural(exhausted, "row")} that used up DLQ_MAX_REPLAYS`),
    ],
  });
  if (!form) return null;
  const result = await call({ force: form.has("force") });
  if (result.broker_problem) notify(`A scheduler will publish them later: ${result.broker_problem}`, "warn");
  return `Replayed ${plural(result.replayed, "row")}.`;
}
