// The knowledge graph's sources, each with its latest drain.

import { api } from "../lib/api.js";
import { ask } from "../lib/dialogs.js";
import { el } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { badge, card, count, remark, table } from "../lib/widgets.js";

export const order = 45;
export const title = "Drains";

const TONES = { completed: "ok", failed: "bad", stopped_backstop: "warn" };
const isStopped = (drain) => ["failed", "stopped_backstop"].includes(drain?.status);

export function render(view) {
  const sources = view.reports.graph?.sources ?? [];
  const figure = (title, read, tone) =>
    ({ title, kind: "num", cell: ({ latest_drain: drain }) => count(drain && read(drain), tone) });
  const columns = [
    { title: "Source", cell: ({ name, latest_drain: drain }) => [name, " ", drain && el("small", {}, drain.drain_id)] },
    { title: "Status", cell: ({ latest_drain: drain }) => drain ? badge(drain.status, TONES[drain.status]) : "never drained" },
    figure("Pages", (drain) => drain.pages_done),
    figure("Seen", (drain) => drain.items_seen),
    figure("Ingested", (drain) => drain.items_ingested),
    figure("Bad items", (drain) => drain.counts.failed, "bad"),
    { title: "", kind: "actions", cell: (source) => actions(view, source) },
  ];
  function under({ latest_drain: drain }) {
    const problem = drain?.error ?? drain?.counts.problems[0];
    return problem && remark(columns, problem);
  }
  return sources.length > 0 && card(title, null, table(columns, sources, { key: (source) => source.name, under }));
}

function actions(view, { name, latest_drain: drain }) {
  const button = (label, action) => view.button(label, action, { key: label, "aria-label": `${label} ${name}` });
  if (drain?.status !== "draining" && !isStopped(drain)) return button("Drain", () => start(name));
  return [isStopped(drain) && button("Resume", () => resume(drain)), " ", button("Cancel", () => cancel(drain))];
}

async function start(source) {
  const body = el("p", {}, `All of ${source} is read again. Only new and changed items go to the model.`);
  if (!(await ask({ title: "Start a full drain?", yes: "Drain", body }))) return null;
  const result = await api("POST", `api/sources/${source}/sync`, { mode: "full" });
  if (result.error) throw new Error(result.error);
  return result.drain_id ? `Draining as ${result.drain_id}.` : `Ingested ${plural(result.counts.ingested, "item")}.`;
}

async function resume({ drain_id: id }) {
  await api("POST", `api/drains/${id}/resume`);
  return `Resumed ${id}.`;
}

async function cancel({ drain_id: id }) {
  const body = el("p", {}, `What ${id} has ingested stays. It cannot be resumed afterwards.`);
  if (!(await ask({ title: "End this drain?", yes: "End it", body }))) return null;
  await api("POST", `api/drains/${id}/cancel`);
  return `Cancelled ${id}.`;
}
