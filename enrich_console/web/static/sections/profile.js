// Where the time, the tokens and the money went.

import { el } from "../lib/dom.js";
import { clock, moment, number, plural, timing } from "../lib/format.js";
import { lookup } from "../lib/lookup.js";
import { card, choice, count, form, note, remark, table } from "../lib/widgets.js";

export const order = 55;
export const title = "Profile";

const GROUPS = [["lane", "By lane"], ["task", "By task"], ["trigger", "By trigger"]];
const PERIODS = [["15m", "Last 15 min"], ["1h", "Last hour"], ["1d", "Last day"], ["7d", "Last 7 days"], ["", "All time"]];
const money = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, maximumFractionDigits: 2, roundingPriority: "morePrecision" });

const num = (title, hint, cell) => ({ title, hint, kind: "num", cell });
const time = (title, hint, spread, figure) => num(title, hint, (group) => count(group[spread]?.[figure], "", timing));
const FIGURES = [
  num("Runs", "A row that was retried counts again", (group) => count(group.count)),
  time("p50", "Median run time", "run_s", "p50"),
  time("p95", "Run time", "run_s", "p95"),
  time("Max", "Run time", "run_s", "max"),
  time("Queue p50", "Wait before the run", "queue_wait_s", "p50"),
  time("Permit p50", "Wait for a permit to call the model", "permit_wait_s", "p50"),
  num("Parallelism", "Total run time ÷ wall-clock span", (group) => group.parallelism_factor?.toFixed(2) ?? count(null)),
  num("Tokens", "Useful and wasted", ({ tokens }) => partly(tokens.total, tokens.unknown_calls, number)),
  num("Wasted", "Tokens of invalid answers and failed runs", ({ tokens }) => partly(tokens.wasted, tokens.unknown_calls, number)),
  num("Cost", "From the proxy or the app's prices", (group) => partly(group.cost, group.unknown_cost_calls, money.format)),
  num("Dead", "Rows that died in the period and are still dead", (group) => count(group.dead_letters, "bad")),
];

const profile = lookup();

export function render(view) {
  const load = (query) => profile.load(view, "api/profile", query);
  const onchange = ({ target }) => target.form.requestSubmit();
  return view.status.tasks.length > 0 && card("Profile",
    form(load, choice("group_by", "Group by", GROUPS, { onchange }), choice("since", "Since", PERIODS, { onchange }), el("button", {}, "Load")),
    profile.show("Time, tokens and cost. It is read when you ask.", draw));
}

function draw({ group_by: groupBy, since, groups }, at) {
  if (!groups.length) return note(`No runs are recorded${since ? " in that time" : ""}.`);
  const columns = [{ title: groupBy[0].toUpperCase() + groupBy.slice(1), cell: (group) => group.name }, ...FIGURES];
  const under = (group) => details(group) && remark(columns, details(group));
  return [
    note(`${since ? `Since ${moment(since)}` : "All recorded runs"}, read at ${clock(at)}.`),
    table(columns, groups, { key: (group) => group.name, under }),
  ];
}

/** A sum that leaves out some calls is only a floor. */
function partly(value, unknownCalls, format) {
  if (value == null) return el("span", { class: "dim" }, "unknown");
  if (!unknownCalls) return count(value, "", format);
  return el("span", { title: `${plural(unknownCalls, "call")} unknown` }, `≥ ${format(value)}`);
}

function details({ calls, failed_calls: failed, stages }) {
  return [
    calls > 0 && `${plural(calls, "call")}${failed ? `, ${number(failed)} failed` : ""}`,
    ...Object.entries(stages).map(([name, { p50, total, n }]) => `${name}: p50 ${timing(p50)}, total ${timing(total)}, n ${number(n)}`),
  ].filter(Boolean).join(" · ") || null;
}
