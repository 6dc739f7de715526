// The OpenAPI description as a page.

import { api } from "./lib/api.js";
import { el, patch } from "./lib/dom.js";
import { badge, banner, card, note, table } from "./lib/widgets.js";

const main = document.querySelector("main");
const json = (part) => part?.content?.["application/json"]?.schema;
const joined = (parts, separator) => parts.flatMap((part, index) => (index ? [separator, part] : [part]));

function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return el("a", { href: `#${name}` }, name);
  }
  if (schema.anyOf) return joined(schema.anyOf.map(typeOf), " | ");
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).map((value) => JSON.stringify(value)).join(" | ");
  if (schema.prefixItems) return ["[", joined(schema.prefixItems.map(typeOf), ", "), "]"];
  if (schema.items) return ["list[", typeOf(schema.items), "]"];
  if (typeof schema.additionalProperties === "object") return ["map[", typeOf(schema.additionalProperties), "]"];
  return schema.type ?? "any";
}

function fields(rows) {
  const preset = ({ schema }) => schema.default != null && ` = ${JSON.stringify(schema.default)}`;
  const columns = [
    { title: "Name", cell: (row) => [el("code", {}, row.name), " ", el("small", {}, row.in, row.required && " required")] },
    { title: "Type", kind: "wide", cell: (row) => el("code", {}, typeOf(row.schema), preset(row)) },
    { title: "Meaning", kind: "wide", cell: (row) => row.description },
  ];
  return rows.length > 0 && table(columns, rows, { key: (row) => row.name });
}

function properties(schema, place) {
  return Object.entries(schema?.properties ?? {}).map(([name, own]) => (
    { name, in: place, schema: own, description: own.description, required: place && schema.required?.includes(name) }));
}

function operation(path, method, { description, parameters = [], requestBody, responses }, schemas) {
  const body = schemas[json(requestBody)?.$ref?.split("/").at(-1)];
  const reply = json(responses[200]);
  return card([badge(method.toUpperCase(), method === "get" ? "ok" : "warn"), " ", el("code", {}, path)],
    reply && el("code", {}, "→ ", typeOf(reply)),
    description && note(description),
    fields([...parameters, ...properties(body, "body")]));
}

try {
  const spec = await api("GET", "openapi.json");
  const { schemas } = spec.components;
  const file = URL.createObjectURL(new Blob([JSON.stringify(spec, null, 2)], { type: "application/json" }));
  patch(main,
    el("p", {}, spec.info.summary, " A failure is an ", el("a", { href: "#ErrorReply" }, "ErrorReply"), ". ",
      el("a", { href: file, download: "openapi.json" }, "Download openapi.json"), "."),
    Object.entries(spec.paths).map(([path, methods]) =>
      Object.entries(methods).map(([method, details]) => operation(path, method, details, schemas))),
    el("h2", {}, "Types"),
    Object.entries(schemas).map(([name, schema]) => el("section", { id: name },
      card(name, null, schema.description && note(schema.description), fields(properties(schema))))));
} catch (error) {
  patch(main, banner("bad", "The description cannot be loaded.", error.message));
}
