// Polls the overview and hands it to each module of sections/, which exports `order` and `render(view)`,
// and a `title` if it wants a link in a phone's menu.

import { api } from "./lib/api.js";
import { notify } from "./lib/dialogs.js";
import { el, patch } from "./lib/dom.js";
import { clock, duration } from "./lib/format.js";
import { badge, banner, note } from "./lib/widgets.js";

const POLL_MS = 2000;
const SLOW_READING_S = 8;
const SHORTEST_CHART_S = 60;
const TITLES = { database: "The database cannot be read.", console: "The console has a fault." };

const $ = (selector) => document.querySelector(selector);
let sections = null;
let overview = null;
let history = [];
let lost = null;
let [asked, answered] = [0, 0];

async function loadSections() {
  const files = await api("GET", "static/sections.json");
  const load = async (file) => ({ id: file.replace(".js", ""), ...(await import(`./sections/${file}`)) });
  return (await Promise.all(files.map(load))).sort((a, b) => a.order - b.order);
}

async function refresh(fresh = false) {
  try {
    sections ??= await loadSections();
    const [after, turn] = [history.at(-1)?.at ?? 0, ++asked];
    const reply = await api("GET", `api/overview?after=${after}&fresh=${fresh}`, null, { timeoutMs: 10_000 });
    // A poll that an action's refresh has overtaken would bring the old state back.
    if (fresh || turn > answered) accept(reply);
    answered = Math.max(answered, turn);
    lost = null;
  } catch (error) {
    lost = error.message;
  }
  redraw();
}

function accept(reply) {
  const added = reply.history.filter((point) => !(point.at <= history.at(-1)?.at));
  history = [...history, ...added].filter((point) => point.at > reply.now - reply.history_s);
  overview = reply;
  // While the broker is away the status lists no queues, but their history is still worth seeing.
  for (const task of reply.status?.tasks ?? []) {
    if (!task.queues.length) task.queues = Object.entries(reply.queue_names[task.name]).map(([kind, name]) => ({ kind, name }));
  }
}

/** A button that runs `action`, reports what it returns or throws, and then shows its effect. */
function button(label, action, props = {}) {
  async function onclick({ currentTarget: clicked, detail: clicks }) {
    // The second half of a double click would land on Resume, and undo the pause.
    if (clicked.ariaBusy || clicks > 1) return;
    clicked.ariaBusy = "true";
    try {
      const outcome = await action();
      if (outcome) notify(outcome);
    } catch (error) {
      notify(error.message, "bad");
    }
    await refresh(true);
    clicked.ariaBusy = null;
  }
  return el("button", { ...props, onclick, disabled: props.disabled || isStale() }, label);
}

const problem = (part) => overview?.problems.find((found) => found.part === part);
const isSlow = () => overview?.reading_for_s > SLOW_READING_S;
const isStale = () => Boolean(lost || overview.stale);

function connections() {
  if (lost) return badge("Disconnected", "bad");
  if (!overview.status && !overview.problems.length) return badge("Connecting");
  const state = (name, found) => badge(found ? `${name} ✕` : name, found ? "bad" : isSlow() ? "" : "ok");
  return [
    state("Postgres", problem("database")),
    state("RabbitMQ", problem("broker")),
    overview.read_at && el("span", { class: "dim" }, `read at ${clock(overview.read_at)}`),
  ];
}

function problems() {
  const old = overview?.read_at && ` The figures below are from ${clock(overview.read_at)}.`;
  if (lost) return banner("bad", "The console is not answering.", lost, old, " This page keeps trying.");
  const blocked = overview.status?.broker.state === "blocked" && !overview.stale;
  const broker = blocked ? "The broker takes no messages." : "The broker cannot be reached.";
  const sentence = (text) => text.replace(/\.?$/, ".");
  return [
    overview.problems.map(({ part, message }, index) =>
      banner("bad", TITLES[part] ?? broker, sentence(message), overview.stale && index === 0 && old)),
    isSlow() && !overview.problems.length &&
      banner("warn", "Postgres or RabbitMQ is slow.", `A reading has taken ${duration(overview.reading_for_s)} so far.`, old),
  ];
}

function redraw() {
  patch($("#connections"), connections());
  patch($("#problems"), problems());
  document.title = lost || overview.problems.length ? "⚠ enrich-fleet" : "enrich-fleet";
  $("main").classList.toggle("stale", isStale());
  if (!overview?.status) {
    return patch($("main"), note("The fleet appears here as soon as it can be read. There is no need to reload."));
  }
  const { status, reports, now, latest } = overview;
  const until = latest.at;
  const since = Math.min(history[0]?.at ?? until, until - SHORTEST_CHART_S);
  const view = { status, reports, history: [...history, latest], now, since, until, button, redraw };
  const drawn = sections.map((section) => el("section", { key: section.id, id: section.id }, draw(section, view)));
  const listed = sections.filter((section, index) => section.title && drawn[index].hasChildNodes());
  patch($("main"), el("nav", {}, listed.map(({ id, title }) => el("a", { href: `#${id}` }, title))), drawn);
}

function draw(section, view) {
  try {
    return section.render(view);
  } catch (error) {
    reportError(error);
    return banner("bad", `The section "${section.id}" cannot be drawn.`, error.message);
  }
}

// A hidden tab asks for nothing. The console keeps the history meanwhile.
document.addEventListener("visibilitychange", () => document.hidden || refresh());
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
