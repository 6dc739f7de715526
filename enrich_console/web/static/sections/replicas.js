// The processes that have a lease.

import { el } from "../lib/dom.js";
import { duration, number, plural, rate } from "../lib/format.js";
import { badge, card, count, note, remark, table } from "../lib/widgets.js";

export const order = 60;
export const title = "Replicas";

const ROLES = { caller: "caller: try or doctor", loadtest: "load test" };

const of = (...roles) => (title, hint, cell) => ({ title, hint, kind: "num", cell: (replica) => roles.includes(replica.role) && cell(replica) });
const [ofRunner, ofCallers] = [of("runner"), of("runner", "caller")];
const perMinute = (replica) => 60 * Object.values(replica.per_second).reduce((total, part) => total + part, 0);

const COLUMNS = [
  { title: "Replica", cell: (replica) => [replica.name, " ", el("small", {}, ROLES[replica.role] ?? replica.role)] },
  { title: "State", cell: state },
  { title: "Version", cell: (replica) => replica.version },
  ofRunner("Workers", "Busy, of PREFETCH", (replica) => `${number(replica.busy)} of ${number(replica.settings.prefetch)}`),
  ofCallers("In flight", "Open calls", (replica) => count(replica.in_flight)),
  ofCallers("Permits", "Its share of the cap", (replica) => count(replica.permits)),
  ofRunner("Per min", "Jobs finished per minute", (replica) => count(perMinute(replica), "", rate)),
];

export function render({ status: { replicas, broker } }) {
  if (!replicas.length) return card("Replicas", null, note("No scheduler or runner is running."));
  const live = (role) => plural(replicas.filter((replica) => replica.live && replica.role === role).length, role);
  const under = (replica) => replica.problem && replica.problem !== broker.problem && remark(COLUMNS, replica.problem);
  return card(["Replicas ", el("small", {}, `${live("runner")} and ${live("scheduler")} live`)], null,
    table(COLUMNS, replicas.toSorted(troubleFirst), { key: (replica) => replica.name, under }));
}

function troubleFirst(a, b) {
  const well = (replica) => Number(replica.live && !replica.blocked && !replica.problem);
  return well(a) - well(b) || b.role.localeCompare(a.role) || a.name.localeCompare(b.name, "en", { numeric: true });
}

function state(replica) {
  if (!replica.live) return badge(`silent for ${duration(replica.silent_s)}`, "bad");
  if (replica.blocked) return badge("blocked", "warn");
  return replica.problem ? badge("in trouble", "warn") : badge("live", "ok");
}
