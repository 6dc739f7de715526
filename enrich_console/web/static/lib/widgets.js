// The pieces that sections are made of.

import { el } from "./dom.js";
import { number } from "./format.js";

/** `tone` is "ok", "warn" or "bad" wherever it appears. */
export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
export const note = (...text) => el("p", { class: "note" }, text);

export function banner(tone, title, ...text) {
  return el("div", { class: `banner ${tone}` }, el("span", {}, el("strong", {}, title), " ", text));
}

/** A section's box. `aside` stands beside the title: a summary, a filter, buttons. */
export function card(title, aside, ...body) {
  return el("div", { class: "card" }, el("div", { class: "card-head" }, el("h2", {}, title), aside), body);
}

/** A count that steps back when it is zero or unknown, and takes `tone` when it is not. */
export const count = (value, tone = "", format = number) => el("span", { class: value ? tone : "dim" }, format(value));

/** A column is { title, cell(row), kind, hint }; a kind is "num", "actions", "wide" (a whole line on a phone)
 * or "num minor" (left out on a phone while its count is zero).
 * `key(row)` names a row, and `under(row)` may give the lines below it, made with `line` or `remark`. */
export function table(columns, rows, { key, under = () => null }) {
  const heading = ({ title, kind, hint }) => el("th", { scope: "col", class: kind, title: hint }, title);
  const group = (row) => el("tbody", { key: key(row), "data-row": key(row) }, line(columns, row), under(row));
  return el("div", { class: "scroll" },
    el("table", {}, el("thead", {}, el("tr", {}, columns.map(heading))), rows.map(group)));
}

export function line(columns, row, props = {}) {
  // On a phone there is no heading row, so each cell carries its own title.
  const cell = (column, index) => index
    ? el("td", { class: column.kind, "data-title": column.title }, column.cell(row))
    : el("th", { scope: "row" }, column.cell(row));
  return el("tr", props, columns.map(cell));
}

export function remark(columns, ...content) {
  return el("tr", { key: "remark", class: "remark" }, el("td", { colspan: columns.length }, content));
}

/** `submit` gets the fields' values by name. */
export function form(submit, ...fields) {
  function onsubmit(event) {
    event.preventDefault();
    submit(Object.fromEntries(new FormData(event.target)));
  }
  return el("form", { onsubmit }, fields);
}

/** An option is [value, text]. */
export function choice(name, label, options, props = {}) {
  return el("select", { name, "aria-label": label, ...props }, options.map(([value, text]) => el("option", { key: value, value }, text)));
}
