// A report that is read only when somebody asks, and so is no part of the shared reading.

import { api } from "./api.js";
import { el } from "./dom.js";
import { note } from "./widgets.js";

export function lookup() {
  let shown = null;
  return {
    async load(view, path, query) {
      const asked = (shown = { loading: true });
      view.redraw();
      const ended = await api("GET", `${path}?${new URLSearchParams(query)}`).then(
        (report) => ({ report, at: Date.now() / 1000 }),
        (error) => ({ error }));
      if (shown === asked) shown = ended; // a slow answer must not replace that to a later question
      view.redraw();
    },
    /** `draw(report, at)` once there is one, and the words `idle` until it is asked for. */
    show(idle, draw) {
      if (shown?.report) return draw(shown.report, shown.at);
      return note(shown?.error ? el("span", { class: "bad" }, shown.error.message) : shown ? "Reading…" : idle);
    },
  };
}
